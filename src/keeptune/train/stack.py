"""Preparing a stack of methods, and with it the model that they train."""

from collections.abc import Sequence
from typing import Any

from keeptune import processes
from keeptune.errors import InputError
from keeptune.models.placement import Placement
from keeptune.models.sharding import shard
from keeptune.train.method import Method, Stage


def require_shardable(methods: Sequence[Method]) -> None:
    for method in (method for method in methods if not method.shardable):
        raise InputError(
            f"{method.name} needs whole weights, so it cannot run under FSDP. Leave out --fsdp: the "
            "processes then each hold the whole model."
        )


def prepare_stack(model: Any, stage: Stage, methods: Sequence[Method], placement: Placement) -> Any:
    """Return the model to train."""
    # These change which weights are the model's own, and that is fixed once it is sharded.
    for method in (method for method in methods if method.merges):
        model = method.prepare(model, stage)
    if placement.fsdp:
        require_shardable(methods)
        # Only the first process saves.
        shard(model, placement.device, placement.frozen_dtype, keep=not processes.index())
    for method in (method for method in methods if not method.merges):
        model = method.prepare(model, stage)
    return model
