"""Heat maps, as the contents of tables. A row is a task, and a column has the number of a task or stage."""

import math
from dataclasses import dataclass

from keeptune.jobs.tasks.records import Matrix, Sequence, SequencesResult, TasksResult
from keeptune.jobs.tasks.report.figures import METRICS, points


@dataclass(frozen=True)
class Patch:
    text: str
    shade: float  # from 0 to 1
    own: bool = False  # a task just after its own stage


@dataclass(frozen=True)
class HeatMap:
    title: str
    caption: str
    across: str  # what the columns are
    columns: list[int]
    rows: list[tuple[int, str, list[Patch | None]]]


def palest(result: SequencesResult) -> float:
    """The score that has no shade. All maps share it, so that methods can be compared by eye."""
    scores = (one for run in result.runs for stage in (*run.accuracy, *run.macro_f1) for one in stage)
    return min(0.9, math.floor(10 * min(one for one in scores if one is not None)) / 10)


def of_run(run: Sequence, floor: float) -> list[HeatMap]:
    scores = [_scores(title, run.tasks, getattr(run, metric), floor) for metric, title in METRICS.items()]
    drawn = _draws_on(run.tasks, run.draws_on, run.reliance)
    return [*scores, drawn] if drawn else scores


def of_model(result: TasksResult) -> HeatMap | None:
    names = [task.name for task in result.tasks]
    shares = [[task.draws_on.get(name) for name in names] for task in result.tasks]
    return _draws_on(names, shares, result.reliance)


def _scores(title: str, names: list[str], scores: Matrix, floor: float) -> HeatMap:
    def patch(stage: int, task: int) -> Patch | None:
        score = scores[stage][task]
        if score is None:
            return None
        return Patch(points(score), (score - floor) / (1 - floor), stage == task and len(stages) > 1)

    # Joint training is scored after the last stage only.
    stages = [stage for stage, row in enumerate(scores) if any(one is not None for one in row)]
    rows = [(task + 1, name, [patch(stage, task) for stage in stages]) for task, name in enumerate(names)]
    return HeatMap(title, "", "after stage", [stage + 1 for stage in stages], rows)


def _draws_on(names: list[str], shares: Matrix, reliance: str) -> HeatMap | None:
    if not reliance or all(one is None for row in shares for one in row):
        return None
    rows = [
        (task + 1, name, [None if one is None else Patch(f"{one:.2f}", one) for one in row[:-1]])
        for task, (name, row) in enumerate(zip(names, shares, strict=True))
    ]
    return HeatMap("Draws on", reliance, "on earlier task", list(range(1, len(names))), rows)
