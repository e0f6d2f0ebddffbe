"""`keeptune facts run`: the protocol of LAMA-CKL, with its controls."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Source
from keeptune.jobs.facts import knowledge, teaching
from keeptune.jobs.facts.opening import Learner, settings_of
from keeptune.jobs.facts.records import (
    NOT_TO_FORGET,
    TO_LEARN,
    WITHHELD,
    FactArm,
    FactsFolder,
    FactsResult,
    Reading,
    Taught,
    Trial,
)
from keeptune.jobs.facts.report import render_facts
from keeptune.jobs.facts.sets import Sets, open_sets
from keeptune.jobs.facts.teaching import Arm, Pupil, TeachingSettings
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelLike
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.folder import read_record
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import StepLog
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config
from keeptune.train.method import Method


class RunSettings(TeachingSettings):
    epochs: int = Field(8, ge=1)
    choose_by: Literal["accuracy", "gain"] = "accuracy"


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
    """Train each method on the documents of the facts to learn, and ask every set after each epoch.

    Of several rates, the validation facts choose one. Called again on `out`, it resumes or adds methods.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = settings_of(RunSettings, config, arguments, teaching.PUBLISHED | {"epochs": 30})
        folder, warnings = FactsFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        test, validation = open_sets(sets, withheld, settings, warnings), None
        if len(settings.lr) > 1:
            if not (held := Path(sets).expanduser() / "validation").is_dir():
                raise InputError(f"Choosing among rates needs validation facts in {held}. Give one --lr.")
            validation = open_sets(held, None, settings, warnings)
        elif "choose_by" in settings.model_fields_set:
            warnings.add("choose_by has no effect with one rate. Repeat --lr to choose among several.")
        learner = teaching.open_taught(model, tokenizer, settings)
        arms = teaching.plan_arms(settings, config, learner, warnings)
        paths = Paths([*learner.source.names, sets, withheld, scorer, *named_in(settings.model_dump())])
        manifest = learner.manifest("facts run", test.digests, teaching.OF_THE_ARMS)
        with folder.claimed(paths.manifest_for(folder, manifest)):
            done = {arm.method: arm for arm in folder.read(FactsResult).arms} if folder.finished else {}
            for arm in arms:
                done[arm.name] = _arm(arm, test, validation, learner, settings, folder)
                result = FactsResult(
                    model=learner.source.address,
                    sets=os.fspath(sets),
                    sizes={name: len(facts) for name, facts in test.facts.items()},
                    guess=knowledge.estimate(knowledge.guesses(test.everything_to_learn)),
                    settings=settings.model_dump(
                        mode="json", include={"epochs", "batch_size", "seed", "four_bit"}
                    ),
                    arms=list(done.values()),
                    warnings=warnings,
                )
                result = paths.out_of(result)
                folder.store(result, render_facts(result))
            return result


def _arm(
    arm: Arm,
    test: Sets,
    validation: Sets | None,
    learner: Learner,
    settings: RunSettings,
    folder: FactsFolder,
) -> FactArm:
    taught = partial(_taught, arm, learner=learner, settings=settings, folder=folder)
    rates, trials = teaching.rates_of(arm, settings, learner), []
    for lr in rates if validation else ():
        assert validation
        curve = taught(lr, validation, "the validation facts").curve
        trials.append(Trial(lr=lr, top=knowledge.top(curve), best=knowledge.best(curve)))
    by_gain = settings.choose_by == "gain"
    chosen = max(
        trials, key=lambda one: one.best.gain.value if by_gain else one.top.accuracy.value, default=None
    )
    lr = chosen.lr if chosen else rates[0]
    outcome = taught(lr, test, "the facts to learn")
    return FactArm(
        method=arm.name,
        lr=lr,
        lora=arm.lora,
        seconds=outcome.seconds,
        curve=outcome.curve,
        top=knowledge.top(outcome.curve),
        validated=knowledge.peak(outcome.curve, chosen.best.epoch) if chosen else None,
        trials=trials,
    )


def _taught(
    arm: Arm,
    lr: float,
    sets: Sets,
    what: str,
    *,
    learner: Learner,
    settings: RunSettings,
    folder: FactsFolder,
) -> Taught:
    stored = folder.arms / f"{arm.key(lr, sets.digests)}.json"
    if not stored.exists():
        progress.note(f"Training {arm.name} at rate {lr:g} on {what}.")
        pupil, facts = Pupil(arm, lr, learner, settings), sets.facts[TO_LEARN]
        quizzes = {
            name: knowledge.Quiz(one, learner.encoder, learner.max_length) for name, one in sets.facts.items()
        }
        exam = _Exam(quizzes, pupil.objective, settings.epochs)
        exam.read(pupil.base, 0)
        documents, checkpoint = (
            teaching.as_documents([one.document for one in facts]),
            stored.with_suffix(".safetensors"),
        )
        unread = [*sets.facts[WITHHELD], *sets.facts[NOT_TO_FORGET]]
        seconds = pupil.teach(documents, settings.epochs, checkpoint, facts, exam.every, unread)
        exam.read(pupil.model, settings.epochs)  # after whatever a method does once training is over
        write_text(stored, Taught(seconds=seconds, curve=exam.curve()).model_dump_json())
        remove(checkpoint)
    return read_record(stored, Taught)


class _Exam(Method):
    name = "exam"

    def __init__(self, quizzes: Mapping[str, knowledge.Quiz], objective: TokenObjective, epochs: int) -> None:
        super().__init__()
        self._quizzes, self._objective, self._epochs = quizzes, objective, epochs
        self._accuracies: dict[str, Tensor] = {}  # by "epoch/set"

    def every(self, steps: int) -> "_Exam":
        self._steps = steps
        return self

    def read(self, model: nn.Module, epoch: int) -> None:
        for name, quiz in self._quizzes.items():
            accuracies = quiz.accuracies(model, self._objective)
            self._accuracies[f"{epoch}/{name}"] = torch.tensor(accuracies, dtype=torch.float64)

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        epoch, rest = divmod(log.step, self._steps)
        if not rest and epoch < self._epochs:
            self.read(model, epoch)
        return False

    def curve(self) -> list[Reading]:
        return [
            Reading(
                epoch=epoch,
                accuracy={name: self._accuracies[f"{epoch}/{name}"].tolist() for name in self._quizzes},
            )
            for epoch in range(self._epochs + 1)
        ]

    def state(self) -> dict[str, Tensor]:
        return self._accuracies

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._accuracies = state
