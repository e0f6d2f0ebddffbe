"""keeptune beside TRL's SFTTrainer, in turns, on the same model, tokens and optimiser. Run it when idle.

    python benchmarks/speed.py DATA_FOLDER [--only TEXT]

Each run is one epoch in 16 steps of about 500 tokens, in a process of its own: 64 chat rows, or 32 tunes.
Its peak memory is the whole process's. The ratios depend on the processor, so each kind has its own results.
"""

import json
import multiprocessing
import random
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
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

STEPS, LENGTH, TURNS = 16, 512, 3
PROCESSOR = torch.backends.cpu.get_cpu_capability()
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
if PROCESSOR == "AVX512":
    TRL[LENT] = TRL["trl packing"]
RIVALS = "trl packing", "plain", "anchor"
# From no protection to the strongest, by their names on the chart.
POINTS = {
    "plain": ("plain", {}),
    "every 4": ("anchor", {"methods": {"anchor": {"every": 4}}}),
    "every 2": ("anchor", {"methods": {"anchor": {"every": 2}}}),
    "default": ("anchor", {}),
    "+ewc": ("anchor+ewc", {}),
}
CURVE = [(trainer, settings) for trainer, settings in POINTS.values() if settings or trainer not in RIVALS]
CHART = Path(__file__).parent.parent / "docs" / "overhead.svg"
LOWER_RATE = [("trl packing", {"learning_rate": 1e-4}), ("anchor", {"lr": 1e-4})]
DOMAINS = {"chat": "chat", "text": "music"}


def cases() -> list[dict]:
    def case(trainer: str, **changed: object) -> dict:
        usual = {
            "processor": PROCESSOR,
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
        *(case(trainer, turn=turn) for turn in range(TURNS) for trainer in RIVALS),
        *(case(trainer, **job) for job in jobs[1:] for trainer in (*RIVALS, "trl defaults")),
        *(case(trainer, settings=settings) for trainer, settings in CURVE),
        *(case(trainer) for trainer in TRL if trainer not in RIVALS),
        # Where the processor lacks it, bf16 is hundreds of times slower.
        *(case(trainer, precision="bf16") for trainer in RIVALS if PRECISION == "bf16"),
        *(case(trainer, settings=settings) for trainer, settings in LOWER_RATE),
    ]


def chosen_rows(data: Path, kind: str, encoder: Encoder) -> tuple[list[dict], list]:
    """With their tokens. None is cut, so every trainer reads exactly these."""
    rows = random.Random(0).sample(read(data, DOMAINS[kind], "train"), 512)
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


def run(
    data: Path, rows: str, lora: int, trainer: str, precision: str, turn: int, settings: dict, **_: str
) -> dict:
    out = scratch("speed")
    shutil.rmtree(out, ignore_errors=True)
    measured = (lora, precision, turn) == (0, "fp32", 0) and (
        (trainer, settings) in [*CURVE, *LOWER_RATE, *((rival, {}) for rival in RIVALS)]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        figures = fresh.submit(
            timed_run, data, rows, trainer, precision, settings, lora=lora, out=out, save=measured
        ).result()
    if measured:
        learn, keep = (
            {name: fixed_rows(read(data, domain, "test"), count, SMOL)}
            for name, domain, count in (("learn", DOMAINS[rows], 64), ("general", "general", 96))
        )
        result = keeptune.check(SMOL, out / "model", eval_learn=learn, eval_keep=keep, probe_tokens=96 * 129)
        figures["change_low_high"] = changes(result)
    shutil.rmtree(out, ignore_errors=True)
    return figures


def middle(results: Results, run: dict, figure: str) -> float:
    same = "processor", "rows", "lora", "trainer", "precision", "settings"
    turns = results.having(**{key: run[key] for key in same})
    return median(one[figure] for one in turns)


def draw(results: Results) -> None:
    """Forgetting against overhead, both as shares of TRL's."""
    # Imported late, or TRL's process would hold them too.
    from matplotlib.figure import Figure

    from keeptune.reporting.charts import COLOURS, standalone_svg, styled

    stored = partial(results.having, processor=PROCESSOR, rows="chat", lora=0, precision="fp32", turn=0)
    ways = [("trl packing", {}), *POINTS.values()]
    runs = [run for trainer, settings in ways for run in stored(trainer=trainer, settings=settings)]
    if len(runs) < len(ways):
        return
    speeds = [middle(results, run, "tokens_per_second") for run in runs]
    losses = [run["change_low_high"]["general"][0] for run in runs]
    times, lost = [speeds[0] / one for one in speeds[1:]], [one / losses[0] for one in losses[1:]]
    with styled("overhead"):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.plot(times, lost, "o-", color=COLOURS[0])
        axes.margins(0.1)
        for name, place in zip(POINTS, zip(times, lost, strict=True), strict=True):
            axes.annotate(name, place, (4, 6), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Time, over TRL's with packing", ylabel="Forgetting, of TRL's", yscale="log")
        axes.set_yticks([0.03, 0.1, 0.3, 1], ["3%", "10%", "30%", "100%"])
        CHART.write_text(standalone_svg(figure, "overhead"), encoding="utf-8")


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("speed")
    results.complete(cases(), arguments, run)
    draw(results)
    table = []
    for first in results.having(turn=0):
        speed, memory, share = (
            middle(results, first, key) for key in ("tokens_per_second", "peak_gb", "share_of_peak")
        )
        change, tuning = first.get("change_low_high"), "LoRA" if first["lora"] else "full"
        table.append(
            [
                f"{first['processor']}, {first['rows']}, {tuning}, {first['precision']}",
                f"{first['trainer']} {json.dumps(first['settings']) if first['settings'] else ''}".strip(),
                *(f"{speed:.0f}", f"{memory:.1f} GB", f"{share:.0%}"),
                f"{-change['learn'][0]:.3f}, {change['general'][0]:.3f}" if change else "",
            ]
        )
    print(markdown(["Job", "Trainer", "Tokens a second", "Memory", "Of the peak", "Learned, forgot"], table))


if __name__ == "__main__":
    main()
