"""NumPy: reduceat for sorted ids, and ufunc.at for unsorted scalars."""

from typing import Any

import numpy as np

from ..cases import Reduction
from ..peers import Call, Peer


def reduction(case: Reduction, peer: Peer) -> Call:
    (data, ids), is_max = case.inputs(), case.operation == "max"
    if data.itemsize == 2 or (case.width > 1 and case.spread != "sorted"):
        raise NotImplementedError("NumPy has no quick loop for this")
    ufunc, start = (np.maximum, np.finfo(data.dtype).min) if is_max else (np.add, 0)
    ids = ids.astype(np.intp)

    def call() -> Any:
        out = np.full((case.segments, *case.row_shape), start, data.dtype)
        if case.spread == "sorted":
            starts = np.flatnonzero(np.diff(ids, prepend=-1))
            out[ids[starts]] = ufunc.reduceat(data, starts)
        else:
            ufunc.at(out, ids, data)
        return out / np.maximum(np.bincount(ids, minlength=case.segments), 1) if case.operation == "mean" else out

    return call
