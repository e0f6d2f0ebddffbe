"""One epoch by TRL's SFTTrainer or by keeptune, with the same optimiser. Each gives the seconds of training.

Those hold sampling and trimming, and no loading, saving or measuring.
"""

import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.inputs.encode import Tokens
from keeptune.jobs.tune import training


class _Timed(BaseException):
    """Ends a run whose model is not wanted."""


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


@mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
def with_trl(model: str, tokens: list[Tokens], lora: int, out: Path, **settings: object) -> float:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    labels = [
        [token if kept else -100 for token, kept in zip(row.ids, row.trained, strict=True)] for row in tokens
    ]
    # As in keeptune, trained weights are in fp32, and frozen ones in the precision of the products.
    dtype = torch.bfloat16 if lora and settings.get("bf16") else torch.float32
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        SFTConfig(out, num_train_epochs=1, warmup_steps=1, **quiet | settings),
        train_dataset=Dataset.from_dict({"input_ids": [row.ids for row in tokens], "labels": labels}),
        peft_config=LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear") if lora else None,
    )
    started = _now()
    trainer.train()
    return _now() - started


def with_keeptune(model: str, rows: list[dict], lora: int, out: Path, **options: object) -> float:
    train, seconds = training.train, []

    def timed(*arguments: object) -> None:
        started = _now()
        train(*arguments[:4])  # with no checkpoint, as TRL has none
        seconds.append(_now() - started)
        raise _Timed

    with mock.patch.object(training, "train", timed), suppress(_Timed):
        keeptune.tune(model, rows, out, lora=lora, epochs=1, probe_tokens=0, **options)
    return seconds[0]
