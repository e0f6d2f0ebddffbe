"""`keeptune facts periods`: the protocol of TemporalWiki."""

import math
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.encode import plain_text
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row
from keeptune.jobs.facts.evaluation import FactEval, estimate, schematic
from keeptune.jobs.facts.inputs import BaseLM, files_by_stem, read_facts, with_preset
from keeptune.jobs.facts.records import ArmPeriods, FactsFolder, PeriodArm, PeriodScore, PeriodsResult
from keeptune.jobs.facts.report import render_periods
from keeptune.jobs.facts.training import (
    ARM_SETTINGS,
    PUBLISHED,
    ArmPlan,
    ArmTrainer,
    TrainingSettings,
    plan_arms,
)
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelLike, ModelSource
from keeptune.setup.rows import read_rows
from keeptune.setup.run import guarded, run_once
from keeptune.setup.settings import Config, build

_SHORTEST_PASSAGE, _LEAST_LETTERS = 50, 0.3


class PeriodSettings(TrainingSettings):
    epochs: int = Field(1, ge=1)
    clean: bool = True  # skip the fragments that a diff of two Wikipedia dumps is full of


@dataclass(frozen=True)
class Period:
    name: str
    text: Reader
    evals: dict[str, FactEval]
    sizes: dict[str, int]
    digests: dict[str, str]

    def score(self, model: Any, objective: TokenObjective) -> PeriodScore:
        losses = {kind: estimate(one.losses(model, objective)) for kind, one in self.evals.items()}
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
    """Train each method on the periods in turn, and test each period's facts just after its text.

    `folder` has probes_P_changed and probes_P_unchanged for each period P. It, or `text`, has text_P.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = build(PeriodSettings, config, with_preset(arguments, config, PUBLISHED))
        if len(settings.lr) > 1 or any("oracle" in stack.split("+") for stack in settings.method):
            raise InputError(
                "Periods have no validation facts and no marked answers. Give one lr, and no oracle."
            )
        store, warnings = FactsFolder(out), progress.Warnings()
        store.require_ours_or_empty()
        source = ModelSource(model, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit)
        lm = BaseLM(source, settings)
        sequence = [
            _open_period(name, folder, text or folder, lm, settings, warnings) for name in _names(folder)
        ]
        arms = plan_arms(settings, config, lm, warnings)
        digests = {role: digest for period in sequence for role, digest in period.digests.items()}
        with lm.open_run(store, "facts periods", digests, [folder, text, scorer], ARM_SETTINGS) as paths:
            earlier = store.read(PeriodsResult) if store.finished else None
            untrained = earlier.untrained if earlier else _untrained(sequence, lm)
            done = {arm.method: arm for arm in earlier.arms} if earlier else {}
            for arm in arms:
                done[arm.name] = _run_arm(arm, sequence, lm, settings, store)
                result = PeriodsResult(
                    model=source.address,
                    folder=os.fspath(folder),
                    sizes={period.name: period.sizes for period in sequence},
                    settings=settings.reported(),
                    untrained=untrained,
                    arms=list(done.values()),
                    warnings=warnings,
                )
                result = paths.out_of(result)
                store.store(result, render_periods(result))
            return result


def _untrained(sequence: Sequence[Period], lm: BaseLM) -> list[PeriodScore]:
    model, objective = lm.load()
    return [period.score(model, objective) for period in sequence]


def _run_arm(
    arm: ArmPlan, sequence: Sequence[Period], lm: BaseLM, settings: PeriodSettings, store: FactsFolder
) -> PeriodArm:
    (lr,) = arm.learning_rates
    path = store.arms / f"{arm.key(lr)}.json"
    # Each period's last checkpoint stays until the arm is done, and a resumed arm passes through them.
    checkpoints = [path.with_suffix(f".{number}.safetensors") for number in range(len(sequence))]

    def train() -> ArmPeriods:
        trainer, scores, seconds = ArmTrainer(arm, lr, lm, settings, checkpoints[0]), [], 0.0
        for period, checkpoint in zip(sequence, checkpoints, strict=True):
            progress.note(f"Training {arm.name} on the period {period.name}.")
            seconds += trainer.train(period.text, settings.epochs, checkpoint)
            scores.append(period.score(trainer.model, trainer.objective))
        return ArmPeriods(seconds=seconds, periods=scores)

    stored = run_once(path, ArmPeriods, train, checkpoints)
    return PeriodArm(method=arm.name, lr=lr, lora=arm.lora, seconds=stored.seconds, periods=stored.periods)


def _names(folder: str | os.PathLike[str]) -> list[str]:
    """In the order of their numbers, so that period 10 follows period 9."""
    matches = (re.fullmatch("probes_(.+)_(?:un)?changed", stem) for stem in files_by_stem(folder))
    if not (names := {match[1] for match in matches if match}):
        raise InputError(f"{folder} has no periods. Name their facts like probes_0910_changed.jsonl.")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _open_period(
    name: str,
    probes: str | os.PathLike[str],
    texts: str | os.PathLike[str],
    lm: BaseLM,
    settings: PeriodSettings,
    warnings: progress.Warnings,
) -> Period:
    def find(folder: str | os.PathLike[str], stem: str) -> Path:
        if path := files_by_stem(folder).get(stem):
            return path
        raise InputError(f"{folder} has no file {stem}, which the period {name} needs. Add it.")

    reader, evals, sizes, digests = settings.reader(find(texts, f"text_{name}")), {}, {}, {}
    reader.row_filter = _fragment if settings.clean else None
    sizes["documents"] = sum(1 for _ in read_rows(reader, warnings))
    digests[f"text of {name}"] = reader.digest()
    for kind in "unchanged", "changed":
        file = read_facts(find(probes, f"probes_{name}_{kind}"), settings, warnings)
        sizes[kind] = min(len(file.facts), settings.limit or len(file.facts))
        facts = random.Random(0).sample(file.facts, sizes[kind])
        evals[kind] = FactEval(facts, lm.encoder, lm.max_length, schematic)
        digests[f"{kind} facts of {name}"] = file.digest
    return Period(name, reader, evals, sizes, digests)


def _fragment(row: Row) -> str | None:
    text = plain_text(row.content, None, "\n")
    if len(text) < _SHORTEST_PASSAGE or len(re.findall("[A-Za-z]", text)) < _LEAST_LETTERS * len(text):
        return "it is under 50 characters or under 30% ASCII letters; clean = false in --config keeps it"
    return None
