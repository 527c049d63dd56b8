"""Finds the GPU that a call runs on, and holds what all calls on it share."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._dtypes import INT64
from segred.cuda._arrays import DeviceArray, Stream
from segred.cuda._numba import INSTALL, cuda, driver
from segred.cuda._toolchain import require_toolchain

_POOL_SHARE = 16  # the pool holds on to a sixteenth of the device's memory, so that most calls allocate nothing anew
_MAILBOX_WORDS = 36  # six reports: of the ids, offsets and order along each axis of a matrix


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"a CUDA driver call failed with {reply[0].name}")
    return reply[-1]


class Device:
    def __init__(self, number: int) -> None:
        self.number, self.context = number, _primary_context(number)
        self.name: str = self.context.device.name
        self.capability: tuple[int, int] = self.context.device.compute_capability
        self.toolchain = require_toolchain(number, self.capability)
        if not self.context.device.MEMORY_POOLS_SUPPORTED:
            raise RuntimeError(f"segred cannot use GPU {number}: its driver has no memory pools")
        self.memory: int = checked(driver.cuDeviceTotalMem(number))
        self._per_thread = threading.local()
        pool = checked(driver.cuDeviceGetMemPool(number))
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if not int(checked(driver.cuMemPoolGetAttribute(pool, threshold))):
            checked(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(self.memory // _POOL_SHARE)))

    @property
    def is_open(self) -> bool:
        """False once `numba.cuda.close` has destroyed the context, with its kernels and memory."""
        return self.context.device.primary_context is self.context

    def mailbox(self) -> NDArray[Any]:
        """Return this thread's few int64s of pinned memory, which a copy reaches with no staging."""
        if not hasattr(self._per_thread, "words"):
            self._per_thread.words = np.ndarray(_MAILBOX_WORDS, INT64, self.context.memhostalloc(8 * _MAILBOX_WORDS))
        words: NDArray[Any] = self._per_thread.words
        return words

    def release(self, address: int, stream: Stream) -> None:
        # This runs on any thread, and at exit, when the driver may be gone and errors mean nothing.
        if self.is_open and not driver.cuCtxPushCurrent(self.context.handle)[0]:
            driver.cuMemFreeAsync(address, stream.handle)
            driver.cuCtxPopCurrent()


def _primary_context(number: int) -> Any:
    # Numba retains it only the first time, and so would leave it destroyed after `numba.cuda.close`.
    checked(driver.cuDevicePrimaryCtxRetain(number))
    # When Numba first opens a device, it may drop the context that was current.
    current = checked(driver.cuCtxGetCurrent())
    context = cuda.gpus[number].get_primary_context()
    if int(current):
        checked(driver.cuCtxSetCurrent(current))
    return context


_devices: dict[int, Device] = {}


@functools.cache
def _require_cuda() -> None:
    if not (cuda.is_available() and len(cuda.gpus)):
        cause = cuda.cuda_error() or "no GPU, or no NVVM compiler, was found"
        raise RuntimeError(f"segred cannot use CUDA: {cause}\nIt needs an NVIDIA GPU with its driver; then {INSTALL}")


def device_number(address: int) -> int | None:
    """Return the GPU whose memory, or whose pinned host memory, holds an address."""
    status, number = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used in a child forked after its parent used it; start it with 'spawn'")
    return None if status else int(number)


def _current_number() -> int:
    has_context = int(checked(driver.cuCtxGetCurrent()))
    return int(checked(driver.cuCtxGetDevice())) if has_context else 0


def device_holding(arrays: Mapping[str, DeviceArray]) -> Device:
    """Return the one device of the arrays, or the current device if they hold nothing."""
    _require_cuda()
    numbers = {name: device_number(each.address) for name, each in arrays.items() if each.size}
    for name, number in numbers.items():
        if number is None:
            raise ValueError(f"{name} does not point to device memory")
    if len(set(numbers.values())) > 1:
        first_names = {number: name for name, number in reversed(numbers.items())}
        places = ", ".join(
            f"{name} is on GPU {number}" for name, number in numbers.items() if first_names[number] == name
        )
        raise ValueError(f"the arrays must be on one device, but {places}")
    chosen: Any = numbers.popitem()[1] if numbers else _current_number()
    if chosen not in _devices or not _devices[chosen].is_open:
        _devices[chosen] = Device(chosen)
    return _devices[chosen]
