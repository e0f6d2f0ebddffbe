"""Keeping glibc's heap from breaking up under tensors of ever new sizes.

Aligning a tensor leaves a sliver of free memory on either side. glibc parks such slivers in its "fast bins",
where they do not merge with their neighbours, and the hole that the tensor leaves is then just too small for
the next one of its size. Without those bins, full tuning of a 135M model peaks a tenth lower.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_LARGEST_FAST_BIN = 1  # M_MXFAST
_GLIBC_DEFAULT = 16 * ctypes.sizeof(ctypes.c_size_t)  # bytes; the present value cannot be read


@contextmanager
def compact_heap() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc" or "glibc.malloc.mxfast" in os.environ.get("GLIBC_TUNABLES", ""):
        yield
        return
    configure = ctypes.CDLL(None).mallopt
    configure(_LARGEST_FAST_BIN, 0)
    try:
        yield
    finally:
        configure(_LARGEST_FAST_BIN, _GLIBC_DEFAULT)
