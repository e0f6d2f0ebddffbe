"""`keeptune demo`: one small fine-tune made twice, plain and protected."""

import json
import os
from pathlib import Path

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.demo_data import demo_rows
from keeptune.jobs.guard import guarded
from keeptune.jobs.tune import tune
from keeptune.reporting.page import render_comparison
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Result

MODEL = "HuggingFaceTB/SmolLM2-135M"
_METHODS = "plain", "anchor"
_DATA = "weather.jsonl"


def demo(
    out: str | os.PathLike[str] = "runs/demo", *, model: str | os.PathLike[str] = MODEL
) -> dict[str, Result]:
    """Teach a pretrained model coded weather reports, and write the comparison to `out`/report.html."""
    folder = Path(out).expanduser()
    if folder.exists() and not (folder / _DATA).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not the folder of a demo. Choose a new or empty --out.")
    with guarded(), processes.together():
        processes.on_first(folder.mkdir)(parents=True, exist_ok=True)
        if not (folder / _DATA).exists():
            write_text(folder / _DATA, "".join(json.dumps(row) + "\n" for row in demo_rows(200)))
        results = {}
        for number, method in enumerate(_METHODS, 1):
            progress.note(f"\nRun {number} of {len(_METHODS)}: --method {method}")
            results[method] = tune(
                model,
                folder / _DATA,
                folder / method,
                method=method,
                lora=0,
                steps=20,
                batch_size=4,
                max_length=128,
                lr=3e-4,
            )
        runs = {method: RunFolder(folder / method).evidence() for method in _METHODS}
        write_text(folder / "report.html", render_comparison(runs))
    return results
