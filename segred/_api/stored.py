"""A sparse matrix of any format as values with a row and a column each, in stored order."""

from __future__ import annotations

from typing import Any, NamedTuple

from segred._dispatch import apply, apply_all, kept, may_keep
from segred._operands.arguments import as_ids, as_offsets, require_rank
from segred._operands.arrays import require_together
from segred._operands.library import Foreign
from segred._primitives.calls import Operand, arrays_of
from segred._primitives.index import Index
from segred._primitives.structure import Members, Sort
from segred._primitives.sums import Gather


class Entries(NamedTuple):
    values: Operand
    rows: Index
    columns: Index
    kept: list[tuple[Any, ...]] | None = None  # where a `CSR` or `COO` holds the arrays of the two
    sorted_values: dict[int, Operand] | None = None  # where it holds its values in the order of each axis's sort

    def prepared(self, axis: int, sorts: bool) -> Entries:
        """Add what folds along one axis would otherwise work out at every call, if there is a place to keep it."""
        sides = [self.rows, self.columns]
        by, other = sides[axis], sides[1 - axis]
        needs_ids, needs_sort = other.ids is None, sorts and by.offsets is None
        if self.kept is None or not (needs_ids or needs_sort) or not all(map(may_keep, arrays_of(sides))):
            return self
        if needs_ids:
            sides[1 - axis] = other = other._replace(ids=apply(Members(other)))
        if needs_sort:
            offsets, order, partners = apply_all(Sort(by, other))
            sides[axis] = by._replace(offsets=offsets, order=order, partners=partners)
        if all(map(may_keep, arrays_of(sides))):
            self.kept[:] = [tuple(map(kept, side.arrays)) for side in sides]
        return self._replace(rows=sides[0], columns=sides[1])

    def in_order(self, axis: int) -> Entries:
        """Return the entries as an axis's kept sort has them, if the values cannot change. This loses stored order."""
        by, other = (self.columns, self.rows) if axis else (self.rows, self.columns)
        if self.sorted_values is None or isinstance(self.values, Foreign) or by.partners is None:
            return self
        if axis not in self.sorted_values:
            order = Index(by.name, by.shape, by.size, by.order)
            self.sorted_values[axis] = apply(Gather(self.values, None, order, 0, self.values.dtype, True))
        sides = (
            Index(by.name, by.shape, by.bound, offsets=by.offsets),
            Index(by.name, by.shape, other.bound, by.partners),
        )
        return Entries(self.sorted_values[axis], sides[axis], sides[1 - axis])


class Side(NamedTuple):
    """One of the two arrays that say where entries stand, as it was given."""

    name: str
    array: Any
    bound: int  # the matrix's length along this axis
    compressed: bool = False  # whether it holds offsets


def entries_from(values: Operand, values_name: str, rows: Side, columns: Side, validate: bool) -> Entries:
    """Check the shapes now. The values are for whichever primitive takes the entries to check."""

    def index(name: str, array: Any, bound: int, compressed: bool) -> Index:
        array = (as_offsets if compressed else as_ids)(array, name)
        require_together({values_name: values, name: array})
        if compressed and array.size != bound + 1:
            raise ValueError(f"{name} has {array.size} entries, but the matrix's shape needs {bound + 1}")
        if not compressed and array.shape != values.shape:
            raise ValueError(f"{name} has shape {array.shape}, but {values_name} has shape {values.shape}")
        ids, offsets = (None, array) if compressed else (array, None)
        return Index(name, values.shape, bound, ids, offsets, trusted=False, validate=validate)

    require_rank(values, values_name, 1)
    return Entries(values, index(*rows), index(*columns))
