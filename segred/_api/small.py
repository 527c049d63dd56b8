"""A shortcut for small, tidy NumPy input, on which the general front end would take longer than the fold."""

import math
from typing import Any

import numpy as np

from segred._dtypes import FLOAT32, FLOAT64, INT32, INT64
from segred._engine.records import Array, Ids, terms_of
from segred._primitives import folds
from segred.cpu._backend import CpuBackend

_MOST_ELEMENTS = 1 << 18


def reduce_small(operation: str, is_sorted: bool, data: Any, ids: Any, segments: Any) -> Array | None:
    """Reduce along axis 0. Return None for any other input, bad ids included, so that it takes the general way."""
    if not (type(data) is type(ids) is np.ndarray and type(segments) is int and data.shape[:1] == ids.shape):
        return None
    dtype, shape = data.dtype, (segments, *data.shape[1:])
    is_tidy = data.flags.c_contiguous and ids.flags.c_contiguous and ids.flags.aligned and ids.ndim == 1
    is_small = 0 < data.size <= _MOST_ELEMENTS and 0 < math.prod(shape) <= _MOST_ELEMENTS
    if not (is_tidy and is_small and dtype in (FLOAT32, FLOAT64) and ids.dtype in (INT32, INT64)):
        return None
    count, backend = ids.size, CpuBackend()
    fold, ending, _ = folds.plan(operation, dtype, *folds.default_result(operation, dtype, is_sorted))
    terms = terms_of(data.reshape(1, count, -1), None, count)
    out = backend.fold(fold, terms, Ids(ids, count, segments, not is_sorted, is_sorted), ending)
    return None if backend.saw_fault() else out.reshape(shape)
