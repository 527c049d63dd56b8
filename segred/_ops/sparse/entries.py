"""A sparse matrix of any format as values with a row and a column each, in stored order.

No duplicates are merged, and no stored zeros dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from segred._core.dtypes import INT64, position_type
from segred._ops.frozen import HeldIds
from segred._ops.reduce.primitives import Gather
from segred._ops.segments import Keep, OffsetsToIds, Sort
from segred._runtime.adapters import Operand
from segred._runtime.arguments import Validate, as_offsets, require_rank
from segred._runtime.dispatch import apply, apply_all
from segred._runtime.ids import AnyIds, GroupedIds, PlainIds, Rule
from segred._runtime.operands import as_ids, as_operand, require_together, wrap


class Entries(NamedTuple):
    values: Operand
    rows: AnyIds
    columns: AnyIds
    held: list[HeldIds] | None = None  # where a `CSR` or `COO` holds the arrays of the two
    sorted_values: list[Any] | None = None  # where it holds its values in the order of each axis's sort

    def prepared(self, axis: int, sorts: bool, row_bytes: int = 0) -> Entries:
        """Add what folds along one axis would otherwise work out at every call, if there is a place to keep it."""
        sides = [self.rows, self.columns]
        by, other = sides[axis], sides[1 - axis]
        needs_ids, needs_sort = other.values is None, sorts and isinstance(by, PlainIds)
        if self.held is None or not (needs_ids or needs_sort) or not _may_keep(sides):
            return self
        if needs_ids:
            sides[1 - axis] = other = other.replace(values=apply(OffsetsToIds(other)))
        if needs_sort:
            offsets, order, sorted_rows = apply_all(Sort(by, other, row_bytes))
            sides[axis] = GroupedIds(by.shape, offsets, by.rule, order, by.values, sorted_rows)
        if _may_keep(sides):
            self.held[:] = map(HeldIds.of, sides)
        return self._replace(rows=sides[0], columns=sides[1])

    def in_order(self, axis: int) -> Entries:
        """Return the entries as an axis's kept sort has them, if the values cannot change. This loses stored order."""
        (by, other), values = (self.columns, self.rows) if axis else (self.rows, self.columns), self.values
        if self.sorted_values is None or values.adapter.is_shared(values.raw):
            return self
        if not isinstance(by, GroupedIds) or by.sorted_rows is None or by.order is None:
            return self
        rule = by.rule.without_checks()
        if self.sorted_values[axis] is None and values.may_keep():
            self.sorted_values[axis] = apply(
                Gather(values, None, PlainIds(by.order, by.size, rule), 0, values.dtype)
            ).raw
        sides = GroupedIds(by.shape, by.offsets, rule), PlainIds(by.sorted_rows, other.bound, rule)
        return Entries(wrap(self.sorted_values[axis]), sides[axis], sides[1 - axis])


def _may_keep(sides: Sequence[AnyIds]) -> bool:
    return all(array.may_keep() for side in sides for array in side.arrays())


class Side(NamedTuple):
    """One of the two arrays that say where entries stand, as it was given."""

    name: str
    array: Any
    bound: int  # the matrix's length along this axis
    compressed: bool = False  # whether it holds offsets


def entries_from(
    values: Any, values_name: str, rows: Side, columns: Side, function: str, validate: Validate
) -> Entries:
    """Check the shapes now. The values of the ids are for whichever primitive takes the entries to check."""
    values = as_operand(values, values_name, if_empty=INT64)

    def as_side(name: str, given: Any, bound: int, compressed: bool) -> AnyIds:
        array, rule = as_offsets(given, name) if compressed else as_ids(given, name), Rule(name, function, validate)
        require_together({values_name: values, name: array})
        if compressed and array.size != bound + 1:
            raise ValueError(f"{name} has {array.size} entries, but the matrix's shape needs {bound + 1}")
        if not compressed and array.shape != values.shape:
            raise ValueError(f"{name} has shape {array.shape}, but {values_name} has shape {values.shape}")
        return GroupedIds(values.shape, array, rule, trusted=False) if compressed else PlainIds(array, bound, rule)

    require_rank(values, values_name, 1)
    return Entries(values, as_side(*rows), as_side(*columns))


def read_scipy(a: Any) -> tuple[Any, str, Side, Side]:
    """Read a matrix of SciPy or CuPy as `Adapter.read_sparse` does."""
    require_rank(a, "a", 2)
    if a.format == "bsr":  # converting it trusts its indices
        blocks = entries_from(*_compressed(a), "sparse_dense_matmul", validate=True)
        apply_all(Keep((blocks.rows, blocks.columns)))
    if a.format in ("csr", "csc", "lil"):
        return _compressed(a.tocsr() if a.format == "lil" else a)
    values, rows, columns = _diagonals(a) if a.format == "dia" else _coordinates(a.tocoo(copy=False))
    return values, "a.data", Side("a.row", rows, int(a.shape[0])), Side("a.col", columns, int(a.shape[1]))


def _compressed(a: Any) -> tuple[Any, str, Side, Side]:
    """Read a matrix with an `indptr`. Each block of a BSR counts as one entry."""
    values, shape = (a.data[:, 0, 0], np.floor_divide(a.shape, a.blocksize)) if a.format == "bsr" else (a.data, a.shape)
    outer, inner = map(int, shape[:: -1 if a.format == "csc" else 1])
    # SciPy allows spare room after the entries.
    used = slice(as_offsets(a.indptr, "a.indptr").raw[-1] if isinstance(a.indptr, np.ndarray) else None)
    offsets, indices = Side("a.indptr", a.indptr, outer, compressed=True), Side("a.indices", a.indices[used], inner)
    rows, columns = (indices, offsets) if a.format == "csc" else (offsets, indices)
    return values[used], "a.data", rows, columns


def _coordinates(a: Any) -> tuple[Any, Any, Any]:
    return a.data, a.row, a.col


def _diagonals(a: Any) -> tuple[Any, Any, Any]:
    # Here tocoo drops zeros, and its order differs between releases.
    length, offsets = min(a.data.shape[1], a.shape[1]), a.offsets.tolist()
    spans = [range(length)[max(offset, 0) : max(a.shape[0] + offset, 0)] for offset in offsets]
    ends = list(itertools.accumulate(map(len, spans), initial=0))
    numbers = np.arange(length, dtype=position_type(max(a.shape)), like=a.offsets)
    values, rows, columns = (np.empty(ends[-1], each.dtype, like=a.offsets) for each in (a.data, numbers, numbers))
    for i, span in enumerate(spans):
        if span:
            entries, inside = slice(ends[i], ends[i + 1]), slice(span.start, span.stop)
            values[entries], rows[entries], columns[entries] = (
                a.data[i, inside],
                numbers[inside] - offsets[i],
                numbers[inside],
            )
    return values, rows, columns
