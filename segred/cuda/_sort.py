"""A stable radix sort of ids, least significant digit first, over only the bits that the segment count needs.

In each pass, every block counts the digits in its stretch of the ids; a scan turns the counts into places; and
every block sorts its stretch a tile at a time in shared memory, so that it writes whole runs of equal digits.
"""

import functools
from typing import NamedTuple

from numba import from_dtype, int32, int64, uint16, uint32, uint64

from segred._core.arrays import Array
from segred._core.dtypes import DType, position_type, unsigned
from segred._core.records import Ids, Pointer, kernel_rule
from segred._core.tracing import ceil_div, maximum
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, count_up, pointer, registers, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda

_DIGIT_BITS = 9
_DIGITS = 1 << _DIGIT_BITS
_THREADS = _DIGITS // 2
_WARPS = _THREADS // WARP
_SCAN_THREADS = WARP * WARP
_MOST_BLOCKS = 1024
_COUNTED_AT_ONCE = 8


class _Pass(NamedTuple):
    shift: int
    mask: int
    stretch: int  # ids for each block
    blocks: int
    table: Pointer  # (blocks + 1, _DIGITS): each block's counts, later its places; and last the totals


def sort(device: Launcher, ids: Ids, payload: Array | None) -> tuple[Ids, Array]:
    """Return the sorted ids, those out of range as `ids.bound`; and the payload, or else positions, in that order."""
    key_type, position = position_type(ids.bound), position_type(ids.count)
    payload_type = position if payload is None else payload.dtype
    types = key_type, unsigned(payload_type), position
    tile = _THREADS * _ids_per_thread(*types[:2])
    stretch = tile * maximum(ceil_div(ids.count, tile * _MOST_BLOCKS), 1)
    blocks = ceil_div(ids.count, stretch)
    table, check = device.empty((blocks + 1, _DIGITS), position), device.claim(kernel_rule(ids))

    bits = (ids.bound | 1).bit_length()
    passes = int(ceil_div(bits, _DIGIT_BITS))
    digit_bits = ceil_div(bits, passes)
    # Passes alternate between two pairs of buffers.
    buffers = [(device.empty((ids.count,), key_type), device.empty((ids.count,), payload_type)) for _ in range(2)]
    for done in range(passes):
        step = _Pass(done * digit_bits, (1 << digit_bits) - 1, stretch, blocks, table)
        keys, moved = buffers[done % 2]
        device.launch(count_kernel(ids.values.dtype, position), blocks, ids, step, None if done else check)
        device.launch(scan_kernel(position), step.mask // WARP + 1, step)
        device.launch(place_kernel(ids.values.dtype, *types), blocks, ids, step, payload, payload is None, keys, moved)
        ids, payload = ids._replace(values=keys), moved
    return ids._replace(ascending=True), moved


def _ids_per_thread(key_type: DType, payload_type: DType) -> int:
    return 16 if key_type.itemsize + payload_type.itemsize <= 8 else 8  # a tile fits in 32 KiB


@GPU.function
def _key(value: int, bound: int) -> int:
    return int64(min(uint64(int64(value)), uint64(bound)))


@functools.cache
def count_kernel(id_type: DType, position: DType) -> Kernel:
    declare_values = registers(from_dtype(id_type), _COUNTED_AT_ONCE)

    @kernel(_THREADS, values=id_type, table=position)
    def count_digits(ids: Ids, step: _Pass, flag: Pointer) -> None:
        counts, values = pointer(cuda.shared.array(_DIGITS, int32)), declare_values()
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        counts[thread] = counts[thread + _THREADS] = 0
        cuda.syncthreads()
        first, stop, faulty = block * step.stretch + thread, min((block + 1) * step.stretch, ids.count), False
        while first < stop:
            for k in range(_COUNTED_AT_ONCE):
                values[k] = ids.values[first + k * _THREADS] if first + k * _THREADS < stop else -1
            for k in range(_COUNTED_AT_ONCE):
                faulty |= values[k] >= ids.bound
                if first + k * _THREADS < stop:
                    count_up(counts, _key(values[k], ids.bound) >> step.shift & step.mask)
            first += _COUNTED_AT_ONCE * _THREADS
        if faulty:
            report_fault(flag)
        cuda.syncthreads()
        for digit in (int64(thread), thread + _THREADS):
            step.table[block * _DIGITS + digit] = counts[digit]

    return count_digits


@functools.cache
def scan_kernel(position: DType) -> Kernel:
    @kernel(_SCAN_THREADS, table=position)
    def scan_counts(step: _Pass) -> None:
        """Replace each count by the sum of those of earlier blocks. Each lane takes a digit, each warp some blocks."""
        sums = pointer(cuda.shared.array(_SCAN_THREADS, int64))
        warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        digit, each = cuda.blockIdx.x * WARP + lane, (step.blocks + WARP - 1) >> 5
        first, stop = warp * each, min((warp + 1) * each, step.blocks)
        total = 0
        for block in range(first, stop):
            total += step.table[block * _DIGITS + digit]
        sums[cuda.threadIdx.x] = total
        cuda.syncthreads()
        total = 0
        for earlier in range(warp):
            total += sums[earlier * WARP + lane]
        for block in range(first, stop):
            count = step.table[block * _DIGITS + digit]
            step.table[block * _DIGITS + digit] = total
            total += count
        if warp == WARP - 1:
            step.table[step.blocks * _DIGITS + digit] = total

    return scan_counts


@GPU.function
def _sum_of_earlier_threads(value: int, warp_sums: Pointer) -> int:
    warp, lane, total = cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1), value
    for doubling in range(5):
        earlier = cuda.shfl_up_sync(WHOLE_WARP, total, 1 << doubling)
        total += earlier if lane >= 1 << doubling else 0
    if lane == WARP - 1:
        warp_sums[warp] = total
    cuda.syncthreads()
    for other in range(_WARPS - 1):
        total += warp_sums[other] if other < warp else 0
    return total - value


