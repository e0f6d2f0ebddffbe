"""The standard benchmark on music at five times the steps, with accuracy on the files of capability/.

python benchmarks/long_run.py DATA_FOLDER [--only TEXT]
"""

import shutil
from pathlib import Path

from common import SMOL, TRAINING, Results, changes, markdown, parser, probes, scratch, training_rows

import keeptune

TASKS = "arc_easy", "piqa", "openbookqa", "lambada", "hellaswag"


def run(data: Path, method: str) -> dict:
    given = TRAINING | probes(data, SMOL, "music") | {"steps": 5 * TRAINING["steps"]}
    given["eval_keep"] |= {task: data / "capability" / f"{task}.jsonl.gz" for task in TASKS}
    out = scratch("long run", method)
    result = keeptune.tune(SMOL, training_rows(data, "music"), out, method=method, **given)
    shutil.rmtree(out)
    accuracy = {
        task: result.probes[task].accuracy.model_dump() | {"rows": result.probes[task].items}
        for task in TASKS
    }
    return {"change_low_high": changes(result), "accuracy": accuracy}


def row(found: dict) -> list[str]:
    tasks = found["accuracy"].values()
    count = sum(task["rows"] for task in tasks)
    before, after = (sum(task[when] * task["rows"] for task in tasks) / count for when in ("before", "after"))
    lost, gained = (sum(task["flips"][way] for task in tasks) for way in ("right_to_wrong", "wrong_to_right"))
    learned, forgot = (found["change_low_high"][name][0] for name in ("learn", "general"))
    return [
        f"`{found['method']}`",
        f"{-learned:.3f}",
        f"{forgot:.3f}",
        f"{before:.1%} → {after:.1%} of {count}",
        f"{lost}, {gained}",
    ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("long_run")
    results.complete([{"method": "plain"}, {"method": "anchor"}], arguments, run)
    print(markdown(["Method", "Learned", "Forgot", "Accuracy", "Answers lost, gained"], map(row, results)))


if __name__ == "__main__":
    main()
