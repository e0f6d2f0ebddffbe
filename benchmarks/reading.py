"""Does reading scale? Time and peak private memory of `keeptune data --model`, as its input grows tenfold.

    python benchmarks/reading.py DATA_FOLDER            50 MB and 500 MB of rows
    python benchmarks/reading.py DATA_FOLDER --one-row  one row, of ever more turns or characters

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
from collections.abc import Iterator
from pathlib import Path

from common import STAMP

RESULTS = Path(__file__).parent / "results"
MODEL = "HuggingFaceTB/SmolLM2-135M"


def write_corpus(path: Path, texts: list[str], megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, text in enumerate(itertools.cycle(texts)):
            file.write(json.dumps({"text": f"{number}. {text}"}, ensure_ascii=False) + "\n")
            if file.tell() >= megabytes * 10**6:
                return


def long_rows(texts: list[str]) -> Iterator[tuple[dict, dict]]:
    """The smallest gives the time that starting takes."""
    prose = "\n\n".join(texts)
    prose *= 1 + 15_000_000 // len(prose)
    for count in 2, 1_000, 10_000, 100_000:
        turns = [
            {
                "role": ("user", "assistant")[turn % 2],
                "content": f"{turn}. {prose[80 * turn : 80 * turn + 80]}",
            }
            for turn in range(count)
        ]
        yield {"form": "chat", "turns": count}, {"messages": turns}
    for length in 1_500_000, 15_000_000:
        yield {"form": "text", "characters": length}, {"text": prose[:length]}
        yield {"form": "answer", "characters": length}, {"prompt": "Go on.", "completion": prose[:length]}


def processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def measure(path: Path, model: str = MODEL) -> dict:
    command = [sys.executable, "-m", "keeptune", "data", str(path), "--model", model, "--json"]
    environment = os.environ | {"KEEPTUNE_CACHE": str(path.parent / "cache")}
    output, peak, started = path.with_suffix(".out"), 0, time.monotonic()
    spent = processor_seconds()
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
        "processor_seconds": round(processor_seconds() - spent, 1),
        "peak_private_mb": round(peak / 10**6),
    }


def measure_files(texts: list[str]) -> Iterator[dict]:
    # The first size gives the time that starting takes.
    for megabytes in 0, 50, 500:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder) / "corpus.jsonl", texts, megabytes)
            yield {"megabytes": megabytes} | measure(path)


def measure_rows(texts: list[str]) -> Iterator[dict]:
    for size, row in long_rows(texts):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "row.jsonl"
            path.write_text(json.dumps(row, ensure_ascii=False) + "\n", encoding="utf-8")
            yield size | measure(path, f"{MODEL}-Instruct")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with general/")
    parser.add_argument("--one-row", action="store_true", help="measure long rows instead of large files")
    given = parser.parse_args()
    with gzip.open(given.data / "general" / "train.jsonl.gz", "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    results = []
    for result in measure_rows(texts) if given.one_row else measure_files(texts):
        results.append(result | STAMP)
        print(result, flush=True)
    RESULTS.mkdir(exist_ok=True)
    name = "reading-one-row.json" if given.one_row else "reading.json"
    (RESULTS / name).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
