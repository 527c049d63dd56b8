"""One call's queue of work on a device: its stream, memory and launches, straight through the CUDA driver."""

import array
import functools
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._dtypes import INT64, DType
from segred.cuda._arrays import DEFAULT_STREAM, DeviceArray, Shape, Stream, c_strides
from segred.cuda._jit import Kernel
from segred.cuda._numba import INSTALL, MemoryPointer, cuda, driver

_POOL_SHARE = 16  # the pool holds on to a sixteenth of the device's memory, so that most calls allocate nothing anew
_MAILBOX_WORDS = 16
_thread = threading.local()


def require_device() -> None:
    if not (cuda.is_available() and len(cuda.gpus)):
        cause = cuda.cuda_error() or "no GPU, or no NVVM compiler, was found"
        raise RuntimeError(f"segred cannot use CUDA: {cause}\nIt needs an NVIDIA GPU with its driver; then {INSTALL}")


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"a CUDA driver call failed with {reply[0].name}")
    return reply[-1]


class Device:
    def __init__(self, number: int) -> None:
        self.number, self.context = number, cuda.gpus[number].get_primary_context()
        self.capability: tuple[int, int] = self.context.device.compute_capability
        self.memory: int = _checked(driver.cuDeviceTotalMem(number))
        pool = _checked(driver.cuDeviceGetMemPool(number))
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if not int(_checked(driver.cuMemPoolGetAttribute(pool, threshold))):
            _checked(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(self.memory // _POOL_SHARE)))

    def release(self, address: int, stream: Stream) -> None:
        # This runs on any thread, and at exit, when the driver may be gone and errors mean nothing.
        if not driver.cuCtxPushCurrent(self.context.handle)[0]:
            driver.cuMemFreeAsync(address, stream.handle)
            driver.cuCtxPopCurrent()


_device = functools.cache(Device)
_require_device_once = functools.cache(require_device)


def _device_holding(arrays: Mapping[str, DeviceArray]) -> Device:
    _require_device_once()
    numbers = {}
    for name, each in arrays.items():
        if each.size:
            attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            status, numbers[name] = driver.cuPointerGetAttribute(attribute, each.address)
            if status:
                raise ValueError(f"{name} does not point to device memory ({status.name})")
    if len(set(numbers.values())) > 1:
        places = ", ".join(f"{name} is on GPU {number}" for name, number in numbers.items())
        raise ValueError(f"the arrays must be on one device, but {places}")
    return _device(int(numbers.popitem()[1]) if numbers else cuda.get_current_device().id)


class Queue:
    """Runs on the first stream that the arrays name, after their pending work and before any that follows."""

    def __init__(self, arrays: Mapping[str, DeviceArray]) -> None:
        self.device = _device_holding(arrays)
        streams = [each.stream for each in arrays.values()]
        self.stream = next((stream for stream in streams if stream.handle), DEFAULT_STREAM)
        self._others = {stream.handle for stream in streams} - {self.stream.handle}
        self._scratch: list[int] = []

    def open(self) -> None:
        _checked(driver.cuCtxPushCurrent(self.device.context.handle))
        try:
            for other in self._others:
                _order(other, self.stream.handle)
        except BaseException:
            driver.cuCtxPopCurrent()
            raise

    def close(self) -> None:
        try:
            for address in self._scratch:
                driver.cuMemFreeAsync(address, self.stream.handle)
            for other in self._others:
                _order(self.stream.handle, other)
        finally:
            driver.cuCtxPopCurrent()

    def empty(self, shape: Shape, dtype: DType, keep: bool = False) -> DeviceArray:
        """Allocate an array, which lasts until `close` unless it is to be kept."""
        size, address, owner = math.prod(shape) * dtype.itemsize, 0, None
        if size and keep and self.stream.numba is None:
            # Another library's stream may be gone by the time that the memory is freed.
            owner = self._allocate_unpooled(size)
            address = int(owner.device_pointer)
        elif size:
            status, pointer = driver.cuMemAllocAsync(size, self.stream.handle)
            if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self._no_room(size)
            address = int(_checked((status, pointer)))
            if keep:
                release = functools.partial(self.device.release, address, self.stream)
                owner = MemoryPointer(self.device.context, pointer, size, finalizer=release)
            else:
                self._scratch.append(address)
        return DeviceArray(address, shape, c_strides(shape, dtype), dtype, owner, self.stream)

    def _allocate_unpooled(self, size: int) -> Any:
        try:
            return self.device.context.memalloc(size)
        except cuda.cudadrv.driver.CudaAPIError as error:
            if error.code == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self._no_room(size) from None
            raise

    def _no_room(self, size: int) -> MemoryError:
        return MemoryError(f"GPU {self.device.number} has no room for an array of {size:,} bytes")

    def zeros(self, shape: Shape, dtype: DType, keep: bool = False) -> DeviceArray:
        result = self.empty(shape, dtype, keep)
        if result.address:
            _checked(driver.cuMemsetD8Async(result.address, 0, result.nbytes, self.stream.handle))
        return result

    def upload(self, values: NDArray[Any], keep: bool = False) -> DeviceArray:
        """Copy a contiguous host array."""
        result = self.empty(values.shape, values.dtype, keep)
        if values.size:
            _checked(driver.cuMemcpyHtoDAsync(result.address, values.ctypes.data, values.nbytes, self.stream.handle))
        return result

    def download(self, source: DeviceArray, into: NDArray[Any]) -> NDArray[Any]:
        """Copy a contiguous device array, and wait."""
        if source.size:
            _checked(driver.cuMemcpyDtoHAsync(into.ctypes.data, source.address, source.nbytes, self.stream.handle))
            self.wait()
        return into

    def read(self, words: DeviceArray) -> list[int]:
        """Wait for a few int64s. They come through pinned memory, which needs no staging."""
        if not hasattr(_thread, "mailbox"):
            memory = self.device.context.memhostalloc(8 * _MAILBOX_WORDS, portable=True)
            _thread.mailbox = np.ndarray(_MAILBOX_WORDS, INT64, memory)
        values: list[int] = self.download(words, _thread.mailbox)[: words.size].tolist()
        return values

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self.stream.handle))

    def launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        if not blocks:
            return
        words = array.array("Q", _flattened(arguments))
        first = words.buffer_info()[0]
        addresses = array.array("Q", range(first, first + 8 * len(words), 8))
        function, shape = kernel.handle(self.device.number), (blocks, 1, 1, kernel.threads, 1, 1)
        _checked(driver.cuLaunchKernel(function, *shape, 0, self.stream.handle, addresses.buffer_info()[0], 0))

    def cover(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        """Launch at least `threads` threads."""
        self.launch(kernel, -(-threads // kernel.threads), *arguments)


def _flattened(arguments: Iterable[Any]) -> list[int]:
    words = []
    for argument in arguments:
        if isinstance(argument, DeviceArray):
            words.append(argument.address)
        elif isinstance(argument, tuple):
            words += _flattened(argument)
        else:
            words.append((argument or 0) & (2**64 - 1))
    return words


def _order(earlier: int, later: int) -> None:
    """Make one stream wait for what another has queued so far. The host does not wait."""
    event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        _checked(driver.cuEventRecord(event, earlier))
        _checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)
