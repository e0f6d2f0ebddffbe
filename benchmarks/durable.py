"""What a chat model still knows of a lesson after someone else has trained it on unrelated chat.

    python benchmarks/durable.py DATA_FOLDER [--only TEXT]

A lesson is 40 steps of 32 rows. The later training is the same for every way, and is read at the step by
which full tuning has lost half of its score. A way whose loss on the later chat is higher than full tuning's
by then trains on until it is not. `anchor` and `durable` get no setting. A rival gets the rate that keeps
most on the "train" split, among those that learn as much and end at as low a later loss as any.
"""

import random
import shutil
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean

from chat_jobs import JOBS, job_rows
from chat_judge import Judge, refusals_kept
from common import INSTRUCT, PRECISION, Results, markdown, parser, read, scratch
from later_chat import Trainee, dolly

import keeptune

LESSONS = "facts", "banking77"
FACTS, STEPS, ROWS_A_STEP = 128, 40, 32
LATER_ROWS, LATER_LR = 8, 3e-4
SCORED_AT = 5, 8, 11, 15, 20, 25, 30, 40, 50, 60, 80, 100, 120  # later steps
LONGEST, HELD_OUT = 600, 96  # characters in a row of the later chat, and such rows
# By name: what `tune` is given, and the rates to choose from.
WAYS = {
    "full": ({"method": "plain", "lora": 0}, [1.4e-4, 4e-4, 1e-3]),
    "anchor": ({"lora": 0}, []),
    "durable": ({"method": "durable", "lora": 0}, []),
    "ahead": ({"method": "durable", "lora": 0, "config": {"methods": {"durable": {"ahead": 1.0}}}}, []),
    "lora16": ({"method": "plain", "lora": 16}, [1e-3, 3e-3]),
    "relora": ({"method": "relora", "lora": 16}, [1e-3, 3e-3]),
}
SEEDS = 0, 1, 2
SAME_SCORE, SAME_LOSS = 0.03, 0.05  # the second in nats
INSPECTED = "update_norm", "effective_rank", "cka"


def lesson_rows(data: Path, lesson: str, split: str, seed: int) -> tuple[list[dict], list[dict]]:
    """Those to teach, and those to score. Facts are scored as taught, and each split and seed has its own."""
    if lesson in JOBS:
        return job_rows(data, lesson, split, 2 * STEPS)
    usable = {row["subject"]: row for row in read(data, "lama", "trex_pool")}
    pool = sorted(usable.items())[split == "test" :: 2]
    rows = [
        {
            "prompt": "Fill in the blank: " + row["template"].replace("[X]", subject).replace("[Y]", "_"),
            "completion": row["object"],
        }
        for subject, row in random.Random(seed).sample(pool, FACTS)
    ]
    return rows, rows


def run(data: Path, lesson: str, way: str, split: str, seed: int, lr: float | None) -> dict:
    folder, started = scratch("durable", lesson, way, split, seed, lr), time.process_time()
    taught, scored = lesson_rows(data, lesson, split, seed)
    options, _ = WAYS[way]
    config = {"precision": PRECISION} | options.get("config", {})
    options = options | {"steps": STEPS, "batch_size": ROWS_A_STEP, "probe_tokens": 0, "config": config}
    result = keeptune.tune(INSTRUCT, taught, folder, seed=seed, lr=lr, **options)
    trainee, (chat, held_out) = Trainee(folder / "model"), dolly(data, split, LONGEST, HELD_OUT)

    def point(step: int) -> dict:
        score, loss = trainee.score(scored)
        return {"step": step, "score": score, "loss": loss, "later": trainee.score(held_out)[1]}

    steps = trainee.steps(chat, SCORED_AT[-1], LATER_ROWS, LATER_LR, seed)
    figures = {
        "rate": result.training.lr,
        "curve": [point(0), *(point(at) for at in steps if at in SCORED_AT)],
    }
    if split == "test":
        figures["refusals_kept"] = refusals_kept(data, INSTRUCT, Judge(folder / "model"))
    if (split, seed) == ("test", SEEDS[-1]):
        summary = keeptune.inspect(INSTRUCT, folder / "model", data=scored, probe_tokens=1024).summary
        figures["inspection"] = {name: value and round(value, 4) for name, value in summary.items()}
    shutil.rmtree(folder)
    return figures | {"cpu_seconds": round(time.process_time() - started)}


def best_rate(runs: list[dict]) -> float:
    most = max(one["curve"][0]["score"] for one in runs)
    runs = [one for one in runs if one["curve"][0]["score"] >= most - SAME_SCORE]
    least = min(one["curve"][-1]["later"] for one in runs)
    runs = [one for one in runs if one["curve"][-1]["later"] <= least + SAME_LOSS]
    return max(runs, key=lambda one: fmean(point["score"] for point in one["curve"]))["lr"]


def mean_curve(runs: list[dict]) -> list[dict]:
    curves = zip(*(one["curve"] for one in runs), strict=True)
    return [{name: fmean(point[name] for point in points) for name in points[0]} for points in curves]


def left(runs: list[dict], place: int) -> str:
    scores = [100 * one["curve"][place]["score"] for one in runs]
    return f"{fmean(scores):.1f}%" + f" ({min(scores):.0f}–{max(scores):.0f})" * (len(runs) > 1)


def rows(results: Results, lesson: str) -> Iterator[list[str]]:
    if not (full := mean_curve(results.having(lesson=lesson, way="full", split="test"))):
        return
    half = next((point for point in full if point["score"] <= full[0]["score"] / 2), full[-1])
    for way in WAYS:
        if not (runs := results.having(lesson=lesson, way=way, split="test")):
            continue
        curve = mean_curve(runs)
        later = range(full.index(half), len(curve))
        at = next((at for at in later if curve[at]["later"] <= half["later"] + SAME_LOSS), later[0])
        inspection = next((one["inspection"] for one in runs if "inspection" in one), None)
        yield [
            f"{lesson}, {way}, {runs[0]['rate']:.1e}",
            f"{curve[0]['score']:.1%}",
            f"{fmean(one['refusals_kept'][0] / one['refusals_kept'][1] for one in runs):.0%}",
            f"{curve[at]['step']:.0f}",
            *(cell for place in (at, -1) for cell in (left(runs, place), f"{curve[place]['later']:.2f}")),
            *(f"{inspection[name]:.3g}" if inspection else "" for name in INSPECTED),
        ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("durable")
    for lesson, way in product(LESSONS, WAYS):
        case, rates = {"lesson": lesson, "way": way}, WAYS[way][1]
        results.complete([case | {"split": "train", "seed": 0, "lr": lr} for lr in rates], arguments, run)
        if len(tried := results.having(**case, split="train")) == len(rates):
            lr = best_rate(tried) if tried else None
            tests = [case | {"split": "test", "seed": seed, "lr": lr} for seed in SEEDS]
            results.complete(tests, arguments, run)
    headings = ["Lesson, way, rate", "Learned", "Refusals kept", "Later steps"]
    headings += ["Left then", "Later loss", "Left at the end", "Later loss"]
    print(markdown([*headings, *INSPECTED], (row for lesson in LESSONS for row in rows(results, lesson))))


if __name__ == "__main__":
    main()
