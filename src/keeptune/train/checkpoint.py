"""A checkpoint is one safetensors file, replaced atomically. Nothing in it is pickled."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes
from keeptune.errors import InputError, first_line
from keeptune.models.adapters import changing_weights
from keeptune.models.host_memory import in_file
from keeptune.models.migration import with_present_names
from keeptune.models.sharding import is_sharded, sliced_like, whole
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import load_tensors, tensors_checksum
from keeptune.runs.records import FORMAT, StepLog
from keeptune.train.method import Method

_LOG = TypeAdapter(list[StepLog])


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer | None, methods: Sequence[Method], log: list[StepLog]
) -> None:
    """Without an optimiser, it marks the stage as finished."""
    tensors = {f"model/{name}": tensor for name, tensor in _changing(model).items()}
    for index, state in (optimizer.state_dict()["state"] if optimizer else {}).items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    tensors |= method_states(methods) | {"log": as_tensor(_LOG.dump_json(log))}
    # Every process helps to gather a sharded tensor, so any number of processes can resume from the file.
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    to_host = in_file if is_sharded(model) else Tensor.cpu
    kept = {name: to_host(tensor) for name, tensor in gathered if not processes.index()}
    processes.on_first(write_tensors)(path, kept, over=str(not optimizer))


def load_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer, methods: Sequence[Method]
) -> tuple[list[StepLog], bool]:
    """Restore everything; return the log so far, and whether the stage is finished."""
    tensors, metadata = read_tensors(path, "Delete it, and the same command trains from the start.")
    tensors = with_present_names(tensors, model)
    if under("model/", tensors).keys() != _changing(model).keys():
        raise InputError(
            f"{path} holds other weights than this run trains. Install the libraries that run.json lists, "
            "or delete it, and the same command trains from the start."
        )
    with torch.no_grad():
        for name, tensor in _changing(model).items():
            tensor.copy_(sliced_like(tensors[f"model/{name}"], tensor))
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for name, tensor in under("optimizer/", tensors).items():
        index, key = name.split("/")
        state.setdefault(int(index), {})[key] = sliced_like(tensor, weights[int(index)]).clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    restore_methods(methods, tensors)
    return _LOG.validate_json(tensors["log"].numpy().tobytes()), metadata["over"] == "True"


def _changing(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return changing_weights(model) | {
        name: buffer for name, buffer in model.named_buffers() if name in stored
    }


def method_states(methods: Sequence[Method]) -> dict[str, Tensor]:
    return {f"method/{one.name}/{key}": value for one in methods for key, value in one.state().items()}


def restore_methods(methods: Sequence[Method], tensors: Mapping[str, Tensor]) -> None:
    for method in methods:
        state = under(f"method/{method.name}/", tensors)
        method.load_state({key: value.clone() for key, value in state.items()})


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def as_tensor(json: bytes) -> Tensor:
    """Long JSON would overflow the file's header, so it is stored as a tensor."""
    return torch.frombuffer(bytearray(json), dtype=torch.uint8)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        save_file(plain, partial, {"format": str(FORMAT), **metadata, "checksum": tensors_checksum(plain)})


def read_tensors(
    path: Path, cure: str, needs_checksum: bool = True
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. `cure` ends the message about a damaged file."""
    try:
        return load_tensors(path, require_checksum=needs_checksum)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). {cure}") from error
