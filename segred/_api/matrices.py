"""Sparse matrices that were checked once."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable
from typing import Any, Self, TypeAlias

import numpy as np

from segred._api.entry import entry, is_dynamo_reading
from segred._api.frozen import Frozen
from segred._api.stored import Entries, Side, entries_from
from segred._determinism import as_flag
from segred._dispatch import apply_all, copied, kept, may_keep, place_of, placed_like
from segred._dtypes import INT64, DType
from segred._operands.arguments import as_shape
from segred._operands.arrays import as_array, device_name, exported, library_of, to_numpy
from segred._operands.library import Foreign
from segred._primitives.calls import Operand
from segred._primitives.index import Index, held_ids
from segred._primitives.structure import Keep

# For rows and columns: ids, offsets, order and partners. Products fill them in.
Sides: TypeAlias = list[tuple[Any, ...]]


class Matrix(Frozen):
    __slots__ = ("_moved_sides", "_shape", "_sides", "_sorted_values", "_trusted", "_validated", "_values")
    _values: Any
    _shape: tuple[int, ...]
    _sides: Sides
    _moved_sides: dict[Hashable, Sides]  # copies in the places of other values, shared by all with these entries
    _sorted_values: dict[int, Any] | None  # None unless it made its own copy of the values
    _trusted: bool  # whether the sides are known to be sound
    _validated: bool  # whether the entries were checked, so that a fault in them must have come later

    @classmethod
    def _of(
        cls,
        values: Any,
        shape: tuple[int, ...],
        sides: Sides,
        trusted: bool,
        validated: bool,
        is_new: bool = False,
        moved_sides: dict[Hashable, Sides] | None = None,
    ) -> Self:
        return cls._holding(
            _values=values,
            _shape=shape,
            _sides=sides,
            _moved_sides={} if moved_sides is None else moved_sides,
            _sorted_values={} if is_new else None,
            _trusted=trusted,
            _validated=validated,
        )

    def with_values(self, values: Any) -> Self:
        """Return a matrix with the same entries and other values, which shares this one's checks and sorts.

        `values` has one number for each stored entry, and decides where the new matrix lives. As in the constructor,
        only those from PyTorch, JAX or CuPy are shared and not copied. A module that learns them calls this in
        `forward`, so that it never multiplies by a parameter that has since been replaced.

        >>> a = segred.COO(([1.0, 1.0], [0, 1], [1, 0]), shape=(2, 2))
        >>> segred.sparse_dense_matmul(a.with_values([2.0, 3.0]), [1.0, 10.0])
        array([20.,  3.])
        """
        values, sides = keep_values(values, self.nnz), self._sides
        if not is_dynamo_reading():  # a compiled product moves the sides itself
            self._own_sides()
            sides = self._sides_beside(as_array(values, "values"))
        return self._of(values, self._shape, sides, self._trusted, self._validated, True, self._moved_sides)

    def _sharing_entries(self, values: Any) -> Self:
        """Like `with_values`, for values that need no check, copy or move."""
        return self._of(values, self._shape, self._sides, self._trusted, self._validated, False, self._moved_sides)

    def _entries(self, validate: bool) -> Entries:
        values, sides, validate = as_array(self._values, "a"), self._own_sides(), validate and self._validated
        rows, columns = (
            Index("a", values.shape, bound).holding(*parts, trusted=self._trusted, validate=validate)
            for bound, parts in zip(self._shape, sides, strict=True)
        )
        return Entries(values, rows, columns, sides, self._sorted_values)

    def _own_sides(self) -> Sides:
        """Follow the values if they have moved, as a parameter does in ``module.to``, and leave nothing behind."""
        values = as_array(self._values, "a")
        sides = self._sides_beside(values)
        if sides is not self._sides and self._moved_sides.get(place_of(values)) is sides:
            object.__setattr__(self, "_sides", sides)
            self._moved_sides.clear()
        return sides

    def _sides_beside(self, values: Operand) -> Sides:
        """Return the sides as arrays of the kind of some values, on their device."""
        place, columns = place_of(values), self._sides[1][0]
        if place == place_of(held_ids(columns, "a")):
            return self._sides
        if sides := self._moved_sides.get(place):
            return sides
        moved = [[None if x is None else placed_like(held_ids(x, "a"), values) for x in side] for side in self._sides]
        sides = [tuple(map(kept, side)) for side in moved]
        if all(map(may_keep, itertools.chain(*moved))):
            self._moved_sides[place] = sides
        return sides

    @property
    def values(self) -> Any:
        """The stored values. For a matrix that is a gradient, the gradient of each."""
        if self._sorted_values is None or library_of(self._values) or isinstance(self._values, np.ndarray):
            return self._values
        # A device array cannot be made read-only, and a change would not reach the sorted copies.
        return exported(copied(as_array(self._values, "values")))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nnz(self) -> int:
        """The number of stored entries, duplicates and zeros included."""
        return self._values.shape[0]

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    def __repr__(self) -> str:
        device = device_name(self._values)
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, device={device!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy of a model must go on sharing its parameter with the matrix.
        return self._sharing_entries(copy.deepcopy(self._values, memo)) if library_of(self._values) else self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how entries are held.
        # A library pickles its own arrays, so that a model's parameter stays the matrix's values.
        values = self._values if library_of(self._values) else to_numpy(self._values)
        return type(self), ((values, *map(to_numpy, self._index_arrays())), self.shape)

    def _index_arrays(self) -> tuple[Any, Any]:
        raise NotImplementedError


class CSR(Matrix):
    """A sparse matrix whose row r has the entries ``indptr[r]:indptr[r + 1]`` of `data`, in the columns `indices`.

    A row's entries may have any order, and duplicates stay separate terms. The matrix lives where `data` does. It
    checks and copies the arrays, and keeps the sort that its first adjoint product makes. Only `data` from PyTorch, JAX
    or CuPy is shared and not copied, so that products see its updates and gradients reach it.

    >>> a = segred.CSR(([1.0, 2.0, 4.0], [2, 0, 2], [0, 2, 3]), shape=(2, 3))
    >>> a
    CSR(shape=(2, 3), nnz=3, dtype=float64, device='cpu')
    >>> segred.sparse_dense_matmul(a, [1.0, 10.0, 100.0])
    array([102., 400.])
    """

    __slots__ = ()
    __module__ = "segred"  # pickles name it, so it must not follow the file

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int], *, validate: bool = True) -> CSR:
        (data, indices, indptr), lengths = _three(arrays, "data, indices, indptr"), as_shape(shape, "shape", 2)
        data, indptr, indices = keep_entries((data, indptr, indices), ("data", "indptr", "indices"), lengths, validate)
        sides = [(None, indptr, None, None), (indices, None, None, None)]
        return cls._of(data, lengths, sides, bool(validate), bool(validate), is_new=True)

    def _index_arrays(self) -> tuple[Any, Any]:
        return self._sides[1][0], self._sides[0][1]


class COO(Matrix):
    """A sparse matrix with ``values[i]`` in row ``rows[i]`` and column ``cols[i]``.

    Entries may have any order, and duplicates stay separate terms. The matrix lives where `values` does. It checks and
    copies the arrays, and keeps the sorts that its first plain and adjoint products make. Only `values` from PyTorch,
    JAX or CuPy are shared and not copied, so that products see their updates and gradients reach them.

    >>> a = segred.COO(([4.0, 1.0, 2.0], [1, 0, 0], [2, 2, 0]), shape=(2, 3))
    >>> segred.sparse_dense_matmul(a, [1.0, 10.0], adjoint_a=True)
    array([ 2.,  0., 41.])
    """

    __slots__ = ()
    __module__ = "segred"

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int], *, validate: bool = True) -> COO:
        arrays, lengths = _three(arrays, "values, rows, cols"), as_shape(shape, "shape", 2)
        values, rows, cols = keep_entries(arrays, ("values", "rows", "cols"), lengths, validate)
        sides = [(rows, None, None, None), (cols, None, None, None)]
        return cls._of(values, lengths, sides, True, bool(validate), is_new=True)

    def _index_arrays(self) -> tuple[Any, Any]:
        return self._sides[0][0], self._sides[1][0]


@entry
def keep_entries(arrays: Any, names: tuple[str, str, str], shape: tuple[int, ...], validate: bool) -> tuple[Any, ...]:
    """Return the values, copied unless they are a framework's, and checked copies of the other two arrays."""
    values = as_array(arrays[0], names[0], if_empty=INT64)
    sides = Side(names[1], arrays[1], shape[0], compressed=names[1] == "indptr"), Side(names[2], arrays[2], shape[1])
    rows, columns = entries_from(values, names[0], *sides, as_flag(validate, "validate"))[1:3]
    indexes = [kept(placed_like(each, values)) for each in apply_all(Keep((rows, columns)))]
    return _held(values), *indexes


@entry
def keep_values(values: Any, nnz: int) -> Any:
    array = as_array(values, "values", if_empty=INT64)
    if array.shape != (nnz,):
        raise ValueError(f"values has shape {array.shape}, but the matrix has {nnz} entries")
    return _held(array)


def _held(values: Operand) -> Any:
    if not isinstance(values, Foreign):
        values = copied(values)
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return exported(values)


def _three(arrays: Any, names: str) -> Any:
    if not isinstance(arrays, (tuple, list)):
        raise TypeError(f"arrays must be the tuple ({names}), not of type {type(arrays).__name__}")
    if len(arrays) != 3:
        raise ValueError(f"arrays must be the tuple ({names}), not one of {len(arrays)} items")
    return arrays
