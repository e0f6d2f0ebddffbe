"""Linear centred kernel alignment (CKA), from the unbiased estimator of HSIC on minibatches."""

import math

from torch import Tensor

_MINIBATCH = 256
_FEWEST_TOKENS = 4  # the estimator divides by n - 3


def cka(first: Tensor, second: Tensor) -> float | None:
    """Each is [tokens, width], in random order. The minibatches are summed first and divided after."""
    if len(first) < _FEWEST_TOKENS:
        return None
    parts = math.ceil(len(first) / _MINIBATCH)
    across = within_first = within_second = 0.0
    for x, y in zip(first.tensor_split(parts), second.tensor_split(parts), strict=True):
        one, other = _kernel(x), _kernel(y)
        across += _hsic(one, other)
        within_first += _hsic(one, one)
        within_second += _hsic(other, other)
    return across / math.sqrt(within_first * within_second) if min(within_first, within_second) > 0 else None


def _kernel(states: Tensor) -> Tensor:
    # The estimate does not depend on the mean, but a large one would cancel away its digits.
    centred = states.double() - states.double().mean(0)
    return (centred @ centred.T).fill_diagonal_(0)


def _hsic(one: Tensor, other: Tensor) -> float:
    n = len(one)
    totals = one.sum() * other.sum() / ((n - 1) * (n - 2))
    rows = 2 * one.sum(0) @ other.sum(0) / (n - 2)
    return float((one * other).sum() + totals - rows) / (n * (n - 3))
