"""Sparse matrices that were checked once."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable
from typing import Any, Self, TypeAlias, cast

import numpy as np

from segred._core.dtypes import INT64, DType
from segred._core.tracing import Symbol
from segred._ops.frozen import Frozen, HeldIds, packed, unpacked
from segred._ops.pointwise import copied
from segred._ops.segments import Keep, was_checked
from segred._ops.sparse.entries import Entries, Side, entries_from
from segred._runtime.adapters import Operand, adapter_of
from segred._runtime.arguments import Validate, as_shape, as_validate
from segred._runtime.dispatch import apply_all, entry, is_dynamo_reading, kept, placed_like
from segred._runtime.ids import Rule
from segred._runtime.operands import as_operand, device_name
from segred._runtime.signatures import Substitute, register, signature_of

Sides: TypeAlias = list[HeldIds]  # the rows and the columns. Products add their sorts


class Matrix(Frozen):
    __slots__ = ("_moved_sides", "_shape", "_sides", "_sorted_values", "_trusted", "_validated", "_values")
    _values: Any
    _shape: tuple[int, ...]
    _sides: Sides
    _moved_sides: dict[Hashable, Sides]  # copies in the places of other values, shared by all with these entries
    _sorted_values: list[Any] | None  # None unless it made its own copy of the values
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
            _sorted_values=[None, None] if is_new else None,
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
            sides = self._sides_beside(as_operand(values, "values"))
        return self._of(values, self._shape, sides, self._trusted, self._validated, True, self._moved_sides)

    def _sharing_entries(self, values: Any) -> Self:
        """Like `with_values`, for values that need no check, copy or move."""
        return self._of(values, self._shape, self._sides, self._trusted, self._validated, False, self._moved_sides)

    def _entries(self, validate: Validate) -> Entries:
        values, sides = as_operand(self._values, "a"), self._own_sides()
        rule = Rule("a", "sparse_dense_matmul", self._validated and validate)
        rows, columns = (
            side.as_ids(values.shape, bound, rule, self._trusted)
            for side, bound in zip(sides, self._shape, strict=True)
        )
        return Entries(values, rows, columns, sides, self._sorted_values)

    def _own_sides(self) -> Sides:
        """Follow the values if they have moved, as a parameter does in ``module.to``, and leave nothing behind."""
        values = as_operand(self._values, "a")
        sides = self._sides_beside(values)
        if sides is not self._sides and self._moved_sides.get(values.place()) is sides:
            object.__setattr__(self, "_sides", sides)
            self._moved_sides.clear()
        return sides

    def _sides_beside(self, values: Operand) -> Sides:
        """Return the sides as arrays of the kind of some values, on their device."""
        place, columns = values.place(), cast(Operand, self._sides[1].operands("a")[0])
        if place == columns.place():
            return self._sides
        if sides := self._moved_sides.get(place):
            return sides
        moved = [[each and placed_like(each, values) for each in side.operands("a")] for side in self._sides]
        sides = [HeldIds(*(each and kept(each) for each in side)) for side in moved]
        if all(each.may_keep() for each in itertools.chain(*moved) if each):
            self._moved_sides[place] = sides
        return sides

    def _signature(self) -> Hashable:
        (rows, columns), values = self._sides, self._values
        in_order = self._sorted_values
        has_sorted = None if in_order is None else (in_order[0] is None, in_order[1] is None)
        return (
            Matrix,
            signature_of(values),
            rows.signature(),
            columns.signature(),
            has_sorted,
            self._trusted,
            self._validated,
        )

    @classmethod
    def _placeholder(cls, symbol: Symbol, substitute: Substitute) -> Self:
        given, sides = symbol.value, list(map(substitute, symbol.get("._sides").items()))
        placeholder = cls._of(
            substitute(symbol.get("._values")), symbol.get("._shape").items(), sides, given._trusted, given._validated
        )
        if given._sorted_values is not None:
            object.__setattr__(
                placeholder, "_sorted_values", list(map(substitute, symbol.get("._sorted_values").items()))
            )
        return placeholder

    @property
    def values(self) -> Any:
        """The stored values. For a matrix that is a gradient, the gradient of each."""
        if self._sorted_values is None or _is_shared(self._values) or isinstance(self._values, np.ndarray):
            return self._values
        # A device array cannot be made read-only, and a change would not reach the sorted copies.
        return copied(as_operand(self._values, "values")).raw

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
        return self._sharing_entries(copy.deepcopy(self._values, memo)) if _is_shared(self._values) else self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how entries are held.
        # A library pickles its own arrays, so that a model's parameter stays the matrix's values.
        values = self._values if _is_shared(self._values) else packed(self._values)
        return type(self), ((values, *map(packed, self._index_arrays())), self.shape)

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

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int], *, validate: Validate = True) -> CSR:
        (data, indices, indptr), lengths = _three(arrays, "data, indices, indptr"), as_shape(shape, "shape", 2)
        data, indptr, indices = keep_entries((data, indptr, indices), ("data", "indptr", "indices"), lengths, validate)
        sides = [HeldIds(offsets=indptr), HeldIds(indices)]
        checked = was_checked(validate, data)
        return cls._of(data, lengths, sides, checked, checked, is_new=True)

    def _index_arrays(self) -> tuple[Any, Any]:
        return self._sides[1].arrays[0], self._sides[0].arrays[1]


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

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int], *, validate: Validate = True) -> COO:
        arrays, lengths = _three(arrays, "values, rows, cols"), as_shape(shape, "shape", 2)
        values, rows, cols = keep_entries(arrays, ("values", "rows", "cols"), lengths, validate)
        sides = [HeldIds(rows), HeldIds(cols)]
        return cls._of(values, lengths, sides, True, was_checked(validate, values), is_new=True)

    def _index_arrays(self) -> tuple[Any, Any]:
        return self._sides[0].arrays[0], self._sides[1].arrays[0]


register(CSR, CSR._signature, CSR._placeholder)
register(COO, COO._signature, COO._placeholder)


@entry
def keep_entries(
    arrays: Any, names: tuple[str, str, str], shape: tuple[int, ...], validate: Validate
) -> tuple[Any, ...]:
    """Return the values, copied unless they are a framework's, and checked copies of the other two arrays."""
    arrays = list(map(unpacked, arrays))
    sides = Side(names[1], arrays[1], shape[0], compressed=names[1] == "indptr"), Side(names[2], arrays[2], shape[1])
    values, rows, columns, *_ = entries_from(
        arrays[0], names[0], *sides, "CSR" if sides[0].compressed else "COO", as_validate(validate)
    )
    indexes = [kept(placed_like(each, values)) for each in apply_all(Keep((rows, columns)))]
    return _held(values), *indexes


@entry
def keep_values(values: Any, nnz: int) -> Any:
    array = as_operand(values, "values", if_empty=INT64)
    if array.shape != (nnz,):
        raise ValueError(f"values has shape {array.shape}, but the matrix has {nnz} entries")
    return _held(array)


def _held(values: Operand) -> Any:
    if values.adapter.is_shared(values.raw):
        return values.raw
    raw = kept(copied(values))
    if isinstance(raw, np.ndarray):
        raw.flags.writeable = False
    return raw


def _is_shared(values: Any) -> bool:
    adapter = adapter_of(values)
    return adapter is not None and adapter.is_shared(values)


def _three(arrays: Any, names: str) -> Any:
    if not isinstance(arrays, (tuple, list)):
        raise TypeError(f"arrays must be the tuple ({names}), not of type {type(arrays).__name__}")
    if len(arrays) != 3:
        raise ValueError(f"arrays must be the tuple ({names}), not one of {len(arrays)} items")
    return arrays
