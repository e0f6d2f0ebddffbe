"""Faster fp32 matrix products on AMD CPUs with AVX-512.

Torch multiplies with MKL, which leaves half of such a CPU unused. Torch hands the products to oneDNN
instead once they are *allowed* to round to bf16. Only matrix units (AMX) do round, so
without them the products stay fp32.

oneDNN is slow to begin a product, and fused attention makes hundreds of tiny ones, so that takes other ways.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_UNSET, _THROUGH_ONEDNN = "none", "bf16"
_SIDE = 256  # torch keeps small products for MKL
# oneDNN compiles a kernel for each new shape, which made a tiny model's step ten times as long.
_FEWEST_WEIGHTS = 30_000_000
_FEW_QUERIES = 256  # with more, fused attention is faster through oneDNN
_QUERIES_OF_A_TOKEN = 16  # transformers lays the heads that share their keys out as queries
_JOB: ContextVar[ExitStack] = ContextVar("job")
_OURS = ContextVar("ours", default=False)  # the setting is keeptune's, and not the user's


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
        _OURS.set(_in_full_precision())
        _use_onednn(True)
        yield
    finally:
        _OURS.set(False)
        _use_onednn(False)


def _use_onednn(wanted: bool) -> None:
    precision = _THROUGH_ONEDNN if wanted and _OURS.get() else _UNSET
    torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]


def attention(query: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Torch's own, which on a short block is left to MKL, forwards and backwards."""
    if not _OURS.get() or query.shape[2] > _FEW_QUERIES:
        return scaled_dot_product_attention(query, *arguments, **options)
    _use_onednn(False)
    try:
        output = scaled_dot_product_attention(query, *arguments, **options)
    finally:
        _use_onednn(True)
    if output.grad_fn:
        output.grad_fn.register_prehook(lambda _: _use_onednn(False))
        output.grad_fn.register_hook(lambda *_: _use_onednn(True))
    return output


def decoding() -> AbstractContextManager[object]:
    """Meanwhile a new token's attention is two products for all rows and heads."""
    return _Decoding() if _OURS.get() else nullcontext()


class _Decoding(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        usual = func is scaled_dot_product_attention and len(args) <= 4
        return (_token_attention if usual else func)(*args, **kwargs or {})


def _token_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """Each [rows, heads, positions, width]. Any other call goes to torch as it is."""
    by_row = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[1:-1] == (1, 1))
    causal = options.get("is_causal") or options.get("dropout_p")
    if causal or not by_row or query.ndim != 4 or query.shape[2] > _QUERIES_OF_A_TOKEN:
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    # Some families' scores are large and close together, and bf16 would round their differences away.
    with torch.autocast("cpu", enabled=False):
        scores = grouped.float() @ key.float().mT * (options.get("scale") or query.shape[3] ** -0.5)
    if attn_mask is not None:
        scores.masked_fill_(~attn_mask, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1).to(value.dtype) @ value).view(*query.shape[:3], -1)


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
