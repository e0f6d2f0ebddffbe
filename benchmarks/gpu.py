"""The calculated memory plan, and keeptune's speed and peak memory beside TRL's on one GPU.

    python benchmarks/gpu.py [--results FOLDER]

The models are built from configs, and the rows are made up, so nothing is downloaded. Without a GPU, the same
cases are rehearsed on tiny models. Each case is stored as it ends, and a second run does those that are left.
"""

import argparse
import gc
import os
import random
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from common import Results, markdown
from trainers import with_keeptune, with_trl
from transformers import AutoModelForCausalLM, LlamaConfig

import keeptune
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.reader import Reader
from keeptune.jobs.study.model import train_tokenizer
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.setup.memory import GIB, Footprint
from keeptune.setup.run import versions

ON_GPU = torch.cuda.is_available()
BATCH, LENGTH, LEARNING_RATE = 8, 1024 if ON_GPU else 32, 1e-5
# Width, MLP width and blocks, as in the Llama 3 models of these sizes.
SIZES = {"1B": (2048, 8192, 16), "8B": (4096, 14336, 32), "70B": (8192, 28672, 80)}
JOBS = {"1B": (0, 40), "8B": (16, 24)}  # LoRA's rank, and the steps
# TRL gets the largest passes that an 80 GB card holds, without and with recomputing. keeptune plans its own.
TRL = {"trl": {"1B": 8, "8B": 4}, "trl, recomputing": {"8B": 8}}
# The comparison that matters comes first, in case time runs out.
CASES = [
    *((size, trainer) for size in JOBS for trainer in ("trl", "anchor")),
    *((size, "plain") for size in reversed(JOBS)),
    ("8B", "trl, recomputing"),
]
WAYS = {  # the GPUs, and the rest
    "Full": (1, {}),
    "Full, FSDP over 8": (8, {}),
    "Full, FSDP over 32": (32, {}),
    "LoRA 16": (1, {"lora": 16}),
    "LoRA 16, FSDP over 8": (8, {"lora": 16}),
    "LoRA 16, 4-bit base": (1, {"lora": 16, "four_bit": True}),
}


