"""A checkpoint is one safetensors file, replaced atomically. Nothing in it is pickled."""

from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes
from keeptune.errors import InputError, first_line
from keeptune.models.adapters import changing_weights
from keeptune.models.sharding import sliced_like, whole
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import tensors_checksum
from keeptune.runs.folder import require_known_format
from keeptune.runs.records import FORMAT, StepLog
from keeptune.train.method import Method

_LOG = TypeAdapter(list[StepLog])


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer | None, methods: Sequence[Method], log: list[StepLog]
) -> None:
    """With no optimiser, the stage is over."""
    tensors = {f"model/{name}": tensor for name, tensor in _changing(model).items()}
    for index, state in (optimizer.state_dict()["state"] if optimizer else {}).items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    for method in methods:
        tensors |= {f"method/{method.name}/{key}": value for key, value in method.state().items()}
    # A long log would overflow the file's header.
    tensors["log"] = torch.frombuffer(bytearray(_LOG.dump_json(log)), dtype=torch.uint8)
    # Every process helps to make a sharded tensor whole, so any number of them can go on from the file.
    wholes = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    _write(
        path, {name: one.cpu().contiguous() for name, one in wholes if not processes.index()}, not optimizer
    )


@processes.on_first
def _write(path: Path, tensors: dict[str, Tensor], over: bool) -> None:
    metadata = {"format": str(FORMAT), "over": str(over), "checksum": tensors_checksum(tensors)}
    with replacing(path) as partial:
        save_file(tensors, partial, metadata)


def load_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer, methods: Sequence[Method]
) -> tuple[list[StepLog], bool]:
    """Restore everything; return the log so far, and whether the stage is over."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format", "")
            require_known_format(path, int(version) if version.isdigit() else None)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        if metadata.get("checksum") != tensors_checksum(tensors):
            raise SafetensorError("its checksum does not match")
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Delete it, and the same command trains from the start."
        ) from error

    with torch.no_grad():
        for name, tensor in _changing(model).items():
            tensor.copy_(sliced_like(tensors[f"model/{name}"], tensor))
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for name, tensor in _under("optimizer/", tensors).items():
        index, key = name.split("/")
        state.setdefault(int(index), {})[key] = sliced_like(tensor, weights[int(index)]).clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for method in methods:
        method.load_state(
            {key: value.clone() for key, value in _under(f"method/{method.name}/", tensors).items()}
        )
    return _LOG.validate_json(tensors["log"].numpy().tobytes()), metadata["over"] == "True"


def _changing(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return changing_weights(model) | {
        name: buffer for name, buffer in model.named_buffers() if name in stored
    }


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
