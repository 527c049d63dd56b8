"""Groups ids on the CPU: by boundaries if they are sorted, else by a stable counting sort."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array, ndarray_storage
from segred._core.device import Check, Device, Step
from segred._core.dtypes import INT64, DType, position_type
from segred._core.records import Grouping, Ids, Pointer, grouping_rules, kernel_rule
from segred._core.tracing import maximum, minimum
from segred.cpu import _check, _launch, _unique
from segred.cpu._intrinsics import CPU, clamp, in_batches, prefetch, share
from segred.cpu._jit import Kernel, kernel

_COUNT, _SCAN, _PLACE = range(3)
_WORK_PER_ID = 16
_WORTH_GUESSING = 1 << 16  # ids
_PADDING = 16  # keeps the chunks' counters on different cache lines

_COUNTERS_AHEAD, _PLACES_AHEAD = 48, 16
_BLOCK = 2048

id_stats, check_ids = _check.id_stats, _check.check_ids
numbered, unique = _unique.numbered, _unique.unique


def by_id(device: Device, ids: Ids) -> Grouping:
    """Group terms by id, dropping those out of range."""
    if ids.ascending:
        return _find_boundaries(device, ids, device.claim(kernel_rule(ids)))[0]
    return _counting_sort(device, ids)


def whole(device: Device, count: int) -> Grouping:
    """Return the grouping of all terms in one segment."""
    offsets = device.trace.call(np.array, (0, count), position := position_type(count))
    return Grouping(Array(ndarray_storage(offsets), (2,), position), None, 1)


def if_ascending(device: Device, ids: Ids) -> Grouping | None:
    """Return the grouping of ids that prove to be sorted and in range, though they need not be."""
    if ids.count < _WORTH_GUESSING or not device.read(_launch.numpy(device, _check.looks_ascending, ids.values)):
        return None
    grouping, step = _find_boundaries(device, ids._replace(may_drop=True), None)
    if device.read(step):
        return None
    if check := device.claim(kernel_rule(ids)):
        check.step = step
    return grouping


def _find_boundaries(device: Device, ids: Ids, check: Check | None) -> tuple[Grouping, Step]:
    """Return also the step that tells whether any id broke its rule."""
    ends = device.zeros((ids.bound + 2,), position_type(ids.count))
    compiled = _mark_ends_kernel(ids.values.dtype, ends.dtype)
    step = _launch.spread(device, compiled, ids.count * (_WORK_PER_ID // 2), ids, ends, check=check)
    _launch.call(device, compiled, 1, 1, ids, ends)
    return Grouping(ends.view((ids.bound + 1,), None), None, ids.bound), step


def guarded(device: Device, grouping: Grouping, count: int) -> Grouping:
    """Return a grouping from outside, or if it breaks `grouping_rules` one of empty segments."""
    if all(stats.first_fault < 0 for stats in id_stats(device, *grouping_rules(grouping, count))):
        return grouping
    return grouping._replace(offsets=device.zeros(grouping.offsets.shape, grouping.offsets.dtype))


@CPU.function
def _search(values: Pointer, low: int, high: int, key: int) -> int:
    """Return the first position from `low` to `high` whose value is at least `key`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < key else (low, middle)
    return low


@functools.cache
def _mark_ends_kernel(id_type: DType, position: DType) -> Kernel:
    @CPU.bind()
    def mark(target: Target, ids: Any, ends: Memory, start: Vec, stop: Vec) -> None:
        def mark_batch(first: Vec, size: int) -> None:
            prefetch.rule(target, ids.values, (first + _BLOCK) * id_type.itemsize)
            keys, bound = ids.values.load(first, id_type, size).bits(), ids.bound.bits()
            bound = where(bound < np.iinfo(id_type).max, bound, bound.like(np.iinfo(id_type).max)).astype(keys.dtype)
            for k, key in enumerate(where(keys < bound.repeat(size), keys, bound.repeat(size)).split()):
                ends.store(key.astype(INT64) + 1, (first + (k + 1)).astype(position))

        in_batches(start, stop, mark_batch)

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
        start = _search(values, first, last, 0)
        stop = _search(values, start, last, following)
        if start > first and following != -1:
            ends[0] = start
        # A block at a time, so that the check is vectorised and leaves the ids in the cache for the marks.
        for low in range(first, last, _BLOCK):
            high, disorder = clamp(low + _BLOCK, 0, last), False
            for i in range(low + (low == first), high):
                disorder |= values[i] < values[i - 1]
            if disorder:
                return True
            low, high = clamp(low, start, stop), clamp(high, start, stop)
            mark(ids, ends, high - 1 if low < high and values[low] == values[high - 1] else low, high)
        return faulty

    return mark_ends


