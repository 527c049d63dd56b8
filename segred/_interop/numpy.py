"""NumPy arrays in and out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array, Shape, ndarray_storage
from segred._core.device import Device
from segred._core.tracing import Symbol
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, first_of_repeats
from segred._runtime.dispatch import run, values_of
from segred._runtime.primitive import Primitive
from segred._runtime.signatures import register
from segred.cpu import _memory

_C_CONTIGUOUS, _ALIGNED = 0x1, 0x100


class _NumPy(Adapter):
    def is_on_gpu(self, raw: NDArray[Any]) -> bool:
        return False

    def is_shared(self, raw: NDArray[Any]) -> bool:
        return False

    def placed_like(self, operand: Operand, like: NDArray[Any]) -> NDArray[Any]:
        return values_of(operand)

    def full(self, scalar: Operand, is_weak: bool, shape: Shape, like: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(scalar.raw, shape)

    def without_repeats(self, raw: NDArray[Any]) -> NDArray[Any]:
        return first_of_repeats(raw, raw.strides)

    def apply(self, call: Primitive) -> Sequence[Any]:
        return run(call)

    def view_of(self, raw: Symbol) -> Array:
        flags, dtype = raw.value.flags, raw.value.dtype
        strides = None if flags.c_contiguous else raw.get(".strides").items()
        return Array(
            ndarray_storage(raw, dtype.itemsize if flags.aligned else 1), raw.get(".shape").items(), dtype, strides
        )

    def allocate(self, device: Device, like: Symbol, array: Array) -> Symbol:
        storage = array.storage
        made = _memory.allocate(device.trace, array.shape, array.dtype, array.storage.needs_zeros)
        storage.address = ndarray_storage(made).address
        storage.owner = made
        storage.ndarray = made
        storage.needs_zeros = False
        return made


ADAPTERS["numpy"] = _NumPy()
register(np.ndarray, lambda array: (array.dtype, array.ndim, array.flags.num & (_C_CONTIGUOUS | _ALIGNED)))
