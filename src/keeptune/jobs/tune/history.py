"""Tuning a tuned model: what its earlier stages taught is replayed, measured and stored for the next."""

import math
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.corpus import Corpus, hold_out, training_only_documents
from keeptune.inputs.encode import Encoder, Tokens, windows
from keeptune.inputs.examples import Examples, Weighted
from keeptune.inputs.reader import Reader, ReadOptions, Source, open_sources
from keeptune.inputs.system_prompt import shared_system
from keeptune.jobs.tune.inputs import Inputs
from keeptune.measure.probes import Item, Probe, held_out_probe
from keeptune.runs.folder import RunFolder, damaged, hashed, read_record
from keeptune.runs.history import (
    HISTORY_FILE,
    StoredHistory,
    StoredItem,
    StoredSource,
    StoredStage,
    StoredTokens,
    save_history,
    with_cached_rows,
)
from keeptune.runs.paths import local_path, short_name
from keeptune.runs.records import ItemScore, Manifest, Result, RunData, StageSummary
from keeptune.setup.sources import HELD_OUT, TRAINED_ON

_SHARE_MEASURED = 0.25  # of a text that was taught whole; the rest is replayed
_TOKENS_KEPT = 1 << 16  # of each stage's training rows
# The settings that it takes to read a stage's data again.
_READING = (
    "columns",
    "encoding",
    "group_by",
    "system",
    "prompt_separator",
    "max_length",
    "window",
    "probe_tokens",
    "split",
    "pairs",
)


@dataclass(frozen=True)
class History:
    """The stages that a model went through, the first one first."""

    stages: Sequence[StoredStage] = ()

    @classmethod
    def of(cls, inputs: Inputs, encoder: Encoder, warnings: progress.Warnings) -> Self:
        if not (run := inputs.model.run):
            if inputs.earlier:
                raise InputError(f"--earlier-data needs a run folder as the model, not {inputs.model.name}.")
            return cls()
        stages = _with_rows(run, inputs, encoder, warnings)
        for stage, record in enumerate(stages, 1):
            if record.rows and not record.probe:
                warnings.add(
                    f"No probe of stage {stage} is stored. To measure what it taught, give --eval-keep."
                )
        return cls(stages)

    def probes(self) -> list[Probe]:
        return [
            Probe(
                record.figures.probe,
                "keep",
                [_item(item) for item in record.probe],
                digests=frozenset(record.probe_digests),
                private=record.private or record.trained_on,
            )
            for record in self.stages
            if record.figures and record.probe
        ]

    def rows(self, probes: Sequence[Probe]) -> list[list[Tokens]]:
        """Each stage's rows to replay. What is measured is never trained on."""
        found = []
        for record in self.stages:
            # Its rows already lack that probe's windows, and the rest of their documents may be replayed.
            own = record.figures.probe if record.figures and record.trained_on else None
            measured = frozenset().union(*(probe.digests for probe in probes if probe.name != own))
            found.append([_tokens(row) for row in record.rows if row.digest not in measured])
        return [rows for rows in found if rows]

    def extended(
        self,
        manifest: Manifest,
        run_data: RunData,
        inputs: Inputs,
        examples: Examples,
        probes: Sequence[Probe],
    ) -> Self:
        """With the figures of a finished stage, and that stage added at the end."""
        result, sources = run_data.result, inputs.data.sources()
        own = _describe(manifest, result, len(self.stages) + 1)
        found = {
            "reading": own.reading | {"system": examples.corpus.encoder.system},
            "paths": _paths(inputs.data),
            "sources": [
                StoredSource(name=short_name(reader.name), digest=reader.digest(), weight=weight)
                for reader, weight in sources
            ],
        }
        learned = next((probe for probe in probes if probe.role == "learn"), None)
        own = _with_tokens(own.model_copy(update=found), examples, learned)
        if learned and own.trained_on and own.probe and own.figures:
            scores = [item for item in run_data.items if item.probe == learned.name]
            own = own.model_copy(
                update={"figures": _of_items(own.figures, scores[:: _stride(learned, examples)])}
            )
        earlier = [
            record.model_copy(update={"figures": _with_new_loss(record.figures, result)})
            if record.figures
            else record
            for record in self.stages
        ]
        return replace(self, stages=[*earlier, own])

    def line(self) -> list[StageSummary]:
        return [record.figures for record in self.stages if record.figures] if len(self.stages) > 1 else []


def stages_of(run: RunFolder | None) -> int:
    return len(_stored_stages(run)) if run else 0


def bring_rows_into(run: RunFolder) -> None:
    stages = [with_cached_rows(record) for record in _stored_stages(run)]
    if any(record.rows_kept and not record.rows for record in stages):
        raise InputError(
            f"The cache no longer has the rows of {run.path}. Leave out --keep-rows, and copy the data along "
            "with the folder: a later stage takes it as --earlier-data."
        )
    save_history(run, stages, with_rows=True)