def offsets_to_ids(device: Device, grouping: Grouping, count: int) -> Array:
    """Undo `by_id`: return each term's id, or -1 if it was dropped."""
    ids = device.empty((count,), position_type(grouping.segments))
    _launch.numpy(device, _spell_out, ids, grouping.offsets, grouping.order)
    return ids


def _spell_out(ids: NDArray[Any], offsets: NDArray[Any], order: NDArray[Any] | None) -> None:
    kept, segments = slice(offsets[0], offsets[-1]), np.arange(len(offsets) - 1, dtype=ids.dtype)
    ids.fill(-1)
    ids[kept if order is None else order[kept]] = np.repeat(segments, np.diff(offsets))


class _Counts(NamedTuple):
    """How many of each id there are in each of some equal chunks of the ids."""

    table: Pointer  # (chunks, stride). After a chunk's counts come their sums over as many equal ranges of segments
    stride: int


def _counting_sort(device: Device, ids: Ids) -> Grouping:
    threads, position = _launch.thread_count(device, ids.count * _WORK_PER_ID), position_type(ids.count)
    # Each chunk has a counter for every segment, so few ids for each segment allow few chunks.
    chunks = 1 if threads == 1 else maximum(minimum(threads, ids.count // (ids.bound + _PADDING)), 1)
    stride = ids.bound + chunks + _PADDING
    counts = _Counts(device.zeros((chunks * stride,), position), stride)
    offsets, order = device.empty((ids.bound + 1,), position), device.zeros((ids.count,), position)
    compiled, arguments = _counting_sort_kernel(ids.values.dtype, position), (ids, counts, offsets, order)
    _launch.run(device, compiled, chunks, chunks, _COUNT, *arguments, check=device.claim(kernel_rule(ids)))
    _launch.run(device, compiled, chunks, chunks, _SCAN, *arguments)
    _launch.run(device, compiled, chunks, chunks, _PLACE, *arguments)
    return Grouping(offsets, order, ids.bound)


@functools.cache
def _counting_sort_kernel(id_type: DType, position: DType) -> Kernel:
    position_bytes = position.itemsize

    # One kernel for all three steps compiles sooner than three.
    @kernel(values=id_type, table=position, offsets=position, order=position)
    def counting_sort(
        chunk: int, chunks: int, step: int, ids: Ids, counts: _Counts, offsets: Pointer, order: Pointer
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
            for part in range(chunks - 1):
                total = 0
                for segment in range(share(bound, part, chunks), share(bound, part + 1, chunks)):
                    total += counters[mine + segment]
                counters[mine + bound + part] = total
        elif step == _SCAN:
            placed = 0
            for other in range(chunks):
                for part in range(chunk):
                    placed += counters[other * stride + bound + part]
            for segment in range(share(bound, chunk, chunks), share(bound, chunk + 1, chunks)):
                offsets[segment] = placed
                for other in range(chunks):
                    count = counters[other * stride + segment]
                    counters[other * stride + segment] = placed
                    placed += count
            if chunk == chunks - 1:
                offsets[bound] = placed
                for place in range(placed, ids.count):
                    order[place] = ids.count - 1  # so the largest entry is the last position, as in a permutation
        else:
            for i in range(first, last):
                if i + _COUNTERS_AHEAD < last:
                    prefetch(counters, (mine + values[i + _COUNTERS_AHEAD]) * position_bytes)
                    later = int64(values[i + _PLACES_AHEAD])
                    prefetch(order, counters[mine + (later if uint64(later) < uint64(bound) else 0)] * position_bytes)
                key = int64(values[i])
                if uint64(key) < uint64(bound):
                    place = counters[mine + key]
                    counters[mine + key] = place + 1
                    if uint64(place) < uint64(ids.count):  # always, unless another thread is changing the ids
                        order[place] = i
        return faulty

    return counting_sort
