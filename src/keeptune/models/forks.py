"""Reading a question once for all of its choices.

A fork is one row: the stem that the choices share, then the rest of each as a branch. Every branch's
positions go on from the stem's, and a mask lets it see only the stem and itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from keeptune import processes
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.models.objectives import (
    FP32_TOLERANCE,
    REFUSALS,
    CausalLM,
    TokenObjective,
    log_probabilities,
    selected_logits,
)

Choices = Sequence[Tokens]


def stem_length(choices: Choices) -> int:
    """It stops short of the token that predicts the first target, as a position has only one target."""
    shared = (
        len({choice.ids[at] for choice in choices}) == 1 and not any(c.trained[at + 1] for c in choices)
        for at in range(min(map(len, choices)) - 1)
    )
    return sum(takewhile(bool, shared))


def fork_length(choices: Choices) -> int:
    stem = stem_length(choices)
    return stem + sum(len(choice) - 1 - stem for choice in choices)


def collate_forks(questions: Sequence[Choices], row_ids: Sequence[int]) -> Batch:
    """A row's targets are those of its choices, in their order."""
    rows = []
    for choices in questions:
        stem = stem_length(choices)
        columns = [
            (choice.ids[at], 1, at, 0 if at < stem else branch, choice.ids[at + 1], choice.trained[at + 1])
            for branch, choice in enumerate(choices, 1)
            for at in range(0 if branch == 1 else stem, len(choice) - 1)
        ]
        rows.append(torch.tensor(columns))
    *inputs, targets, weights = pad_sequence(rows, batch_first=True).unbind(-1)  # each [rows, positions]
    names = "input_ids", "attention_mask", "position_ids", "branches"
    return Batch(dict(zip(names, inputs, strict=True)), targets, weights.float(), torch.tensor(row_ids))


@dataclass(frozen=True)
class Forked(TokenObjective):
    def logits(self, model: Any, batch: Batch) -> Tensor:
        """[targets, vocabulary]. Padding comes last, so nothing real sees it."""
        branches, wanted = batch.inputs["branches"], batch.weights != 0  # [rows, positions]
        seen = ((branches[:, None] == 0) | (branches[:, None] == branches[..., None])).tril()
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[:, None]  # [rows, 1, queries, keys]
        inputs = {name: batch.inputs[name] for name in ("input_ids", "position_ids")}
        return selected_logits(model, inputs | {"attention_mask": mask}, wanted)


def worth_forking(objective: TokenObjective, choices: Choices) -> bool:
    """In bf16, rounding would hide from `proven` what it looks for."""
    able = isinstance(objective, CausalLM) and objective.selects and objective.packs
    if not (able and objective.placement.precision == "fp32" and len(choices) > 1):
        return False
    stem = stem_length(choices)
    return stem > 0 and 0 < fork_length(choices) - stem <= objective.micro_batch_tokens


def proven(model: Any, objective: TokenObjective, questions: Sequence[Choices]) -> Forked | None:
    """If forks give the plain result on this model, tried on the extremes in one batch: a sliding window
    in the model's own mask shows only on long rows, and LongRoPE only on a short row beside a long one."""
    forked, device = Forked(objective.placement, objective.micro_batch_tokens), objective.placement.device
    by_depth = sorted(questions, key=lambda choices: max(map(len, choices)))
    tried = [by_depth[0], by_depth[-1]]
    if (widest := max(questions, key=fork_length)) not in tried:
        tried.append(widest)
    alone = [objective.logits(model, collate([row]).to(device)) for choices in tried for row in choices]
    try:
        together = forked.logits(model, collate_forks(tried, range(len(tried))).to(device))
        got, expected = log_probabilities(together), log_probabilities(torch.cat(alone))
        agrees = got.shape == expected.shape and torch.allclose(got, expected, rtol=0, atol=FP32_TOLERANCE)
    except REFUSALS:
        agrees = False
    return forked if all(processes.gathered(agrees)) else None
