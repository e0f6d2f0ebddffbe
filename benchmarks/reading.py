"""Does reading scale? Time and peak private memory of `keeptune data --model` on 50 MB and 500 MB of text.

    python benchmarks/reading.py DATA_FOLDER

The text is general/train, repeated with a counter so that no two rows are equal. Private memory is
what the system cannot page out to a file: Linux's RssAnon, sampled 50 times a second.
"""

import argparse
import gzip
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results" / "reading.json"
MODEL = "HuggingFaceTB/SmolLM2-135M"


def write_corpus(path: Path, texts: list[str], megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, text in enumerate(itertools.cycle(texts)):
            file.write(json.dumps({"text": f"{number}. {text}"}, ensure_ascii=False) + "\n")
            if file.tell() >= megabytes * 10**6:
                return


def measure(path: Path) -> dict:
    command = [sys.executable, "-m", "keeptune", "data", str(path), "--model", MODEL, "--json"]
    environment = os.environ | {"KEEPTUNE_CACHE": str(path.parent / "cache")}
    output, peak, started = path.with_suffix(".out"), 0, time.monotonic()
    with output.open("w") as file, subprocess.Popen(command, stdout=file, env=environment) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.02)
    seconds = time.monotonic() - started
    preview = json.loads(output.read_text())
    return {
        "rows": preview["rows"],
        "tokens": preview["lengths"]["total"],
        "seconds": round(seconds, 1),
        "peak_private_mb": round(peak / 10**6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with general/")
    with gzip.open(parser.parse_args().data / "general" / "train.jsonl.gz", "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    results = []
    # The first size gives the time that starting takes.
    for megabytes in 0, 50, 500:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder) / "corpus.jsonl", texts, megabytes)
            results.append({"megabytes": megabytes} | measure(path))
        print(results[-1], flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
