"""A pretend GPU. Tensors on the devices cpu:1, cpu:2 and so on have real values, and obey CUDA's rules.

    with pretend_gpu() as gpu: ...

Every job then runs on cpu:1. What CUDA refuses raises a RuntimeError: mixing devices, `.numpy()`, and a
generator of the host. `gpu.waits` has the place of each call for which the host would wait for a GPU: reading
a value, indexing by a mask, and a blocking copy in either direction.

Its type is still "cpu", so a branch on that takes the CPU's side. Backward passes are not checked, and
forward-mode derivatives do not work.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from accelerate.utils import patch_environment
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from keeptune.models.placement import Placement

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount", "is_nonzero"}
_ANY_DEVICES = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad


def index_of(tensor):
    """0 on the host."""
    with torch._C.DisableTorchFunction():
        dense = tensor.layout == torch.strided and not tensor.is_meta
        return getattr(tensor.untyped_storage(), "gpu", 0) if dense else 0


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for one in tree for tensor in _tensors(one)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _mark(result, index):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if tensor.layout == torch.strided and not tensor.is_meta:
                tensor.untyped_storage().gpu = index
    return result


@dataclass
class Gpu:
    waits: list = field(default_factory=list)
    checking: bool = True

    def wait(self):
        frame = sys._getframe(1)
        while frame.f_back and ("/torch/" in (name := frame.f_code.co_filename) or name == __file__):
            frame = frame.f_back
        self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    @contextmanager
    def unchecked(self):
        before, self.checking = self.checking, False
        try:
            yield
        finally:
            self.checking = before


class _Operators(TorchDispatchMode):
    """Results lie where their inputs do."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = _tensors((args, *kwargs.values()))
        index = max(map(index_of, tensors), default=0)
        if index and self.gpu.checking:
            self._check(name, tensors, args, kwargs)
        result = op(*args, **kwargs)
        return _mark(result, index) if index and not name.endswith("_") else result

    def _check(self, name, tensors, args, kwargs):
        indices = _tensors(args[1]) if name in _INDEXING else []
        crosses = name == "copy_" and not (index_of(args[0]) and index_of(args[1])) and args[1].ndim
        if (
            name in _READING
            or crosses
            or any(one.dtype == torch.bool or not index_of(one) for one in indices)
        ):
            self.gpu.wait()
        # A single number may lie on the host, unless it is to be changed. So may an index.
        excused = {id(one) for one in tensors if not one.ndim} | {id(one) for one in indices}
        excused -= {id(args[0])} if name.endswith("_") else set()
        devices = {index_of(one) for one in tensors if index_of(one) or id(one) not in excused}
        if len(devices) > 1 and name not in _ANY_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, not {devices}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"A generator of the host is used on the device, in {name}")


class _Calls(TorchFunctionMode):
    """Asking where a tensor lies, and moving or making one."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        source = index_of(args[0]) if args and isinstance(args[0], torch.Tensor) else 0
        if name == "__get__" and source:
            what = getattr(func.__self__, "__name__", "")
            if what in ("device", "is_cpu"):
                return what == "device" and torch.device("cpu", source)
        if func in _BACKWARD:
            with self.gpu.unchecked():
                return func(*args, **kwargs)
        if source and name in ("numpy", "__array__"):
            raise RuntimeError("A tensor on the device cannot be converted to numpy")
        if source and name == "tolist":
            self.gpu.wait()
        if source and name == "__deepcopy__":
            return _mark(func(*args, **kwargs), source)
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and args[1:] and isinstance(args[1], torch.Tensor):
            target = torch.device("cpu", index_of(args[1]))
        elif name == "to" and args[1:] and isinstance(args[1], str | torch.device):
            target = args[1]
        if target is None or name == "_parse_to" or torch.device(target).type != "cpu":
            return func(*args, **kwargs)
        return self._placed(func, name, args, kwargs, source, torch.device(target).index or 0)

    def _placed(self, func, name, args, kwargs, source, index):
        if index and kwargs.get("generator") is not None:
            raise RuntimeError(f"A generator of the host is used on the device, in {name}")
        copies = name in ("to", "cpu", "tensor", "as_tensor")
        if copies and bool(source) != bool(index) and not (index and kwargs.get("non_blocking")):
            self.gpu.wait()
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        elif name == "to" and not isinstance(args[1], torch.Tensor):
            args = (args[0], "cpu", *args[2:])
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or index_of(result) == index:
            return result
        return _mark(result.clone() if copies else result, index)


@contextmanager
def pretend_gpu():
    gpu, make, group = Gpu(), Placement.__init__, torch._C._group_tensors_by_device_and_dtype

    def on_the_gpu(placement, _=None, *arguments, device=None, **options):
        make(placement, torch.device("cpu", 1), *arguments, **options)

    def grouped(*arguments):
        """Torch's optimisers and its clipping ask C++ where their tensors lie."""
        return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in group(*arguments).items()}

    with (
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        mock.patch.object(Placement, "__init__", on_the_gpu),
        patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"),  # other threads would not pretend
        _Calls(gpu),
        _Operators(gpu),
    ):
        yield gpu
