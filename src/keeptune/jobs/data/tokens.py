"""The preview of a file for a given model, made from the very examples that training would get."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.examples import Examples
from keeptune.inputs.reader import Reader
from keeptune.jobs.data.records import Example, Lengths, Preview, RowFault, fair_share
from keeptune.measure.scoring import pieces
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.progress import Warnings
from keeptune.setup import defaults
from keeptune.setup.chat_template import with_chat_template
from keeptune.setup.rows import encoder_for, require_known_tokens, require_something_to_learn
from keeptune.setup.run import guarded
from keeptune.setup.settings import TuneSettings


def preview_tokens(
    reader: Reader,
    probes: dict[str, frozenset[int]],
    settings: TuneSettings,
    model: ModelLike,
    tokenizer: Any,
    count: int,
) -> Preview:
    with guarded():
        source = with_chat_template(
            ModelSource(model, settings.trust_remote_code, tokenizer), settings.chat_template
        )
        placement = choose_placement(settings.device, settings.precision)
        encoder = encoder_for(source, reader, settings, placement, Warnings())
        corpus = Corpus(reader, encoder, pairs=not settings.chosen_only)
        need = defaults.footprint(settings, source, placement, teachers=0)
        length, window = defaults.lengths(settings, source, corpus, need, Warnings())
        examples = Examples(corpus, length, window=window, context=source.context_length)
        require_something_to_learn(examples)
        require_known_tokens(corpus.vocabulary, corpus.encoder, source)
        return Preview(
            file=reader.name,
            detected=corpus.detected,
            rows=examples.rows,
            skipped=sorted(
                (RowFault(**asdict(row)) for row in examples.skipped()), key=lambda row: (row.file, row.line)
            ),
            truncated=[RowFault(**asdict(row)) for row in examples.truncated()],
            duplicates=corpus.duplicates(),
            overlap={name: corpus.count_among(digests) for name, digests in probes.items()},
            lengths=Lengths.of(corpus.sorted_column("length"), "tokens"),
            max_length=examples.max_length,
            window=window,
            windows=len(examples),
            notes=[*corpus.notes, *filter(None, [corpus.mixture()])],
            examples=fair_share(_examples(examples, reader, count), count),
        )


def _examples(examples: Examples, reader: Reader, count: int) -> list[Example]:
    corpus, shown = examples.corpus, []
    for index in _first_of_each(examples, reader, count):
        number, tokens = examples[index]
        stored = corpus.rows[number]
        text, spans, trained = _marked(tokens, corpus.encoder)
        file = corpus.files[stored["file"]]
        rejected = _marked(corpus.rejected(number), corpus.encoder)[2] if stored["rejected"] else None
        shown.append(
            Example(
                source=reader.source_of(file),
                file=file,
                line=stored["line"],
                text=text,
                trained=trained,
                trained_spans=spans,
                rejected=rejected,
            )
        )
    return shown


def _first_of_each(examples: Examples, reader: Reader, count: int) -> Iterator[int]:
    """The indices of each source's first examples."""
    files = 0
    for _, alike in groupby(examples.corpus.files, reader.source_of):
        first, files = examples.first_of_file(files), files + len(list(alike))
        yield from range(first, examples.first_of_file(files))[:count]


def _marked(tokens: Tokens, encoder: Encoder) -> tuple[str, list[tuple[int, int]], str]:
    """The text, and the spans and the text of the tokens that carry loss."""
    marked = zip(pieces(tokens.ids, encoder), tokens.trained, strict=True)
    text, spans = "", []
    for trained, run in groupby(marked, key=lambda pair: pair[1]):
        start = len(text)
        text += "".join(piece for piece, _ in run)
        if trained:
            spans.append((start, len(text)))
    return text, spans, "".join(text[start:end] for start, end in spans)
