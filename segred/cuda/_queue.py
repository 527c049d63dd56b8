"""One call's queue of work on a device: its stream, memory and launches, straight through the CUDA driver."""

import array
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from segred._dtypes import DType
from segred._engine.backend import HOST_IN_CAPTURE
from segred._engine.records import Allocator, Shape, c_strides
from segred.cuda import _streams
from segred.cuda._arrays import DEFAULT_STREAM, DeviceArray
from segred.cuda._device import checked, device_holding, device_number
from segred.cuda._jit import Kernel
from segred.cuda._numba import MemoryPointer, cuda, driver


class Queue:
    """Runs on the first array's stream, after the others' pending work and before any that follows."""

    def __init__(self, arrays: Mapping[str, DeviceArray], allocator: Allocator | None = None) -> None:
        self.device = device_holding(arrays)
        streams = [each.stream for each in arrays.values()]
        self.stream = streams[0] if streams else DEFAULT_STREAM
        self._other_streams = {stream.handle for stream in streams} - {self.stream.handle}
        self._operands = [each.address for each in arrays.values()]
        self._allocator = allocator
        self._scratch: list[DeviceArray] = []
        self._lasting: list[DeviceArray] = []  # beyond any scope

    def __enter__(self) -> Self:
        checked(driver.cuCtxPushCurrent(self.device.context.handle))
        try:
            if self._other_streams and _streams.is_capturing(self.stream.handle):
                # A graph cannot wait for work outside it.
                self._other_streams = set(filter(_streams.is_capturing, self._other_streams))
            for other in self._other_streams:
                _streams.order(other, self.stream.handle)
            for address in self._operands:
                _streams.await_published(address, self.stream.handle)
        except BaseException:
            driver.cuCtxPopCurrent()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.free(*self._scratch, *self._lasting)
            for other in self._other_streams:
                _streams.order(self.stream.handle, other)
        finally:
            driver.cuCtxPopCurrent()

    def publish(self, array: DeviceArray) -> None:
        """Make every later queue that reads this array wait for the work that this stream holds now."""
        _streams.publish(array.address, array.owner, self.stream.handle, self.device)

    def empty(self, shape: Shape, dtype: DType, keep: bool = False) -> DeviceArray:
        """Allocate an array, which lasts until the queue is left, unless it is to be kept."""
        lent: DeviceArray | None = self._allocator(shape, dtype, keep) if self._allocator else None
        # An allocator's owner takes its results before the call ends, so what it declined to lend can be scratch.
        result = self._allocate(shape, dtype, keep and not self._allocator) if lent is None else lent
        if not keep or (self._allocator and lent is None):
            (self._lasting if keep else self._scratch).append(result)
        return result

    def _allocate(self, shape: Shape, dtype: DType, keep: bool) -> DeviceArray:
        size, address, owner = math.prod(shape) * dtype.itemsize, 0, None
        if size and keep and self.stream.numba is None:
            # Another library's stream may be gone by the time that the memory is freed.
            owner = self._allocate_unpooled(size)
            address = int(owner.device_pointer)
        elif size:
            status, pointer = driver.cuMemAllocAsync(size, self.stream.handle)
            if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                self.device.context.memory_manager.deallocations.clear()  # Numba frees its own arrays late
                status, pointer = driver.cuMemAllocAsync(size, self.stream.handle)
            if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self._no_room(size)
            address = int(checked((status, pointer)))
            if keep:
                release = functools.partial(self.device.release, address, self.stream)
                owner = MemoryPointer(self.device.context, pointer, size, finalizer=release)
        return DeviceArray(address, shape, c_strides(shape, dtype), dtype, owner, self.stream)

    def free(self, *arrays: DeviceArray) -> None:
        """Give scratch back early, for later steps of the call to use."""
        for each in arrays:
            self._scratch = [other for other in self._scratch if other is not each]
            if each.address and each.owner is None:  # an owner frees its memory when nothing refers to it
                driver.cuMemFreeAsync(each.address, self.stream.handle)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Free the scratch that is allocated within."""
        earlier = len(self._scratch)
        yield
        self.free(*self._scratch[earlier:])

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
            checked(driver.cuMemsetD8Async(result.address, 0, result.nbytes, self.stream.handle))
        return result

    def integer(self, value: int, dtype: DType) -> DeviceArray:
        """Return an array of one integer. Unlike an upload, this can be captured in a CUDA graph."""
        result = self.zeros((1,), dtype)
        for place, byte in enumerate(np.array(value, dtype).tobytes().rstrip(b"\0")):
            checked(driver.cuMemsetD8Async(result.address + place, byte, 1, self.stream.handle))
        return result

    def upload(self, values: NDArray[Any], keep: bool = False) -> DeviceArray:
        """Copy a contiguous host array."""
        result = self.empty(values.shape, values.dtype, keep)
        if values.size:
            if _streams.is_capturing(self.stream.handle):
                raise ValueError(HOST_IN_CAPTURE)
            if device_number(values.ctypes.data) is not None:
                values = values.copy()  # pinned memory would be read after the call returns, and may change by then
            checked(driver.cuMemcpyHtoDAsync(result.address, values.ctypes.data, values.nbytes, self.stream.handle))
        return result

    def download(self, source: DeviceArray, into: NDArray[Any]) -> NDArray[Any]:
        """Copy a contiguous device array, and wait."""
        if source.size:
            self._require_no_capture()
            checked(driver.cuMemcpyDtoHAsync(into.ctypes.data, source.address, source.nbytes, self.stream.handle))
            self.wait()
        return into

    def read(self, words: DeviceArray) -> list[int]:
        """Wait for a few int64s."""
        self._require_no_capture()  # before a first mailbox is allocated
        values: list[int] = self.download(words, self.device.mailbox())[: words.size].tolist()
        return values

    def _require_no_capture(self) -> None:
        if _streams.is_capturing(self.stream.handle):
            raise ValueError(
                "this call must wait for the GPU, which it cannot do while a CUDA graph is being captured. Pass "
                "validate=False, and num_segments (for bincount, length) as an int; unique_segment_sum, "
                "Segments.from_offsets and to_numpy always wait"
            )

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream.handle))

    def launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        if not blocks:
            return
        words = array.array("Q", _flattened(arguments))
        first = words.buffer_info()[0]
        addresses = array.array("Q", range(first, first + 8 * len(words), 8))
        function, shape = kernel.handle(self.device), (blocks, 1, 1, kernel.threads, 1, 1)
        checked(driver.cuLaunchKernel(function, *shape, 0, self.stream.handle, addresses.buffer_info()[0], 0))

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