def _stored_stages(run: RunFolder) -> list[StoredStage]:
    path = run.path / HISTORY_FILE
    if path.exists():
        return [_with_sources(record) for record in read_record(path, StoredHistory).lessons]
    if run.manifest().settings.get("earlier_stages"):
        raise damaged(path, "it is missing")
    return [_with_sources(_describe(run.manifest(), run.result(), 1))]


def _with_sources(record: StoredStage) -> StoredStage:
    """Release 0.1 stored one source, by its path, and later stages must not pass that on."""
    if record.sources:
        return record
    name = Path(record.data).name
    return record.model_copy(
        update={
            "data": name,
            "paths": [str(local_path(record.data) or record.data)],
            "sources": [StoredSource(name=name, digest=record.digest)],
            "figures": record.figures and record.figures.model_copy(update={"data": name}),
        }
    )


def _describe(manifest: Manifest, result: Result, stage: int) -> StoredStage:
    assert result.training
    data, figures = result.training.data, None
    name, probe = next(
        ((name, one) for name, one in result.probes.items() if one.role == "learn"), ("", None)
    )
    if probe:
        figures = StageSummary(
            stage=stage,
            probe=f"stage-{stage}",
            data=data,
            methods=result.training.methods,
            loss_before=probe.loss_before,
            losses=[probe.loss_after],
            kept=1.0 if probe.change < 0 else None,
        )
    return StoredStage(
        data=data,
        digest=manifest.inputs["data"],
        reading={key: manifest.settings[key] for key in _READING if key in manifest.settings},
        held_out=name == HELD_OUT and f"learn probe {HELD_OUT}" not in manifest.inputs,
        trained_on=name == TRAINED_ON and f"learn probe {TRAINED_ON}" not in manifest.inputs,
        private=not manifest.settings["text"],
        figures=figures,
    )


def _of_items(figures: StageSummary, scores: Sequence[ItemScore]) -> StageSummary:
    """The same, of these items alone."""
    before = fmean(loss for item in scores for loss in item.loss_before)
    after = fmean(loss for item in scores for loss in item.loss_after)
    return figures.model_copy(
        update={"loss_before": before, "losses": [after], "kept": 1.0 if after < before else None}
    )


def _with_new_loss(record: StageSummary, result: Result) -> StageSummary:
    probe = result.probes.get(record.probe)
    gain = record.loss_before - (record.losses[0] or 0.0)
    loss = probe.loss_after if probe else None
    # A budget takes some of the probe's rows to steer by, and the level of the rest is another.
    if probe and result.steering and record.losses[-1] is not None:
        loss = record.losses[-1] + probe.change
    kept = (record.loss_before - loss) / gain if loss is not None and gain > 0 else None
    return record.model_copy(update={"losses": [*record.losses, loss], "kept": kept})


def _with_rows(
    run: RunFolder, inputs: Inputs, encoder: Encoder, warnings: progress.Warnings
) -> list[StoredStage]:
    """Each stage with its rows: from the folder, from the cache, or else from its data."""
    stages = []
    for stage, stored in enumerate(_stored_stages(run), 1):
        record = with_cached_rows(stored)
        if not record.rows:
            try:
                record = _read_again(record, run, inputs, encoder)
            except _Unavailable as lack:
                if stored.rows_kept:
                    raise InputError(
                        f"The rows of stage {stage} of {run.path} are not in the cache, and {lack} Or, where "
                        "the run was made, repeat its command with --keep-rows and copy it again. To train "
                        f"without protecting any earlier stage, give {run.model} as the model."
                    ) from None
                warnings.add(
                    f"Stage {stage} stored none of its rows, so it is neither replayed nor measured: {lack} "
                    "Or give rows like it as --anchor-data and --eval-keep."
                )
        stages.append(record)
    return stages


class _Unavailable(Exception):
    """A stage's data cannot be read again. The message ends a sentence, and then gives the cure."""


def _read_again(record: StoredStage, run: RunFolder, inputs: Inputs, encoder: Encoder) -> StoredStage:
    found = _find_data(record, run, inputs)
    if absent := [source.name for source, place in zip(record.sources, found, strict=True) if place is None]:
        raise _Unavailable(
            f"{listed(absent)} is gone or has changed. Give it, as it was, with --earlier-data FILE."
        )
    settings, wanted = record.reading, hashed(record.reading["system"])
    reader = _open_again(record, found)
    systems = settings["system"], run.manifest().settings.get("system"), encoder.system, shared_system(reader)
    fitting = [one for one in systems if hashed(one) == wanted and (not one or one != wanted)]
    if not fitting:
        raise _Unavailable("its system prompt is not known. Give the same one with --system.")
    record = record.model_copy(update={"paths": _paths(reader), "reading": settings | {"system": fitting[0]}})
    corpus = Corpus(
        reader, encoder.rendering(fitting[0], settings["prompt_separator"]), settings.get("pairs", False)
    )
    length, window, tokens = settings["max_length"], settings.get("window"), settings["probe_tokens"]
    probe, excluded = None, frozenset[int]()
    if record.held_out:
        held = hold_out(corpus, length, tokens, settings.get("split", "rows"))
        probe, excluded = held_out_probe(HELD_OUT, corpus, held.rows, length, tokens, window), held.groups
    elif record.trained_on:
        probe = held_out_probe(TRAINED_ON, corpus, training_only_documents(corpus), length, tokens, window)
    return _with_tokens(record, Weighted(corpus, length, reader.repeats, excluded, window=window), probe)


