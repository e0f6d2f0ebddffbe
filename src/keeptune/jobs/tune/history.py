"""Tuning a tuned model: what its earlier stages taught is replayed, measured and stored for the next."""

import random
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.corpus import Corpus, hold_out, training_only_documents
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.examples import Examples, Weighted
from keeptune.inputs.passages import Documents
from keeptune.inputs.reader import Reader, ReadOptions, Source, open_sources
from keeptune.inputs.rows import text_digest
from keeptune.inputs.system_prompt import shared_system
from keeptune.jobs.tune.drift import baseline_of, drift_from
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.original import original_of
from keeptune.measure.probes import Item, Probe, held_out_probe
from keeptune.measure.task_score import TaskEval
from keeptune.models.objectives import TokenObjective
from keeptune.runs.folder import RunFolder, damaged, hashed, read_record
from keeptune.runs.history import (
    HISTORY_FILE,
    Baseline,
    StoredHistory,
    StoredItem,
    StoredModel,
    StoredSource,
    StoredStage,
    StoredTokens,
    save_history,
    with_cached_rows,
)
from keeptune.runs.paths import local_path, short_name
from keeptune.runs.records import Manifest, Result, RunData, StageSummary
from keeptune.setup.sources import HELD_OUT, TRAINED_ON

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
    original: StoredModel | None = None  # that the anchor holds the model to, if not the last stage's
    baseline: Baseline | None = None  # from before the first stage that was measured

    @classmethod
    def of(cls, inputs: Inputs, encoder: Encoder, warnings: progress.Warnings) -> Self:
        if not (run := inputs.model.run):
            if inputs.earlier:
                raise InputError(f"--earlier-data needs a run folder as the model, not {inputs.model.name}.")
            return cls()
        stored = _stored_history(run)
        stages = _with_rows(stored.lessons, run, inputs, encoder, warnings)
        for stage, record in enumerate(stages, 1):
            if record.rows and not record.probe:
                warnings.add(
                    f"No probe of stage {stage} is stored. To measure what it taught, give --eval-keep."
                )
        # Without a stage's rows, nothing would keep the original from taking back what that stage taught.
        complete = all(record.rows or record.superseded for record in stages)
        last_rows = [*map(_tokens, stages[-1].rows)] if complete else []
        original = original_of(inputs.model, stored.original, last_rows, encoder, warnings)
        taught = [record.figures.probe for record in stages if record.figures]
        return cls(stages, original, stored.baseline or baseline_of(run, len(stages), taught))

    def probes(self) -> list[Probe]:
        return [
            Probe(
                record.figures.probe,
                "keep",
                [_item(item) for item in record.probe],
                digests=frozenset(() if record.trained_on else record.probe_digests),
                private=record.private or record.trained_on,
            )
            for record in self.stages
            if record.figures and record.probe
        ]

    def rows(self, probes: Sequence[Probe]) -> list[list[Tokens]]:
        """Each stage's rows to replay. Held-out rows are never among them; a taught text is, whole."""
        measured = frozenset().union(*(probe.digests for probe in probes))
        found = (
            [_tokens(row) for row in _taught_rows(record) if row.digest not in measured]
            for record in self.stages
        )
        return [rows for rows in found if rows]

    def tasks(self, probes: Sequence[Probe], encoder: Encoder, context_length: int) -> dict[str, TaskEval]:
        """By probe, for the stages that are among `probes` and have answers to generate."""
        measured = {probe.name for probe in probes}
        found = (TaskEval.of(one, encoder, context_length) for one in self.probes() if one.name in measured)
        return {task.probe: task for task in found if task.rows}

    def scored(
        self, tasks: Mapping[str, TaskEval], model: Any, objective: TokenObjective, encoder: Encoder
    ) -> list[StageSummary]:
        """The earlier stages' figures, each with the model's score on its job."""
        scores = {
            name: fmean(one.score for one in task.answer(model, objective, encoder, keep_text=False))
            for name, task in tasks.items()
        }
        figures = (record.figures for record in self.stages if record.figures)
        return [_with_new_score(one, tasks.get(one.probe), scores.get(one.probe)) for one in figures]

    def save(
        self,
        folder: RunFolder,
        data: RunData,
        inputs: Inputs,
        examples: Examples,
        probes: Sequence[Probe],
        with_rows: bool,
    ) -> dict[str, Any]:
        """Store it with a finished stage at its end, and return what that stage's result gains from it.

        The result's line must be what `scored` gave.
        """
        manifest, result = folder.manifest(), data.result
        own = _describe(manifest, result, len(self.stages) + 1)
        found = {
            "reading": own.reading | {"system": examples.corpus.encoder.system},
            "paths": _paths(inputs.data),
            "passages": isinstance(inputs.data, Documents),
            "sources": [
                StoredSource(name=short_name(reader.name), digest=reader.digest(), weight=weight)
                for reader, weight in inputs.data.sources()
            ],
        }
        learned = next((probe for probe in probes if probe.role == "learn"), None)
        scored = iter(result.line)
        stages = [
            record.model_copy(update={"figures": _with_new_loss(next(scored), result, record.trained_on)})
            if record.figures
            else record
            for record in self.stages
        ]
        stages.append(_with_tokens(own.model_copy(update=found), examples, learned))
        stored = StoredHistory(lessons=stages, original=self.original, baseline=self.baseline)
        save_history(folder, stored, with_rows)
        return {
            "line": [record.figures for record in stages if record.figures] if self.stages else [],
            "drift": self.baseline and drift_from(self.baseline, manifest, data, probes),
        }


