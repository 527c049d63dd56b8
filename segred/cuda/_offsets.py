"""Finds the segments' offsets in sorted ids. They never decrease, even if the ids are garbage."""

import functools

from numba import from_dtype

from segred._dtypes import INT64, DType, position_type
from segred._engine.records import Ids, Pointer
from segred.cuda._arrays import DeviceArray
from segred.cuda._intrinsics import WARP, WHOLE_WARP, registers
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._survey import FAULT, NEEDS_SEARCH, breaks_rule

_THREADS, _IDS_PER_THREAD = 256, 8
_LONGEST_GAP = 32  # of empty segments, that one thread fills in
_MOST_SEARCH_BLOCKS = 4096


def find_offsets(queue: Queue, ids: Ids, report: DeviceArray, checks: bool, keep: bool) -> DeviceArray:
    """Mark the boundaries in one pass. If that meets disorder or a long gap, search for every offset instead."""
    offsets = queue.empty((ids.bound + 1,), position_type(ids.count), keep)
    types = ids.values.dtype, offsets.dtype
    queue.launch(boundaries_kernel(*types), ids.count // (_THREADS * _IDS_PER_THREAD) + 1, ids, offsets, report, checks)
    queue.launch(search_kernel(*types), min(ids.bound // _THREADS + 1, _MOST_SEARCH_BLOCKS), ids, offsets, report)
    return offsets


@functools.cache
def boundaries_kernel(id_type: DType, position: DType) -> Kernel:
    declare_values = registers(from_dtype(id_type), _IDS_PER_THREAD)

    @kernel(_THREADS, values=id_type, offsets=position, report=INT64)
    def mark_boundaries(ids: Ids, offsets: Pointer, report: Pointer, checks: int) -> None:
        lane = cuda.threadIdx.x & (WARP - 1)
        first = (cuda.grid(1) - lane) * _IDS_PER_THREAD
        if first > ids.count:
            return
        values = declare_values()
        for k in range(_IDS_PER_THREAD):
            i = first + k * WARP + lane
            values[k] = ids.values[i] if i < ids.count else 0
        carried = ids.values[first - 1] if first else values[0]
        faulty = irregular = False
        for k in range(_IDS_PER_THREAD):
            # Lane 0 gets the last lane's id, which it needs in the next round.
            i, value = first + k * WARP + lane, values[k]
            passed = cuda.shfl_sync(WHOLE_WARP, value, (lane - 1) & (WARP - 1))
            previous, carried = passed if lane else carried, passed
            if i <= ids.count and (value != previous or i == 0 or i == ids.count):
                faulty |= i < ids.count and breaks_rule(ids, value, previous)
                low = min(max(previous, -1), ids.bound) if i else -1
                high = min(max(value, -1), ids.bound) if i < ids.count else ids.bound
                if low <= high <= low + _LONGEST_GAP:
                    while low < high:
                        low += 1
                        offsets[low] = i
                else:
                    irregular = True
        if faulty and checks:
            report[FAULT] = 1
        if irregular:
            report[NEEDS_SEARCH] = 1

    return mark_boundaries


@functools.cache
def search_kernel(id_type: DType, position: DType) -> Kernel:
    @kernel(_THREADS, values=id_type, offsets=position, report=INT64)
    def search_offsets(ids: Ids, offsets: Pointer, report: Pointer) -> None:
        if not report[NEEDS_SEARCH]:
            return
        for segment in range(cuda.grid(1), ids.bound + 1, cuda.gridsize(1)):
            # Searches from one root part only where the larger key goes right, whatever the ids hold.
            low, high = 0, ids.count
            while low < high:
                middle = (low + high) >> 1
                if ids.values[middle] < segment:
                    low = middle + 1
                else:
                    high = middle
            offsets[segment] = low

    return search_offsets
