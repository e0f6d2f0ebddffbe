"""Whether `tune` finds wrong answers: a tenth of a job's answers are swapped for other rows' answers.

    python benchmarks/rows.py DATA_FOLDER [--only TEXT]

The score was designed on the first rows of each training file. These cases take its last rows, with other
swaps. A second run, where there is one, leaves out the rows that the first one flagged.
Both are scored on the test file.
"""

import csv
import json
import random
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from chat_jobs import job_rows
from chat_judge import Judge
from common import INSTRUCT, Results, markdown, parser, scratch

import keeptune
from keeptune.jobs.facts.evaluation import auroc
from keeptune.jobs.tune import run as tune_job
from keeptune.methods.row_losses import RowLosses
from keeptune.train.gradients import Gradients

SWAPPED = 0.1
_EVERY_ROW = 10**6
_KEYS = "job", "rows", "method", "epochs", "retrain"
CASES = [
    dict(zip(_KEYS, values, strict=True))
    for values in [
        # A few minutes each.
        ("banking77", 240, "plain", 2, True),
        ("snips-json", 100, "plain", 2, False),
        # With the default method and length.
        ("banking77", 480, "anchor", None, True),
        ("snips-json", 400, "anchor", None, True),
        # Each row is seen once.
        ("banking77", 1200, "anchor", 1, True),
        ("snips-json", 1200, "anchor", 1, True),
    ]
]
HEADINGS = [
    "Job",
    "Method, epochs",
    "AUROC",
    "Last loss alone",
    "Swaps flagged",
    "Other rows flagged",
    "Time added",
    "Task: all rows → less the flagged",
]


def swapped_rows(data: Path, job: str, count: int, part: str) -> tuple[list[dict], set[int]]:
    """The rows, and the lines of those that got another row's answer. `part` is "design" or "measure"."""
    rows = job_rows(data, job, "test", _EVERY_ROW)[0]
    rows = rows[:count] if part == "design" else rows[-count:]
    draws = random.Random(f"{job} {part}")
    lines, noisy = set(draws.sample(range(1, len(rows) + 1), round(SWAPPED * len(rows)))), []
    for line, row in enumerate(rows, 1):
        others = (
            [one["completion"] for one in rows if one["completion"] != row["completion"]]
            if line in lines
            else []
        )
        noisy.append(row | {"completion": draws.choice(others)} if others else row)
    return noisy, lines


def tuned(rows: list[dict], out: Path, method: str, epochs: int | None) -> tuple[keeptune.Result, float]:
    """The run, and the processor time of ranking its rows over that of the rest."""
    spent = 0.0

    def timed(function):
        def wrapped(*arguments):
            nonlocal spent
            started = time.process_time()
            found = function(*arguments)
            spent += time.process_time() - started
            return found

        return wrapped

    with ExitStack() as stack:
        for owner, name in (tune_job, "rank_rows"), (Gradients, "_read"), (RowLosses, "observe"):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        started = time.process_time()
        result = keeptune.tune(INSTRUCT, rows, out, method=method, epochs=epochs, lora=0, probe_tokens=0)
    return result, spent / (time.process_time() - started - spent)


def run(data: Path, job: str, rows: int, method: str, epochs: int | None, retrain: bool) -> dict:
    folder, started = scratch("rows", job, rows, method, epochs), time.process_time()
    noisy, swapped = swapped_rows(data, job, rows, "measure")
    timing = folder / "added.txt"  # a finished run returns at once, and its timing must outlive it
    result, added = tuned(noisy, folder / "all", method, epochs)
    if not timing.exists():
        timing.write_text(str(added))
    with (folder / "all" / "rows.csv").open(encoding="utf-8", newline="") as file:
        ranked = list(csv.DictReader(file))
    wrong = [int(row["line"]) in swapped for row in ranked]
    flagged = {int(row["line"]) for row in ranked if row["reason"]}
    figures = {
        "epochs_run": round(result.training.epochs, 2),
        "auroc": round(auroc([float(row["suspicion"]) for row in ranked], wrong), 4),
        "auroc_of_last_loss": round(auroc([float(row["loss"]) for row in ranked], wrong), 4),
        "swapped": len(swapped),
        "flagged": len(flagged),
        "found": len(flagged & swapped),
        "time_added": round(float(timing.read_text()), 5),
    }
    print(json.dumps(figures), flush=True)
    if retrain:
        tuned(
            [row for line, row in enumerate(noisy, 1) if line not in flagged], folder / "rest", method, epochs
        )
        test = job_rows(data, job, "test", _EVERY_ROW)[1]
        figures |= {
            name: round(Judge(folder / name / "model").task(job, test), 4) for name in ("all", "rest")
        }
    shutil.rmtree(folder)
    return figures | {"cpu_seconds": round(time.process_time() - started)}


def table_row(found: dict) -> list[str]:
    return [
        f"{found['job']}, {found['rows']:,} rows",
        f"`{found['method']}`, {found['epochs_run']:g}",
        f"{found['auroc']:.3f}",
        f"{found['auroc_of_last_loss']:.3f}",
        f"{found['found']} of {found['swapped']}",
        str(found["flagged"] - found["found"]),
        f"{found['time_added']:.2%}",
        f"{found['all']:.1%} → {found['rest']:.1%}" if found["retrain"] else "",
    ]


if __name__ == "__main__":
    results = Results("rows")
    results.complete(CASES, parser(__doc__).parse_args(), run)
    print(markdown(HEADINGS, map(table_row, results)))
