"""SciPy's sparse products, or on a GPU cuSPARSE's through CuPy. A segment sum is a product with a matrix of ones."""

from typing import Any

import numpy as np
import scipy.sparse

from ..cases import Bags, Matmul, Reduction
from ..peers import Call, Peer


def _product(a: Any, b: Any, peer: Peer) -> Call:
    if peer.device == "cuda":
        import cupy
        import cupyx.scipy.sparse

        arrays = tuple(map(cupy.asarray, (a.data, a.indices, a.indptr)))
        a, b = getattr(cupyx.scipy.sparse, f"{a.format}_matrix")(arrays, a.shape), cupy.asarray(b, order="F")
    return lambda: a @ b


def reduction(case: Reduction, peer: Peer) -> Call:
    data, ids = case.inputs()
    if case.operation != "sum" or data.itemsize == 2:
        raise NotImplementedError("this is no product of SciPy's")
    # As CSC, the ids are the matrix. Where CSR is quicker and the ids are in order already, it gets that.
    arrays = np.ones(case.rows, data.dtype), ids, np.arange(case.rows + 1, dtype=ids.dtype)
    a = scipy.sparse.csc_array(arrays, (case.segments, case.rows))
    is_sorted = case.spread == "sorted"
    by_rows = (case.grouped or is_sorted) if peer.device == "cuda" else (case.grouped and is_sorted)
    return _product(a.tocsr() if by_rows else a, data, peer)


def bags(case: Bags, peer: Peer) -> Call:
    table, indices, ids = case.inputs()
    arrays = (
        np.ones(case.lookups, table.dtype),
        indices,
        np.searchsorted(ids, np.arange(case.bags + 1)).astype(ids.dtype),
    )
    return _product(scipy.sparse.csr_array(arrays, (case.bags, case.table)), table, peer)


def matmul(case: Matmul, peer: Peer) -> Call:
    return _product(*case.for_peers(), peer)
