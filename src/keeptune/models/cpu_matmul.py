"""Faster fp32 matrix products on AMD CPUs with AVX-512.

Torch multiplies with MKL, which leaves half of such a CPU unused. Torch hands the products to oneDNN
instead once they are *allowed* to round to bf16. Only matrix units (AMX) do round, so
without them the products stay fp32.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import nn

_UNSET, _THROUGH_ONEDNN = "none", "bf16"
_SIDE = 256  # torch keeps small products for MKL
# oneDNN compiles a kernel for each new shape, which made a tiny model's step ten times as long.
_FEWEST_WEIGHTS = 30_000_000
_JOB: ContextVar[ExitStack] = ContextVar("job")


@contextmanager
def job_scope() -> Iterator[None]:
    with ExitStack() as job:
        job.callback(_JOB.reset, _JOB.set(job))
        yield


def enable_onednn(model: nn.Module) -> None:
    """Until the job ends, if the model is large enough to gain."""
    job = _JOB.get(None)
    if job and sum(weight.numel() for weight in model.parameters()) >= _FEWEST_WEIGHTS:
        job.enter_context(onednn_matmul())


@contextmanager
def onednn_matmul() -> Iterator[None]:
    """The setting is the whole process's, so one that the user has made is left as it is."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if products.fp32_precision != _UNSET or not _gains():
        yield
        return
    products.fp32_precision = _THROUGH_ONEDNN
    try:
        if not _in_full_precision():
            products.fp32_precision = _UNSET
        yield
    finally:
        products.fp32_precision = _UNSET


def through_onednn() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision == _THROUGH_ONEDNN  # type: ignore[attr-defined]


@cache
def _gains() -> bool:
    if torch.cuda.is_available():  # its libraries ask for one precision for all backends
        return False
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_bf16")) and not cpu.get("amx_bf16")


def _in_full_precision() -> bool:
    """Later releases of oneDNN may round on more CPUs."""
    # fp32 holds this value and its sums exactly, and bf16 rounds it to 1.
    square = torch.full((_SIDE, _SIDE), 1 + 2**-12, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return bool((square @ torch.ones_like(square) > _SIDE).all())
