"""Groups ids: finds offsets in sorted ids, which never decrease even if the ids are garbage, and turns them back."""

import functools

from numba import from_dtype, uint32

from segred._codegen.hashing import hash_slot
from segred._core.arrays import Array
from segred._core.device import Check
from segred._core.dtypes import INT32, INT64, UINT8, DType, position_type
from segred._core.records import Grouping, Ids, Pointer, grouping_rules
from segred._core.tracing import minimum
from segred.cuda import _check, _deferred, _sort
from segred.cuda._atomics import add_to, claim_slot
from segred.cuda._check import FROM_FAULT, STATS_WORDS, breaks_rule, launch_id_stats
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, registers, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._tuning import tuning

_MOST_SEARCH_BLOCKS = 4096
_MOST_WARPS, _LEAST_STRETCH = 8192, 8 * WARP
_MOST_HASHED = 2**31 - 1


id_stats = _check.id_stats


def check_ids(device: Launcher, check: Check) -> None:
    assert check.ids is not None
    if check.deferred:
        _deferred.check_ids(device, check.ids, check.deferred)
    else:
        launch_id_stats(device, check.ids, None, check)


def whole(device: Launcher, count: int) -> Grouping:
    """Return the grouping of all terms in one segment."""
    offsets = device.empty((2,), position_type(count))
    device.launch(whole_kernel(offsets.dtype), 1, offsets, count)
    return Grouping(offsets, None, 1)


@functools.cache
def whole_kernel(position: DType) -> Kernel:
    @kernel(2, offsets=position)
    def span_all(offsets: Pointer, count: int) -> None:
        offsets[cuda.threadIdx.x] = cuda.threadIdx.x * count

    return span_all


