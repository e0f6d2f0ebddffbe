"""`keeptune facts run`: the protocol of LAMA-CKL, with its controls."""

import os
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.facts import Fact
from keeptune.inputs.reader import Reader, Source
from keeptune.jobs.facts.evaluation import FactEval, best, estimate, guesses, peak, top
from keeptune.jobs.facts.inputs import BaseLM, files_by_stem, read_facts, with_preset
from keeptune.jobs.facts.records import (
    NOT_TO_FORGET,
    STALE,
    TO_LEARN,
    WITHHELD,
    ArmCurve,
    FactArm,
    FactsFolder,
    FactsResult,
    Reading,
    Trial,
)
from keeptune.jobs.facts.report import render_facts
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
from keeptune.runs.records import StepLog
from keeptune.setup.run import guarded, run_once
from keeptune.setup.settings import Config, build
from keeptune.train.method import Method, Stage

_OFFICIAL = "lama_ckl_"
_WITHHELD_SHARE = 5  # one fact to learn in this many, where there are no others


class RunSettings(TrainingSettings):
    epochs: int = Field(8, ge=1)
    choose_by: Literal["accuracy", "gain"] = "accuracy"


@dataclass(frozen=True)
class Sets:
    facts: dict[str, list[Fact]]
    everything_to_learn: list[Fact]  # before any were withheld or left out
    digests: dict[str, str]


