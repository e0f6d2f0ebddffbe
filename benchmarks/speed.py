"""keeptune beside TRL's SFTTrainer, in turns, on the same model, tokens and optimiser. Run it when idle.

    python benchmarks/speed.py DATA_FOLDER [--only TEXT]

Each run is one epoch in 16 steps of about 500 tokens, in a process of its own: 64 chat rows, or 32 texts.
Its peak memory is the whole process's.
"""

import json
import multiprocessing
import random
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import PRECISION, SMOL, Results, changes, fixed_rows, markdown, parser, read, scratch
from trainers import with_keeptune, with_trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader
from keeptune.models.products import quick_products

STEPS, LENGTH, TURNS = 16, 512, 2
BATCH, TEXT_TOKENS = {"chat": 4, "text": 2}, 256
RATES = {0: 3e-4, 16: 1e-3}  # by rank
_FAST = {"gradient_checkpointing": False}
TRL = {
    "trl defaults": {},
    "trl packing": _FAST | {"packing": True, "per_device_train_batch_size": 1},
    "trl padding-free": _FAST | {"padding_free": True, "max_length": None},
    "trl a row at a time": _FAST
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH["chat"]},
}
# No setting of TRL's, but any script could do as keeptune does. It shows how much of the lead that is.
LENT = "trl packing, keeptune's products"
TRL[LENT] = TRL["trl packing"]
RIVALS = "trl packing", "plain", "anchor"
# Other ways to forget less: a lower rate, and cheaper or stronger protection.
CURVE = [
    ("trl packing", {"learning_rate": 1e-4}),
    ("anchor", {"lr": 1e-4}),
    ("anchor", {"methods": {"anchor": {"share": 0.06, "min_tokens": 48, "trim": 0.1}}}),
    ("anchor", {"methods": {"anchor": {"share": 0.06, "min_tokens": 48}}}),
    ("anchor", {"methods": {"anchor": {"share": 0.12, "min_tokens": 96}}}),
    ("anchor+ewc", {}),
]
LEAN = {"gradient_checkpointing": True}


def cases() -> list[dict]:
    def case(trainer: str, **changed: object) -> dict:
        usual = {
            "rows": "chat",
            "lora": 0,
            "trainer": trainer,
            "precision": "fp32",
            "turn": 0,
            "settings": {},
        }
        return usual | changed

    jobs = [{"rows": rows, "lora": lora} for rows in ("chat", "text") for lora in RATES]
    return [
        *(case(trainer) for trainer in (*TRL, "plain", "anchor")),
        *(case(trainer, turn=turn) for turn in range(1, TURNS) for trainer in RIVALS),
        # Where the processor lacks it, bf16 is hundreds of times slower.
        *(case(trainer, precision="bf16") for trainer in RIVALS if PRECISION == "bf16"),
        case("plain", settings=LEAN),
        *(case(trainer, settings=settings) for trainer, settings in CURVE),
        *(case(trainer, **job) for job in jobs[1:] for trainer in ("trl defaults", *RIVALS)),
    ]


def chosen_rows(data: Path, kind: str, encoder: Encoder) -> tuple[list[dict], list]:
    """With their tokens. None is cut, so every trainer reads exactly these."""
    rows = random.Random(0).sample(read(data, "chat" if kind == "chat" else "general", "train"), 512)
    if kind == "text":
        encoded = encoder.texts([row["text"] for row in rows])
        rows = [
            {"text": encoder.decode(ids[: TEXT_TOKENS - 1])} for ids in encoded if len(ids) >= TEXT_TOKENS
        ]
    corpus = Corpus(Reader(rows), encoder)
    pairs = [(rows[corpus.rows[row]["line"] - 1], corpus.tokens(row)) for row in range(len(corpus))]
    whole = [pair for pair in pairs if len(pair[1]) <= LENGTH][: STEPS * BATCH[kind]]
    return tuple(map(list, zip(*whole, strict=True)))


