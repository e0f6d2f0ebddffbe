"""`keeptune data`: what `tune` would train on, and what is wrong with it, with no weights loaded."""

from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import render_plainly
from keeptune.inputs.encode import plain_text
from keeptune.inputs.reader import Reader, Sources
from keeptune.inputs.rows import Conversation, Preference, Row, Skipped, content_digest, nothing_to_learn
from keeptune.jobs.data.records import Example, Lengths, Preview, RowFault, fair_share
from keeptune.setup.settings import Config, TuneSettings, build
from keeptune.setup.sources import ProbeSources, open_data, open_probe_files

EXAMPLES = 20


def data(
    file: Sources,
    *,
    model: Any = None,
    max_length: int | None = None,
    chosen_only: bool | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Preview:
    """Read `file` as `tune` would. Given a model, also show its tokens, and which of them carry loss."""
    settings = build(TuneSettings, config, locals())
    reader = open_data(file, settings, settings.group_by)
    probes = {
        probe.name: frozenset(content_digest(row.content) for row in probe.reader if isinstance(row, Row))
        for probe in open_probe_files(eval_learn, eval_keep, settings)
    }
    if model is not None:
        # Without a model, torch is never imported and the answer comes at once.
        from keeptune.jobs.data.tokens import preview_tokens

        return preview_tokens(reader, probes, settings, model, tokenizer, EXAMPLES)
    if max_length is not None or tokenizer is not None:
        raise InputError("--max-length counts a model's tokens. Add --model.")
    return _preview_text(reader, probes, settings)


def _preview_text(reader: Reader, probes: dict[str, frozenset[int]], settings: TuneSettings) -> Preview:
    digests, lengths = array("Q"), array("I")
    skipped: list[Skipped] = []
    examples: list[Example] = []
    taken = Counter[str]()
    with progress.bar(f"Reading rows of {reader.name}", None) as advance:
        for row in reader:
            advance(1)
            if isinstance(row, Skipped):
                skipped.append(row)
                continue
            text = plain_text(row.content, settings.system, settings.prompt_separator)
            digests.append(content_digest(row.content))
            lengths.append(len(text))
            if taken[source := reader.source_of(row.file)] < EXAMPLES:
                taken[source] += 1
                examples.append(_example(row, source, text, settings.chosen_only))
    if not examples:
        raise nothing_to_learn(reader.name, next(iter(skipped), None))
    # Sorted in place, so that this holds only twelve bytes a row.
    sorted_digests, sorted_lengths = np.asarray(digests), np.asarray(lengths)
    sorted_digests.sort()
    sorted_lengths.sort()
    return Preview(
        file=reader.name,
        detected=reader.detected,
        rows=len(digests),
        skipped=[RowFault(**asdict(row)) for row in skipped],
        duplicates=int((sorted_digests[1:] == sorted_digests[:-1]).sum()),
        overlap={name: sum(digest in probe for digest in digests) for name, probe in probes.items()},
        lengths=Lengths.of(sorted_lengths, "characters"),
        notes=reader.notes,
        examples=fair_share(examples, EXAMPLES),
    )


def _example(row: Row, source: str, text: str, chosen_only: bool) -> Example:
    trained = rejected = None
    if isinstance(pair := row.content, Preference):
        trained, rejected = _answers(pair), None if chosen_only else _answers(pair.rejection())
    return Example(source=source, file=row.file, line=row.line, text=text, trained=trained, rejected=rejected)


def _answers(conversation: Conversation) -> str:
    rendered = render_plainly(conversation, separator="", end_token="")
    return "".join(rendered.text[start:end] for start, end in rendered.answers)
