"""Numba's device arrays in and out, and any other object with a CUDA interface in."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from segred._core.arrays import ANY_GPU, NO_GPU, Array, Shape, Storage, c_strides
from segred._core.device import Device
from segred._core.dtypes import UINT8, DType, native
from segred._core.tracing import Symbol
from segred._runtime.adapters import ADAPTERS, Adapter, Operand
from segred._runtime.dispatch import as_direct, copy_beside, run
from segred._runtime.operands import as_operand
from segred._runtime.primitive import Primitive
from segred._runtime.signatures import register, signature_of
from segred.cuda._driver import Gpu, checked, current_gpu, gpu_holding, open_gpu, require_cuda
from segred.cuda._launch import Launcher
from segred.cuda._numba import DeviceNDArray, MemoryPointer, NumbaStream, cuda, driver, dummyarray
from segred.cuda._queue import Queue


class _LegacyStream(NumbaStream):
    """An array on Numba's stream 0 exports no stream, which tells other libraries that no work is pending."""

    def __bool__(self) -> bool:
        return False  # as with 0, Numba's copies to the host then wait


_DEFAULT_STREAM = _LegacyStream(driver.CUstream(driver.CU_STREAM_LEGACY))


class DeviceArray(DeviceNDArray):
    """Numba's array. `_new_array` leaves out its layout object, which Numba takes long to build for a new shape."""

    @functools.cached_property
    def _dummy(self) -> Any:
        return dummyarray.Array.from_desc(0, self.shape, self.strides, self.dtype.itemsize)

    @functools.cached_property
    def address(self) -> int:
        return self.device_ctypes_pointer.value

    @functools.cached_property
    def _signature(self) -> Hashable:
        return _numba_signature(self)


class _PooledMemory(MemoryPointer):
    """It is freed in its stream's order. Numba's way, a `weakref.finalize`, takes as long as two launches."""

    def __init__(self, queue: Queue, size: int, stream: Any) -> None:
        self._gpu: Gpu | None = None
        super().__init__(queue.gpu.context, queue.allocate(size), size)
        self._gpu, self._stream, self._stream_owner = queue.gpu, queue.stream, stream

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._gpu and not is_exiting():
            self._gpu.release(self.device_pointer, self._stream)


@dataclass(frozen=True, eq=False)
class DeviceView:
    """Device memory that something other than Numba owns."""

    address: int
    shape: Shape
    strides: Shape
    dtype: DType
    stream: int = 0  # where work on it may be pending
    owner: Any = None
    gpu: int | None = None  # if the address should not be asked

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        strides = None if self.strides == c_strides(self.shape, self.dtype) else self.strides
        layout = {"shape": self.shape, "strides": strides, "typestr": self.dtype.str}
        return {"data": (self.address, False), **layout, "stream": self.stream or driver.CU_STREAM_LEGACY, "version": 3}


def _layout_of(direct: DeviceNDArray | DeviceView) -> Array:
    return Array(Storage(ANY_GPU), direct.shape, direct.dtype, direct.strides)


class _Numba(Adapter):
    def require_usable(self, raw: Any, name: str) -> None:
        if not isinstance(raw, DeviceNDArray) and raw.__cuda_array_interface__.get("mask") is not None:
            raise TypeError(f"{name} is a masked array, whose mask would be lost")

    def describe(self, raw: Any) -> tuple[Shape, DType]:
        direct = self.as_direct(raw)
        return direct.shape, direct.dtype

    def is_on_gpu(self, raw: Any) -> bool:
        return True

    def is_shared(self, raw: Any) -> bool:
        return False

    def placed_like(self, operand: Operand, like: Any) -> Any:
        direct = as_direct(operand)
        return operand.raw if self.owns(operand) else copy_beside(self.as_direct(like), direct, native(operand.dtype))

    def reshape(self, raw: Any, shape: Shape) -> Any:
        direct = self.as_direct(raw)
        is_view = _layout_of(direct).try_reshape(shape) is not None
        return self._viewed(
            direct if is_view else copy_beside(direct, direct, native(direct.dtype)), Array.reshape, shape
        )

    def transpose(self, raw: Any) -> Any:
        return self._viewed(raw, Array.matrix_transpose)

    def without_repeats(self, raw: Any) -> Any:
        return self._viewed(raw, Array.without_repeats)

    def _viewed(self, raw: Any, change: Callable[..., Array], *shape: Shape) -> Any:
        direct = self.as_direct(raw)
        view = change(_layout_of(direct), *shape)
        if isinstance(direct, DeviceView):
            return dataclasses.replace(direct, shape=view.shape, strides=view.strides)
        return DeviceArray(view.shape, view.strides, view.dtype, direct.stream, direct.gpu_data)

    def apply(self, call: Primitive) -> Sequence[Any]:
        return run(call)

    def as_direct(self, raw: Any) -> DeviceNDArray | DeviceView:
        if type(raw) in (DeviceNDArray, DeviceArray, DeviceView):
            return raw
        require_cuda()
        interface = raw.__cuda_array_interface__
        # The interface has no name for bfloat16.
        dtype = raw.dtype if isinstance(getattr(raw, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
        shape, stream = tuple(map(int, interface["shape"])), _handle(interface.get("stream") or 0)
        strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype)))
        return DeviceView(int(interface["data"][0]), shape, strides, dtype, stream, raw)

    def view_of(self, raw: Symbol) -> Array:
        dtype, _, gpu, _ = cast(tuple[Any, ...], signature_of(raw.value))
        address = raw.get(".device_ctypes_pointer.value" if type(raw.value) is DeviceNDArray else ".address")
        storage = Storage(gpu, address, raw, alignment=address, stream=raw.trace.lookup(_handle, raw.get(".stream")))
        shape, strides = raw.get(".shape").items(), raw.get(".strides").items()
        return Array(storage, shape, dtype, None if strides == c_strides(shape, dtype) else strides)

    def allocate(self, device: Device, like: Symbol, array: Array) -> Symbol:
        queue, layout = cast(Launcher, device).queue(), (array.shape, array.strides, array.dtype, array.size)
        made = device.trace.call(_new_array, queue, like.get(".stream"), *layout)
        array.storage.address = made.get(".address")
        array.storage.owner = made
        return made


