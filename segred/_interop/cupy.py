"""CuPy arrays in and out, from CuPy's memory pool and on its current stream."""

from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from segred._core.arrays import Array, Shape, Storage
from segred._core.device import Device
from segred._core.dtypes import UINT8, DType, native
from segred._core.tracing import Symbol
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, first_of_repeats
from segred._runtime.dispatch import as_direct, copy_beside, run
from segred._runtime.primitive import Primitive
from segred._runtime.signatures import register
from segred.cuda._queue import await_published, is_capturing, publish


class _CuPy(Adapter):
    def is_on_gpu(self, raw: Any) -> bool:
        return True

    def may_keep(self, raw: Any) -> bool:
        return not is_capturing(_stream_on(raw.device))  # work that is being captured in a CUDA graph has not run

    def publish(self, raw: Any) -> None:
        publish(raw.data.ptr, raw, _stream_on(raw.device), raw.device.id)

    def place_of(self, raw: Any) -> Hashable:
        return self, raw.device.id

    def placed_like(self, operand: Operand, like: Any) -> Any:
        if self.owns(operand):
            with like.device:
                return cupy.asarray(operand.raw)
        return copy_beside(self.as_direct(like), as_direct(operand), native(operand.dtype))

    def without_repeats(self, raw: Any) -> Any:
        return first_of_repeats(raw, raw.strides)

    def apply(self, call: Primitive) -> Sequence[Any]:
        return run(call)

    def as_direct(self, raw: Any) -> Any:
        return raw if type(raw) is cupy.ndarray else raw.view(type=cupy.ndarray)

    def view_of(self, raw: Symbol) -> Array:
        given, address = raw.value, raw.get(".data.ptr")
        storage = Storage(
            given.device.id, address, raw, alignment=address, stream=raw.trace.lookup(_stream_on, raw.get(".device"))
        )
        return Array(
            storage,
            raw.get(".shape").items(),
            given.dtype,
            None if given.flags.c_contiguous else raw.get(".strides").items(),
        )

    def allocate(self, device: Device, like: Symbol, array: Array) -> Symbol:
        made = device.trace.call(_empty, like.get(".device"), array.shape, array.dtype)
        array.storage.address, array.storage.owner = made.get(".data.ptr"), made
        return made

    def allocate_scratch(self, like: Symbol, size: int) -> Symbol:
        return like.trace.call(_empty, like.get(".device"), (size,), UINT8).get(".data.ptr")

    def await_published(self, stream: Any, arrays: Sequence[Symbol]) -> None:
        for each in arrays:
            each.trace.call(await_published, each.get(".data.ptr"), stream)


def _stream_on(device: Any) -> int:
    with device:
        return cupy.cuda.get_current_stream().ptr


def _empty(device: Any, shape: Shape, dtype: DType) -> Any:
    with device:
        return cupy.empty(shape, dtype)


ADAPTERS["cupy"] = _CuPy()
register(cupy.ndarray, lambda array: (array.dtype, array.ndim, array.flags.c_contiguous, array.device.id, cupy.ndarray))
