"""Reads SciPy's sparse matrices in stored order, merging no duplicates and dropping no stored zeros."""

from typing import Any

import numpy as np

from segred._arguments import require_rank
from segred._devices import as_array
from segred._engine import Array
from segred._pattern import Pattern, Side, checked_pattern


def entries_of(a: Any, validate: bool) -> tuple[Array, Pattern]:
    """Return the values and the pattern, for one product."""
    import scipy.sparse  # slow, and of no use to other calls

    if not scipy.sparse.issparse(a):
        raise TypeError(f"a must be a segred.CSR, a segred.COO or a SciPy sparse matrix, not {type(a).__name__}")
    require_rank(a, "a", 2)
    height, width = map(int, a.shape)
    if a.format in ("csr", "csc"):
        outer, inner = (height, width) if a.format == "csr" else (width, height)
        used = slice(a.indptr[-1] if len(a.indptr) else 0)  # SciPy allows spare room after the entries
        values, sides = (
            a.data[used],
            (Side("a.indptr", a.indptr, outer, True), Side("a.indices", a.indices[used], inner)),
        )
        sides = sides if a.format == "csr" else (sides[1], sides[0])
    else:
        values, rows, columns = _coordinates(a)
        sides = Side("a.row", rows, height), Side("a.col", columns, width)
    values = as_array(values, "a.data")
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
