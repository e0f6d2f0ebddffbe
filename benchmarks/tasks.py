"""Tasks in sequence on all-MiniLM-L6-v2, with at most 150 rows a task, of at most 64 tokens.

    python benchmarks/tasks.py DATA_FOLDER [--only TEXT]

The part "dev" is for choosing rates, on a few small ASC domains. The part "step" needs an idle machine.
"""

import json
import random
import shutil
from pathlib import Path

from common import Results, markdown, parser, scratch

import keeptune
from keeptune.jobs.tasks.protocols import open_tasks
from keeptune.jobs.tasks.rows import read_labelled
from keeptune.progress import Warnings

LIMITS = {"rows": 150, "test_rows": 200, "max_length": 64}
SMALL = ["CanonG3", "Nokia6610", "NikonCoolpix4300", "Router", "Speaker", "Computer"]
MAIN = "ctr", "ctr-strict", "b-cl", "hat", "naive", "chained", "separate", "joint"
OTHERS = "l2", "ewc", "replay", "der++", "a-gem", "owm", "ucl", "cat"
RATES = {"ctr": (3e-4, 1e-3, 3e-3), "chained": (7e-5, 2e-4, 6e-4), "separate": (2e-4, 6e-4)}
# Three tasks, for what is too slow to run on all.
SHORT = {"dsc-small": ["Kindle_Store", "Pet_Supplies", "Video_Games"]}


def step_seconds(data: Path, method: str) -> float:
    """Of a step on the last ASC domain. For CTR, the other 18 come first, each in brief."""
    folder = scratch("tasks", "step", method)
    shutil.rmtree(folder, ignore_errors=True)
    *earlier, last = sorted(one.name for one in (data / "asc").iterdir())
    for name in [*(earlier if method == "ctr" else []), last]:
        lines = (data / "asc" / name / "train.jsonl").read_text(encoding="utf-8").splitlines()
        rows = list(map(json.loads, random.Random(0).sample(lines, 96 if name == last else 48)))
        result = keeptune.tasks.add(
            folder, name, rows, method=method, epochs=3 if name == last else 1, max_length=64
        )
    return round(result.tasks[-1].seconds / result.tasks[-1].steps, 3)


def first_pairs(data: Path) -> list[str]:
    tasks, _ = open_tasks("20newsgroups", data, lambda path: read_labelled(path, {}, None, Warnings()), False)
    return [task.name for task in tasks[:3]]


def run(data: Path, part: str, protocol: str, method: str, lr: float | None = None) -> dict:
    if part == "step":
        return {"seconds_a_step": {one: step_seconds(data, one) for one in (method, "naive")}}
    options = {"lr": lr}
    if part == "dev":
        options |= {"dev": True, "tasks": SMALL}
    elif part != "test":
        options["tasks"] = SHORT.get(protocol) or first_pairs(data)
        options["model"] = "google-bert/bert-base-uncased" if part == "bert-base" else None
    elif protocol == "asc" and method in ("ctr", "separate"):
        # The order changes nothing for separate adapters, so their three runs differ by seed.
        options["orders" if method == "ctr" else "seeds"] = 3
    out = scratch("tasks", part, protocol, method, lr)
    result = keeptune.tasks.run(protocol, out, data=data, method=method, **LIMITS, **options)
    first = result.runs[0].model_dump(
        include={"tasks", "draws_on", "free"} if protocol == "mixed" else {"free"}
    )
    return result.standings[0].model_dump(exclude={"method"}) | first


def main() -> None:
    cases = [
        *(("dev", "asc", method, lr) for method, rates in RATES.items() for lr in rates),
        *(("test", name, method) for name in ("asc", "dsc-small", "20newsgroups") for method in MAIN),
        *(("test", "dsc-small", method) for method in OTHERS),
        ("test", "mixed", "ctr"),
        *(("short", name, method) for name in ("dsc-small", "20newsgroups") for method in ("lamol", "ctr")),
        ("bert-base", "dsc-small", "ctr"),
        ("step", "asc", "ctr"),
    ]
    results, keys = Results("tasks"), ("part", "protocol", "method", "lr")
    results.complete(
        [dict(zip(keys, case, strict=False)) for case in cases], parser(__doc__).parse_args(), run
    )
    figures = "final", "learned", "forgetting"
    rows = [
        [str(found.get(key, "")) for key in keys]
        + [f"{100 * one['value']:.1f}" if (one := found["macro_f1"][name]) else "n/a" for name in figures]
        for found in results
        if "macro_f1" in found
    ]
    print(markdown(["Part", "Protocol", "Method", "Rate", "Final macro-F1", "Learned", "Forgetting"], rows))


if __name__ == "__main__":
    main()
