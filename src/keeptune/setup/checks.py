"""Checks on the rows that need a tokenizer, and the warnings that come of them."""

from collections.abc import Iterable, Sequence
from itertools import islice

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Examples
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Skipped, nothing_to_learn
from keeptune.measure.probes import Probe, file_probe
from keeptune.models.source import ModelSource
from keeptune.reporting.formats import count
from keeptune.setup.sources import ProbeFile

_LINES_SHOWN = 5


def read_probes(
    files: Sequence[ProbeFile],
    encoder: Encoder,
    max_length: int,
    tokens: int,
    warnings: progress.Warnings,
    room: int = 0,
) -> list[Probe]:
    probes = [
        file_probe(file.name, file.role, file.reader, encoder, max_length, tokens, room) for file in files
    ]
    for file, probe in zip(files, probes, strict=True):
        progress.note(
            f"Probe {file.name}: {file.reader.detected}; measured on {count(len(probe.items), 'row')}."
        )
        for note in file.reader.notes:
            warnings.add(note)
        warn_of_rows(probe.skipped, "cannot be measured", file.reader.name, warnings)
    return probes


def require_something_to_learn(examples: Examples) -> None:
    if not examples:
        raise nothing_to_learn(examples.corpus.name, next(examples.skipped(), None))


def require_something_to_keep(
    probes: Sequence[Probe], budget: float | None, warnings: progress.Warnings
) -> None:
    if any(probe.role == "keep" for probe in probes):
        return
    lack = "No built-in probe fits this model, so forgetting is measured only on --eval-keep files."
    if budget is not None:
        raise InputError(f"{lack} Give one, of rows with the old labels, or leave out --budget.")
    warnings.add(f"{lack} Give one, of rows with the old labels.")


def require_known_tokens(tokens: list[int], encoder: Encoder, source: ModelSource) -> None:
    size = source.config.get_text_config().vocab_size
    if unknown := [token for token in tokens if token >= size]:
        names = ", ".join(encoder.tokenizer.convert_ids_to_tokens(unknown[:5]))
        raise InputError(
            f"The tokenizer gives tokens that {source.name} has no embedding for ({names}). Use the model's "
            "own tokenizer, or call resize_token_embeddings and save the model again."
        )


def warn_of_rows(rows: Iterable[Skipped], fate: str, name: str, warnings: progress.Warnings) -> None:
    rest = iter(rows)
    shown = list(islice(rest, _LINES_SHOWN))
    if not shown:
        return
    more = sum(1 for _ in rest)
    lines = [f"\n  {row.file}, line {row.line}: {row.reason}" for row in shown]
    lines += [f"\n  and {more:,} more, which `keeptune data` lists"] * bool(more)
    warnings.add(f"{count(len(shown) + more, 'row')} of {name} {fate}:{''.join(lines)}")


def method_corpus(reader: Reader, encoder: Encoder, base: ModelSource, warnings: progress.Warnings) -> Corpus:
    """A file that a method asked for."""
    corpus = Corpus(reader, encoder.for_replay())
    warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, warnings)
    require_known_tokens(corpus.vocabulary, encoder, base)
    return corpus
