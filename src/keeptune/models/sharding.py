"""FSDP: each process holds a slice of every weight, and a block is made whole only while it runs.

This calls torch's `fully_shard` itself. On a CPU, Accelerate would silently fall back to DDP.
"""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from keeptune import processes
from keeptune.models.host_memory import in_file
from keeptune.models.modes import inner_model, shared_copy

# What each sharded model was before, mapped from files: to derive another model from, or to save through.
_originals: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def is_sharded(model: nn.Module) -> bool:
    return model in _originals


def shard(model: Any, device: torch.device, dtype: torch.dtype, keep: bool = True) -> Any:
    """In place, moving the slices to `device`. Without `keep`, there is no `original` to ask for."""
    _originals[model] = shared_copy(model) if keep else None
    marks = {name: dict(vars(weight)) for name, weight in model.named_parameters()}
    inner = inner_model(model)
    # Blocks are gathered in the precision of their products. Autocast would keep a whole copy of each.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in *blocks_of(inner), inner:
        # Between passes every weight must be a slice: methods compare them with the starting model's.
        fully_shard(unit, mesh=_mesh(device.type), reshard_after_forward=True, mp_policy=policy)
    for name, weight in model.named_parameters():
        vars(weight).update(marks[name])
    if inner is not model:
        model.base_model.forward = inner.__call__  # PEFT would call `forward`, and so pass by FSDP's hooks
    return model


def original(model: Any) -> Any:
    """A sharded model as it was before, and any other as it is."""
    return _originals.get(model, model)


def collected(model: Any, changed: dict[str, Tensor]) -> Any:
    """The original with the `changed` weights, where that was kept. Every process must ask for it."""
    if not is_sharded(model):
        return model
    home = _originals[model]
    for name, weight in changed.items():
        values = whole(weight.detach())
        if home is not None:
            home.get_parameter(name).data = in_file(values)
    return model if home is None else home


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> Tensor:
    """This process's slice along the first dimension, to change in place."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sliced_like(values: Tensor, weight: Tensor) -> Tensor:
    """Every process has all the `values`, and keeps the part that it has of `weight`."""
    if not isinstance(weight, DTensor) or values.shape != weight.shape:
        return values
    return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for child in module.children() for block in blocks_of(child)]


@cache
def _mesh(kind: str) -> DeviceMesh:
    return init_device_mesh(kind, (processes.count(),))
