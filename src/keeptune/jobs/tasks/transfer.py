"""The figures of a sequence of tasks, from R[i][j]: the score on task j after stage i."""

from collections.abc import Sequence as Items
from statistics import fmean

import numpy as np
from scipy import stats

from keeptune.jobs.tasks.records import Figures, Matrix, Score, Sequence, Spread, Standing


def score_of(truth: Items[str], guesses: Items[str]) -> Score:
    """Macro-F1 is over the labels that occur in either."""
    right, said = np.asarray(truth), np.asarray(guesses)
    f1 = [
        2 * ((right == label) & (said == label)).sum() / ((right == label).sum() + (said == label).sum())
        for label in sorted({*truth, *guesses})
    ]
    return Score(rows=len(truth), accuracy=float((right == said).mean()), macro_f1=fmean(f1))


def figures(scores: Matrix, alone: Items[float] | None = None) -> dict[str, float | None]:
    """`alone` is each task's score when it is learned by itself."""
    table = np.array(scores, float)  # None becomes NaN
    own, final = table.diagonal(), table[-1]
    known, several = not np.isnan(own).any(), len(table) > 1
    return {
        "final": float(final.mean()),
        "learned": float(own.mean()) if known else None,
        "forgetting": float((np.nanmax(table[:-1, :-1], 0) - final[:-1]).mean())
        if known and several
        else None,
        "backward": float((final - own)[:-1].mean()) if known and several else None,
        "forward": float((own - alone)[1:].mean()) if known and several and alone else None,
    }


def standings(runs: Items[Sequence]) -> list[Standing]:
    def of(own: list[Sequence], score: str) -> Figures:
        each = [figures(getattr(run, score), _alone(run, runs, score)) for run in own]
        return Figures.model_validate({name: _spread([one[name] for one in each]) for name in each[0]})

    groups = {run.method: [one for one in runs if one.method == run.method] for run in runs}
    return [
        Standing(
            method=method,
            runs=len(own),
            accuracy=of(own, "accuracy"),
            macro_f1=of(own, "macro_f1"),
            seconds=fmean(run.seconds for run in own),
        )
        for method, own in groups.items()
    ]


def _alone(run: Sequence, runs: Items[Sequence], score: str) -> list[float] | None:
    """From the method "separate" on the same encoder, over all its orders and seeds."""
    twins = [one for one in runs if one.method.partition("@")[0] == "separate" and one.encoder == run.encoder]
    if not twins or run in twins or run.method == "lamol":  # its model is another one
        return None
    return [fmean(getattr(one, score)[-1][one.tasks.index(task)] for one in twins) for task in run.tasks]


def _spread(values: list[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    mean = fmean(known)
    if len(known) == 1:
        return Spread(value=mean)
    margin = float(stats.t.ppf(0.975, len(known) - 1) * stats.sem(known))
    return Spread(value=mean, interval=(mean - margin, mean + margin))
