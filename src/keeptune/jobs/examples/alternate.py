"""`keeptune examples alternate`: train on two halves of one data set in turn, and watch both."""

import os
from typing import Any

import numpy as np
from torch import nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.examples.experiment import Experiment
from keeptune.jobs.examples.rank import reopen_ranking
from keeptune.jobs.examples.records import AlternateResult, Alternation, ExamplesFolder
from keeptune.jobs.examples.report import render_alternation
from keeptune.runs.paths import Paths
from keeptune.runs.records import StepLog
from keeptune.setup.run import guarded, open_run
from keeptune.train.method import Method, Stage


def alternate(
    ranking: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int = 5000,
    epochs: int = 20,
    turns: int = 4,
    data: Any = None,
) -> AlternateResult:
    """Once with random halves of `size` rows, and once with never-forgotten rows against forgotten ones."""
    with guarded(), processes.together():
        settings = {"size": size, "epochs": epochs, "turns": turns}
        folder, warnings = ExamplesFolder(out), progress.Warnings()
        for name in (name for name, value in settings.items() if value < (1 if name == "epochs" else 2)):
            raise InputError(f"--{name} cannot be {settings[name]}. Give a larger number.")
        folder.require_ours_or_empty()
        experiment, _, scores = reopen_ranking(ranking, data, None, warnings)
        if not experiment.classes:
            raise InputError("The halves are compared by accuracy, so this needs labelled rows.")
        order = np.random.default_rng(0).permutation(len(experiment))
        steady = order[scores["unforgettable"][order]]
        forgotten = order[scores["forgetting_events"][order] > 0]
        rows = min(size, len(steady), len(forgotten))
        found = f"the model forgot {len(forgotten):,} of the rows and never forgot {len(steady):,}"
        if rows < 2:
            raise InputError(
                f"In {ranking}, {found}, which makes no two halves. Rank with more --epochs or --seeds."
            )
        if rows < size:
            warnings.add(f"{found.capitalize()}, so each half has {rows:,}.")
        checksum = int(scores["forgetting_score"] @ np.arange(len(experiment)))
        inputs = {"data": experiment.digest, "ranking": str(checksum)}
        paths = Paths([experiment.name, experiment.model_name])
        with open_run(folder, "examples alternate", settings, settings, inputs, paths):
            if not folder.finished:
                halves: dict[Any, dict[str, np.ndarray]] = {
                    "random": {"first half": order[:rows], "second half": order[rows : 2 * rows]},
                    "by forgetting": {"never forgotten": steady[:rows], "forgotten": forgotten[:rows]},
                }
                result = AlternateResult(
                    data=experiment.name,
                    model=experiment.model_name,
                    epochs=epochs,
                    settings=settings,
                    experiments={
                        name: _in_turn(experiment, two, epochs, turns) for name, two in halves.items()
                    },
                    warnings=warnings,
                )
                result = paths.out_of(result)
                folder.store(result, render_alternation(result))
            return folder.read(AlternateResult)


def _in_turn(experiment: Experiment, halves: dict[str, np.ndarray], epochs: int, turns: int) -> Alternation:
    model, (first, second) = experiment.seeded_model(0), halves.items()
    accuracy = _EpochAccuracy(experiment, first[1], second[1])
    accuracy.measure(model)
    for turn in range(turns):
        name, rows = second if turn % 2 else first
        progress.note(f"Turn {turn + 1} of {turns}: {name}.")
        experiment.train(model, rows, 0, [accuracy], epochs=epochs, turn=turn)
    return Alternation(halves=(first[0], second[0]), rows=len(first[1]), accuracy=accuracy.curve)


class _EpochAccuracy(Method):
    name = "accuracy"

    def __init__(self, experiment: Experiment, *halves: np.ndarray) -> None:
        super().__init__()
        self._experiment, self._halves = experiment, halves
        self.curve: list[tuple[float, float]] = []

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.steps_per_epoch
        self._steps_per_epoch = stage.steps_per_epoch
        return model

    def measure(self, model: nn.Module) -> None:
        first, second = (self._experiment.measure(model, rows, 0) for rows in self._halves)
        self.curve.append((first, second))

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step % self._steps_per_epoch == 0:
            self.measure(model)
        return False
