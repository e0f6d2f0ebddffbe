"""Wall time and peak memory of whole commands, as a user types them. Run it on an idle machine.

    python benchmarks/commands.py DATA_FOLDER [--only TEXT]

The commands share one cache, which starts empty; the models are already downloaded.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from common import SMOL, Results, markdown, parser, scratch

MUSIC = f"{SMOL} music/train.jsonl.gz"
SHORT = "--steps 40 --batch-size 4 --max-length 128"
KEEP = "--eval-keep general/test.jsonl.gz"
COMMANDS = [
    "--help",
    f"tune {MUSIC} {SHORT} --lr 3e-4 {KEEP} --out runs/music",
    f"check {SMOL} runs/music --eval-learn music/test.jsonl.gz {KEEP} --out runs/check",
    "demo",
]


def run(data: Path, command: str) -> dict:
    folder = scratch("commands")
    folder.mkdir(parents=True, exist_ok=True)
    for name in "music", "general":
        if not (folder / name).exists():
            (folder / name).symlink_to((data / name).absolute())
    environment = os.environ | {"KEEPTUNE_CACHE": str(folder / "cache")}
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "keeptune", *shlex.split(command)], cwd=folder, env=environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"keeptune {command} failed.")
    return {
        "seconds": round(time.monotonic() - started, 2),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
    }


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("commands")
    results.complete([{"command": command} for command in COMMANDS], arguments, run)
    rows = [
        [
            f"`keeptune {found['command']}`",
            f"{found['seconds'] / 60:.1f} min" if found["seconds"] > 60 else f"{found['seconds']:.2f} s",
            f"{found['peak_gb']:.1f} GB" if found["seconds"] > 1 else "",
        ]
        for found in results
    ]
    print(markdown(["Command", "Time", "Peak memory"], rows))


if __name__ == "__main__":
    main()
