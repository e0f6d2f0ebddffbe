"""Under FSDP, whole weights stay out of a process's own memory: they lie in files, which it maps.

The system reads such a tensor in as it is used, drops it when memory is short, and holds it once for all the
processes of a machine. A weight that is used as it was saved is mapped from the model's own file already.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import patch_environment
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from keeptune import processes
from keeptune.runs.cache import cache_folder
from keeptune.runs.checksums import tensors_checksum

_LARGE = 1 << 16  # bytes


def in_file(tensor: Tensor) -> Tensor:
    """The same values on the host, in a nameless file that is gone with the tensor."""
    tensor = tensor.cpu()
    if tensor.nbytes < _LARGE:
        return tensor
    # The cache is on a disk, where the temporary folder may be in memory.
    with NamedTemporaryFile(dir=cache_folder()) as file:
        _write(tensor, Path(file.name))
        return _mapped(Path(file.name), tensor, shared=True)


class ResultsInFiles(TorchDispatchMode):
    """Every large tensor that is computed meanwhile goes to a file: for merging and saving a whole model."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        new = type(result) is Tensor and not any(one.alias_info for one in op._schema.returns)
        return in_file(result) if new and result.is_cpu and result.is_contiguous() else result


@contextmanager
def loading_into_files() -> Iterator[None]:
    """A weight that loading converts, in type or layout, goes to a file at once. Every process must enter."""
    host = socket.gethostname()
    with ExitStack() as stack:
        own = stack.enter_context(TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True))
        folder = Path(dict(processes.gathered((host, own)))[host])

        def store(_: nn.Module, __: str, weight: Tensor | None) -> None:
            if weight is None or not weight.is_cpu or weight.nbytes < _LARGE:
                return
            if weight.untyped_storage().resizable():  # a mapped one is not
                path = folder / tensors_checksum({"": weight.data})
                with FileLock(f"{path}.lock"):
                    if not path.exists():
                        _write(weight.data, partial := path.with_suffix(".partial"))
                        partial.rename(path)
                weight.data = _mapped(path, weight, shared=False)

        stack.enter_context(register_module_parameter_registration_hook(store))
        # Transformers' threads would convert all the weights before it takes the first.
        stack.enter_context(patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"))
        yield
        processes.gathered(None)  # all have mapped the files, which then need no names


def _write(tensor: Tensor, path: Path) -> None:
    """Not through a mapping, where a full disk would kill the process without a message."""
    path.write_bytes(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)


def _mapped(path: Path, like: Tensor, shared: bool) -> Tensor:
    """With `shared`, a change to the tensor goes to the file. Without, it is this process's alone."""
    return torch.from_file(str(path), shared, like.numel(), dtype=like.dtype, device="cpu").view(like.shape)
