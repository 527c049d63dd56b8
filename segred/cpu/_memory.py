"""Allocates rows so that they touch as few cache lines as possible."""

import math

import numpy as np

from segred._dtypes import UINT8, DType
from segred._engine import Array
from segred.cpu._intrinsics import CACHE_LINE

_WORTH_ALIGNING = 1 << 16  # bytes


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + CACHE_LINE, UINT8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE)
