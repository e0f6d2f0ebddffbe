"""`keeptune facts periods`: the protocol of TemporalWiki."""

import math
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.encode import plain_text
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Row, nothing_to_learn
from keeptune.jobs.facts import teaching
from keeptune.jobs.facts.knowledge import Quiz, estimate, schematic
from keeptune.jobs.facts.opening import Learner, read_facts, settings_of
from keeptune.jobs.facts.records import FactsFolder, PeriodArm, PeriodScore, PeriodsResult, TaughtPeriods
from keeptune.jobs.facts.report import render_periods
from keeptune.jobs.facts.teaching import Arm, Pupil, TeachingSettings
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelLike
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.folder import read_record
from keeptune.runs.paths import Paths, named_in
from keeptune.setup.checks import warn_of_rows
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config

_KINDS = "unchanged", "changed"
_SHORTEST_PASSAGE, _LEAST_LETTERS = 50, 0.3


class PeriodSettings(TeachingSettings):
    epochs: int = Field(1, ge=1)
    clean: bool = True  # leave out the scraps that a difference of two dumps is full of


@dataclass(frozen=True)
class Period:
    name: str
    text: Reader
    quizzes: dict[str, Quiz]
    sizes: dict[str, int]
    digests: dict[str, str]

    def score(self, model: Any, objective: TokenObjective) -> PeriodScore:
        losses = {kind: estimate(quiz.losses(model, objective)) for kind, quiz in self.quizzes.items()}
        if not all(math.isfinite(one.value) for one in losses.values()):
            raise RunError(f"The loss on the facts of the period {self.name} is not finite. Lower --lr.")
        return PeriodScore(period=self.name, **losses)


def periods(
    model: ModelLike,
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    method: str | Sequence[str] | None = None,
    scorer: str | os.PathLike[str] | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    lora: int | None = None,
    four_bit: bool | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    limit: int | None = None,
    seed: int | None = None,
    preset: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> PeriodsResult:
    """Train each method on the periods in turn, and ask each period's facts just after its text.

    `folder` has probes_P_changed and probes_P_unchanged for each period P. It, or `text`, has text_P.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = settings_of(PeriodSettings, config, arguments, teaching.PUBLISHED)
        if len(settings.lr) > 1 or any("oracle" in stack.split("+") for stack in settings.method):
            raise InputError(
                "Periods have no validation facts and no marked answers. Give one lr, and no oracle."
            )
        store, warnings = FactsFolder(out), progress.Warnings()
        store.require_ours_or_empty()
        learner = teaching.open_taught(model, tokenizer, settings)
        course = _open_periods(folder, text or folder, learner, settings, warnings)
        arms = teaching.plan_arms(settings, config, learner, warnings)
        digests = {role: digest for period in course for role, digest in period.digests.items()}
        paths = Paths([*learner.source.names, folder, text, scorer, *named_in(settings.model_dump())])
        manifest = learner.manifest("facts periods", digests, teaching.OF_THE_ARMS)
        with store.claimed(paths.manifest_for(store, manifest)):
            earlier = store.read(PeriodsResult) if store.finished else None
            untrained = earlier.untrained if earlier else _untrained(course, learner)
            done = {arm.method: arm for arm in earlier.arms} if earlier else {}
            for arm in arms:
                done[arm.name] = _arm(arm, course, learner, settings, store)
                result = PeriodsResult(
                    model=learner.source.address,
                    folder=os.fspath(folder),
                    sizes={period.name: period.sizes for period in course},
                    settings=settings.model_dump(
                        mode="json", include={"epochs", "batch_size", "seed", "four_bit"}
                    ),
                    untrained=untrained,
                    arms=list(done.values()),
                    warnings=warnings,
                )
                result = paths.out_of(result)
                store.store(result, render_periods(result))
            return result


def _untrained(course: Sequence[Period], learner: Learner) -> list[PeriodScore]:
    model, objective = learner.load()
    return [period.score(model, objective) for period in course]


def _arm(
    arm: Arm, course: Sequence[Period], learner: Learner, settings: PeriodSettings, store: FactsFolder
) -> PeriodArm:
    (lr,) = teaching.rates_of(arm, settings, learner)
    stored = store.arms / f"{arm.key(lr)}.json"
    if not stored.exists():
        pupil, scores, seconds = Pupil(arm, lr, learner, settings), [], 0.0
        # Each period's last checkpoint stays until the arm is done, and a resumed arm passes through them.
        checkpoints = [stored.with_suffix(f".{number}.safetensors") for number in range(len(course))]
        for period, checkpoint in zip(course, checkpoints, strict=True):
            progress.note(f"Training {arm.name} on the period {period.name}.")
            seconds += pupil.teach(period.text, settings.epochs, checkpoint)
            scores.append(period.score(pupil.model, pupil.objective))
        write_text(stored, TaughtPeriods(seconds=seconds, periods=scores).model_dump_json())
        for checkpoint in checkpoints:
            remove(checkpoint)
    taught = read_record(stored, TaughtPeriods)
    return PeriodArm(method=arm.name, lr=lr, lora=arm.lora, seconds=taught.seconds, periods=taught.periods)


def _open_periods(
    folder: str | os.PathLike[str],
    texts: str | os.PathLike[str],
    learner: Learner,
    settings: PeriodSettings,
    warnings: progress.Warnings,
) -> list[Period]:
    probes, documents = teaching.named_files(folder), teaching.named_files(texts)
    found = {match[1] for name in probes if (match := re.fullmatch("probes_(.+)_(?:un)?changed", name))}
    if not found:
        raise InputError(f"{folder} has no periods. Name their facts like probes_0910_changed.jsonl.")
    course = []
    # By number where the names hold one, so that period 10 follows period 9.
    for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)):
        wanted = [(folder, probes, f"probes_{name}_{kind}") for kind in _KINDS] + [
            (texts, documents, f"text_{name}")
        ]
        for place, _, stem in (one for one in wanted if one[2] not in one[1]):
            raise InputError(
                f"{place} has no file {stem}, which the period {name} needs. Add it, with any ending."
            )
        files = {
            kind: read_facts(probes[f"probes_{name}_{kind}"], settings, warnings, strict=False)
            for kind in _KINDS
        }
        asked = {
            kind: random.Random(0).sample(file.facts, min(len(file.facts), settings.limit or len(file.facts)))
            for kind, file in files.items()
        }
        reader = Reader(
            documents[f"text_{name}"], ReadOptions(settings.columns, None, settings.encoding, strict=False)
        )
        reader.row_filter = _scrap if settings.clean else None
        skipped = [row for row in reader if not isinstance(row, Row)]
        warn_of_rows(skipped, "are not trained on", reader.name, warnings)
        if not (count := sum(isinstance(row, Row) for row in reader)):
            raise nothing_to_learn(reader.name, skipped[0])
        course.append(
            Period(
                name,
                reader,
                {
                    kind: Quiz(facts, learner.encoder, learner.max_length, schematic)
                    for kind, facts in asked.items()
                },
                {"documents": count} | {kind: len(facts) for kind, facts in asked.items()},
                {f"text of {name}": reader.digest()}
                | {f"{kind} facts of {name}": files[kind].digest for kind in _KINDS},
            )
        )
    return course


def _scrap(row: Row) -> str | None:
    text = plain_text(row.content, None, "\n")
    if len(text) < _SHORTEST_PASSAGE or len(re.findall("[A-Za-z]", text)) < _LEAST_LETTERS * len(text):
        return "it is under 50 characters or under 30% ASCII letters; clean = false in --config keeps it"
    return None
