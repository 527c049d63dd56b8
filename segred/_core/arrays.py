"""Arrays as planners see them: views of memory on the host or a GPU, whose sizes and addresses are symbols."""

from __future__ import annotations

import ctypes
import math
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import DType
from segred._core.tracing import Symbol, Trace, common_power_of_two, minimum

Shape: TypeAlias = tuple[int, ...]

ANY_GPU, NO_GPU = -1, -2  # of an empty device array, and of one whose address no GPU knows
ALIGNMENT = 16  # of all that a device allocates. No kernel asks for more


@dataclass(eq=False)
class Storage:
    """A caller's array, or an allocation, which gets its address once all the steps that use it are known."""

    gpu: int | None  # None on the host
    address: Any = None
    owner: Any = None  # keeps it alive
    ndarray: Any = None  # one that starts at the address, which a CPU kernel takes sooner than Python finds the address
    alignment: int = ALIGNMENT  # a number that a power of two divides if it divides the address
    stream: Any = 0  # where work on it may be pending
    size: int = 0  # of an allocation, in bytes
    needs_zeros: bool = False


@dataclass(frozen=True, eq=False)
class Array:
    storage: Storage
    shape: Shape
    dtype: DType
    given_strides: Shape | None = None  # in bytes; None for C order
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return c_strides(self.shape, self.dtype) if self.given_strides is None else self.given_strides

    @property
    def is_on_host(self) -> bool:
        return self.storage.gpu is None

    def is_contiguous(self) -> bool:
        if self.given_strides is None or not self.size:
            return True
        return [stride for _, stride in self.merged_axes()] in ([], [self.dtype.itemsize])

    def is_whole(self) -> bool:
        """Tell whether it is all of an allocation, in C order."""
        return self.given_strides is None and self.offset == 0 and self.nbytes == self.storage.size

    def aligned_width(self, most: int) -> int:
        """Return how many elements of its start, up to `most`, aligned accesses can move as one vector."""
        size, widest = self.dtype.itemsize, min(most * self.dtype.itemsize, ALIGNMENT)
        aligned = common_power_of_two(widest, self.storage.alignment, self.offset)
        return most if aligned == widest else aligned // size

    def is_readable(self) -> bool:
        """Tell whether a kernel can load its elements: they are aligned, and in native byte order."""
        misaligned = (each % self.dtype.itemsize for each in self.given_strides or ())
        return self.dtype.isnative and self.aligned_width(1) == 1 and not any(misaligned)

    def has_readable_rows(self) -> bool:
        adjacent = self.given_strides is None or self.strides[-1] == self.dtype.itemsize or self.shape[-1] == 1
        return (adjacent or not self.size) and self.is_readable()

    def merged_axes(self) -> list[tuple[int, int]]:
        """Return the fewest (length, stride) pairs that walk the array in C order, innermost first."""
        if self.given_strides is None:
            return [(self.size, self.dtype.itemsize)]
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length != 1:
                axes.append((length, stride))
        return axes

    def view(self, shape: Shape, strides: Shape | None, shift: int = 0, dtype: DType | None = None) -> Array:
        return Array(self.storage, shape, self.dtype if dtype is None else dtype, strides, self.offset + shift)

    def try_reshape(self, shape: Shape) -> Array | None:
        """Return a view of another shape, or None if that takes a copy."""
        if self.is_contiguous():
            return self.view(shape, None)
        axes, strides = self.merged_axes(), []
        for length in reversed(shape):
            left, stride = axes[0] if length != 1 else (1, 0)
            if left != length and left % length:
                return None
            strides.append(stride)
            if length != 1:
                axes[:1] = [(left // length, stride * length)] if left > length else []
        return self.view(shape, tuple(reversed(strides)))

    def reshape(self, shape: Shape) -> Array:
        view = self.try_reshape(shape)
        assert view is not None, "only a device can copy"
        return view

    def transpose(self, *axes: int) -> Array:
        order = axes or range(len(self.shape))[::-1]
        return self.view(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def matrix_transpose(self) -> Array:
        *others, rows, columns = range(len(self.shape))
        return self.transpose(*others, columns, rows)

    def broadcast_to(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        strides = (stride * (old == new) for old, new, stride in zip(self.shape, shape, self.strides, strict=True))
        return self.view(shape, tuple(strides))

    def without_repeats(self, axes: int = sys.maxsize) -> Array:
        """Undo a broadcast along any axis, or any of the first `axes`."""
        if self.given_strides is None:
            return self
        lengths = (
            length if i >= axes or self.strides[i] else minimum(length, 1) for i, length in enumerate(self.shape)
        )
        return self.view(tuple(lengths), self.strides)

    def only_axes(self, axes: slice) -> Array:
        """Return the elements that come first along all other axes."""
        return self.view(self.shape[axes], self.strides[axes])

    def along(self, axis: int, start: int, count: int) -> Array:
        """Return a slice of one axis."""
        shape = list(self.shape)
        shape[axis] = count
        return self.view(tuple(shape), self.strides, start * self.strides[axis])


def c_strides(shape: Shape, dtype: DType) -> Shape:
    strides, stride = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))


def broadcast_shape(first: Shape, second: Shape) -> Shape | None:
    """Return None if two shapes of one rank do not broadcast."""
    pairs = list(zip(first, second, strict=True))
    return tuple(b if a == 1 else a for a, b in pairs) if all(a == b or 1 in (a, b) for a, b in pairs) else None


def address_of(array: NDArray[Any]) -> int:
    """Read PyArray_DATA, the first field after the object's header. The `ctypes` attribute takes five times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def ndarray_storage(array: Symbol, alignment: int = ALIGNMENT) -> Storage:
    return Storage(None, array.trace.lookup(address_of, array), array, array, alignment)


def host_view(address: int, shape: Shape, strides: Shape, dtype: DType, owner: Any) -> NDArray[Any]:
    """Return an ndarray over host memory that `owner` keeps alive."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def as_ndarray(trace: Trace, array: Array) -> Symbol:
    """Give a plan's NumPy step an array that is on the host."""
    address = array.storage.address + array.offset
    return trace.call(host_view, address, array.shape, array.strides, array.dtype, array.storage.owner)
