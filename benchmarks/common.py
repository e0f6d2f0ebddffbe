"""The standard benchmark's protocol, and the store that lets every benchmark resume.

A run is 40 steps of 4 rows of at most 128 tokens at rate 3e-4. Learning is the loss drop on 64 fixed
rows of the domain's test file; forgetting is the loss rise on the first 128 tokens of 96 fixed
documents of general/test. On the "train" split both come from training files: choose settings there.
"""

import argparse
import gzip
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from pathlib import Path

import torch
from filelock import FileLock
from transformers import AutoTokenizer

import keeptune
from keeptune.runs.atomic import write_text

# Plain transformers and TRL run the same kernels as keeptune, offline too.
os.environ["USE_HUB_KERNELS"] = "no"

SMOL, INSTRUCT, GPT2 = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
)
DOMAINS = "music", "math", "smiles"
LENGTH = 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROBE_TOKENS = 96 * (LENGTH + 1)
# For the longest benchmarks: where the hardware has it, bf16 takes a third off their hours.
PRECISION = "bf16" if torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
TRAINING = {"lora": 0, "steps": 40, "batch_size": 4, "max_length": LENGTH, "lr": 3e-4}


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the data folder that docs/benchmarks.md describes")
    parser.add_argument(
        "--only", default="", help="run only the cases whose values, joined by spaces, hold this"
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=1,
        help="cases at once, which share the cores; seconds then mean little",
    )
    return parser


@cache
def read(data: Path, domain: str, split: str) -> list[dict]:
    domain = "chat/dolly-alpaca" if domain == "chat" else domain
    name = f"{domain}.{split}" if domain.startswith("chat/") else f"{domain}/{split}"
    with gzip.open(data / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def fixed_rows(rows: list[dict], count: int, model: str) -> list[dict]:
    """Texts are cut to their first tokens. Conversations with no room for an answer are passed over."""
    rows = random.Random(0).sample(rows, min(len(rows), 3 * count))
    if "text" not in rows[0]:
        unusable = {row.line for row in keeptune.data(rows, model=model, max_length=LENGTH).skipped}
        return [row for line, row in enumerate(rows, 1) if line not in unusable][:count]
    tokenizer = AutoTokenizer.from_pretrained(model)
    cut = []
    for row in rows[:count]:
        offsets = tokenizer(row["text"], return_offsets_mapping=True, verbose=False)["offset_mapping"]
        cut.append({"text": row["text"][: offsets[LENGTH][0]] if len(offsets) > LENGTH else row["text"]})
    return cut


def training_rows(data: Path, domain: str, split: str = "test") -> list[dict]:
    rows = read(data, domain, "train")
    held = random.Random(0).sample(rows, 3 * 64) if split == "train" else []
    return [row for row in rows if row not in held]


def probes(data: Path, model: str, domain: str, split: str = "test") -> dict:
    """As arguments of `tune` or `check`."""
    return {
        "eval_learn": {"learn": fixed_rows(read(data, domain, split), 64, model)},
        "eval_keep": {"general": fixed_rows(read(data, "general", split), 96, model)},
        "probe_tokens": PROBE_TOKENS,
        "text": False,
    }


def scratch(*key: object) -> Path:
    """The same folder every time, so that a run that was stopped resumes."""
    return (
        Path(tempfile.gettempdir())
        / "keeptune-benchmarks"
        / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    )


def computed_once(key: tuple, compute: Callable[[], dict]) -> dict:
    """Kept in the scratch folder, and shared between processes."""
    path = scratch(*key).with_suffix(".json")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_text(path, json.dumps(compute()))
    return json.loads(path.read_text())


def changes(result: keeptune.Result) -> dict[str, list[float]]:
    """By probe: the change of loss, and the two ends of its interval."""
    found = result.probes | ({"builtin": result.builtin} if result.builtin else {})
    return {
        name: [round(x, 4) for x in (probe.change, *probe.change_interval)] for name, probe in found.items()
    }


def standard_run(data: Path, model: str, domain: str, split: str = "test", **options: object) -> dict:
    out, started, used = scratch(model, domain, split, options), time.monotonic(), time.process_time()
    given = TRAINING | probes(data, model, domain, split) | options
    result = keeptune.tune(model, training_rows(data, domain, split), out, **given)
    shutil.rmtree(out)
    return {
        "change_low_high": changes(result),
        "seconds": round(time.monotonic() - started),
        "cpu_seconds": round(time.process_time() - used),
    }


def measured_commit() -> str:
    """Of the checkout that keeptune is imported from."""
    command = "git", "-C", Path(keeptune.__file__).parent, "rev-parse", "--short", "HEAD"
    found = shutil.which("git") and subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return found or keeptune.__version__


# Read at once: the checkout may move on while a benchmark runs.
STAMP = {"commit": measured_commit()} | ({"device": torch.cuda.get_device_name()} if DEVICE == "cuda" else {})


class Results(list):
    """results/NAME.json: a line for each finished case, with its figures, its commit and any GPU."""

    def __init__(self, name: str) -> None:
        self.path = Path(__file__).parent / "results" / f"{name}.json"
        super().__init__(self._stored())

    def _stored(self) -> list[dict]:
        return json.loads(self.path.read_text()) if self.path.exists() else []

    def having(self, **values: object) -> list[dict]:
        return [run for run in self if all(run.get(key) == value for key, value in values.items())]

    def complete(
        self, cases: Iterable[dict], arguments: argparse.Namespace, run: Callable[..., dict]
    ) -> None:
        """`run` takes the data folder, and a case's values by name."""
        wanted = [
            case
            for case in cases
            if not self.having(**case) and arguments.only in " ".join(map(str, case.values()))
        ]
        for case, figures in _finished(wanted, partial(run, arguments.data), arguments.workers):
            print(json.dumps(case | figures | STAMP), flush=True)
            with FileLock(scratch("results").with_suffix(".lock")):  # other processes may add their own
                self[:] = [*self._stored(), case | figures | STAMP]
                write_text(self.path, "[\n" + ",\n".join(map(json.dumps, self)) + "\n]\n")


def _finished(cases: list[dict], run: Callable[..., dict], workers: int) -> Iterator[tuple[dict, dict]]:
    if workers == 1:
        yield from ((case, run(**case)) for case in cases)
        return
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // workers))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(run, **case): case for case in cases}
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future]} failed: {error!r}", flush=True)
            else:
                yield futures[future], future.result()


def markdown(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])
