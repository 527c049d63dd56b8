"""numpy-groupies, with its Numba loops."""

import numpy as np
from numpy_groupies.aggregate_numba import aggregate

from ..cases import Reduction
from ..peers import Call, Peer


def reduction(case: Reduction, peer: Peer) -> Call:
    data, ids = case.inputs()
    if data.itemsize == 2:
        raise NotImplementedError("Numba has no half types")
    fill = np.finfo(data.dtype).min if case.operation == "max" else 0
    options = {"size": case.segments, "fill_value": fill, "dtype": data.dtype, "axis": 0 if case.width > 1 else None}
    return lambda: aggregate(ids, data, case.operation, **options)
