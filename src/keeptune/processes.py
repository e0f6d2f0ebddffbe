"""The processes of a run that torchrun or `accelerate launch` started.

All of them run the same job. They divide its rows, agree on every decision, and leave the writing to the
first. Outside `together`, and with no launcher, there is one process and everything here is trivial.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

_TIMEOUT = timedelta(hours=6)  # the others wait while one tokenises a large file, or saves a large model
_group: ContextVar[Any] = ContextVar("group", default=None)


def launched_index() -> int:
    """This process's rank under a launcher, whether or not it has joined the group."""
    return int(os.environ.get("RANK") or 0) if int(os.environ.get("WORLD_SIZE") or 1) > 1 else 0


def count() -> int:
    group = _group.get()
    return 1 if group is None else group.size()


def index() -> int:
    group = _group.get()
    return 0 if group is None else group.rank()


@contextmanager
def together() -> Iterator[None]:
    """Every process must enter, with the same arguments to the job."""
    with _within(_join() if int(os.environ.get("WORLD_SIZE") or 1) > 1 else None):
        yield


@contextmanager
def alone() -> Iterator[None]:
    """For work that the others are not doing at the same time."""
    with _within(None):
        yield


def gathered(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if count() == 1:
        return [value]
    from torch import distributed

    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value, _group.get())
    return values


def pooled(values: Iterable[T]) -> list[T]:
    return [value for share in gathered(list(values)) for value in share]


def summed(tensor: "Tensor") -> "Tensor":
    """All-reduce in place."""
    if count() > 1:
        from torch import distributed

        distributed.all_reduce(tensor, group=_group.get() if tensor.is_cpu else None)
    return tensor


def on_first(function: Callable[P, T]) -> Callable[P, T]:
    """Once all have arrived, the first process alone calls it. All get its result, or its error."""

    @wraps(function)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        if count() == 1:
            return function(*arguments, **options)
        gathered(None)  # nobody is still reading what is about to change
        if index():
            result, failure = gathered((None, None))[0]
            if failure is not None:
                raise failure
            return result  # type: ignore[return-value]
        try:
            with alone():
                own = function(*arguments, **options)
        except Exception as error:
            gathered((None, error))
            raise
        gathered((own, None))
        return own

    return shared


def if_first(function: Callable[P, object], *arguments: P.args, **options: P.kwargs) -> None:
    """Like `on_first`, but nobody waits: for cleaning up after an error that not all may have met."""
    if not index():
        with alone():
            function(*arguments, **options)


@contextmanager
def _within(group: Any) -> Iterator[None]:
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@cache
def _join() -> Any:
    """A process group for CPU tensors. The default group, which the caller may have made, has the GPUs."""
    import torch
    from torch import distributed

    if not distributed.is_initialized():
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK") or 0) % gpus)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_TIMEOUT)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.new_group(backend="gloo", timeout=_TIMEOUT)
