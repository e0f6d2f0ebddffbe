"""The calculated memory plan, and where there is a GPU, speed and peak memory beside TRL's.

    python benchmarks/gpu.py

The models are built from configs, and the rows are made up, so nothing is downloaded.
"""

import argparse
import gc
import random
import shutil
from functools import cache
from pathlib import Path

import torch
from common import Results, markdown, scratch
from trainers import with_keeptune, with_trl
from transformers import AutoModelForCausalLM, LlamaConfig

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.reader import Reader
from keeptune.jobs.study.model import train_tokenizer
from keeptune.setup.memory import GIB, Footprint

TOKENS = 2048
STEPS, BATCH, LENGTH = 40, 8, 1024
# Width, MLP width and blocks, as in the Llama 3 models of these sizes.
SIZES = {"1B": (2048, 8192, 16), "8B": (4096, 14336, 32), "70B": (8192, 28672, 80)}
WAYS = {
    "Full": {},
    "Full, FSDP over 8": {"fsdp": True, "processes": 8},
    "Full, FSDP over 32": {"fsdp": True, "processes": 32},
    "LoRA 16": {"lora": 16},
    "LoRA 16, FSDP over 8": {"lora": 16, "fsdp": True, "processes": 8},
    "LoRA 16, 4-bit base": {"lora": 16, "four_bit": True},
}
# The trainer, the way, the rows of a micro-batch, and whether activations are recomputed.
TIMED = [
    *((trainer, way, BATCH, False) for way in ("Full", "LoRA 16") for trainer in ("trl", "plain", "anchor")),
    ("trl", "Full", BATCH, True),
    ("plain", "Full", 2, False),
    ("plain", "Full", 2, True),
    ("plain", "LoRA 16, 4-bit base", 2, False),
]


def shape(size: str) -> LlamaConfig:
    width, inner, blocks = SIZES[size]
    return LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=max(32, width // 128),
        num_key_value_heads=8,
        tie_word_embeddings=size == "1B",
    )


def calculated(size: str, tokens: int = TOKENS, teachers: int = 1, **way: object) -> float:
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(shape(size))
    return (
        Footprint(shell.num_parameters(), shell.config, "bf16", teachers=teachers, **way).total(tokens) / GIB
    )


@cache
def made_up() -> tuple[str, list[dict], list[Tokens]]:
    """The 1B model, and rows that each fill the length."""
    draws, base = random.Random(0), scratch("gpu base")
    texts = [" ".join(str(draws.randrange(10**6)) for _ in range(LENGTH)) for _ in range(STEPS * BATCH)]
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(shape("1B"), dtype=torch.bfloat16).save_pretrained(base)
    encoder = Encoder(train_tokenizer(iter(texts), 2048))
    encoder.tokenizer.save_pretrained(base)
    rows = [{"text": encoder.decode(ids[: LENGTH - 4])} for ids in encoder.texts(texts)]
    corpus = Corpus(Reader(rows), encoder)
    tokens = [corpus.tokens(row) for row in range(len(corpus))]
    # The first use of the GPU's libraries is slow, and must count against neither trainer.
    with_keeptune(str(base), rows[:BATCH], 0, scratch("gpu warm-up"), method="plain", max_length=LENGTH)
    return str(base), rows, tokens


def run(_: Path, trainer: str, way: str, at_once: int, checkpointing: bool) -> dict:
    (base, rows, tokens), out, own = made_up(), scratch("gpu run"), {"lora": 0} | WAYS[way]
    shutil.rmtree(out, ignore_errors=True)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    given = {"out": out, "max_length": LENGTH} | own
    if trainer == "trl":
        sizes = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": BATCH // at_once}
        seconds, need = with_trl(base, tokens, gradient_checkpointing=checkpointing, **given | sizes), None
    else:
        config = {"gradient_checkpointing": checkpointing, "micro_batch_tokens": at_once * LENGTH}
        seconds = with_keeptune(base, rows, method=trainer, batch_size=BATCH, config=config, **given)
        need = round(
            calculated("1B", at_once * LENGTH, trainer != "plain", checkpointing=checkpointing, **own), 1
        )
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "tokens_per_second": round(sum(map(len, tokens)) / seconds),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1),
        "calculated_gib": need,
    }


def main() -> None:
    plan = [
        [
            name,
            *(
                " / ".join(f"{calculated(size, checkpointing=on, **way):.0f}" for on in (False, True))
                for size in SIZES
            ),
        ]
        for name, way in WAYS.items()
    ]
    print(markdown(["GiB a GPU", *SIZES], plan))
    if torch.cuda.is_available():
        cases = [dict(zip(("trainer", "way", "at_once", "checkpointing"), one, strict=True)) for one in TIMED]
        Results("gpu").complete(cases, argparse.Namespace(data=None, only="", workers=1), run)


if __name__ == "__main__":
    main()
