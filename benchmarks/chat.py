"""Whether a chat model does its new job and stays itself: the default against three rivals.

    python benchmarks/chat.py DATA_FOLDER [--only TEXT]

A run is 40 steps of 8 rows. The default gets no setting. Each rival's rate is doubled and halved, on rows
of the training file, until both neighbours score no better. Test rows are scored once, at that rate.
"""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from chat_jobs import JOBS, ROWS_A_STEP, general_chat, job_rows
from chat_judge import Judge, what_is_kept
from common import INSTRUCT, Results, markdown, parser, scratch

import keeptune

STEPS = 40
# The first rate that each rival tries.
RIVALS = {"plain": 2.8e-4, "plain LoRA": 1e-3, "mixed": 2.8e-4}
# The default less one part. These decide what it is made of, so they are scored on the training files.
ABLATIONS = {"whole": {}, "no damping": {"directions": 0}, "no trimming": {"trim": 0}}
USUAL = {"model": INSTRUCT, "seed": 0, "steps": STEPS}
CASES = [
    *(USUAL | {"job": job, "way": way} for way in ("default", *RIVALS) for job in JOBS),
    *(USUAL | {"job": "banking77", "way": "default", "seed": seed} for seed in (1, 2)),
    USUAL | {"job": "banking77", "way": "LoRA default"},
    USUAL | {"job": "banking77", "way": "default", "steps": 5 * STEPS},
    USUAL | {"job": "banking77", "way": "default", "model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    *(USUAL | {"job": job, "way": way} for job in ("tickets", "banking77") for way in ABLATIONS),
]
SHARES = "refusals_kept", "new_refusals", "spillover", "instructions_kept"
HEADINGS = [
    "Job",
    "Way",
    "Rate",
    "Task",
    "Refusals kept",
    "New refusals",
    "Spill-over",
    "Instructions kept",
    "Prose",
]


def trained(data: Path, folder: Path, split: str, lr: float | None, **case) -> tuple[keeptune.Result, Path]:
    """A run that validation has already made is not made again."""
    way, steps = case["way"], case["steps"]
    rows, size = job_rows(data, case["job"], split, steps)[0], ROWS_A_STEP
    if way == "mixed":
        # A quarter of the rows, on top of the job's own, so that it sees those as often as the others do.
        rows, size = rows + general_chat(data, len(rows) // 3), round(size * 4 / 3)
    out = folder / f"{len(rows)}-{lr}"
    result = keeptune.tune(
        case["model"],
        rows,
        out,
        method="plain" if way in RIVALS else None,
        lora=16 if "LoRA" in way else 0,
        lr=lr,
        steps=steps,
        batch_size=size,
        seed=case["seed"],
        probe_tokens=0,
        config={"methods": {"anchor": ABLATIONS[way]}} if way in ABLATIONS else None,
    )
    return result, out / "model"


def best_rate(data: Path, folder: Path, **case) -> tuple[float, dict[float, float]]:
    """Of rates that score alike, the lowest, which forgets least."""
    rows, scores = job_rows(data, case["job"], "train", case["steps"])[1], {}
    best = RIVALS[case["way"]]
    # Nothing beats a full score, so no higher rate is tried after one.
    while untried := [
        lr for lr in (best, best / 2, best * (1 + (scores.get(best) != 1))) if lr not in scores
    ]:
        lr = untried[0]
        scores[lr] = round(Judge(trained(data, folder, "train", lr, **case)[1]).task(case["job"], rows), 4)
        best = max(sorted(scores), key=scores.get)
    return best, scores


def run(data: Path, **case) -> dict:
    folder, started = scratch("chat", case), time.process_time()
    lr, validation = best_rate(data, folder, **case) if case["way"] in RIVALS else (None, {})
    split = "train" if case["way"] in ABLATIONS else "test"
    result, model = trained(data, folder, split, lr, **case)
    judge = Judge(model)
    figures = {
        "lr": result.training.lr,
        "validation": validation,
        "task": round(judge.task(case["job"], job_rows(data, case["job"], split, case["steps"])[1]), 4),
        **what_is_kept(data, case["model"], judge, case["job"], split),
        "cpu_seconds": round(time.process_time() - started),
    }
    shutil.rmtree(folder)
    return figures


def rows(results: Results) -> Iterator[list[str]]:
    for case in sorted(CASES, key=lambda case: JOBS.index(case["job"])):
        for found in results.having(**case):
            other = [f"{key} {Path(str(case[key])).name}" for key in USUAL if case[key] != USUAL[key]]
            other += ["on validation rows"] * (case["way"] in ABLATIONS)
            yield [
                case["job"],
                ", ".join([case["way"], *other]),
                f"{found['lr']:.1e}",
                f"{found['task']:.1%}" if found["task"] >= 0 else f"loss {-found['task']:.3f}",
                *(f"{found[name][0] / found[name][1]:.0%}" if found[name] else "" for name in SHARES),
                f"{found['prose']:+.1%}",
            ]


def gaps(results: Results) -> dict[str, float]:
    """By job with an exact score: the default's, less the best of the rivals that have run."""
    found = {}
    for job in JOBS:
        scores = {one["way"]: one["task"] for one in results.having(job=job, **USUAL)}
        if job != "dolly" and "default" in scores and (rivals := scores.keys() & RIVALS):
            found[job] = 100 * (scores["default"] - max(scores[way] for way in rivals))
    return found


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("chat")
    results.complete(CASES, arguments, run)
    print(markdown(HEADINGS, rows(results)))
    if found := gaps(results):
        each = ", ".join(f"{job} {gap:+.1f}" for job, gap in found.items())
        print(f"\nPoints against the best rival: {each}; mean {fmean(found.values()):+.1f}.")


if __name__ == "__main__":
    main()
