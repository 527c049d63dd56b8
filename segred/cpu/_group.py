"""Groups ids on the CPU: boundaries for sorted ids, and a stable counting sort for the rest."""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from segred._codegen.binding import Function
from segred._dtypes import DType, position_type
from segred._engine.records import Array, Grouping, Ids, Pointer
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, clamp, share
from segred.cpu._jit import kernel

_COUNT, _SCAN, _PLACE = range(3)
_WORK_PER_ID = 16
_PADDING = 16  # keeps the chunks' counters on different cache lines


def find_boundaries(ids: Ids) -> tuple[Grouping, bool]:
    """Return the grouping of sorted ids, and whether any id broke its rule."""
    ends = np.zeros(ids.bound + 2, position_type(ids.count))
    compiled = _mark_ends_kernel(ids.values.dtype, ends.dtype)
    faulty = _threads.spread(compiled, ids.count * _WORK_PER_ID // 2, ids, ends)
    compiled(1, 1, ids, ends)
    return Grouping(ends[:-1], None, ids.bound), faulty


@CPU.function
def _search(values: Pointer, low: int, high: int, key: int) -> int:
    """Return the first position from `low` to `high` whose value is at least `key`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < key else (low, middle)
    return low


@functools.cache
def _mark_ends_kernel(id_type: DType, position: DType) -> Function:
    @kernel(values=id_type, ends=position)
    def mark_ends(task: int, tasks: int, ids: Ids, ends: Pointer) -> int:
        """Set ends[id + 1] to the position after the last of that id. Negative ids count as -1."""
        values, bound = ids.values, ids.bound
        if task == tasks:
            # After all shares: an empty segment ends where the one before did. This also keeps garbage in order.
            end = ends[0]
            for key in range(bound + 1):
                ends[key] = end = ends[key] if ends[key] > end else end
            return 0
        first, last = share(ids.count, task, tasks), share(ids.count, task + 1, tasks)
        if first == last:
            return 0
        faulty = values[last - 1] >= bound or (values[first] < 0 and not ids.may_drop)
        if last < ids.count:
            # An id that goes on into the next share is the next task's to mark.
            following = clamp(values[last], -1, bound)
            faulty |= values[last] < values[last - 1]
        else:
            following = bound
        # In a loop of its own, this check is vectorised.
        disorder = False
        for i in range(first + 1, last):
            disorder |= values[i] < values[i - 1]
        if disorder:
            return True
        stop, start = _search(values, first, last, following), _search(values, first, last, 0)
        if start > first and following != -1:
            ends[0] = start
        if start < stop and values[start] == values[stop - 1]:
            start = stop - 1
        for i in range(start, stop):
            key = int64(values[i])
            ends[(key if uint64(key) < uint64(bound) else bound) + 1] = i + 1
        return faulty

    return mark_ends


def members(grouping: Grouping, count: int) -> Array:
    offsets, order, segments = grouping
    ids, kept = np.full(count, -1, position_type(segments)), slice(offsets[0], offsets[-1])
    ids[kept if order is None else order[kept]] = np.repeat(np.arange(segments, dtype=ids.dtype), np.diff(offsets))
    return ids


class Counts(NamedTuple):
    """How many of each id there are in each of some equal chunks of the ids."""

    table: Pointer  # (chunks, stride)
    chunks: int
    stride: int


def count(ids: Ids, work: int = 0) -> tuple[Counts, bool]:
    """Return the counts, and whether any id broke its rule. There is a chunk for each thread that `work` is worth."""
    threads = _threads.thread_count(max(work, ids.count * _WORK_PER_ID))
    # Each chunk has a counter for every segment, so few ids for each segment allow few chunks.
    chunks = max(1, min(threads, ids.count // (2 * ids.bound + 2 * _PADDING)))
    stride = ids.bound + _PADDING
    counts = Counts(np.zeros(chunks * stride, position_type(ids.count)), chunks, stride)
    sort = _counting_sort_kernel(ids.values.dtype, counts.table.dtype)
    return counts, _threads.run(sort, chunks, chunks, _COUNT, ids, counts, None, None)


def sort(ids: Ids, counts: Counts) -> Grouping:
    """Group the ids, using up their counts."""
    position = counts.table.dtype
    offsets, order = np.empty(ids.bound + 1, position), np.zeros(ids.count, position)
    compiled = _counting_sort_kernel(ids.values.dtype, position)
    compiled(0, counts.chunks, _SCAN, ids, counts, offsets, order)
    _threads.run(compiled, counts.chunks, counts.chunks, _PLACE, ids, counts, offsets, order)
    order[offsets[-1] :] = ids.count - 1  # so the largest entry is the last position, as in a whole permutation
    return Grouping(offsets, order, ids.bound)


@functools.cache
def _counting_sort_kernel(id_type: DType, position: DType) -> Function:
    # One kernel for all three steps compiles sooner than three.
    @kernel(values=id_type, table=position, offsets=position, order=position)
    def counting_sort(
        chunk: int, chunks: int, step: int, ids: Ids, counts: Counts, offsets: Pointer, order: Pointer
    ) -> int:
        values, bound, counters, stride = ids.values, ids.bound, counts.table, counts.stride
        mine = chunk * stride
        first, last = share(ids.count, chunk, chunks), share(ids.count, chunk + 1, chunks)
        faulty = False
        if step == _COUNT:
            for i in range(first, last):
                key = int64(values[i])
                if uint64(key) < uint64(bound):
                    counters[mine + key] += 1
                else:
                    faulty |= key >= 0
        elif step == _SCAN:
            placed = 0
            for segment in range(bound):
                offsets[segment] = placed
                for other in range(chunks):
                    count = counters[other * stride + segment]
                    counters[other * stride + segment] = placed
                    placed += count
            offsets[bound] = placed
        else:
            for i in range(first, last):
                key = int64(values[i])
                if uint64(key) < uint64(bound):
                    place = counters[mine + key]
                    counters[mine + key] = place + 1
                    if uint64(place) < uint64(ids.count):  # always, unless another thread is changing the ids
                        order[place] = i
        return faulty

    return counting_sort
