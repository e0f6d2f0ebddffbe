"""`keeptune check` beside lm-eval, on the same multiple-choice rows and two models. Run it when idle.

    python benchmarks/choices.py DATA_FOLDER [--only TEXT]

The times hold the loading of both models. keeptune's also holds its built-in probes, which it always scores.
"""

import gzip
import json
import os
import tempfile
import time
from pathlib import Path

from common import INSTRUCT, SMOL, Results, markdown, parser
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import keeptune

ROWS = 300
TASK = {
    "task": "rows",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}],
}


def with_lm_eval(file: Path, batch_size: int) -> list[float]:
    task = TASK | {"dataset_kwargs": {"data_files": str(file)}}
    options = {"task_manager": TaskManager(include_defaults=False), "device": "cpu", "batch_size": batch_size}
    found = (
        simple_evaluate(
            "hf", {"pretrained": model, "dtype": "float32"}, [dict(task)], bootstrap_iters=0, **options
        )
        for model in (SMOL, INSTRUCT)
    )
    return [one["results"]["rows"]["acc,none"] for one in found]


def with_keeptune(file: Path) -> list[float]:
    probe = keeptune.check(SMOL, INSTRUCT, eval_keep=file, probe_tokens=10**6).probes["rows"]
    assert probe.items == ROWS
    return [probe.accuracy.before, probe.accuracy.after]


def run(data: Path, task: str, tool: str, batch_size: int | None) -> dict:
    with (
        tempfile.TemporaryDirectory() as folder,
        gzip.open(data / "capability" / f"{task}.jsonl.gz", "rt") as lines,
    ):
        os.environ["KEEPTUNE_CACHE"] = folder  # it would hold the base model's scores
        file = Path(folder) / "rows.jsonl"
        file.write_text("".join(json.dumps(json.loads(next(lines))) + "\n" for _ in range(ROWS)))
        started = time.monotonic()
        accuracies = with_lm_eval(file, batch_size) if batch_size else with_keeptune(file)
        return {
            "accuracies": [round(one, 4) for one in accuracies],
            "seconds": round(time.monotonic() - started),
        }


def main() -> None:
    arguments, results = parser(__doc__).parse_args(), Results("choices")
    tools = ("keeptune", None), ("lm-eval", 16)
    results.complete(
        [{"task": "arc_easy", "tool": tool, "batch_size": size} for tool, size in tools], arguments, run
    )
    rows = [
        [
            one["task"],
            one["tool"],
            ", ".join(f"{share:.1%}" for share in one["accuracies"]),
            str(one["seconds"]),
        ]
        for one in results
    ]
    print(markdown(["Task", "Tool", "Accuracy: base, instruct", "Seconds"], rows))


if __name__ == "__main__":
    main()
