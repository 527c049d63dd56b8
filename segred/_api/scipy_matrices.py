"""Reads sparse matrices of SciPy and CuPy in stored order, merging no duplicates and dropping no stored zeros."""

from typing import Any

import numpy as np

from segred._api.stored import Entries, Side, entries_from
from segred._dispatch import apply_all
from segred._operands.arguments import as_offsets, require_rank
from segred._operands.arrays import as_array
from segred._primitives.structure import Keep


def entries_of(a: Any, validate: bool) -> Entries:
    require_rank(a, "a", 2)
    if a.format == "bsr":  # converting it trusts its indices
        apply_all(Keep(_compressed(a, validate=True)[1:3]))
    if a.format in ("csr", "csc", "lil"):
        return _compressed(a.tocsr() if a.format == "lil" else a, validate)
    values, rows, columns = _diagonals(a) if a.format == "dia" else _coordinates(a.tocoo(copy=False))
    sides = Side("a.row", rows, int(a.shape[0])), Side("a.col", columns, int(a.shape[1]))
    return entries_from(as_array(values, "a.data"), "a.data", *sides, validate)


def _compressed(a: Any, validate: bool) -> Entries:
    """Read a matrix with an `indptr`. Each block of a BSR counts as one entry."""
    values, shape = (a.data[:, 0, 0], np.floor_divide(a.shape, a.blocksize)) if a.format == "bsr" else (a.data, a.shape)
    outer, inner = map(int, shape[:: -1 if a.format == "csc" else 1])
    # SciPy allows spare room after the entries.
    used = slice(as_offsets(a.indptr, "a.indptr")[-1] if isinstance(a.indptr, np.ndarray) else None)
    offsets, indices = Side("a.indptr", a.indptr, outer, compressed=True), Side("a.indices", a.indices[used], inner)
    rows, columns = (indices, offsets) if a.format == "csc" else (offsets, indices)
    return entries_from(as_array(values[used], "a.data"), "a.data", rows, columns, validate)


def _coordinates(a: Any) -> tuple[Any, Any, Any]:
    return a.data, a.row, a.col


def _diagonals(a: Any) -> tuple[Any, Any, Any]:
    # Here tocoo drops zeros, and its order differs between releases.
    columns = np.broadcast_to(np.arange(a.data.shape[1], like=a.offsets), a.data.shape)
    rows = columns - a.offsets[:, None]
    inside = (rows >= 0) & (rows < a.shape[0]) & (columns < a.shape[1])
    return a.data[inside], rows[inside], columns[inside]
