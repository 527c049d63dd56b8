"""The host's memory: how much there is, and arrays whose rows touch as few cache lines as possible."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array, Shape, address_of
from segred._core.dtypes import UINT8, DType
from segred._core.tracing import Symbol, Trace
from segred.cpu._intrinsics import CACHE_LINE

_WORTH_ALIGNING = 1 << 16  # bytes
_WORTH_HUGE_PAGES = 4 << 20
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def capacity() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize
    with contextlib.suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed


def allocate(trace: Trace, shape: Shape, dtype: DType, zeros: bool = False) -> Symbol:
    """Trace the making of an ndarray."""
    size = math.prod(shape) * dtype.itemsize
    make = np.zeros if zeros else np.empty
    return trace.call(make, shape, dtype) if size < _WORTH_ALIGNING else trace.call(_aligned, make, shape, dtype, size)


def _aligned(make: Callable[..., NDArray[Any]], shape: Shape, dtype: DType, size: int) -> NDArray[Any]:
    # An array a little short of the size from which NumPy asks for huge pages, as a million floats are, gets two.
    is_just_short = _WORTH_HUGE_PAGES * 3 // 4 <= size < _WORTH_HUGE_PAGES
    room, alignment = (_WORTH_HUGE_PAGES, _WORTH_HUGE_PAGES // 2) if is_just_short else (size, CACHE_LINE)
    buffer = make(room + alignment, UINT8)
    return np.ndarray(shape, dtype, buffer, -address_of(buffer) % alignment)


def prefer_huge_pages(trace: Trace, array: Array) -> None:
    """Ask for what NumPy asks for its own arrays. A fresh one's page faults otherwise take longer than filling it."""
    if sys.platform == "linux" and array.nbytes >= _WORTH_HUGE_PAGES:
        trace.call(_advise, array.storage.address, array.nbytes)


def _advise(address: int, size: int) -> None:
    skipped = -address % mmap.PAGESIZE
    ctypes.pythonapi.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
