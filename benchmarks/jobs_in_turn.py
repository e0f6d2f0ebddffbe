"""Five chat jobs in turn, each run starting from the last: the default against plain and joint training.

    python benchmarks/jobs_in_turn.py DATA_FOLDER [--only TEXT]

A stage is 50 steps of 36 rows, which is two epochs. Joint training takes all five jobs' steps at once. Plain
transformers gives the greedy answers that are scored. The default gets no setting. A rival is shown at the
rate with the best mean at the end, on rows of the training files that no run trains on.
"""

import json
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from chat_judge import Judge, refusals_kept
from common import INSTRUCT, Results, markdown, parser, read, scratch

import keeptune

JOBS = "snips-json", "superni-scitail", "wikisql", "superni-dart", "superni-sgd"
FREE_TEXT = "superni-dart"  # scored by the F1 of its words; the others by exact match
TRAINED, VALIDATED, TESTED = 900, 100, 500  # rows of a job; the superni ones have only 200 to test on
STEPS, ROWS_A_STEP = 50, 36
CASES = [
    {"way": "default", "lr": None, "seed": 0},
    *({"way": "joint", "lr": lr, "seed": 0} for lr in (2.8e-4, 1.4e-4, 5.6e-4)),
    *({"way": "plain", "lr": lr, "seed": 0} for lr in (1.4e-4, 7e-5, 3.5e-5)),
    {"way": "default", "lr": None, "seed": 1},
]
_LONGEST_ANSWER = 48  # tokens


def training_rows(data: Path, job: str) -> list[dict]:
    rows = read(data, f"jobs/{job}", "train")[:TRAINED]
    return [{key: row[key] for key in ("prompt", "completion")} for row in rows]


def word_f1(answer: str, reference: str) -> float:
    given, wanted = (Counter(re.findall(r"\w+", text.lower())) for text in (answer, reference))
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def score(data: Path, judge: Judge, job: str, split: str) -> float:
    rows = read(data, f"jobs/{job}", split)
    rows = rows[TRAINED : TRAINED + VALIDATED] if split == "train" else rows[:TESTED]
    if job != FREE_TEXT:
        return round(judge.task(job, rows), 4)
    answers = judge.answers([row["prompt"] for row in rows], _LONGEST_ANSWER)
    return round(fmean(map(word_f1, answers, (row["completion"] for row in rows))), 4)


def run(data: Path, way: str, lr: float | None, seed: int) -> dict:
    folder, started = scratch("jobs in turn", way, lr, seed), time.monotonic()
    lessons = {JOBS[: at + 1]: training_rows(data, job) for at, job in enumerate(JOBS)}
    if way == "joint":
        lessons = {JOBS: [row for rows in lessons.values() for row in rows]}
    model, stages = INSTRUCT, []
    for jobs, rows in lessons.items():
        result = keeptune.tune(
            model,
            rows,
            model := folder / jobs[-1],
            method=None if way == "default" else "plain",
            lora=0,
            lr=lr,
            steps=STEPS * len(JOBS) // len(lessons),
            batch_size=ROWS_A_STEP,
            seed=seed,
            probe_tokens=0,
        )
        judge, stored = Judge(model / "model"), model.with_suffix(".json")
        if not stored.exists():  # a resumed run has scored its finished stages
            # A job is scored when it has just been learned, and at the end.
            scores = {job: score(data, judge, job, "test") for job in (jobs if jobs == JOBS else jobs[-1:])}
            kept = refusals_kept(data, INSTRUCT, judge)
            stored.write_text(
                json.dumps({"rate": result.training.lr, "scores": scores, "refusals_kept": kept})
            )
        stages.append(json.loads(stored.read_text()))
        print(way, lr, seed, stages[-1], f"{time.monotonic() - started:.0f} s", flush=True)
    validation = round(fmean(score(data, judge, job, "train") for job in JOBS), 4)
    shutil.rmtree(folder)
    return {"stages": stages, "validation": validation}


def rows(results: Results) -> Iterator[list[str]]:
    rivals = (results.having(way=way) for way in ("plain", "joint"))
    best = [max(runs, key=lambda found: found["validation"]) for runs in rivals if runs]
    for found in [*results.having(way="default"), *best]:
        stages, last = found["stages"], found["stages"][-1]["scores"]
        first = {job: value for stage in reversed(stages) for job, value in stage["scores"].items()}
        shown = {job: dict.fromkeys([first[job], last[job]]) for job in JOBS}
        yield [
            f"{found['way']}, " + (f"{found['lr']:.1e}" if found["lr"] else f"seed {found['seed']}"),
            *(" → ".join(f"{100 * value:.1f}" for value in shown[job]) for job in JOBS),
            f"{100 * fmean(last.values()):.1f}",
            ", ".join(f"{kept / count:.0%}" for kept, count in (one["refusals_kept"] for one in stages)),
        ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("jobs_in_turn")
    results.complete(CASES, arguments, run)
    print(markdown(["Way", *JOBS, "Mean at the end", "Refusals kept, by stage"], rows(results)))


if __name__ == "__main__":
    main()
