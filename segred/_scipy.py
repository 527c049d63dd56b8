"""Reads SciPy's sparse matrices in stored order, merging no duplicates and dropping no stored zeros."""

from typing import Any

import numpy as np

from segred._arguments import require_rank
from segred._devices import as_array
from segred._engine import Array
from segred._partition import as_offsets
from segred._pattern import Pattern, Side, checked_pattern


def entries_of(a: Any, validate: bool) -> tuple[Array, Pattern]:
    """Return the values and the pattern, for one product."""
    import scipy.sparse  # slow, and of no use to other calls

    if not scipy.sparse.issparse(a):
        raise TypeError(f"a must be a segred.CSR, a segred.COO or a SciPy sparse matrix, not {type(a).__name__}")
    require_rank(a, "a", 2)
    if a.format == "bsr":  # converting it trusts its indices
        _compressed(a, validate=True)
    if a.format in ("csr", "csc", "lil"):
        return _compressed(a.tocsr() if a.format == "lil" else a, validate)
    values, rows, columns = _coordinates(a)
    sides = Side("a.row", rows, int(a.shape[0])), Side("a.col", columns, int(a.shape[1]))
    return values, checked_pattern(as_array(values, "a.data"), "a.data", sides, validate, keep=False)


def _compressed(a: Any, validate: bool) -> tuple[Array, Pattern]:
    """Read a matrix with an `indptr`. Each block of a BSR counts as one entry."""
    values, shape = (a.data[:, 0, 0], np.floor_divide(a.shape, a.blocksize)) if a.format == "bsr" else (a.data, a.shape)
    outer, inner = map(int, shape[:: -1 if a.format == "csc" else 1])
    used = slice(as_offsets(a.indptr, "a.indptr")[-1])  # SciPy allows spare room after the entries
    offsets, indices = Side("a.indptr", a.indptr, outer, compressed=True), Side("a.indices", a.indices[used], inner)
    values, sides = as_array(values[used], "a.data"), (indices, offsets) if a.format == "csc" else (offsets, indices)
    return values, checked_pattern(values, "a.data", sides, validate, keep=False)


def _coordinates(a: Any) -> tuple[Array, Array, Array]:
    if a.format != "dia":
        coo = a.tocoo(copy=False)
        return coo.data, coo.row, coo.col
    # Here tocoo drops zeros, and its order differs between SciPy's releases.
    columns = np.broadcast_to(np.arange(a.data.shape[1]), a.data.shape)
    rows = columns - a.offsets[:, None]
    inside = (rows >= 0) & (rows < a.shape[0]) & (columns < a.shape[1])
    return a.data[inside], rows[inside], columns[inside]