@functools.cache
def place_kernel(id_type: DType, key_type: DType, payload_type: DType, position: DType) -> Kernel:
    each = _ids_per_thread(key_type, payload_type)
    tile, key, item, place = _THREADS * each, from_dtype(key_type), from_dtype(payload_type), from_dtype(position)
    counter_count = _WARPS * _DIGITS
    declare_keys, declare_items, declare_ranks = (registers(kind, each) for kind in (key, item, int32))

    @kernel(_THREADS, values=id_type, table=position, payload=payload_type, out_keys=key_type, out=payload_type)
    def place_ids(ids: Ids, step: _Pass, payload: Pointer, numbers: int, out_keys: Pointer, out: Pointer) -> None:
        sorted_keys, sorted_items = pointer(cuda.shared.array(tile, key)), pointer(cuda.shared.array(tile, item))
        counters, shifts = pointer(cuda.shared.array(counter_count, uint16)), pointer(cuda.shared.array(_DIGITS, place))
        warp_sums = pointer(cuda.shared.array(_WARPS, int64))
        keys, items, ranks = declare_keys(), declare_items(), declare_ranks()
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        lane, mine = thread & (WARP - 1), (thread >> 5) * _DIGITS

        # Each thread looks after two digits, and knows where this block's next id with each goes.
        even, even_total, odd_total, even_place, odd_place = 2 * thread, 0, 0, 0, 0
        if even < step.mask:
            totals, places = step.blocks * _DIGITS + even, block * _DIGITS + even
            even_total, odd_total = step.table[totals], step.table[totals + 1]
            even_place, odd_place = step.table[places], step.table[places + 1]
        before = _sum_of_earlier_threads(even_total + odd_total, warp_sums)
        even_place, odd_place = even_place + before, odd_place + before + even_total

        start, stop = block * step.stretch, min((block + 1) * step.stretch, ids.count)
        while start < stop:
            for other in range(_WARPS):
                counters[other * _DIGITS + even] = counters[other * _DIGITS + even + 1] = 0
            first = start + (thread - lane) * each + lane
            for k in range(each):
                # Past the end, every digit is the highest, so that these sort last.
                i = min(first + k * WARP, stop - 1)
                keys[k] = _key(ids.values[i], ids.bound) | -int64(first + k * WARP >= stop)
                items[k] = item(i) if numbers else payload[i]
            cuda.syncthreads()

            # Rank each id among those of its warp with the same digit.
            for k in range(each):
                digit = int32(keys[k] >> step.shift & step.mask)
                peers = uint32(cuda.match_any_sync(WHOLE_WARP, digit))
                rank, seen = cuda.popc(uint32(peers & ((1 << lane) - 1))), counters[mine + digit]
                cuda.syncwarp()
                if rank == 0:
                    counters[mine + digit] = seen + cuda.popc(peers)
                cuda.syncwarp()
                ranks[k] = int32(seen) + int32(rank)
            cuda.syncthreads()

            # Turn the warps' counts into places in the tile.
            even_total = odd_total = 0
            for other in range(_WARPS):
                even_total += counters[other * _DIGITS + even]
                odd_total += counters[other * _DIGITS + even + 1]
            before = _sum_of_earlier_threads(even_total + odd_total, warp_sums)
            shifts[even], shifts[even + 1] = even_place - before, odd_place - before - even_total
            even_place, odd_place = even_place + even_total, odd_place + odd_total
            for parity in range(2):
                for other in range(_WARPS):
                    count = counters[other * _DIGITS + even + parity]
                    counters[other * _DIGITS + even + parity] = before
                    before += count
            cuda.syncthreads()

            for k in range(each):
                at = counters[mine + (keys[k] >> step.shift & step.mask)] + ranks[k]
                sorted_keys[at], sorted_items[at] = keys[k], items[k]
            cuda.syncthreads()
            for k in range(each):
                at = k * _THREADS + thread
                if at < stop - start:
                    to = shifts[sorted_keys[at] >> step.shift & step.mask] + at
                    out_keys[to], out[to] = sorted_keys[at], sorted_items[at]
            start += tile

    return place_ids
