"""Correcting the memory plan by what only the loaded model shows."""

from dataclasses import replace
from typing import Any

from keeptune import progress
from keeptune.jobs.tune.plan import Plan
from keeptune.models.losses import can_fuse
from keeptune.models.modes import recompute_activations
from keeptune.models.objectives import CausalLM, TokenObjective
from keeptune.runs.folder import RunFolder


def with_room_for_logits(
    plan: Plan, objective: TokenObjective, model: Any, folder: RunFolder
) -> TokenObjective:
    """A loss that cannot be fused with the head holds all its logits, as when LoRA trains new tokens."""
    if not isinstance(objective, CausalLM) or (objective.fuses and can_fuse(model.get_output_embeddings())):
        return objective
    settings, need = plan.settings, replace(plan.memory, fuses=False)
    row = max(plan.longest_pass, settings.micro_batch_tokens or 0)
    need, tokens = need.fitted(
        need.free, row, plan.micro_batch_tokens, settings.gradient_checkpointing is None
    )
    tokens = min(tokens, plan.micro_batch_tokens)
    if (tokens, need.checkpointing) == (plan.micro_batch_tokens, plan.gradient_checkpointing):
        return objective
    if need.checkpointing and not plan.gradient_checkpointing:
        recompute_activations(model)
    recomputed = ", with activations recomputed" * need.checkpointing
    progress.note(f"The loss holds all its logits, so it takes {tokens:,} tokens at a time{recomputed}.")
    folder.store_settings(micro_batch_tokens=tokens, gradient_checkpointing=need.checkpointing)
    return replace(objective, micro_batch_tokens=tokens)
