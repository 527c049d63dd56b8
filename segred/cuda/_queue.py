"""What a plan calls as it runs on a GPU: its stream, memory and waits, straight through the CUDA driver.

Streams are ordered by events, so that the host waits only where it needs a value.
"""

import array
import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Shape, address_of
from segred._core.dtypes import DType
from segred.cuda._driver import Gpu, checked, gpu_holding, open_gpu
from segred.cuda._numba import driver

MOST_PARAMETERS = 64
HOST_IN_CAPTURE = "a CUDA graph cannot hold an operand that is on the host; move the ids and weights to the GPU"
_MAILBOX_WORDS = 32  # the flag of the checks, and the stats of the ids, offsets and order along each axis of a matrix
_UNTIMED = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING


class Queue:
    """One call's work on a stream. Afterwards it serves another call, on any thread."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, 0
        # A launch takes the address of each parameter.
        self.parameters = array.array("q", bytes(8 * MOST_PARAMETERS))
        first = self.parameters.buffer_info()[0]
        self._addresses = array.array("Q", range(first, first + 8 * MOST_PARAMETERS, 8))
        self.parameter_addresses = self._addresses.buffer_info()[0]
        self._scratch: list[int] = []
        self._other_streams: Sequence[int] = ()
        self._mailbox: Any = None
        self._checked: Any = None  # an event

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self.gpu.context.handle))

    def __exit__(self, *exception: object) -> None:
        try:
            while self._scratch:
                driver.cuMemFreeAsync(self._scratch.pop(), self.stream)
            for other in self._other_streams:
                _order(self.stream, other)
        finally:
            self._other_streams = ()
            driver.cuCtxPopCurrent()
        self.gpu.idle_queues.append(self)

    def join(self, *streams: int) -> None:
        """Run after the work that other streams hold now, and before any that follows there."""
        others = set(streams) - {self.stream}
        # A graph cannot wait for work outside it.
        self._other_streams = list(filter(is_capturing, others) if is_capturing(self.stream) else others)
        for other in self._other_streams:
            _order(other, self.stream)

    def allocate(self, size: int) -> Any:
        """Return a pointer to memory from the stream's pool."""
        reply = driver.cuMemAllocAsync(size, self.stream)
        if reply[0] and reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            self.gpu.context.memory_manager.deallocations.clear()  # Numba frees its own arrays late
            reply = driver.cuMemAllocAsync(size, self.stream)
            if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self.no_room(size)
        return checked(reply)

    def no_room(self, size: int) -> MemoryError:
        return MemoryError(f"GPU {self.gpu.number} has no room for an array of {size:,} bytes")

    def scratch(self, size: int) -> int:
        """Return the address of memory that lasts until the call's work is done."""
        self._scratch.append(address := int(self.allocate(size)))
        return address

    def fill(self, address: int, byte: int, size: int) -> None:
        checked(driver.cuMemsetD8Async(address, byte, size, self.stream))

    def upload(self, address: int, values: NDArray[Any], dtype: DType) -> None:
        if is_capturing(self.stream):
            raise ValueError(HOST_IN_CAPTURE)
        with np.errstate(all="ignore"):
            values = values.astype(dtype, order="C", copy=False)
        if gpu_holding(address_of(values)) is not None:
            values = values.copy()  # pinned memory would be read after the call returns, and may change by then
        checked(driver.cuMemcpyHtoDAsync(address, address_of(values), values.nbytes, self.stream))

    def download(self, address: int, shape: Shape, dtype: DType) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        if values.size:
            self._require_no_capture()
            checked(driver.cuMemcpyDtoHAsync(address_of(values), address, values.nbytes, self.stream))
            self.wait()
        return values

    def read(self, address: int, count: int) -> list[int]:
        """Wait for a few int64s. They reach pinned memory with no staging."""
        self._prepare_to_wait()
        checked(driver.cuMemcpyDtoHAsync(ctypes.addressof(self._mailbox) + 8, address, 8 * count, self.stream))
        self.wait()
        return self._mailbox[1 : 1 + count]

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))

    def begin_checks(self) -> int:
        """Return the address of a flag that a kernel sets for a fault."""
        self._prepare_to_wait()
        self._mailbox[0] = 0
        return ctypes.addressof(self._mailbox)

    def end_checks(self) -> None:
        checked(driver.cuEventRecord(self._checked, self.stream))

    def saw_fault(self) -> int:
        """Wait for the kernels that check, and not for those that were queued behind them."""
        checked(driver.cuEventSynchronize(self._checked))
        return self._mailbox[0]

    def _prepare_to_wait(self) -> None:
        self._require_no_capture()
        if self._mailbox is None:
            self._checked = checked(driver.cuEventCreate(_UNTIMED))
            self._mailbox = self.gpu.mapped_words(_MAILBOX_WORDS)

    def _require_no_capture(self) -> None:
        if is_capturing(self.stream):
            raise ValueError(
                "this call must wait for the GPU, which it cannot do while a CUDA graph is being captured. Pass "
                'validate=False or validate="deferred", and num_segments (for bincount, length) as an int; '
                "unique_segment_sum, Segments.from_offsets and to_numpy always wait"
            )


def queue_on(gpu: Gpu, stream: int) -> Queue:
    if gpu.poll_faults:
        gpu.poll_faults(stream)
    try:
        queue: Queue = gpu.idle_queues.pop()
    except IndexError:
        queue = Queue(gpu)
    queue.stream = stream
    return queue


def is_capturing(stream: int) -> bool:
    """The default stream never is."""
    return bool(stream and checked(driver.cuStreamIsCapturing(stream)))


def _recorded_event(stream: int) -> Any:
    event = checked(driver.cuEventCreate(_UNTIMED))
    checked(driver.cuEventRecord(event, stream))
    return event


def _order(earlier: int, later: int) -> None:
    """Make one stream wait for what another has queued so far."""
    event = _recorded_event(earlier)
    try:
        checked(driver.cuStreamWaitEvent(later, event, 0))
    finally:
        driver.cuEventDestroy(event)


class _Making(NamedTuple):
    stream: int
    done: Any  # an event


# By address: arrays of PyTorch or CuPy that a `Segments` or a matrix keeps. Those libraries' arrays name no stream.
published: dict[int, _Making] = {}


def publish(address: int, owner: Any, stream: int, number: int) -> None:
    """Note the work that a stream holds now, which later readers of an array must wait for."""
    if address and address not in published:
        with (gpu := open_gpu(number)).current():
            published[address] = _Making(stream, _recorded_event(stream))
        weakref.finalize(owner, _withdraw, address, gpu).atexit = False


def _withdraw(address: int, gpu: Gpu) -> None:
    if (making := published.pop(address, None)) and gpu.is_open():
        driver.cuEventDestroy(making.done)


def await_published(address: int, stream: int) -> bool:
    """Tell whether the array was made on another stream."""
    making = published.get(address)
    if making is None or making.stream == stream:
        return False
    if not is_capturing(stream):  # a graph cannot wait for work outside it, which must have ended by now
        checked(driver.cuStreamWaitEvent(stream, making.done, 0))
    return True