def _handle(stream: Any) -> int:
    """Return 0 for the default stream."""
    handle = 0 if stream is _DEFAULT_STREAM else int(stream)
    return 0 if handle == driver.CU_STREAM_LEGACY else handle


def _new_array(queue: Queue, stream: Any, shape: Shape, strides: Shape, dtype: DType, count: int) -> DeviceArray:
    gpu, size = queue.gpu, count * dtype.itemsize
    is_numbas = not queue.stream or (
        isinstance(stream, NumbaStream) and not stream.external and queue.stream != driver.CU_STREAM_PER_THREAD
    )
    stream = _DEFAULT_STREAM if not queue.stream else stream if is_numbas else cuda.external_stream(queue.stream)
    if not size:
        memory = MemoryPointer(gpu.context, driver.CUdeviceptr(0), 0)
    elif is_numbas:
        memory = _PooledMemory(queue, size, stream)
    else:
        memory = _allocate_unpooled(queue, size)  # another library's stream may be gone by the time that this is freed
    made = DeviceArray.__new__(DeviceArray)
    made.ndim, made.shape, made.strides, made.dtype = len(shape), shape, strides, dtype
    made.size, made.alloc_size, made.gpu_data, made.stream = count, size, memory, stream
    made.address = int(memory.device_pointer)
    made._signature = (dtype, made.ndim, gpu.number if size else ANY_GPU, "DeviceArray")
    return made


def _allocate_unpooled(queue: Queue, size: int) -> Any:
    try:
        return queue.gpu.context.memalloc(size)
    except cuda.cudadrv.driver.CudaAPIError as error:
        if error.code == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise queue.no_room(size) from None
        raise


def _gpu_of(address: int, size: int) -> int:
    number = gpu_holding(address) if size else ANY_GPU
    return NO_GPU if number is None else number


def _numba_signature(array: DeviceNDArray) -> Hashable:
    return array.dtype, array.ndim, _gpu_of(array.device_ctypes_pointer.value, array.size), type(array).__name__


def _view_signature(view: DeviceView) -> Hashable:
    return (
        view.dtype,
        len(view.shape),
        _gpu_of(view.address, math.prod(view.shape)) if view.gpu is None else view.gpu,
        DeviceView,
    )


def _wait(address: int, shape: Shape, stream: int, owner: Any = None) -> None:
    gpu = _gpu_of(address, math.prod(shape))
    with open_gpu(current_gpu() if gpu < 0 else gpu).current():
        checked(driver.cuStreamSynchronize(stream))


def _awaited(array: DeviceNDArray) -> DeviceNDArray:
    _wait(array.device_ctypes_pointer.value, array.shape, _handle(array.stream))
    return array


def borrowed_view(address: int, shape: Shape, dtype: DType, owner: Any) -> DeviceView:
    """Return a view of a library's idle, contiguous array, which stays alive until the work that reads it is done."""
    view = DeviceView(address, shape, c_strides(shape, dtype), dtype)
    weakref.finalize(view, _wait, address, view.shape, 0, owner).atexit = False
    return view


def awaited_copy(direct: Any, dtype: DType, viewed_as: DType) -> DeviceView:
    """Return a contiguous copy of a direct array on a GPU, with no work pending, for a library that ignores streams."""
    made = _awaited(copy_beside(DeviceView(0, (0,), (1,), UINT8), direct, dtype))
    return DeviceView(made.device_ctypes_pointer.value, made.shape, made.strides, viewed_as, owner=made)


def to_device(array: Any) -> Any:
    operand = as_operand(array, "array")
    direct = as_direct(operand, "array")
    if operand.is_on_gpu():
        return array
    current_device = DeviceView(0, (0,), (1,), UINT8, gpu=current_gpu())
    return _awaited(copy_beside(current_device, direct, native(operand.dtype)))


ADAPTERS["numba.cuda"] = _Numba()
register(DeviceNDArray, _numba_signature)
register(DeviceArray, operator.attrgetter("_signature"))
register(DeviceView, _view_signature)
