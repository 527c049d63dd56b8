"""The host's memory: how much there is, and arrays whose rows touch as few cache lines as possible."""

import contextlib
import functools
import math
import os
import sys
from pathlib import Path

import numpy as np

from segred._dtypes import UINT8, DType
from segred._engine.records import Array
from segred.cpu._intrinsics import CACHE_LINE

_WORTH_ALIGNING = 1 << 16  # bytes
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def capacity() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize
    with contextlib.suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + CACHE_LINE, UINT8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE)