def _paths(data: Reader) -> list[str]:
    return [str(path) for reader, _ in data.sources() if (path := local_path(reader.name))]


def _stride(probe: Probe, examples: Examples) -> int:
    return math.ceil(probe.cost / (_SHARE_MEASURED * examples.tokens))


def _set_apart(
    probe: Probe, examples: Examples, rows: list[StoredTokens]
) -> tuple[Probe, list[StoredTokens]]:
    """Some of a probe of taught text, and the rows without those windows: replay would bias their loss."""
    items, corpus = probe.items[:: _stride(probe, examples)], examples.corpus
    measured = {tuple(part.ids) for item in items for part in item.parts}

    def is_measured(ids: list[int]) -> bool:
        return tuple(ids) in measured or tuple(ids[:-1]) in measured  # training adds an end token

    digests = frozenset(
        int(corpus.rows[row]["digest"])
        for row in training_only_documents(corpus)[: len(probe.items)]
        for window in windows(corpus.tokens(row), examples.window, corpus.encoder.prefix)
        if is_measured(window.ids)
    )
    others = [row for row in rows if not is_measured(row.ids)]
    # A text too short to divide is protected, and not measured.
    if not others:
        return replace(probe, items=[]), rows
    return replace(probe, items=items, digests=digests), others


def _with_tokens(record: StoredStage, examples: Examples, probe: Probe | None) -> StoredStage:
    count = max(1, min(len(examples), round(_TOKENS_KEPT * len(examples) / examples.tokens)))
    drawn = (examples[index] for index in random.Random(0).sample(range(len(examples)), count))
    rows = [_stored(tokens, int(examples.corpus.rows[row]["digest"])) for row, tokens in drawn]
    if probe and record.trained_on:
        probe, rows = _set_apart(probe, examples, rows)
    items = [
        StoredItem(
            line=item.line,
            parts=[_stored(part) for part in item.parts],
            has_answer=item.has_answer,
            choices=[_stored(choice) for choice in item.choices],
            gold=item.gold,
        )
        for item in (probe.items if probe else [])
    ]
    digests = sorted(probe.digests) if probe and items else []
    return record.model_copy(update={"rows": rows, "probe": items, "probe_digests": digests})


def _stored(tokens: Tokens, digest: int = 0) -> StoredTokens:
    return StoredTokens(ids=tokens.ids, trained=tokens.trained, digest=digest)


def _tokens(stored: StoredTokens) -> Tokens:
    return Tokens(stored.ids, stored.trained)


def _item(stored: StoredItem) -> Item:
    parts, choices = list(map(_tokens, stored.parts)), list(map(_tokens, stored.choices))
    return Item(stored.line, parts, stored.has_answer, choices, stored.gold)


def _find_data(record: StoredStage, run: RunFolder, inputs: Inputs) -> list[Source | None]:
    """Each source, if it was given, is where it was, or lies under its name in one of the usual folders.

    A file is taken only if its content is what that stage read.
    """
    options = ReadOptions(record.reading["columns"], strict=False)
    given = {Reader(source, options).digest(): source for source in inputs.earlier}
    new = filter(None, (local_path(reader.name) for reader, _ in inputs.data.sources()))
    folders = [Path.cwd(), *(path.parent for path in new), *run.path.absolute().parents[:2]]

    def find(name: str, digest: str) -> Source | None:
        if digest in given:
            return given[digest]
        places = [*map(Path, record.paths), *(folder / name for folder in folders)]
        for place in (place for place in dict.fromkeys(places) if place.name == Path(name).name):
            with suppress(InputError):
                if Reader(place, options).digest() == digest:
                    return place
        return None

    return [find(source.name, source.digest) for source in record.sources]


def _open_again(record: StoredStage, found: Sequence[Any]) -> Reader:
    places = {source.name: str(place) for source, place in zip(record.sources, found, strict=True)}
    # A file with an encoding of its own is stored by its short name.
    encoding = record.reading["encoding"] and re.sub(
        r"(?<![^,])[^,=/]+(?=[=/])", lambda name: places.get(name[0], name[0]), record.reading["encoding"]
    )
    weighted = [(place, source.weight) for source, place in zip(record.sources, found, strict=True)]
    return open_sources(
        weighted, ReadOptions(record.reading["columns"], record.reading["group_by"], encoding)
    )