def run(
    model: ModelLike,
    sets: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    method: str | Sequence[str] | None = None,
    scorer: str | os.PathLike[str] | None = None,
    withheld: Source | None = None,
    lr: float | Sequence[float] | None = None,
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
) -> FactsResult:
    """Train each method on the documents of the facts to learn, and test every set after each epoch.

    The validation facts choose among learning rates. Called again on `out`, it resumes or adds methods.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = build(RunSettings, config, with_preset(arguments, config, PUBLISHED | {"epochs": 30}))
        folder, warnings = FactsFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        test, validation = _open_sets(sets, withheld, settings, warnings), None
        if len(settings.lr) > 1:
            if not (held := Path(sets).expanduser() / "validation").is_dir():
                raise InputError(f"Several learning rates need validation facts in {held}. Give one --lr.")
            validation = _open_sets(held, None, settings, warnings)
        elif "choose_by" in settings.model_fields_set:
            warnings.add(
                "choose_by has no effect with one learning rate. Repeat --lr to choose among several."
            )
        source = ModelSource(model, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit)
        lm = BaseLM(source, settings)
        arms = plan_arms(settings, config, lm, warnings)
        with lm.open_run(folder, "facts run", test.digests, [sets, withheld, scorer], ARM_SETTINGS) as paths:
            done = {arm.method: arm for arm in folder.read(FactsResult).arms} if folder.finished else {}
            for arm in arms:
                done[arm.name] = _run_arm(arm, test, validation, lm, settings, folder)
                result = FactsResult(
                    model=source.address,
                    sets=os.fspath(sets),
                    sizes={name: len(facts) for name, facts in test.facts.items()},
                    guess=estimate(guesses(test.everything_to_learn)),
                    settings=settings.reported(),
                    arms=list(done.values()),
                    warnings=warnings,
                )
                result = paths.out_of(result)
                folder.store(result, render_facts(result))
            return result


def _run_arm(
    arm: ArmPlan, test: Sets, validation: Sets | None, lm: BaseLM, settings: RunSettings, folder: FactsFolder
) -> FactArm:
    def trained(lr: float, sets: Sets) -> ArmCurve:
        path = folder.arms / f"{arm.key(lr, sets.digests)}.json"
        checkpoint = path.with_suffix(".safetensors")

        def train() -> ArmCurve:
            what = "facts to learn" if sets is test else "validation facts"
            progress.note(f"Training {arm.name} at learning rate {lr:g} on the {what}.")
            trainer, facts = ArmTrainer(arm, lr, lm, settings, checkpoint), sets.facts[TO_LEARN]
            evals = {name: FactEval(one, lm.encoder, lm.max_length) for name, one in sets.facts.items()}
            epochs = _EpochEval(evals, trainer.objective, settings.epochs)
            epochs.evaluate(trainer.base, 0)
            documents = Reader([{"text": fact.document} for fact in facts])
            controls = [*sets.facts[WITHHELD], *sets.facts[NOT_TO_FORGET]]
            seconds = trainer.train(documents, settings.epochs, checkpoint, facts, controls, [epochs])
            epochs.evaluate(trainer.model, settings.epochs)  # after the methods' `end_stage`
            return ArmCurve(seconds=seconds, curve=epochs.curve())

        return run_once(path, ArmCurve, train, [checkpoint])

    curves = {lr: trained(lr, validation).curve for lr in arm.learning_rates} if validation else {}
    trials = [Trial(lr=lr, top=top(curve), best=best(curve)) for lr, curve in curves.items()]
    by_gain = settings.choose_by == "gain"
    chosen = max(
        trials, key=lambda one: one.best.gain.value if by_gain else one.top.accuracy.value, default=None
    )
    lr = chosen.lr if chosen else arm.learning_rates[0]
    outcome = trained(lr, test)
    return FactArm(
        method=arm.name,
        lr=lr,
        lora=arm.lora,
        seconds=outcome.seconds,
        curve=outcome.curve,
        top=top(outcome.curve),
        validated=peak(outcome.curve, chosen.best.epoch) if chosen else None,
        trials=trials,
    )


class _EpochEval(Method):
    """Tests every set between epochs. As a method, its results are in the checkpoint."""

    name = "exam"  # a key in checkpoints

    def __init__(self, evals: Mapping[str, FactEval], objective: TokenObjective, epochs: int) -> None:
        super().__init__()
        self._evals, self._objective, self._epochs = evals, objective, epochs
        self._accuracies: dict[str, Tensor] = {}  # by "epoch/set"

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._steps_per_epoch = stage.steps // self._epochs
        return model

    def evaluate(self, model: nn.Module, epoch: int) -> None:
        for name, one in self._evals.items():
            accuracies = one.accuracies(model, self._objective)
            self._accuracies[f"{epoch}/{name}"] = torch.tensor(accuracies, dtype=torch.float64)

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        epoch, rest = divmod(log.step, self._steps_per_epoch)
        if not rest and epoch < self._epochs:
            self.evaluate(model, epoch)
        return False

    def curve(self) -> list[Reading]:
        def accuracy(epoch: int) -> dict[str, list[float]]:
            return {name: self._accuracies[f"{epoch}/{name}"].tolist() for name in self._evals}

        return [Reading(epoch=epoch, accuracy=accuracy(epoch)) for epoch in range(self._epochs + 1)]

    def state(self) -> dict[str, Tensor]:
        return self._accuracies

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._accuracies = state


def _open_sets(
    folder: str | os.PathLike[str],
    withheld: Source | None,
    settings: TrainingSettings,
    warnings: progress.Warnings,
) -> Sets:
    """Those that `facts build` wrote, or the official ones."""
    paths = {name.removeprefix(_OFFICIAL): path for name, path in files_by_stem(folder).items()}
    for name in (name for name in (TO_LEARN, NOT_TO_FORGET) if name not in paths):
        raise InputError(f"{folder} has no file {name}.jsonl. Make the sets with `keeptune facts build`.")
    sources = {TO_LEARN: paths[TO_LEARN], NOT_TO_FORGET: paths[NOT_TO_FORGET]}
    others = paths.get(WITHHELD) if withheld is None else withheld
    files = {
        name: read_facts(source, settings, warnings, stated=name == TO_LEARN)
        for name, source in (sources | ({} if others is None else {WITHHELD: others})).items()
    }
    draws = random.Random(0)
    shuffled = {name: draws.sample(file.facts, len(file.facts)) for name, file in files.items()}
    learn, keep, pool = shuffled[TO_LEARN], shuffled[NOT_TO_FORGET], shuffled.get(WITHHELD, [])
    if others is None:
        learn, pool = _withhold(learn)
        warnings.add(
            f"{folder} has no withheld facts, so {len(pool):,} of those to learn are withheld. "
            "To train on all, give similar facts with --withheld FILE."
        )
    learn = learn[: settings.limit]
    facts = {TO_LEARN: learn, WITHHELD: _matching(learn, pool), NOT_TO_FORGET: keep[: settings.limit]}
    if not (learn and facts[WITHHELD]):
        raise InputError(
            f"{folder} leaves no withheld facts of the same relations as those to learn, with other subjects "
            "and documents. Give some with --withheld FILE."
        )
    if unmatched := sum(fact.relation not in {one.relation for one in facts[WITHHELD]} for fact in learn):
        warnings.add(f"{unmatched:,} facts to learn have no withheld fact of their relation as a control.")
    if stale := [replace(fact, answer=fact.replaces, aliases=()) for fact in learn if fact.replaces]:
        facts[STALE] = stale
    return Sets(facts, files[TO_LEARN].facts, {name: file.digest for name, file in files.items()})


def _withhold(facts: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
    ordered = sorted(facts, key=lambda fact: fact.relation)
    documents = {fact.document for fact in ordered[1::_WITHHELD_SHARE]}
    kept = [fact for fact in facts if fact.document not in documents]
    return kept, [fact for fact in facts if fact.document in documents]


def _matching(learn: Sequence[Fact], pool: Sequence[Fact]) -> list[Fact]:
    """For each relation, up to as many facts as there are to learn, none of which training could reveal."""
    room = Counter(fact.relation for fact in learn)
    taken = {mark for fact in learn for mark in (fact.topic, fact.document)}

    def revealed(fact: Fact) -> bool:
        """One sentence is often the evidence for several facts, each time with small changes."""
        naming = (one.document for one in learn if fact.subject and fact.subject in one.document)
        return any(map(fact.span_in, naming))

    matching = []
    for fact in pool:
        if room[fact.relation] and taken.isdisjoint((fact.topic, fact.document)) and not revealed(fact):
            room[fact.relation] -= 1
            matching.append(fact)
    return matching
