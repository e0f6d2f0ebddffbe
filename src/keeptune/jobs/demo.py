"""`keeptune demo`: one small fine-tune made twice, plain and protected."""

import json
import os
from pathlib import Path

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.demo_data import PROMPTS, demo_rows
from keeptune.jobs.guard import guarded
from keeptune.jobs.tune import tune
from keeptune.reporting.page import render_comparison
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_METHODS = "plain", "anchor"
_DATA, _TEST = "tickets.jsonl", "tickets_test.jsonl"


def demo(
    out: str | os.PathLike[str] = "runs/demo", *, model: str | os.PathLike[str] = MODEL
) -> dict[str, Result]:
    """Teach a chat model to sort support tickets, and write the comparison to `out`/report.html."""
    folder = Path(out).expanduser()
    if folder.exists() and not (folder / _DATA).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not the folder of a demo. Choose a new or empty --out.")
    with guarded(), processes.together():
        processes.on_first(folder.mkdir)(parents=True, exist_ok=True)
        for name in _DATA, _TEST:
            write_text(folder / name, "".join(json.dumps(row) + "\n" for row in demo_rows(name == _TEST)))
        results = {}
        for number, method in enumerate(_METHODS, 1):
            progress.note(f"\nRun {number} of {len(_METHODS)}: --method {method}")
            results[method] = tune(
                model,
                folder / _DATA,
                folder / method,
                method=method,
                eval_learn=folder / _TEST,
                prompts=PROMPTS,
                config={"answer_tokens": 40},
            )
        runs = {method: RunFolder(folder / method).evidence() for method in _METHODS}
        write_text(folder / "report.html", render_comparison(runs))
    return results