@quick_products()
def peak_flops() -> float:
    square, best = torch.randn(2048, 2048), float("inf")
    for _ in range(8):
        started = time.monotonic()
        square @ square
        best = min(best, time.monotonic() - started)
    return 2 * 2048**3 / best


def timed_run(data: Path, kind: str, trainer: str, precision: str, settings: dict, **given: Any) -> dict:
    rows, tokens = chosen_rows(data, kind, Encoder(AutoTokenizer.from_pretrained(SMOL)))
    lora = given["lora"]
    if trainer in TRL:
        # A packed row is a whole step. Rows never fill one exactly, so it gets a little more room.
        room = round(1.02 * sum(map(len, tokens)) / STEPS) if TRL[trainer].get("packing") else LENGTH
        usual = {"per_device_train_batch_size": BATCH[kind], "max_length": room, "learning_rate": RATES[lora]}
        own = usual | {"use_cpu": True, "bf16": precision == "bf16"} | TRL[trainer] | settings
        with quick_products() if trainer == LENT else nullcontext():
            seconds = with_trl(SMOL, tokens, **given | own)
    else:
        config = {"device": "cpu", "precision": precision, "lr": RATES[lora]} | settings
        own = {"method": trainer, "batch_size": BATCH[kind], "max_length": LENGTH}
        seconds = with_keeptune(SMOL, rows, config=config, **given | own)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL))
    head, real = shell.get_output_embeddings().weight.numel(), sum(map(len, tokens))
    # What plain training cannot avoid: the body on every token, and the head where there is loss.
    products = (shell.num_parameters() - head) * real + head * sum(sum(row.trained) for row in tokens)
    return {
        "tokens_per_second": round(real / seconds, 1),
        "peak_gb": round(peak / 1e9, 2),
        "share_of_peak": round((4 if lora else 6) * products / seconds / peak_flops(), 3),
    }


def run(data: Path, rows: str, lora: int, trainer: str, precision: str, turn: int, settings: dict) -> dict:
    out = scratch("speed")
    shutil.rmtree(out, ignore_errors=True)
    measured = (rows, lora, precision, turn) == ("chat", 0, "fp32", 0) and (
        (trainer, settings) in [*CURVE, *((rival, {}) for rival in RIVALS)]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        figures = fresh.submit(
            timed_run, data, rows, trainer, precision, settings, lora=lora, out=out, save=measured
        ).result()
    if measured:
        learn, keep = (
            {name: fixed_rows(read(data, name, "test"), count, SMOL)}
            for name, count in (("chat", 64), ("general", 96))
        )
        result = keeptune.check(SMOL, out / "model", eval_learn=learn, eval_keep=keep, probe_tokens=96 * 129)
        figures["change_low_high"] = changes(result)
    shutil.rmtree(out, ignore_errors=True)
    return figures


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("speed")
    results.complete(cases(), arguments, run)
    table = []
    for first in results.having(turn=0):
        turns = results.having(
            **{key: first[key] for key in ("rows", "lora", "trainer", "precision", "settings")}
        )
        speed, memory, share = (
            median(one[key] for one in turns) for key in ("tokens_per_second", "peak_gb", "share_of_peak")
        )
        change = first.get("change_low_high")
        table.append(
            [
                f"{first['rows']}, {'LoRA' if first['lora'] else 'full'}, {first['precision']}",
                f"{first['trainer']} {json.dumps(first['settings']) if first['settings'] else ''}".strip(),
                *(f"{speed:.0f}", f"{memory:.1f} GB", f"{share:.0%}"),
                f"{-change['chat'][0]:.3f}, {change['general'][0]:.3f}" if change else "",
            ]
        )
    print(markdown(["Job", "Trainer", "Tokens a second", "Memory", "Of the peak", "Learned, forgot"], table))


if __name__ == "__main__":
    main()
