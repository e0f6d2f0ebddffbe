"""Jobs for test_trainers_together.py. It runs them itself, and has torchrun run this file with two."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import keeptune

ANSWERS = [
    {"prompt": f"{row[:8]};", "completion": row[9:] * (1 + at % 3)}
    for at, row in enumerate(tiny.invoices(44))
]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "the river"} for row in ANSWERS]
# The gradient is the step, so a term that is counted twice shows. Adam would hide it.
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 4, "save_steps": 2}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
JOBS = {
    "sft": {"pairs": False},
    "dpo": {"pairs": True},
    "resumed": {"pairs": True, "resume": "dpo"},
    "sam": {"pairs": False, "method": "sam+replay+l2-sp"},
    "lora": {"pairs": True, "lora": True},
    "watched": {"pairs": True, "method": None},
}


def run(model, folder, name, pairs, method="anchor", lora=False, resume=None):
    """Eight rows a step, however many processes there are. Each stores its own weights and result."""
    count, index = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    kind, settings, rows = (DPOTrainer, DPOConfig, PAIRS) if pairs else (SFTTrainer, SFTConfig, ANSWERS)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // count}
    network = AutoModelForCausalLM.from_pretrained(model)
    if lora:
        torch.manual_seed(index)  # as in a script that sets no seed
        network = get_peft_model(network, LoraConfig(r=4, target_modules="all-linear"))
    with mock.patch("trl.trainer.base_trainer._BaseTrainer._send_telemetry"):
        trainer = kind(
            network,
            args=settings(str(folder / name), **ARGUMENTS | sizes),
            train_dataset=Dataset.from_list(rows[:32]),
            eval_dataset=Dataset.from_list(rows[32:]),
            processing_class=tiny.tokenizer(),
        )
    if method:
        config = tiny.SMALL_ANCHOR if method == "anchor" else None
        watch = keeptune.protect(trainer, method=method, probe_tokens=500, text=False, config=config)
    else:
        trainer.add_callback(watch := keeptune.ForgettingCallback(eval_learn=rows[32:], probe_tokens=500))
    trainer.train(resume and str(folder / resume / "checkpoint-2"))
    weights = {
        key: weight.detach() for key, weight in trainer.model.named_parameters() if weight.requires_grad
    }
    save_file(weights, folder / f"{name}.{index}.safetensors")
    logged = [one["loss"] for one in trainer.state.log_history if "loss" in one]
    found = {"result": watch.result.model_dump(mode="json"), "folder": str(watch.folder), "logged": logged}
    (folder / f"{name}.{index}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with mock.patch("keeptune.reporting.charts.run_charts", lambda _: []):
        for name, options in JOBS.items():
            run(sys.argv[1], Path(sys.argv[2]), name, **options)