def model(size: str, device: str, tiny: bool = False) -> torch.nn.Module:
    width, inner, blocks = (64, 128, 2) if tiny else SIZES[size]
    config = LlamaConfig(
        vocab_size=4096 if tiny else 128256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=4 if tiny else max(32, width // 128),
        num_key_value_heads=2 if tiny else 8,
        tie_word_embeddings=size == "1B",
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def calculated() -> str:
    """With the anchor. In full tuning without FSDP, its base waits in host memory."""
    cells: dict[str, list[str]] = {name: [] for name in WAYS}
    for shell in (model(size, "meta") for size in SIZES):
        for name, (gpus, way) in WAYS.items():
            placement = Placement(torch.device("cuda"), "bf16", fsdp=gpus > 1)
            with mock.patch.object(Placement, "processes", gpus):
                needs = (
                    Footprint(shell, placement, teachers=gpus > 1, checkpointing=on, **way) for on in (0, 1)
                )
                cells[name].append(" / ".join(f"{need.total(2048) / GIB:.0f}" for need in needs))
    return markdown(["GiB per GPU", *SIZES], ([name, *row] for name, row in cells.items()))


@cache
def made_up(folder: Path, size: str) -> tuple[str, list[dict], list[Tokens]]:
    """A saved model, and rows that each fill the length."""
    draws, count = random.Random(0), BATCH * (JOBS[size][1] if ON_GPU else 2)
    texts = [" ".join(str(draws.randrange(10**6)) for _ in range(LENGTH)) for _ in range(count)]
    model(size, "cuda" if ON_GPU else "cpu", tiny=not ON_GPU).save_pretrained(folder / size)
    encoder = Encoder(train_tokenizer(iter(texts), 2048))
    encoder.tokenizer.save_pretrained(folder / size)
    rows = [{"text": encoder.decode(ids[: LENGTH - 4])} for ids in encoder.texts(texts)]
    corpus = Corpus(Reader(rows), encoder)
    return str(folder / size), rows, [corpus.tokens(row) for row in range(len(corpus))]


def train(folder: Path, size: str, trainer: str, steps: int | None = None) -> dict:
    (base, rows, tokens), lora, out = made_up(folder, size), JOBS[size][0], folder / "run"
    rows, tokens = (one[: steps and steps * BATCH] for one in (rows, tokens))
    for used in out, folder / "cache":
        shutil.rmtree(used, ignore_errors=True)
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if trainer in TRL:
        at_once, planned = TRL[trainer][size], None
        settings = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": BATCH // at_once}
        settings |= {"gradient_checkpointing": trainer != "trl", "bf16": True, "use_cpu": not ON_GPU}
        seconds = with_trl(
            base, tokens, lora, out, max_length=LENGTH, learning_rate=LEARNING_RATE, **settings
        )
    else:
        options = {"method": trainer, "batch_size": BATCH, "max_length": LENGTH, "lr": LEARNING_RATE}
        options["config"] = {"precision": "bf16"}
        planned = round(keeptune.dry_run(base, rows, lora=lora, probe_tokens=0, **options).needed, 1)
        # Hashing the weights is not timed, and would use up the minutes that there are.
        with mock.patch.object(ModelSource, "_file_hashes", size.encode()):
            seconds = with_keeptune(base, rows, lora, out, **options)
    return {
        "tokens_per_second": round(sum(map(len, tokens)) / seconds),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1) if ON_GPU else None,
        "planned_gib": planned,
    }


@cache
def warm_up(folder: Path) -> None:
    """The first use of the GPU's libraries is slow, and must count against neither trainer."""
    for trainer in "trl", "plain":
        train(folder, "1B", trainer, steps=1)


def run(folder: Path, size: str, trainer: str, **_: object) -> dict:
    try:
        warm_up(folder)
        return train(folder, size, trainer) | {"versions": versions()}
    except (torch.OutOfMemoryError, keeptune.RunError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
        return {"tokens_per_second": 0, "failed": "out of memory"}


def measured(runs: list[dict]) -> str:
    rows = []
    for run in sorted(runs, key=lambda run: run["size"]):
        trl = max(
            one["tokens_per_second"] for one in runs if one["size"] == run["size"] and one["trainer"] in TRL
        )
        speed, memory = (
            run["tokens_per_second"],
            (str(run.get(key) or "") for key in ("peak_gib", "planned_gib")),
        )
        ratio = f"{speed / trl:.2f}" if speed and trl else ""
        rows.append([run["size"], run["trainer"], run.get("failed") or f"{speed:,}", ratio, *memory])
    return markdown(
        ["Model", "Trainer", "Tokens a second", "Over TRL's best", "Peak GiB", "Planned GiB"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--results", type=Path, help="the folder for the results; benchmarks/results on a GPU"
    )
    parser.add_argument("--plan", action="store_true", help="print the calculated memory, and run nothing")
    given = parser.parse_args()
    if given.plan:
        print(calculated())
        return
    with TemporaryDirectory() as scratch:
        folder, device = Path(scratch), torch.cuda.get_device_name() if ON_GPU else "rehearsal"
        os.environ["KEEPTUNE_CACHE"] = str(folder / "cache")
        home = given.results or (Path(__file__).parent / "results" if ON_GPU else folder)
        home.mkdir(parents=True, exist_ok=True)
        results = Results(str(home.absolute() / ("gpu" if ON_GPU else "gpu-rehearsal")))
        cases = [{"device": device, "size": size, "trainer": trainer} for size, trainer in CASES]
        results.complete(cases, argparse.Namespace(data=folder, only="", workers=1), run)
    print(measured(results.having(device=device)))
    if not ON_GPU:
        print("There is no GPU, so this was a rehearsal on tiny models. Its figures mean nothing.")


if __name__ == "__main__":
    main()