def stages_of(run: RunFolder | None) -> int:
    return len(_stored_history(run).lessons) if run else 0


def bring_rows_into(run: RunFolder) -> None:
    stored = _stored_history(run)
    stages = [with_cached_rows(record) for record in stored.lessons]
    if any(record.rows_kept and not record.rows for record in stages):
        raise InputError(
            f"The cache no longer has the rows of {run.path}. Leave out --keep-rows, and copy the data along "
            "with the folder: a later stage takes it as --earlier-data."
        )
    save_history(run, stored.model_copy(update={"lessons": stages}), with_rows=True)


def without_rows(
    record: StoredStage, is_outdated: Callable[[StoredTokens], bool] | None = None
) -> StoredStage:
    """Less what is outdated, now or from before. The hashes keep that out if its data is read again."""
    every = [*record.rows, *(part for item in record.probe for part in item.parts)]
    replaced = {*record.replaced, *(_hash(row) for row in every if is_outdated and is_outdated(row))}
    if not (replaced and record.rows):
        return record
    rows = [row for row in record.rows if _hash(row) not in replaced]
    probe = [item for item in record.probe if replaced.isdisjoint(map(_hash, item.parts))]
    return record.model_copy(
        update={"rows": rows, "probe": probe, "replaced": sorted(replaced), "superseded": not rows}
    )


def _hash(row: StoredTokens) -> int:
    return text_digest(str(row.ids))


def _stored_history(run: RunFolder) -> StoredHistory:
    path = run.path / HISTORY_FILE
    if path.exists():
        stored = read_record(path, StoredHistory)
    elif run.manifest().settings.get("earlier_stages"):
        raise damaged(path, "it is missing")
    else:
        stored = StoredHistory(lessons=[_describe(run.manifest(), run.result(), 1)])
    return stored.model_copy(update={"lessons": [*map(_with_sources, stored.lessons)]})


def _taught_rows(record: StoredStage) -> list[StoredTokens]:
    """A taught text whose probe has digests was stored without the probe's windows."""
    lacking = record.probe if record.trained_on and record.probe_digests else []
    return [*record.rows, *(part for item in lacking for part in item.parts)]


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
        if (task := result.task) and not task.margins:
            scored = {"metric": task.metric, "score_before": task.before, "scores": [task.after]}
            figures = figures.model_copy(update=scored)
    return StoredStage(
        data=data,
        digest=manifest.inputs["data"],
        reading={key: manifest.settings[key] for key in _READING if key in manifest.settings},
        held_out=name == HELD_OUT and f"learn probe {HELD_OUT}" not in manifest.inputs,
        trained_on=name == TRAINED_ON and f"learn probe {TRAINED_ON}" not in manifest.inputs,
        private=not manifest.settings["text"],
        figures=figures,
    )


def _with_new_score(record: StageSummary, task: TaskEval | None, score: float | None) -> StageSummary:
    """A stage that was stored without scores has a gap for each loss."""
    if not (task or record.metric):
        return record
    scores = [*(record.scores or [None] * len(record.losses)), score]
    return record.model_copy(update={"metric": task.metric if task else record.metric, "scores": scores})


def _with_new_loss(record: StageSummary, result: Result, trained_on: bool) -> StageSummary:
    probe = result.probes.get(record.probe)
    gain = record.loss_before - (record.losses[0] or 0.0)
    loss = probe.loss_after if probe else None
    # A budget takes some of the probe's rows to steer by, and the level of the rest is another. So is that
    # of a taught text which was stored in part, and has been read again whole.
    if probe and (result.steering or trained_on) and record.losses[-1] is not None:
        loss = record.losses[-1] + probe.change
    kept = (record.loss_before - loss) / gain if loss is not None and gain > 0 else None
    return record.model_copy(update={"losses": [*record.losses, loss], "kept": kept})


def _with_rows(
    lessons: Sequence[StoredStage],
    run: RunFolder,
    inputs: Inputs,
    encoder: Encoder,
    warnings: progress.Warnings,
) -> list[StoredStage]:
    """Each stage with its rows: from the folder, from the cache, or else from its data."""
    stages = []
    for stage, stored in enumerate(lessons, 1):
        record = with_cached_rows(stored)
        if not (record.rows or record.superseded):
            try:
                record = without_rows(_read_again(record, run, inputs, encoder))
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


def _with_tokens(record: StoredStage, examples: Examples, probe: Probe | None) -> StoredStage:
    count = max(1, min(len(examples), round(_TOKENS_KEPT * len(examples) / examples.tokens)))
    drawn = (examples[index] for index in random.Random(0).sample(range(len(examples)), count))
    rows = [_stored(tokens, int(examples.corpus.rows[row]["digest"])) for row, tokens in drawn]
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
    digests = sorted(probe.digests) if probe and items and not record.trained_on else []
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
    data = open_sources(
        weighted, ReadOptions(record.reading["columns"], record.reading["group_by"], encoding)
    )
    names = {one.name: source.name for (one, _), source in zip(data.sources(), record.sources, strict=True)}
    return Documents(data, names) if record.passages else data
