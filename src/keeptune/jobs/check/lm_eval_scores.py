"""Pairing two models' scores on lm-eval's documents."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from keeptune.measure.statistics import paired_accuracy
from keeptune.runs.records import TaskResult

_RIGHT_OR_WRONG = re.compile(r"(^|_)(acc|accuracy|em|exact|match|correct)(?![a-z])")


@dataclass(frozen=True)
class TaskScores:
    documents: int
    values: dict[str, dict[int, Any]]  # by metric, then by document
    totals: dict[str, float]


def pair_tasks(
    before: Mapping[str, TaskScores], after: Mapping[str, TaskScores], groups: Mapping[str, str]
) -> dict[str, TaskResult]:
    """A group comes before its tasks. It is pooled, since of many tasks judged apart some fall by chance."""
    results: dict[str, TaskResult] = {}
    for name, old in before.items():
        if (group := groups.get(name)) and group not in results:
            results[group] = _pooled(
                [(before[task], after[task]) for task in before if groups.get(task) == group]
            )
        new = after[name]
        metric, pairs = _marks(old, new)
        results[name] = TaskResult(
            documents=old.documents,
            group=group,
            metric=metric,
            accuracy=paired_accuracy(list(pairs.values())),
            lost=[document for document, pair in pairs.items() if pair == (True, False)],
            gained=[document for document, pair in pairs.items() if pair == (False, True)],
            metrics={
                key: (value, new.totals[key])
                for key, value in old.totals.items()
                if np.isfinite([value, new.totals.get(key, np.nan)]).all()  # JSON has no infinity
            },
        )
    return results


def _pooled(tasks: Sequence[tuple[TaskScores, TaskScores]]) -> TaskResult:
    marks = [_marks(old, new) for old, new in tasks]
    pairs = [pair for _, found in marks for pair in found.values()]
    return TaskResult(
        documents=len(pairs) or sum(old.documents for old, _ in tasks),
        metric=", ".join(dict.fromkeys(metric for metric, _ in marks if metric)) or None,
        accuracy=paired_accuracy(pairs),
    )


def _marks(before: TaskScores, after: TaskScores) -> tuple[str | None, dict[int, tuple[bool, bool]]]:
    """The task's first metric that is 0 or 1 on every document, and its marks."""
    for metric, old in before.values.items():
        new = after.values.get(metric, {})
        values = [*old.values(), *new.values()]
        binary = all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in values)
        # A graded score such as ROUGE is 0 throughout for a model that is weak enough.
        if binary and old.keys() == new.keys() and (len(set(values)) == 2 or _RIGHT_OR_WRONG.search(metric)):
            return metric, {document: (bool(old[document]), bool(new[document])) for document in old}
    return None, {}
