"""The calculated memory plan, and where there is a GPU, its speed and peak memory beside the calculation.

    python benchmarks/gpu.py

The models are built from configs, and the rows are made up, so nothing is downloaded.
"""

import argparse
import random
import shutil
from pathlib import Path

import torch
from common import Results, markdown, scratch
from transformers import AutoModelForCausalLM, LlamaConfig

import keeptune
from keeptune.jobs.memory import GIB, Footprint
from keeptune.models.scratch import train_tokenizer
from keeptune.runs.folder import RunFolder

TOKENS = 2048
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


def calculated(size: str, teachers: int = 1, **way: object) -> float:
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(shape(size))
    return (
        Footprint(shell.num_parameters(), shell.config, "bf16", teachers=teachers, **way).total(TOKENS) / GIB
    )


def run(_: Path, method: str, way: str, checkpointing: bool) -> dict:
    draws, base, out = random.Random(0), scratch("gpu base"), scratch("gpu run")
    texts = [" ".join(str(draws.randrange(10**6)) for _ in range(2000)) for _ in range(64)]
    if not (base / "tokenizer.json").exists():
        AutoModelForCausalLM.from_config(shape("1B"), dtype=torch.bfloat16).save_pretrained(base)
        train_tokenizer(iter(texts), 2048).save_pretrained(base)
    shutil.rmtree(out, ignore_errors=True)
    torch.cuda.reset_peak_memory_stats()
    options = {"steps": 12, "batch_size": 8, "max_length": 1024, "probe_tokens": 0, "lora": 0} | WAYS[way]
    config = {"gradient_checkpointing": checkpointing, "micro_batch_tokens": TOKENS}
    keeptune.tune(base, [{"text": text} for text in texts], out, method=method, config=config, **options)
    log = RunFolder(out).evidence().log
    shutil.rmtree(out)
    return {
        "gpu": torch.cuda.get_device_name(),
        "tokens_per_second": round(sum(step.tokens for step in log) / sum(step.seconds for step in log)),
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1),
        "calculated_gib": round(
            calculated("1B", method != "plain", checkpointing=checkpointing, **WAYS[way]), 1
        ),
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
        cases = [
            {"method": method, "way": name, "checkpointing": on}
            for name, way in WAYS.items()
            for method, on in (("plain", False), ("anchor", False), ("anchor", True))
            if "fsdp" not in way
        ]
        Results("gpu").complete(cases, argparse.Namespace(data=None, only="", workers=1), run)


if __name__ == "__main__":
    main()
