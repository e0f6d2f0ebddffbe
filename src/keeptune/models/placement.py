"""Which device a model runs on, in which precision, and how much memory is free there."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.models.host_memory import ResultsInFiles, loading_into_files
from keeptune.models.sharding import shard

Precision = Literal["fp32", "bf16"]

_FOR_WEIGHTS = 0.85  # of a GPU that holds a frozen model; the rest is for activations and logits


@dataclass(frozen=True)
class Placement:
    """With bf16 the products are computed in bf16; trained weights always stay in fp32."""

    device: torch.device
    precision: Precision
    fsdp: bool = False
    # For a frozen model whose blocks lie on several GPUs: the bytes of weights that each may hold.
    spread: tuple[int, ...] = field(default=(), repr=False)

    @property
    def processes(self) -> int:
        return processes.count()

    def place(self, model: Any) -> Any:
        return shard(model, self.device, self.frozen_dtype) if self.fsdp else model.to(self.device)

    def loading(self) -> AbstractContextManager[object]:
        """Around `from_pretrained`."""
        return loading_into_files() if self.fsdp else nullcontext()

    def whole_model(self) -> AbstractContextManager[object]:
        """Around work that makes new tensors of a whole model's size, such as merging and saving."""
        return ResultsInFiles() if self.fsdp else nullcontext()

    @property
    def loading_options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"device_map": "auto", "max_memory": dict(enumerate(self.spread))} if self.spread else {}

    def holding(self, size: float) -> "Placement | None":
        """For a frozen model of so many bytes: on all the GPUs if one is too small, or None if they are."""
        if self.device.type != "cuda" or size <= _FOR_WEIGHTS * self.free_bytes():
            return self
        room = tuple(int(_FOR_WEIGHTS * _free_on(gpu)) for gpu in range(torch.cuda.device_count()))
        if len(room) == 1:
            return self if size < self.free_bytes() else None
        return replace(self, spread=room) if size <= sum(room) else None

    @property
    def frozen_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def free_bytes(self) -> int:
        """The least that any process has, so that all make the same choices."""
        return min(processes.gathered(self._own_free_bytes()))

    def _own_free_bytes(self) -> int:
        if self.device.type == "cuda":
            return _free_on(self.device)
        free = psutil.virtual_memory().available
        # Inside a container the host's figure is too high.
        for limit in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
            with suppress(OSError, ValueError):
                free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
        return free // (int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if processes.count() > 1 else 1)


def _free_on(gpu: torch.device | int) -> int:
    """The driver counts what torch keeps for its next tensors as used."""
    return (
        torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    )


def choose_placement(
    device: str | None = None, precision: Precision | None = None, fsdp: bool = False
) -> Placement:
    """The dtype of the checkpoint plays no part: most CPUs run bf16 far slower than fp32."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available["mps"] &= processes.count() == 1  # it cannot exchange gradients
    if fsdp and processes.count() == 1:
        raise InputError(
            "--fsdp divides a model between processes. Start several with torchrun, or leave it out."
        )
    device = device or next(kind for kind, there in available.items() if there)
    if not available[device]:
        raise InputError(
            f'There is no {device} device here. Remove the setting "device", or set it to "cpu".'
        )
    native_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Placement(torch.device(device), precision or ("bf16" if native_bf16 else "fp32"), fsdp)


def unsharded_placement(device: str | None, precision: Precision | None) -> Placement:
    """For a job that trains, and has no FSDP."""
    if launcher_wants_fsdp():
        progress.warn(
            "Only tune, sweep and study use FSDP. Here each process holds the whole model, as under DDP."
        )
    return choose_placement(device, precision)


def launcher_wants_fsdp() -> bool:
    return processes.count() > 1 and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
