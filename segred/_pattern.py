"""Where a sparse matrix's entries stand, and the order in which a product visits them."""

from __future__ import annotations

from typing import Any, NamedTuple

from segred._arguments import as_ids, require_rank
from segred._devices import backend_for
from segred._dtypes import position_type
from segred._engine import Array, Backend, Grouping, Ids, Shape, terms_of
from segred._partition import Partition, add_offsets, as_offsets
from segred._validation import Checks


class Walk(NamedTuple):
    """A product as a fold: row s of the result sums ``values[order[i]] * b[indices[i]]`` over segment s."""

    by: Ids | Grouping
    indices: Array
    order: Array | None


class Pattern:
    """The row and the column of each entry, in stored order."""

    def __init__(self, rows: Partition, columns: Partition) -> None:
        self.rows, self.columns = rows, columns
        self._sorted_walks: dict[bool, Walk] = {}

    @property
    def shape(self) -> Shape:
        return self.rows.segments, self.columns.segments

    def _sides(self, adjoint: bool) -> tuple[Partition, Partition]:
        return (self.columns, self.rows) if adjoint else (self.rows, self.columns)

    def stored_walk(self, adjoint: bool) -> Walk:
        """Leave any sorting to the fold, which may do without."""
        outer, inner = self._sides(adjoint)
        return Walk(outer.given, inner.ids.values, None)

    def sorted_walk(self, adjoint: bool) -> Walk:
        """Sort the entries, once for all products."""
        if adjoint not in self._sorted_walks:
            outer, inner = self._sides(adjoint)
            (offsets, order, segments), indices = outer.grouping, inner.ids.values
            if order is not None:
                with backend_for({"indices": indices}) as backend:
                    indices = permuted(backend, indices, order, keep=True)
            self._sorted_walks[adjoint] = Walk(Grouping(offsets, None, segments), indices, order)
        return self._sorted_walks[adjoint]


def permuted(backend: Backend, values: Array, order: Array, keep: bool) -> Array:
    terms = terms_of(backend.panels(values, (1, values.size, 1)), backend.integers(order), order.size)
    return backend.gather(terms, keep).reshape(order.shape)


class Side(NamedTuple):
    """One of the two arrays that say where entries stand, as it was given."""

    name: str
    array: Any
    bound: int  # the matrix's length along this axis
    compressed: bool = False  # whether it holds offsets


def checked_pattern(values: Array, values_name: str, sides: tuple[Side, Side], validate: bool, keep: bool) -> Pattern:
    """Check the rows and columns, on the device of the values. With `keep`, copy them."""
    require_rank(values, values_name, 1)
    arrays = {side.name: (as_offsets if side.compressed else as_ids)(side.array, side.name) for side in sides}
    for name, _, bound, compressed in sides:
        if compressed and arrays[name].size != bound + 1:
            raise ValueError(f"{name} has {arrays[name].size} entries, but the matrix's shape needs {bound + 1}")
        if not compressed and arrays[name].shape != values.shape:
            raise ValueError(f"{name} has shape {arrays[name].shape}, but {values_name} has shape {values.shape}")

    with backend_for({values_name: values, **arrays}) as backend:
        checks, ids = Checks(backend, validate=True), {}
        for name, _, bound, compressed in sides:
            if compressed:
                ids[name] = add_offsets(checks, arrays[name], name)
            elif validate:
                ids[name] = checks.add(name, arrays[name], bound)
        surveys = dict(zip(ids, checks.survey(), strict=True))

        def partition(side: Side) -> Partition:
            name, _, bound, compressed = side
            if compressed:
                offsets = Partition.from_offsets(backend, ids[name], surveys[name], name)
                if offsets.count != values.size:
                    raise ValueError(f"{name} ends at {offsets.count}, but {values_name} has {values.size} entries")
                return offsets
            given = ids[name].values if validate else backend.integers(arrays[name])
            given = backend.copy(given, position_type(bound)) if keep else given
            return Partition(Ids(given, values.size, bound, True, validate and surveys[name].ascending), values.size)

        return Pattern(*map(partition, sides))
