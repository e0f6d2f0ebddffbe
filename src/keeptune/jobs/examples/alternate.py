"""`keeptune examples alternate`: train on two halves of one data set in turn, and watch both."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.examples.opening import reopen
from keeptune.jobs.examples.records import AlternateResult, Alternation, ExamplesFolder
from keeptune.jobs.examples.report import render_alternation
from keeptune.jobs.examples.subject import Subject
from keeptune.runs.records import Manifest, StepLog
from keeptune.setup.run import guarded, versions
from keeptune.train.method import Method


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
        settings, folder, warnings = (
            {"size": size, "epochs": epochs, "turns": turns},
            ExamplesFolder(out),
            progress.Warnings(),
        )
        for name in (name for name, value in settings.items() if value < (1 if name == "epochs" else 2)):
            raise InputError(f"--{name} cannot be {settings[name]}. Give a larger number.")
        folder.require_ours_or_empty()
        subject, _, scores = reopen(ranking, data, None, warnings)
        if not subject.classes:
            raise InputError("The halves are compared by accuracy, so this needs labelled rows.")
        order = np.random.default_rng(0).permutation(len(subject))
        steady, forgotten = (
            order[scores["unforgettable"][order]],
            order[scores["forgetting_events"][order] > 0],
        )
        rows = min(size, len(steady), len(forgotten))
        found = f"the model forgot {len(forgotten):,} of the rows and never forgot {len(steady):,}"
        if rows < 2:
            raise InputError(
                f"In {ranking}, {found}, which makes no two halves. Rank with more --epochs or --seeds."
            )
        if rows < size:
            warnings.add(f"{found.capitalize()}, so each half has {rows:,}.")
        inputs = {
            "data": subject.digest,
            "ranking": str(int(scores["forgetting_score"] @ np.arange(len(subject)))),
        }
        manifest = Manifest(
            command="examples alternate",
            requested=settings,
            settings=settings,
            inputs=inputs,
            versions=versions(),
        )
        with folder.claimed(manifest):
            if not folder.finished:
                halves: dict[Any, dict[str, np.ndarray]] = {
                    "random": {"first half": order[:rows], "second half": order[rows : 2 * rows]},
                    "by forgetting": {"never forgotten": steady[:rows], "forgotten": forgotten[:rows]},
                }
                result = AlternateResult(
                    data=subject.name,
                    model=subject.model_name,
                    epochs=epochs,
                    settings=settings,
                    experiments={name: _in_turn(subject, two, epochs, turns) for name, two in halves.items()},
                    warnings=warnings,
                )
                folder.store(result, render_alternation(result))
            return folder.read(AlternateResult)


def _in_turn(subject: Subject, halves: dict[str, np.ndarray], epochs: int, turns: int) -> Alternation:
    model, (first, second) = subject.start(0), halves.items()
    accuracy: list[tuple[float, float]] = []

    def read() -> None:
        accuracy.append((subject.measure(model, first[1], 0), subject.measure(model, second[1], 0)))

    def watch(steps: int) -> Sequence[Method]:
        return [_Every(steps, read)]

    read()
    for turn in range(turns):
        name, rows = second if turn % 2 else first
        progress.note(f"Turn {turn + 1} of {turns}: {name}.")
        subject.train(model, rows, 0, watch, epochs=epochs, turn=turn)
    return Alternation(halves=(first[0], second[0]), rows=len(first[1]), accuracy=accuracy)


class _Every(Method):
    name = "every"

    def __init__(self, steps: int, call: Callable[[], None]) -> None:
        super().__init__()
        self._steps, self._call = steps, call

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step % self._steps == 0:
            self._call()
        return False
