"""Where an update is stored: the loss of the tuned model with one part put back as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.jobs.inspect.anatomy import blocks_of
from keeptune.models.objectives import TokenObjective


@dataclass(frozen=True)
class Storage:
    """In nats per scored token."""

    loss_before: float
    loss_after: float
    layers: list[float]  # the rise over `loss_after` with each block reverted
    outside: float  # and with everything but the blocks reverted


def locate_storage(
    before: Any,
    after: Any,
    objective: TokenObjective,
    batches: Sequence[Batch],
    advance: Callable[[int], None],
) -> Storage:
    """It moves blocks between the two models for a while, so give it twins."""
    old, new = blocks_of(before), blocks_of(after)
    changed = [layer for layer in range(len(new)) if not _same(old[layer], new[layer])]
    rises = [0.0] * len(new)
    total_before = total_after = outside = 0.0
    tokens = 0
    replays: bool | None = None

    for batch in batches:
        losses = partial(_losses, objective=objective, batch=batch)
        with _recording(new) as outputs:
            tuned = losses(after)
        if replays is None:
            replays = _replay_is_exact(after, outputs, losses, tuned)
        for layer in changed:
            # The blocks below the reverted one give what they gave, which saves half the work.
            with _replaying(new, outputs[:layer] if replays else []), _swapped(new, {layer: old[layer]}):
                rises[layer] += float((losses(after) - tuned).sum())
        with _swapped(old, dict(enumerate(new))):
            outside += float((losses(before) - tuned).sum())
        total_before += float(losses(before).sum())
        total_after += float(tuned.sum())
        tokens += len(tuned)
        advance(1)
    return Storage(
        total_before / tokens, total_after / tokens, [rise / tokens for rise in rises], outside / tokens
    )


def _losses(model: Any, objective: TokenObjective, batch: Batch) -> Tensor:
    return objective.predict(model, batch).losses.cpu().double()


def _same(first: nn.Module, second: nn.Module) -> bool:
    others = second.state_dict()
    return all(torch.equal(tensor, others[name]) for name, tensor in first.state_dict().items())


def _replay_is_exact(model: Any, outputs: list[Any], losses: Callable[[Any], Tensor], plain: Tensor) -> bool:
    """It is not where a block runs twice, or hands on more than its hidden states."""
    blocks = blocks_of(model)
    if len(outputs) != len(blocks):
        return False
    try:
        for cut in {len(blocks) // 2, len(blocks) - 1}:
            with _replaying(blocks, outputs[:cut]):
                if not torch.allclose(losses(model), plain, rtol=0, atol=1e-5):
                    return False
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        return False
    return True


def _hidden_states(output: Any) -> Any:
    """A copy of a block's output, in its form, without the attention weights that some families add."""
    return output.clone() if isinstance(output, Tensor) else (output[0].clone(), *[None] * (len(output) - 1))


@contextmanager
def _recording(blocks: nn.ModuleList) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, output: outputs.append(_hidden_states(output)))
            )
        yield outputs


@contextmanager
def _replaying(blocks: nn.ModuleList, outputs: list[Any]) -> Iterator[None]:
    """The first blocks return `outputs` and compute nothing."""
    forwards = {block: block.forward for block in blocks}
    for block, output in zip(blocks, outputs, strict=False):
        block.forward = lambda *_, _output=output, **__: _hidden_states(_output)
    try:
        yield
    finally:
        for block, forward in forwards.items():
            block.forward = forward


@contextmanager
def _swapped(blocks: nn.ModuleList, others: Mapping[int, nn.Module]) -> Iterator[None]:
    own = {layer: blocks[layer] for layer in others}
    for layer, block in others.items():
        blocks[layer] = block
    try:
        yield
    finally:
        for layer, block in own.items():
            blocks[layer] = block