def by_id(device: Launcher, ids: Ids, payload: Array | None = None) -> Grouping:
    """Group terms by id, dropping those out of range. A payload takes the place of the order, as its values sorted."""
    if ids.ascending:
        keys, order, check = ids, None, device.claim(ids)
    elif _sort.finds_offsets(ids):
        return _sort.group(device, ids, payload)
    else:
        (keys, order), check = _sort.sort(device, ids, payload), None
    # Mark the boundaries in one pass. If that meets disorder or a long gap, search for every offset instead.
    offsets, needs_search = device.empty((ids.bound + 1,), position_type(ids.count)), device.zeros((1,), UINT8)
    types, blocks = (
        (keys.values.dtype, offsets.dtype),
        ids.count // (tuning.group_threads * tuning.group_ids_per_thread) + 1,
    )
    device.launch(boundaries_kernel(*types), blocks, keys, offsets, needs_search, check)
    device.launch(
        search_kernel(*types),
        minimum(ids.bound // tuning.group_threads + 1, _MOST_SEARCH_BLOCKS),
        keys,
        offsets,
        needs_search,
    )
    return Grouping(offsets, order, ids.bound)


@functools.cache
def boundaries_kernel(id_type: DType, position: DType) -> Kernel:
    each, longest_gap = tuning.group_ids_per_thread, tuning.group_longest_gap
    declare_values = registers(from_dtype(id_type), each)

    @kernel(tuning.group_threads, values=id_type, offsets=position)
    def mark_boundaries(ids: Ids, offsets: Pointer, needs_search: Pointer, flag: Pointer) -> None:
        lane = cuda.threadIdx.x & (WARP - 1)
        first = (cuda.grid(1) - lane) * each
        if first > ids.count:
            return
        values = declare_values()
        for k in range(each):
            i = first + k * WARP + lane
            values[k] = ids.values[i] if i < ids.count else 0
        carried = ids.values[first - 1] if first else values[0]
        faulty = irregular = False
        for k in range(each):
            # Lane 0 gets the last lane's id, which it needs in the next round.
            i, value = first + k * WARP + lane, values[k]
            passed = cuda.shfl_sync(WHOLE_WARP, value, (lane - 1) & (WARP - 1))
            previous, carried = passed if lane else carried, passed
            if i <= ids.count and (value != previous or i == 0 or i == ids.count):
                faulty |= i < ids.count and breaks_rule(ids, value, previous)
                low = min(max(previous, -1), ids.bound) if i else -1
                high = min(max(value, -1), ids.bound) if i < ids.count else ids.bound
                if low <= high <= low + longest_gap:
                    while low < high:
                        low += 1
                        offsets[low] = i
                else:
                    irregular = True
        if faulty:
            report_fault(flag)
        if irregular:
            needs_search[0] = 1

    return mark_boundaries


@functools.cache
def search_kernel(id_type: DType, position: DType) -> Kernel:
    @kernel(tuning.group_threads, values=id_type, offsets=position)
    def search_offsets(ids: Ids, offsets: Pointer, needs_search: Pointer) -> None:
        if not needs_search[0]:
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


def offsets_to_ids(device: Launcher, grouping: Grouping, count: int) -> Array:
    """Undo `by_id`: return each term's id, or -1 if it was dropped."""
    ids = device.empty((count,), position_type(grouping.segments))
    if count:
        device.command(Queue.fill, ids, 0xFF, ids.nbytes)
    compiled = offsets_to_ids_kernel(grouping.offsets.dtype, ids.dtype)
    device.cover(compiled, count, grouping, grouping.order is not None, count, ids)
    return ids


@functools.cache
def offsets_to_ids_kernel(position: DType, id_type: DType) -> Kernel:
    @kernel(tuning.group_threads, offsets=position, order=position, ids=id_type)
    def find_ids(grouping: Grouping, permuted: int, count: int, ids: Pointer) -> None:
        at = cuda.grid(1)
        if at < count:
            low, high = -1, grouping.segments
            while low < high:
                middle = (low + high + 1) >> 1
                if grouping.offsets[middle] <= at:
                    low = middle
                else:
                    high = middle - 1
            if 0 <= low < grouping.segments:
                ids[grouping.order[at] if permuted else at] = low

    return find_ids


def unique(device: Launcher, ids: Ids) -> tuple[Array, Grouping]:
    """Return the ids in range that are present, and their grouping: a sort, and then a list of where the keys change.

    The sort is over all the bits of the ids' type. Sorting fewer would take a second wait, for the largest id.
    """
    ids = ids._replace(bound=ids.bound if ids.values.dtype == INT64 else minimum(ids.bound, 1 << 31))
    keys, order = _sort.sort(device, ids, None)
    stretch = _LEAST_STRETCH * (ids.count // (_LEAST_STRETCH * _MOST_WARPS) + 1)
    warps, position = ids.count // stretch + 1, position_type(ids.count)
    counts, total = device.empty((warps,), INT64), device.zeros((1,), INT64)
    compiled = changes_kernel(keys.values.dtype, position)
    device.cover(compiled, warps * WARP, keys, stretch, counts, total, False, None, None)
    device.expect_result(order)
    changes = device.read(device.command(Queue.read, total, 1)).get("[0]")
    # The last change is to the dropped ids, or to the end.
    present, offsets = device.empty((changes,), keys.values.dtype), device.empty((changes,), position)
    device.cover(compiled, warps * WARP, keys, stretch, counts, total, True, present, offsets)
    return present.view((changes - 1,), None), Grouping(offsets, order, changes - 1)


@functools.cache
def changes_kernel(key_type: DType, position: DType) -> Kernel:
    @kernel(tuning.group_threads, values=key_type, counts=INT64, present=key_type, offsets=position)
    def find_changes(
        keys: Ids, stretch: int, counts: Pointer, total: Pointer, lists: int, present: Pointer, offsets: Pointer
    ) -> None:
        """Count the changes in each warp's stretch of the keys; or, given those counts, list them."""
        warp, lane, found = cuda.grid(1) >> 5, cuda.threadIdx.x & (WARP - 1), 0
        start, stop = warp * stretch, min((warp + 1) * stretch, keys.count + 1)
        if start >= stop:
            return
        if lists:
            for earlier in range(lane, warp, WARP):
                found += counts[earlier]
            for distance in (16, 8, 4, 2, 1):
                found += cuda.shfl_xor_sync(WHOLE_WARP, found, distance)
        while start < stop:
            at, start = start + lane, start + WARP
            key = keys.values[at] if at < keys.count else keys.bound
            is_new = at < stop and (at == 0 or key != keys.values[at - 1])
            news = uint32(cuda.ballot_sync(WHOLE_WARP, is_new))
            if lists and is_new:
                place = found + cuda.popc(uint32(news & ((1 << lane) - 1)))
                present[place], offsets[place] = key, at
            found += cuda.popc(news)
        if not lists and lane == 0:
            counts[warp] = found
            add_to(total, 0, found)

    return find_changes


def numbered(device: Launcher, ids: Ids) -> tuple[Array, Array]:
    """Return some ids, among them each one in range once; and each id's position there, or -1. It does not wait.

    An id's position is that of whichever of its terms first claims a slot of a hash table, which changes no result.
    """
    if ids.count >= _MOST_HASHED:
        present, grouping = unique(device, ids)
        return present, offsets_to_ids(device, grouping, ids.count)
    bits, numbers = (2 * ids.count).bit_length(), device.empty((ids.count,), INT32)
    table = device.zeros((1 << bits,), INT32)
    device.cover(number_kernel(ids.values.dtype), ids.count, ids, bits, table, numbers)
    return ids.values, numbers


@functools.cache
def number_kernel(id_type: DType) -> Kernel:
    home = GPU.function(hash_slot)

    @kernel(tuning.group_threads, values=id_type, table=INT32, numbers=INT32)
    def number_ids(ids: Ids, bits: int, table: Pointer, numbers: Pointer) -> None:
        at = cuda.grid(1)
        if at < ids.count:
            key, number = ids.values[at], -1
            slot = home(key, bits)
            while 0 <= key < ids.bound and (number < 0 or ids.values[number] != key):
                number = claim_slot(table, slot, 0, at + 1) - 1
                slot = (slot + 1) & ((1 << bits) - 1)
            numbers[at] = number

    return number_ids


def guarded(device: Launcher, grouping: Grouping, count: int) -> Grouping:
    """Return a grouping from outside, or if it breaks `grouping_rules` one of empty segments. It does not wait."""
    stats, offsets = device.zeros((STATS_WORDS,), INT64), grouping.offsets
    for ids in grouping_rules(grouping, count):
        launch_id_stats(device, ids, stats)
    safe = device.empty(offsets.shape, offsets.dtype)
    device.cover(guard_kernel(offsets.dtype), offsets.size, safe, offsets, offsets.size, stats)
    return grouping._replace(offsets=safe)


@functools.cache
def guard_kernel(position: DType) -> Kernel:
    @kernel(tuning.group_threads, safe=position, offsets=position, stats=INT64)
    def guard_offsets(safe: Pointer, offsets: Pointer, size: int, stats: Pointer) -> None:
        if cuda.grid(1) < size:
            safe[cuda.grid(1)] = 0 if stats[FROM_FAULT] else offsets[cuda.grid(1)]

    return guard_offsets
