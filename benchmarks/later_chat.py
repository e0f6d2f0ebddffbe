"""Someone else's later training: plain transformers and AdamW on Dolly, with the lesson scored on the way."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
from common import DEVICE, PRECISION, read
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

_WARMUP = 5  # steps


def dolly(data: Path, split: str, longest: int, held_out: int) -> tuple[list[dict], list[dict]]:
    """Those to train on, and those to score. On the "train" split both come from the training file."""

    def short(name: str) -> list[dict]:
        rows = (row for row in read(data, "chat", name) if not row["input"])
        found = ({"prompt": row["instruction"], "completion": row["output"]} for row in rows)
        return [row for row in found if len(row["prompt"] + row["completion"]) <= longest]

    rows = short("train")
    return rows[:-held_out], rows[-held_out:] if split == "train" else short("test")[:held_out]


class Trainee:
    def __init__(self, location: str | Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(location)
        self._model = AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32).to(DEVICE)

    def _predict(self, rows: list[dict]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each token of the answers, their end included: the logits, the token, and its row."""
        tokenizer = self._tokenizer
        turns = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        asked = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        answers = tokenizer([row["completion"] + tokenizer.eos_token for row in rows])
        pairs = list(zip(asked.input_ids, answers.input_ids, strict=True))
        # Padding comes last, so no real token attends to it.
        width = max(len(prompt + answer) for prompt, answer in pairs)
        ids = torch.tensor(
            [(prompt + answer + [0] * width)[:width] for prompt, answer in pairs], device=DEVICE
        )
        places = [(row, len(one[0]) + at) for row, one in enumerate(pairs) for at in range(len(one[1]))]
        owners, positions = torch.tensor(places, device=DEVICE).T
        with torch.autocast(DEVICE, torch.bfloat16, enabled=PRECISION == "bf16"):
            hidden = self._model.model(ids, use_cache=False).last_hidden_state[owners, positions - 1]
            return self._model.lm_head(hidden).float(), ids[owners, positions], owners

    @torch.no_grad()
    def score(self, rows: list[dict]) -> tuple[float, float]:
        """The share of rows whose greedy answer is the reference, token for token, and the loss."""
        logits, targets, owners = self._predict(rows)
        wrong = owners[logits.argmax(-1) != targets].unique()
        loss = functional.cross_entropy(logits, targets).item()
        return round(1 - len(wrong) / len(rows), 4), round(loss, 4)

    def steps(self, rows: list[dict], count: int, size: int, lr: float, seed: int) -> Iterator[int]:
        """Yields each step's number once it is taken. The rate is constant, so any may be the last."""
        weights, order = list(self._model.parameters()), random.Random(seed).sample(rows, len(rows))
        optimizer = torch.optim.AdamW(weights, lr, weight_decay=0, fused=True)
        for step in range(1, count + 1):
            optimizer.param_groups[0]["lr"] = lr * min(1, step / _WARMUP)
            functional.cross_entropy(*self._predict(order[(step - 1) * size : step * size])[:2]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield step
