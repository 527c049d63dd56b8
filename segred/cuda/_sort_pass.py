"""One pass of the radix sort, which sorts each of some buckets by one digit.

Every block counts the digits in its stretch of a bucket; a scan turns the counts into places; and every block sorts
its stretch a tile at a time in shared memory, so that it writes whole runs of equal digits. A bucket that fits in one
tile needs only that last step, and with few stretches each block adds up the counts itself.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import boolean, from_dtype, int32, int64, uint8, uint16, uint32

from segred._codegen.binding import Function
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.dtypes import INT32, INT64, UINT8, UINT32, DType, position_type, unsigned
from segred._core.records import Ids, Pointer
from segred._core.tracing import ceil_div
from segred.cuda._atomics import count_up
from segred.cuda._intrinsics import (
    GPU,
    WARP,
    WHOLE_WARP,
    from_lane,
    pointer,
    pointer_as,
    quotient,
    registers,
    report_fault,
    shifted_by,
)
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

DIGIT_BITS = 10


MOST_DIGITS = (1 << DIGIT_BITS) + WARP  # a top digit also has values for the dropped ids and for the end


_SCAN_THREADS = WARP * WARP


# Ids are signed, and the low bits that a first pass leaves of them are not.
_ID_TYPES = UINT8, np.dtype(np.uint16), INT32, INT64


class Digit(NamedTuple):
    shift: int
    mask: int
    values: int  # that it can take


class Pass(NamedTuple):
    digit: Digit
    id_bytes: int
    buckets: int = 1
    starts: Pointer = None  # of the buckets, if there are several
    has_large: Pointer = None  # a flag that tells whether any of those outgrows a tile
    stretch: int = 0  # ids for each block
    rows: int = 0
    table: Pointer = None  # (rows + 1, digit.values): each stretch's counts, and then the sums of those before it
    is_scanned: int = False


class Sorted(NamedTuple):
    """What a pass writes."""

    items: Pointer
    keys: Pointer = None
    key_bytes: int = 0
    offsets: Pointer = None  # where each digit of each bucket starts
    offset_count: int = 0
    has_large: Pointer = None  # for the next pass


def tile_size(key_type: DType, item_type: DType) -> int:
    """Return how many keys, and then items, a block sorts in its shared memory."""
    return tuning.sort_threads * (tuning.sort_ids_per_thread * 4 // max(key_type.itemsize, item_type.itemsize))


def sort_pass(device: Launcher, ids: Ids, step: Pass, payload: Array | None, to: Sorted) -> None:
    key_type, item_type, position = position_type(ids.bound), unsigned(to.items.dtype), position_type(ids.count)
    tile, check = tile_size(key_type, item_type), device.claim(ids)
    step, blocks = step._replace(stretch=tile), step.buckets
    if ids.count > tile:
        stretch = tile * ceil_div(ids.count, tile * tuning.sort_most_blocks)
        blocks += (ids.count - 1) // stretch
        rows = step.buckets + ids.count // stretch
        step = step._replace(stretch=stretch, rows=rows, table=device.empty((rows + 1, step.digit.values), position))
        device.launch(count_kernel(key_type, position), blocks, ids, step, tile, check)
        if ids.count > tile * tuning.sort_most_unscanned:
            step = step._replace(is_scanned=True)
            device.launch(scan_kernel(position), ceil_div(step.digit.values, WARP), step)
        check = None
    device.launch(place_kernel(key_type, item_type, position), blocks, ids, step, payload, payload is None, to, check)


@GPU.function
def _find_stretch(step: Pass, count: int) -> tuple[int, int, int, int]:
    """Return this block's bucket, where that starts and ends, and which of its stretches to take, or else -1.

    The first blocks take each bucket's first stretch. Each of the others takes the later stretch, if there is one,
    that starts in its own stretch of all the ids.
    """
    bucket, later = int64(cuda.blockIdx.x), cuda.blockIdx.x - step.buckets + 1
    if step.buckets == 1:
        return 0, 0, count, later
    if later <= 0:
        return bucket, int64(step.starts[bucket]), int64(step.starts[bucket + 1]), 0
    if not step.has_large[0]:
        return 0, 0, 0, -1
    bucket, high = 0, step.buckets - 1
    while bucket < high:
        middle = (bucket + high + 1) >> 1
        if step.starts[middle] <= later * step.stretch:
            bucket = middle
        else:
            high = middle - 1
    origin, end = int64(step.starts[bucket]), int64(step.starts[bucket + 1])
    nth = later - quotient(origin, step.stretch)
    return bucket, origin, end, nth if nth and origin + nth * step.stretch < end else -1


@functools.cache
def _key_steps(key_type: DType, each: int) -> tuple[Function, Function]:
    @GPU.bind(boolean)
    def load_keys(target: Target, keys: Memory, ids: Any, id_bytes: Vec, first: Vec, left: Vec, skips: Vec) -> Vec:
        """Load the ids that are a warp apart among the `left` from `first` on. Tell whether any breaks their rule.

        The key of an id out of range is the bound. It is -1 past the last, and for the first if that is skipped.
        """
        faulty, left, bound = target.variable(first.differs(first)), left.astype(INT32), ids.bound.astype(key_type)
        for dtype in _ID_TYPES:
            with target.when(id_bytes.equals(dtype.itemsize)):
                start, wide = Memory(target, ids.values.address(first, dtype)), np.promote_types(dtype, key_type)
                absent = [(left <= 0) | skips.differs(0), *(left <= k * WARP for k in range(1, each))]
                loaded = [target.load_unless(absent[k], start, first.like(k * WARP), dtype, 1) for k in range(each)]
                is_negative = is_large = faulty.value
                for k, value in enumerate(one.astype(wide) for one in loaded):
                    is_present, is_inside = ~absent[k], value.bits() < bound.astype(wide).bits()
                    key = where(is_present, where(is_inside, value.astype(key_type), bound), bound.like(-1))
                    keys.store(first.like(k), key)
                    is_negative |= value < 0
                    is_large |= is_present & (value >= bound.astype(wide))
                faulty.value = (is_negative & ids.may_drop.equals(0)) | (is_large & ids.may_exceed.equals(0))
        return faulty.value

    @GPU.bind(uint32)
    def digit_of(target: Target, key: Vec, digit: Any) -> Vec:
        shifted = (key.astype(key_type) >> digit.shift.astype(key_type)).astype(UINT32)
        return shifted & digit.mask.astype(UINT32)

    return load_keys, digit_of


@functools.cache
def count_kernel(key_type: DType, position: DType) -> Kernel:
    threads, each = tuning.sort_threads, tuning.sort_ids_per_thread // 2
    declare_keys, (load_keys, digit_of) = registers(from_dtype(key_type), each), _key_steps(key_type, each)

    @kernel(threads, blocks_per_sm=2, starts=position, table=position)
    def count_digits(ids: Ids, step: Pass, tile: int, flag: Pointer) -> None:
        if step.buckets > 1 and not step.has_large[0]:
            return
        counts, keys = pointer(cuda.shared.array(MOST_DIGITS, int32)), declare_keys()
        thread, digits, (bucket, origin, end, nth) = (
            int64(cuda.threadIdx.x),
            step.digit.values,
            _find_stretch(step, ids.count),
        )
        if nth < 0 or end - origin <= tile:
            return
        digit = thread
        while digit < digits:
            counts[digit] = 0
            digit += threads
        cuda.syncthreads()
        first, faulty = origin + nth * step.stretch + (thread & -WARP) * each + (thread & (WARP - 1)), False
        stop = min(origin + (nth + 1) * step.stretch, end)
        while first < stop:
            left = int32(min(stop - first, each * WARP))
            faulty |= load_keys(keys, ids, step.id_bytes, first, left, False)
            for k in range(each):
                if keys[k] >= 0:
                    count_up(counts, digit_of(keys[k], step.digit))
            first += each * threads
        if faulty:
            report_fault(flag)
        cuda.syncthreads()
        digit, row = thread, bucket + quotient(origin, step.stretch) + nth
        while digit < digits:
            step.table[row * digits + digit] = counts[digit]
            digit += threads

    return count_digits


@functools.cache
def scan_kernel(position: DType) -> Kernel:
    @kernel(_SCAN_THREADS, table=position)
    def scan_counts(step: Pass) -> None:
        """Replace each count by the sum of those in earlier rows. Each lane takes a digit, and each warp some rows.

        Rows that no stretch has written hold anything, which the difference of two sums cancels.
        """
        if step.buckets > 1 and not step.has_large[0]:
            return
        sums, digits = pointer(cuda.shared.array(_SCAN_THREADS, int64)), step.digit.values
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        digit, each = cuda.blockIdx.x * WARP + lane, (step.rows + WARP) >> 5
        first, stop = warp * each, min((warp + 1) * each, step.rows + 1) if digit < digits else 0
        total = 0
        for row in range(first, stop):
            total += step.table[row * digits + digit]
        sums[cuda.threadIdx.x] = total
        cuda.syncthreads()
        total = 0
        for earlier in range(warp):
            total += sums[earlier * WARP + lane]
        for row in range(first, stop):
            count = step.table[row * digits + digit]
            step.table[row * digits + digit] = total
            total += count

    return scan_counts


@GPU.function
def _sum_up_to_lane(value: int) -> int:
    total = value
    for doubling in range(5):
        earlier = cuda.shfl_up_sync(WHOLE_WARP, total, 1 << doubling)
        total += earlier if cuda.laneid >= 1 << doubling else 0
    return total


@GPU.function
def _block_sums(value: int, warp_sums: Pointer) -> tuple[int, int]:
    """Return the sum over the earlier threads, and over all."""
    warp, lane, within = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), _sum_up_to_lane(value)
    cuda.syncthreads()
    if lane == WARP - 1:
        warp_sums[warp] = within
    cuda.syncthreads()
    own = warp_sums[lane] if lane < cuda.blockDim.x >> 5 else 0
    over_warps = _sum_up_to_lane(own)
    return from_lane(over_warps - own, warp) + within - value, from_lane(over_warps, WARP - 1)


@functools.cache
def place_kernel(key_type: DType, item_type: DType, position: DType) -> Kernel:
    threads, tile = tuning.sort_threads, tile_size(key_type, item_type)
    each, warps, (key, item, place) = tile // threads, threads // WARP, map(from_dtype, (key_type, item_type, position))
    staged_bytes = max(warps * (MOST_DIGITS + 1) * 2, tile * max(key_type.itemsize, item_type.itemsize))
    declare_keys, declare_items, declare_ranks, declare_places = (
        registers(kind, each) for kind in (key, item, uint32, place)
    )
    load_keys, digit_of = _key_steps(key_type, each)

    @GPU.bind()
    def store_key(target: Target, to: Any, at: Vec, value: Vec) -> None:
        for dtype in (*_ID_TYPES[:2], key_type):
            with target.when(to.key_bytes.equals(dtype.itemsize)):
                to.keys.store(at, value.astype(dtype))

    @kernel(
        threads, blocks_per_sm=1, starts=position, table=position, offsets=position, payload=item_type, items=item_type
    )
    def place_ids(ids: Ids, step: Pass, payload: Pointer, numbers: int, to: Sorted, flag: Pointer) -> None:
        """For each tile of the stretch: load its keys, rank them within warps, scan the counts, and write."""
        # One array holds each warp's counts of digits, then the sorted keys, and then their items.
        staged = pointer(cuda.shared.array(staged_bytes, uint8, alignment=8))
        counters, sorted_keys, sorted_items = (
            pointer_as(staged, uint16),
            pointer_as(staged, key),
            pointer_as(staged, item),
        )
        # For each digit: where this block's next id with it goes, and where it starts in the tile.
        places, firsts = (
            pointer(cuda.shared.array(MOST_DIGITS, place)),
            pointer(cuda.shared.array(MOST_DIGITS, uint16)),
        )
        warp_sums = pointer(cuda.shared.array(warps, int64))
        keys, items = declare_keys(), declare_items()
        ranks, destinations = declare_ranks(), declare_places()
        thread, digits, (bucket, origin, end, nth) = (
            int64(cuda.threadIdx.x),
            step.digit.values,
            _find_stretch(step, ids.count),
        )
        lane, own_counters, is_large = (
            thread & (WARP - 1),
            shifted_by(counters, (thread >> 5) * (digits + 1)),
            end - origin > tile,
        )
        if nth < 0:
            return
        digit = thread
        while origin == end and digit < min(digits, to.offset_count - bucket * digits):
            to.offsets[bucket * digits + digit] = origin
            digit += threads
        if origin == end:
            return

        # Find where this block's ids go, from the counts of all the bucket's stretches.
        digit, before = thread, origin
        while is_large and digit - thread < digits:
            total = earlier = 0
            if digit < digits:
                at = (bucket + quotient(origin, step.stretch)) * digits + digit
                stretches = quotient(end - origin - 1, step.stretch) + 1
                if step.is_scanned:
                    total = place(step.table[at + stretches * digits] - step.table[at])
                    earlier = place(step.table[at + nth * digits] - step.table[at])
                for row in range(0 if step.is_scanned else stretches):
                    earlier = total if row == nth else earlier
                    total += step.table[at + row * digits]
            lower, these = _block_sums(total, warp_sums)
            if digit < digits:
                places[digit] = before + lower + earlier
            if total > tile:
                report_fault(to.has_large)
            digit, before = digit + threads, before + these

        start = origin + nth * step.stretch
        stop = min(start + step.stretch, end)
        while True:
            size = min(stop - start, tile)
            skew = start & (WARP - 1) if size + WARP <= tile else 0  # threads idle before the tile, to align accesses
            rounds = int32((skew + size + threads - 1) // threads)
            first = (thread - lane) * rounds + lane - skew
            left = int32(min(size - first, rounds * WARP))
            if load_keys(keys, ids, step.id_bytes, start + first, left, first < 0):
                report_fault(flag)
            digit = lane
            while digit <= digits:
                own_counters[digit] = 0
                digit += WARP

            # Rank each id among those of its warp with the same digit. Absent ones have a counter of their own.
            for k in range(each):
                if k < rounds:
                    own = digit_of(keys[k], step.digit) if keys[k] >= 0 else uint32(digits)
                    peers = uint32(cuda.match_any_sync(WHOLE_WARP, own))
                    cuda.syncwarp()
                    rank, seen = cuda.popc(uint32(peers & cuda.lanemask_lt())), own_counters[own]
                    cuda.syncwarp()
                    if rank == 0:
                        own_counters[own] = seen + cuda.popc(peers)
                    ranks[k] = int32(seen) + int32(rank)
            cuda.syncthreads()

            # Turn the warps' counts into places in the tile.
            digit, before = thread, 0
            while digit - thread < digits:
                total = 0
                if digit < digits:
                    for other in range(warps):
                        count = counters[other * (digits + 1) + digit]
                        counters[other * (digits + 1) + digit] = total
                        total += count
                lower, these = _block_sums(total, warp_sums)
                if digit < digits:
                    goes_to = places[digit] if is_large else origin + before + lower
                    if start == origin and bucket * digits + digit < to.offset_count:
                        to.offsets[bucket * digits + digit] = goes_to
                    firsts[digit], places[digit] = before + lower, goes_to - before - lower
                digit, before = digit + threads, before + these
            cuda.syncthreads()
            for k in range(each):
                if keys[k] >= 0:
                    own = digit_of(keys[k], step.digit)
                    ranks[k] += firsts[own] + own_counters[own]
            cuda.syncthreads()

            # For now `places` counts from the tile's start.
            # A thread writes the ids that stand a block apart in the sorted tile.
            written, own_items = thread - skew, shifted_by(payload, start + first)
            to_write, skips, own_keys = int32(size - written), written < 0, shifted_by(sorted_keys, written)
            for k in range(each):
                if keys[k] >= 0:
                    sorted_keys[ranks[k]] = keys[k]
                    items[k] = item(start + first + k * WARP) if numbers else own_items[k * WARP]
            cuda.syncthreads()
            for k in range(each):
                if k * threads < to_write and not (k == 0 and skips):
                    found = own_keys[k * threads]
                    destinations[k] = place(places[digit_of(found, step.digit)] + written)
                    store_key(to, destinations[k] + k * threads, found)
            cuda.syncthreads()
            for k in range(each):
                if k * WARP < left and (k or first >= 0):
                    sorted_items[ranks[k]] = items[k]
            cuda.syncthreads()
            for k in range(each):
                if k * threads < to_write and not (k == 0 and skips):
                    shifted_by(to.items, destinations[k])[k * threads] = shifted_by(sorted_items, written)[k * threads]

            start += tile
            if start >= stop:
                return
            digit = thread
            while digit < digits:
                places[digit] += firsts[digit + 1] if digit + 1 < digits else tile
                digit += threads
            cuda.syncthreads()

    return place_ids
