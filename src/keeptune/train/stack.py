"""Preparing a stage: its stack of methods, and with them the model that they train."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from keeptune import processes
from keeptune.errors import InputError
from keeptune.models.placement import Placement
from keeptune.models.sharding import shard
from keeptune.train.method import Method, Stage

S = TypeVar("S", bound=Stage)


def require_shardable(methods: Sequence[Method]) -> None:
    for method in (method for method in methods if not method.shardable):
        raise InputError(
            f"{method.name} needs whole weights, so it cannot run under FSDP. Leave out --fsdp: the "
            "processes then each hold the whole model."
        )


def prepare_stage(
    model: Any, stage: S, methods: Sequence[Method], base: Any = None, placement: Placement | None = None
) -> tuple[Any, S]:
    """The model to train, and `stage` with its methods. It holds `base`, the frozen starting model, only
    if one of them needs that. With a `placement` that asks for FSDP, the model is sharded."""
    reference = base if any(method.needs_reference for method in methods) else None
    stage = replace(stage, methods=tuple(methods), reference=reference)
    # These change which weights are the model's own, and that is fixed once it is sharded.
    for method in (method for method in methods if method.merges):
        model = method.prepare(model, stage)
    if placement and placement.fsdp:
        require_shardable(methods)
        # Only the first process saves.
        shard(model, placement.device, placement.frozen_dtype, keep=not processes.index())
    for method in (method for method in methods if not method.merges):
        model = method.prepare(model, stage)
    return model, stage
