"""The user's rows under a model's tokenizer: the encoder and objective that fit it, checks and warnings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, LabelEncoder, find_label, joined_labels
from keeptune.inputs.examples import Examples
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Labelled, Preference, Row, Skipped, chosen_alone, nothing_to_learn
from keeptune.measure.probes import Probe, file_probe
from keeptune.models.objectives import CausalLM, Classifier, TokenObjective
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.reporting.formats import count
from keeptune.setup import defaults
from keeptune.setup.settings import DataSettings
from keeptune.setup.sources import ProbeFile

_MOST_NEW_LABELS = 2000
_LINES_SHOWN = 5


def encoder_for(
    source: ModelSource,
    data: Reader,
    settings: DataSettings,
    placement: Placement,
    warnings: progress.Warnings,
) -> Encoder:
    """A classifier's encoder has the model's labels, and then those that only `data` has."""
    if not source.labels:
        return Encoder(source.tokenizer, settings.system, settings.prompt_separator)
    known, met = source.labels, set[str]()
    for row in data:
        if isinstance(row, Row) and isinstance(row.content, Labelled):
            met.add(row.content.label)
        if len(met) > len(known) + _MOST_NEW_LABELS:
            raise InputError(
                f"{data.name} has over {_MOST_NEW_LABELS:,} labels. Name their column: --column label=NAME."
            )
    labels = joined_labels(known, met)
    new = labels[len(known) :]
    if new and all(find_label(name, known) is None for name in met):
        warnings.add(
            f"No label of {data.name} is one of the model's ({listed(known, 8)}), so all {len(new):,} are "
            "added as new. If they mean the same, spell them as the model does."
        )
    elif new:
        progress.note(f"New labels: {listed(new, 8)}.")
    return label_encoder(source.with_labels(labels), settings, placement)


def label_encoder(source: ModelSource, settings: DataSettings, placement: Placement) -> LabelEncoder:
    assert source.labels
    if settings.system is not None:
        raise InputError(f"{source.name} is a classifier, and takes no system prompt. Leave out --system.")
    return LabelEncoder(
        source.tokenizer, source.labels, defaults.max_length(settings.max_length, source, placement)
    )


def objective_for(encoder: Encoder, placement: Placement, micro_batch_tokens: int | None) -> TokenObjective:
    micro_batch_tokens = micro_batch_tokens or defaults.micro_batch_tokens(placement)
    if not encoder.labels:
        return CausalLM(placement, micro_batch_tokens)
    tokenizer = encoder.tokenizer
    typed = any(tokenizer("a", "b").get("token_type_ids", []))
    return Classifier(placement, micro_batch_tokens, separator=tokenizer.sep_token_id if typed else None)


def share_labels(
    base: ModelSource, tuned: ModelSource, warnings: progress.Warnings
) -> tuple[ModelSource, ModelSource]:
    """Two classifiers, each with the labels of either, in one order. Language models stay as they are."""
    if not (base.labels and tuned.labels):
        return base, tuned
    lost = [name for name in base.labels if find_label(name, tuned.labels) is None]
    if lost:
        warnings.add(
            f"{tuned.name} has no label {listed(lost, 8)}, and so gets those rows wrong. If it only calls "
            "them otherwise, correct id2label in its config.json."
        )
    labels = joined_labels(base.labels, tuned.labels)
    return base.with_labels(labels), tuned.with_labels(labels)


def require_one_kind(base: ModelSource, tuned: ModelSource) -> None:
    if bool(base.labels) != bool(tuned.labels):
        classifier, language_model = (base, tuned) if base.labels else (tuned, base)
        raise InputError(
            f"{classifier.name} is a classifier and {language_model.name} is a language model, so they "
            "cannot be compared. Give the model that it was tuned from."
        )


def read_probes(
    files: Sequence[ProbeFile],
    encoder: Encoder,
    max_length: int,
    tokens: int,
    warnings: progress.Warnings,
    room: int = 0,
    pairs: bool = True,
    window: int | None = None,
) -> list[Probe]:
    probes = [
        file_probe(file.name, file.role, file.reader, encoder, max_length, tokens, room, pairs, window)
        for file in files
    ]
    for file, probe in zip(files, probes, strict=True):
        progress.note(
            f"Probe {file.name}: {file.reader.detected}; measured on {count(len(probe.items), 'row')}."
        )
        warn_of_file(file.reader, probe.skipped, "cannot be measured", warnings)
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


def warn_of_file(
    file: Reader | Corpus, rows: Iterable[Skipped], fate: str, warnings: progress.Warnings
) -> None:
    """The notes on how it was read, and then its faulty `rows`."""
    for note in file.notes:
        warnings.add(note)
    warn_of_rows(rows, fate, file.name, warnings)


def method_corpus(reader: Reader, encoder: Encoder, base: ModelSource, warnings: progress.Warnings) -> Corpus:
    """A file that a method asked for."""
    corpus = Corpus(reader, encoder.for_replay())
    warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, warnings)
    require_known_tokens(corpus.vocabulary, encoder, base)
    return corpus


class RowSource(Protocol):
    """A `Reader`, or anything else that parses rows. It has at least one, and its notes follow a pass."""

    name: str
    notes: list[str]

    def __iter__(self) -> Iterator[Row | Skipped]: ...


def read_rows(
    source: RowSource,
    warnings: progress.Warnings,
    check: Callable[[Row], str | None] = lambda _: None,
    limit: int | None = None,
) -> Iterator[tuple[int, Row]]:
    """The first `limit` usable rows, each with its position among all rows. The others end in one warning.

    `check` returns a reason to skip a row, or raises an error. It is an error, too, if no row is usable.
    """
    skipped, usable, paired = list[Skipped](), 0, False
    for position, row in enumerate(source):
        if isinstance(row, Skipped):
            skipped.append(row)
        elif reason := check(row):
            skipped.append(Skipped(row.file, row.line, reason))
        else:
            yield position, row
            usable, paired = usable + 1, paired or isinstance(row.content, Preference)
            if usable == limit:
                break
    for note in source.notes + [chosen_alone(source.name)] * paired:
        warnings.add(note)
    if not usable:
        first = skipped[0]
        raise InputError(f"{source.name} has no usable row. {first.file}, line {first.line}: {first.reason}.")
    warn_of_rows(skipped, "cannot be used", source.name, warnings)
