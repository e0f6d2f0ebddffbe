"""keeptune beside TRL's SFTTrainer, in turns, on the same model, tokens and optimiser. Run it when idle.

    python benchmarks/speed.py DATA_FOLDER [--only TEXT]

Each run is one epoch of 256 rows in fp32, in a process of its own, whose peak memory is reported. The first
turn tries each of TRL's settings, and the later ones its fastest. Each kind of CPU has its own results.
Where all rows are about equally long, so are the steps of TRL and of plain training, which read a quarter.
"""

import multiprocessing
import os
import random
import resource
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
from common import INSTRUCT, SMOL, Results, markdown, parser, read, scratch
from trainers import with_keeptune, with_trl
from transformers import AutoTokenizer

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader

ROWS, LENGTH, TURNS, SYSTEM_TOKENS = 256, 512, 3, 400
LEARNING_RATE = 1.4e-4
CPU = torch.backends.cpu.get_cpu_capability()
# The model, the data, and the rows of a step, which are about what `tune` chooses.
JOBS = {
    "short chat": (INSTRUCT, "jobs/banking77", 8),
    "dolly": (INSTRUCT, "chat", 6),
    "long text": (SMOL, "general", 4),
    "system prompt": (INSTRUCT, "jobs/banking77", 4),
}
TRL = {
    "trl padding-free": {"padding_free": True, "max_length": None},
    "trl packing": {"packing": True, "per_device_train_batch_size": 1},
}
EVEN = "long text", "system prompt"
OURS = "plain", "anchor", "anchor, cached"  # the last finds what the one before it has left in the cache


def chosen_rows(data: Path, job: str) -> tuple[list[dict], list]:
    """With their tokens. None is cut, so every trainer reads exactly these."""
    model, domain, _ = JOBS[job]
    encoder = Encoder(AutoTokenizer.from_pretrained(model))
    rows = read(data, domain, "train")
    rows = random.Random(0).sample(rows, min(len(rows), 8 * ROWS))
    if job == "long text":
        encoded = encoder.texts([row["text"] for row in rows])
        rows = [{"text": encoder.decode(ids[: LENGTH - 2])} for ids in encoded if len(ids) >= LENGTH]
    elif job != "dolly":
        rules = "Answer with one of these intents: " + ", ".join(sorted({row["completion"] for row in rows}))
        system = (
            {"system": encoder.decode(encoder.bare(rules)[:SYSTEM_TOKENS])} if job == "system prompt" else {}
        )
        rows = [system | {"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    corpus = Corpus(Reader(rows), encoder)
    pairs = [(rows[corpus.rows[row]["line"] - 1], corpus.tokens(row)) for row in range(len(corpus))]
    whole = [pair for pair in pairs if len(pair[1]) <= LENGTH][:ROWS]
    assert len(whole) == ROWS
    return tuple(map(list, zip(*whole, strict=True)))


def timed_run(data: Path, job: str, trainer: str, folder: Path) -> dict:
    os.environ["KEEPTUNE_CACHE"] = str(folder / "cache")
    (model, _, batch_size), (rows, tokens) = JOBS[job], chosen_rows(data, job)
    if job in EVEN and not trainer.startswith("anchor"):
        rows, tokens = rows[: ROWS // 4], tokens[: ROWS // 4]
    total = sum(map(len, tokens))
    if trainer in TRL:
        # A packed row is a whole step. Rows never fill one exactly, so it gets a little more room.
        room = max(LENGTH, round(1.02 * total * batch_size / len(tokens)))
        settings = {
            "per_device_train_batch_size": batch_size,
            "max_length": room,
            "learning_rate": LEARNING_RATE,
        }
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False} | TRL[trainer]
        seconds = with_trl(model, tokens, 0, folder / "run", **settings)
    else:
        settings = {"method": trainer.partition(",")[0], "batch_size": batch_size, "max_length": LENGTH}
        config = {"device": "cpu", "lr": LEARNING_RATE}
        seconds = with_keeptune(model, rows, 0, folder / "run", config=config, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"tokens_per_second": round(total / seconds, 1), "peak_gb": round(peak / 1e9, 2)}


def run(data: Path, job: str, trainer: str, **_: object) -> dict:
    folder = scratch("speed", job)
    cached = trainer.endswith("cached")
    if cached and not any(folder.glob("cache/anchor-*")):
        run(data, job, "anchor")
    shutil.rmtree(folder / "run" if cached else folder, ignore_errors=True)
    # As the command line sets them.
    os.environ.update(dict.fromkeys(["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"], "32"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(timed_run, data, job, trainer, folder).result()


def fastest_trl(results: Results, job: str) -> list[str]:
    runs = [one for one in results.having(cpu=CPU, job=job, turn=0) if one["trainer"] in TRL]
    return [max(runs, key=lambda one: one["tokens_per_second"])["trainer"]] if runs else []


def table_row(results: Results, job: str, rival: str) -> list[str]:
    speeds, cells = {}, []
    for trainer in rival, *OURS:
        if runs := results.having(cpu=CPU, job=job, trainer=trainer):
            speeds[trainer] = median(one["tokens_per_second"] for one in runs)
            ratio, memory = speeds[trainer] / speeds[rival], median(one["peak_gb"] for one in runs)
        cells.append(f"{speeds[trainer]:.0f} ({ratio:.2f}), {memory:.1f} GB" if runs else "")
    return [
        job,
        str(len(results.having(cpu=CPU, job=job, trainer=rival))),
        rival.removeprefix("trl "),
        *cells,
    ]


def main() -> None:
    arguments, results = parser(__doc__).parse_args(), Results("speed")
    for turn in range(TURNS):
        for job in JOBS:
            trainers = *(fastest_trl(results, job) if turn else TRL), *OURS
            cases = [{"cpu": CPU, "turn": turn, "job": job, "trainer": trainer} for trainer in trainers]
            results.complete(cases, arguments, run)
    rows = [table_row(results, job, rival) for job in JOBS for rival in fastest_trl(results, job)]
    print(
        markdown(["Rows", "Turns", "TRL's fastest", "TRL", "Plain", "Protected", "Protected, cached"], rows)
    )


if __name__ == "__main__":
    main()
