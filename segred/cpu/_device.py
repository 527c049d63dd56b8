"""Plans for the CPU: scratch from NumPy, kernels on a pool of threads, and steps that NumPy takes."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from segred._core.arrays import Array, Storage, as_ndarray, ndarray_storage
from segred._core.device import Caller, Check, Device, Slot
from segred._core.dtypes import UINT8, DType
from segred._core.tracing import Symbol, Trace
from segred.cpu import _elementwise, _fold, _gather, _group, _memory, _sample, _scan, _scatter, _variance


class CpuDevice(Device):
    gpu = None
    elementwise, group, fold, gather, scan, sample = _elementwise, _group, _fold, _gather, _scan, _sample
    scatter, variance = _scatter, _variance

    def __init__(self, trace: Trace, caller: Caller) -> None:
        super().__init__(trace, caller)
        self.capacity = _memory.capacity()

    def integer(self, value: int, dtype: DType) -> Array:
        return Array(ndarray_storage(self.trace.call(np.full, 1, value, dtype)), (1, 1, 1), dtype)

    def download(self, array: Array) -> Symbol:
        return self.read(self.add_step(functools.partial(as_ndarray, self.trace), array))

    def _begin_stage(self, slots: Sequence[Slot]) -> None:
        # With an array for each slot, the C library reuses the smaller ones' pages from call to call.
        for slot in slots:
            allocated = ndarray_storage(_memory.allocate(self.trace, (slot.size,), UINT8, slot.needs_zeros))
            slot.storages[0].needs_zeros = False
            for storage in slot.storages:
                storage.address, storage.owner, storage.ndarray = allocated.address, allocated.owner, allocated.ndarray

    def _fill_with_zeros(self, storage: Storage) -> None:
        self.trace.run("{}.memset({}, 0, {})", ctypes, storage.address, storage.size)

    def _failed_checks(self) -> Sequence[Check]:
        return [check for check in self._checks if check.step and check.step.result]
