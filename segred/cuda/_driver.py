"""What all calls on a GPU share, and how to find the GPU of an address."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from segred.cuda._numba import INSTALL, cuda, driver
from segred.cuda._toolchain import require_toolchain

_POOL_SHARE = 16  # the pool holds on to a sixteenth of the device's memory, so that most calls allocate nothing anew
_ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"a CUDA driver call failed with {reply[0].name}")
    return reply[-1]


class Gpu:
    def __init__(self, number: int) -> None:
        self.number, self.context = number, _primary_context(number)
        self.name: str = self.context.device.name
        self.capability: tuple[int, int] = self.context.device.compute_capability
        self.toolchain = require_toolchain(number, self.capability)
        if not self.context.device.MEMORY_POOLS_SUPPORTED:
            raise RuntimeError(f"segred cannot use GPU {number}: its driver has no memory pools")
        self.memory: int = checked(driver.cuDeviceTotalMem(number))
        self.multiprocessors: int = self.context.device.MULTIPROCESSOR_COUNT
        self.idle_queues: list[Any] = []
        self.poll_faults: Callable[[int], None] | None = None  # once a call has deferred its checks
        pool = checked(driver.cuDeviceGetMemPool(number))
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if not int(checked(driver.cuMemPoolGetAttribute(pool, threshold))):
            checked(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(self.memory // _POOL_SHARE)))

    def is_open(self) -> bool:
        """False once `numba.cuda.close` has destroyed the context, with its kernels and memory."""
        return self.context.device.primary_context is self.context

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self.context.handle))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def mapped_words(self, count: int) -> Any:
        """Return zeroed int64s of host memory, which kernels reach at the same address, for the context's life."""
        with self.current():
            address = checked(driver.cuMemHostAlloc(8 * count, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        ctypes.memset(address, 0, 8 * count)
        return (ctypes.c_int64 * count).from_address(address)

    def release(self, address: Any, stream: int) -> None:
        # This runs on any thread, in a finalizer, which has nobody to tell of an error.
        if self.is_open() and not driver.cuCtxPushCurrent(self.context.handle)[0]:
            driver.cuMemFreeAsync(address, stream)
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


opened: dict[int, Gpu] = {}


@functools.cache
def require_cuda() -> None:
    if not (cuda.is_available() and len(cuda.gpus)):
        cause = cuda.cuda_error() or "no GPU, or no NVVM compiler, was found"
        raise RuntimeError(f"segred cannot use CUDA: {cause}\nIt needs an NVIDIA GPU with its driver; then {INSTALL}")


def gpu_holding(address: int) -> int | None:
    """Return the number of the GPU whose memory, or whose pinned host memory, holds an address."""
    status, number = driver.cuPointerGetAttribute(_ORDINAL, address)
    if status and status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used in a child forked after its parent used it; start it with 'spawn'")
    return None if status else number


def current_gpu() -> int:
    require_cuda()
    has_context = int(checked(driver.cuCtxGetCurrent()))
    return int(checked(driver.cuCtxGetDevice())) if has_context else 0


def open_gpu(number: int) -> Gpu:
    require_cuda()
    if number not in opened or not opened[number].is_open():
        opened[number] = Gpu(number)
    return opened[number]
