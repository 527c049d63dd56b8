"""Recovers each term's id from a grouping."""

import functools

from segred._dtypes import DType, position_type
from segred._engine.records import Grouping, Pointer
from segred.cuda._arrays import DeviceArray
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 256


def members(queue: Queue, grouping: Grouping, count: int) -> DeviceArray:
    ids = queue.empty((count,), position_type(grouping.segments), keep=True)
    queue.cover(
        members_kernel(grouping.offsets.dtype, ids.dtype), count, grouping, grouping.order is not None, count, ids
    )
    return ids


@functools.cache
def members_kernel(position: DType, id_type: DType) -> Kernel:
    @kernel(_THREADS, offsets=position, order=position, ids=id_type)
    def find_members(grouping: Grouping, permuted: int, count: int, ids: Pointer) -> None:
        at = cuda.grid(1)
        if at < count:
            low, high = -1, grouping.segments
            while low < high:
                middle = (low + high + 1) >> 1
                if grouping.offsets[middle] <= at:
                    low = middle
                else:
                    high = middle - 1
            # The sort leaves dropped terms after the last segment.
            ids[grouping.order[at] if permuted else at] = low if low < grouping.segments else -1

    return find_members
