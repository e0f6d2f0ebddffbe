"""Cutting a long document into windows."""

from keeptune.inputs.encode import Tokens


def window_stride(max_length: int, prefix: list[int]) -> int:
    """Windows overlap by one token, so that each token of a document is a target exactly once."""
    return max_length - 1 - len(prefix)


def window_bounds(index: int, max_length: int, prefix: list[int]) -> tuple[int, int]:
    """Where a document's window lies. All but the first get the tokenizer's start token put before them."""
    stride = window_stride(max_length, prefix)
    start = len(prefix) + index * stride
    return (start if index else 0), start + stride + 1


def windows(tokens: Tokens, max_length: int, prefix: list[int]) -> list[Tokens]:
    count = max(1, -((len(prefix) + 1 - len(tokens)) // window_stride(max_length, prefix)))
    return [
        tokens.cut(*window_bounds(index, max_length, prefix), prefix if index else None)
        for index in range(count)
    ]
