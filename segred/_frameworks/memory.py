"""Lets backends read another library's memory, and allocate from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segred._dtypes import DType
from segred._engine.backend import Backend
from segred._engine.records import Array, Shape
from segred._operands.devices import on_host


class _HostMemory:
    def __init__(self, address: int, shape: Shape, strides: Shape, size: int, owner: Any) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{size}",
        }
        self.owner = owner


def borrowed(address: int, shape: Shape, strides: Shape, dtype: DType, owner: Any, stream: int | None) -> Array:
    """Return a view of memory that `owner` keeps alive. It is on a GPU if it has a stream, and else on the host."""
    if stream is not None:
        from segred.cuda._arrays import DeviceArray, foreign_stream

        return DeviceArray(address, shape, strides, dtype, owner, foreign_stream(stream))
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.asarray(_HostMemory(address, shape, strides, dtype.itemsize, owner)).view(dtype)


def publish(array: Array) -> None:
    """Do `Library.publish` for a view of another library's memory."""
    if not on_host(array):
        from segred.cuda._queue import Queue

        with Queue({"array": array}) as queue:
            queue.publish(array)


def is_published(address: int) -> bool:
    from segred.cuda._streams import published

    return address in published


def address_of(array: Array) -> int:
    return array.ctypes.data if on_host(array) else array.address


class Lender:
    """One call's `Allocator`, which then gives the results back as the library's arrays."""

    def __init__(
        self, make: Callable[[Shape, DType], Any], view: Callable[[Any], Array], reshape: Callable[[Any, Shape], Any]
    ) -> None:
        self._make, self._view, self._reshape = make, view, reshape
        self._results: dict[int, Any] = {}

    def __call__(self, shape: Shape, dtype: DType, keep: bool) -> Array:
        raw = self._make(shape, dtype)
        array = self._view(raw)
        if keep and array.size:
            self._results[address_of(array)] = raw
        return array

    def deliver(self, backend: Backend, results: Sequence[Array]) -> list[Any]:
        return [self._as_lent(backend, each) for each in results]

    def _as_lent(self, backend: Backend, result: Array) -> Any:
        if result.size and address_of(result) in self._results:
            return self._reshape(self._results[address_of(result)], result.shape)
        raw = self._make(result.shape, result.dtype)
        backend.assign(self._view(raw), result)
        return raw
