"""Sparse matrices that were checked once."""

from __future__ import annotations

from typing import Any, Self

from segred._arguments import as_shape
from segred._devices import as_array, backend_for, device_name, download, on_host
from segred._dtypes import INT64, DType, native
from segred._engine import Array
from segred._frozen import Frozen
from segred._pattern import Pattern, Side, checked_pattern


class Matrix(Frozen):
    __slots__ = ("_pattern", "_values")
    _pattern: Pattern
    _values: Array

    @classmethod
    def _of(cls, values: Any, name: str, rows: Side, columns: Side) -> Self:
        values = as_array(values, name, if_empty=INT64)
        pattern = checked_pattern(values, name, (rows, columns), validate=True, keep=True)
        # A view keeps its shape and dtype, whatever is done to the caller's array.
        return cls._holding(_pattern=pattern, _values=values.view() if on_host(values) else values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._pattern.shape

    @property
    def nnz(self) -> int:
        """The number of stored entries, duplicates and zeros included."""
        return self._pattern.rows.count

    @property
    def dtype(self) -> DType:
        dtype: DType = self._values.dtype
        return dtype

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, device={device_name(self._values)!r}"
        return f"{type(self).__name__}({fields})"

    def __deepcopy__(self, memo: object) -> Self:
        with backend_for({"values": self._values}) as backend:
            return self._holding(_pattern=self._pattern, _values=backend.copy(self._values, native(self.dtype)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how entries are held.
        return type(self), (tuple(map(download, (self._values, *self._index_arrays()))), self.shape)

    def _index_arrays(self) -> tuple[Array, Array]:
        raise NotImplementedError


class CSR(Matrix):
    """A sparse matrix whose row r has the entries ``indptr[r]:indptr[r + 1]`` of `data`, in the columns `indices`.

    A row's entries may have any order, and duplicates stay separate terms. The matrix lives where `data` does. It
    checks and copies `indices` and `indptr`, and keeps the sort that its first adjoint product makes. It does not copy
    `data`, so a product sees later changes to it. A pickled one comes back on the host.

    >>> a = segred.CSR(([1.0, 2.0, 4.0], [2, 0, 2], [0, 2, 3]), shape=(2, 3))
    >>> a
    CSR(shape=(2, 3), nnz=3, dtype=float64, device='cpu')
    >>> segred.sparse_dense_matmul(a, [1.0, 10.0, 100.0])
    array([102., 400.])
    """

    __slots__ = ()
    __module__ = "segred"  # pickles name it, so it must not follow the file

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int]) -> CSR:
        (data, indices, indptr), (height, width) = _three(arrays, "data, indices, indptr"), as_shape(shape, "shape", 2)
        return cls._of(data, "data", Side("indptr", indptr, height, compressed=True), Side("indices", indices, width))

    def _index_arrays(self) -> tuple[Array, Array]:
        return self._pattern.columns.ids.values, self._pattern.rows.grouping.offsets


class COO(Matrix):
    """A sparse matrix with ``values[i]`` in row ``rows[i]`` and column ``cols[i]``.

    Entries may have any order, and duplicates stay separate terms. The matrix lives where `values` does. It checks and
    copies `rows` and `cols`, and keeps the sorts that its first plain and adjoint products make. It does not copy
    `values`, so a product sees later changes to them. A pickled one comes back on the host.

    >>> a = segred.COO(([4.0, 1.0, 2.0], [1, 0, 0], [2, 2, 0]), shape=(2, 3))
    >>> segred.sparse_dense_matmul(a, [1.0, 10.0], adjoint_a=True)
    array([ 2.,  0., 41.])
    """

    __slots__ = ()
    __module__ = "segred"

    def __new__(cls, arrays: tuple[Any, Any, Any], shape: tuple[int, int]) -> COO:
        (values, rows, cols), (height, width) = _three(arrays, "values, rows, cols"), as_shape(shape, "shape", 2)
        return cls._of(values, "values", Side("rows", rows, height), Side("cols", cols, width))

    def _index_arrays(self) -> tuple[Array, Array]:
        return self._pattern.rows.ids.values, self._pattern.columns.ids.values


def _three(arrays: Any, names: str) -> Any:
    if not isinstance(arrays, tuple | list):
        raise TypeError(f"arrays must be the tuple ({names}), not of type {type(arrays).__name__}")
    if len(arrays) != 3:
        raise ValueError(f"arrays must be the tuple ({names}), not one of {len(arrays)} items")
    return arrays
