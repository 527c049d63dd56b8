"""Views of device memory, which cost nothing to make and never wait for the device."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from segred._dtypes import DType
from segred._engine.records import Shape, c_strides
from segred.cuda._numba import DeviceNDArray, NumbaStream, cuda, driver


class Stream(NamedTuple):
    handle: int  # 0 for the default stream
    numba: Any  # Numba's object, if that is what keeps the stream alive


class _LegacyStream(NumbaStream):
    """An array on Numba's stream 0 exports no stream, which tells other libraries that no work is pending."""

    def __bool__(self) -> bool:
        return False  # as with 0, Numba's copies to the host then wait


DEFAULT_STREAM = Stream(0, _LegacyStream(driver.CUstream(driver.CU_STREAM_LEGACY)))


class DeviceArray(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    owner: Any = None  # keeps the memory alive
    stream: Stream = DEFAULT_STREAM  # where work on it may be pending

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return not self.size or [stride for _, stride in self.merged_axes()] in ([], [self.dtype.itemsize])

    @property
    def is_plain(self) -> bool:
        """Whether a kernel can load its elements: they are aligned, and in native byte order."""
        return self.dtype.isnative and math.gcd(self.address, *self.strides) % self.dtype.itemsize == 0

    @property
    def has_plain_rows(self) -> bool:
        return self.is_plain and (self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize)

    def transpose(self, *axes: int) -> DeviceArray:
        order = axes or range(len(self.shape))[::-1]
        return self._replace(shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def merged_axes(self) -> list[tuple[int, int]]:
        """Return the fewest (length, stride) pairs that walk the array in C order, innermost first."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length != 1:
                axes.append((length, stride))
        return axes

    def try_reshape(self, shape: Shape) -> DeviceArray | None:
        """Return a view of another shape, or None if that takes a copy."""
        if self.is_contiguous:
            return self._replace(shape=shape, strides=c_strides(shape, self.dtype))
        axes, strides = self.merged_axes(), []
        for length in reversed(shape):
            left, stride = axes[0] if length != 1 else (1, 0)
            if left % length:
                return None
            strides.append(stride)
            if length != 1:
                axes[:1] = [(left // length, stride * length)] if left > length else []
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def reshape(self, shape: Shape) -> DeviceArray:
        view = self.try_reshape(shape)
        assert view is not None, "only a backend can copy"
        return view

    def interface(self) -> Any:
        """Return an object with a CUDA interface to this view, which keeps the memory alive."""
        interface = {
            "data": (self.address, False),
            "shape": self.shape,
            "strides": None if self.is_contiguous else self.strides,
            "typestr": self.dtype.str,
            "stream": self.stream.handle or driver.CU_STREAM_LEGACY,
            "version": 3,
        }
        return SimpleNamespace(__cuda_array_interface__=interface, dtype=self.dtype, owner=self.owner)

    def broadcast_to(self, shape: Shape) -> DeviceArray:
        strides = (stride * (old == new) for old, new, stride in zip(self.shape, shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=tuple(strides))


def aligned_lanes(*arrays: DeviceArray) -> int:
    """Return how many elements of each array's start, up to four, a thread can move in aligned accesses."""
    return math.gcd(4, *(each.address // each.dtype.itemsize for each in arrays))


def exported(array: DeviceArray) -> Any:
    """Return one of segred's own arrays as Numba's, and a view of any other as an object with a CUDA interface."""
    if hasattr(array.owner, "__cuda_array_interface__"):
        whole = view_of(array.owner, "an operand")
        return array.owner if (whole.shape, whole.strides) == (array.shape, array.strides) else array.interface()
    stream = array.stream.numba if array.stream.numba is not None else cuda.external_stream(array.stream.handle)
    return DeviceNDArray(array.shape, array.strides, array.dtype, stream, array.owner)


def foreign_stream(handle: int) -> Stream:
    return Stream(handle, None) if handle else DEFAULT_STREAM


def view_of(value: Any, name: str) -> DeviceArray:
    """Read an object's ``__cuda_array_interface__``."""
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, whose mask would be lost")
    # The interface has no name for bfloat16.
    dtype = value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype)))
    return DeviceArray(int(interface["data"][0]), shape, strides, dtype, value, _stream_of(value, interface))


def _stream_of(value: Any, interface: dict[str, Any]) -> Stream:
    handle = interface.get("stream")
    if not handle or handle == driver.CU_STREAM_LEGACY:
        return DEFAULT_STREAM
    numba_owns = (
        isinstance(value, DeviceNDArray) and handle != driver.CU_STREAM_PER_THREAD and not value.stream.external
    )
    return Stream(handle, value.stream if numba_owns else None)
