"""Continuing token sequences, by sampling or greedily."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import GenerationConfig

from keeptune.models.modes import evaluating, inner_model, seeded
from keeptune.models.placement import Placement


def generate(
    model: Any,
    placement: Placement,
    prompts: list[list[int]],
    new_tokens: int,
    seed: int | None = None,
    stop: Collection[int] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> list[list[int]]:
    """The new tokens of each prompt, up to and including a `stop` token. With no seed, greedy.

    Samples come from the model's own distribution: the cut-offs and penalties that its generation
    config asks for would hide the very tails that a fine-tune forgets first.
    """
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    config = GenerationConfig(
        max_new_tokens=new_tokens,
        eos_token_id=sorted(stop) or None,
        pad_token_id=0,
        use_cache=True,
        **({"do_sample": False} if seed is None else {"do_sample": True, "top_k": 0}),
    )

    def tick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        advance(1)
        return scores

    # Transformers fills whatever a config leaves unset from the model's own, so that is put aside.
    owner = inner_model(model)
    own_config, owner.generation_config = owner.generation_config, GenerationConfig()
    try:
        with evaluating(model), seeded(seed or 0), placement.autocast():
            output = model.generate(
                input_ids=ids.to(placement.device),
                attention_mask=mask.to(placement.device),
                generation_config=config,
                logits_processor=[tick],
            )
    finally:
        owner.generation_config = own_config
    return [_until(row, stop) for row in output[:, width:].tolist()]


def _until(ids: list[int], stop: Collection[int]) -> list[int]:
    return next((ids[: index + 1] for index, token in enumerate(ids) if token in stop), ids)
