"""`keeptune examples prune`: the data less its least forgotten rows."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.examples.findings import class_sizes
from keeptune.jobs.examples.opening import reopen
from keeptune.jobs.examples.records import PruneResult, Retraining
from keeptune.jobs.examples.subject import Subject
from keeptune.jobs.examples.writing import write_subset
from keeptune.reporting import formats
from keeptune.setup.run import guarded


def prune(
    ranking: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    remove: str | float | None = None,
    verify: bool = False,
    seeds: int | None = None,
    data: Any = None,
    eval: Any = None,
) -> PruneResult:
    """Write the smaller data set to `out`, in the form that it came in.

    `remove` is a share such as "30%"; by default the unforgettable rows go. With `verify`, models are trained
    on what is left, on as many random rows, and on all.
    """
    with guarded(), processes.together():
        share, target, warnings = _share(remove), Path(out).expanduser(), progress.Warnings()
        if (seeds is not None or eval is not None) and not verify:
            raise InputError("--seeds and --eval are for --verify. Add it, or leave them out.")
        if seeds is not None and seeds < 1:
            raise InputError(f"--seeds cannot be {seeds}. Give 1 or more.")
        # A path through a missing folder and back out of it exists only once that folder is made.
        if os.path.lexists(target) or target.resolve().exists():
            raise InputError(f"{target} exists, and nothing is ever written over. Choose a new --out.")
        subject, source, scores = reopen(ranking, data, eval, warnings, tested=verify)
        if verify and not subject.tests:
            raise InputError(f"--verify needs test rows, and {subject.name} has none. Give --eval FILE.")
        count = int(scores["unforgettable"].sum()) if share is None else round(share * len(subject))
        kept = choose(subject, scores["forgetting_score"] + 0.5 * ~scores["unforgettable"], count)
        if share is None:  # no other row goes in the place of one that its class needs
            kept = np.union1d(kept, np.flatnonzero(~scores["unforgettable"]))
        gone = np.setdiff1d(np.arange(len(subject)), kept)
        if len(gone) < count:
            warnings.add(
                f"{count - len(gone):,} of the rows to remove will stay, so that every class keeps enough."
            )
        write_subset(subject, source, kept, target)
        subsets: dict[Any, np.ndarray] = {
            "all": np.arange(len(subject)),
            "pruned": kept,
            "random": choose(subject, np.zeros(len(subject)), len(gone), seed=1),
        }
        return PruneResult(
            kind=subject.kind,
            out=os.fspath(out),
            rows=len(subject),
            removed=len(gone),
            forgettable_removed=int((~scores["unforgettable"][gone]).sum()),
            kept=class_sizes(subject, kept),
            verification={
                name: retrain(subject, rows, seeds or 1, name) for name, rows in subsets.items() if verify
            },
            warnings=warnings,
        )


def choose(subject: Subject, scores: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """The rows left when the `count` lowest go, with ties in a seeded order.

    A class keeps at least half of what it would under even removal, and never less than one row.
    """
    order = np.lexsort((np.random.default_rng(seed).random(len(scores)), scores))
    classes = subject.targets.numpy()[order] if subject.classes else np.zeros(len(order), int)
    spare = np.ones(len(order), bool)
    for label in np.unique(classes):
        places = np.flatnonzero(classes == label)
        spare[places[-max(1, math.ceil(len(places) * (1 - count / len(order)) / 2)) :]] = False
    return np.setdiff1d(order, order[spare][:count])


def retrain(subject: Subject, rows: np.ndarray, seeds: int, name: str) -> Retraining:
    """With other seeds than the ranking's, for as many epochs."""
    tests = []
    for seed in range(-1, -1 - seeds, -1):
        progress.note(f"Training on the {formats.count(len(rows), 'row')} of the set “{name}”.")
        tests.append(subject.train(subject.start(seed), rows, seed).test)
    return Retraining.model_validate({"rows": len(rows), "tests": tests})


def _share(value: str | float | None) -> float | None:
    if value is None:
        return None
    try:
        share = (
            float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
            if isinstance(value, str)
            else value
        )
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise InputError(f"--remove cannot be {value}. Give a share under 100%, such as 30%.")
    return share
