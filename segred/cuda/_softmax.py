"""The softmax family, with the steps and the bits that the CPU reaches by folds and elementwise rules.

A block stages a few columns of a tile in shared memory. There a segment of one run is finished: its terms are read
once and written once. Of a longer segment that launch finds only the maximum, and it lists the runs. A second launch
takes each listed run twice, for the sum and for the results.
"""

import functools
from typing import Any, NamedTuple

from numba import int32, int64, uint8, uint32

from segred._codegen import runs
from segred._codegen.binding import VecType, namespace
from segred._codegen.elementwise import apply_rule, of_dropped_term
from segred._codegen.fold import UNWEIGHTED, Variant, fold_arithmetic
from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array
from segred._core.dtypes import INT32, INT64, DType, widened
from segred._core.records import RUN, Epilogue, Fold, Grouping, Pointer
from segred._core.tracing import ceil_div, minimum
from segred.cuda._atomics import count_up, load_count
from segred.cuda._intrinsics import GPU, pointer, quotient, registers
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._merge_partials import IN_FLIGHT, Outputs, first_slot, outputs_for, partial_merger
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning
from segred.cuda._windows import padded, staged_elements, tiling, windows_in

_SECTOR_BYTES = 32
_FEW_TERMS = 1024  # for which only the launches count
_MOST_SEGMENTS = 1 << 31  # over the outer axis, to keep the grid within its limit
_RESIDENT_THREADS = 768  # on an SM, which limits their registers
_LISTED, _TICKETS, _SUMMED, _COUNTERS = range(4)


class SoftmaxVariant(NamedTuple):
    operation: str
    data: DType
    out: DType
    columns: int  # that a block takes
    position: DType
    permuted: bool

    def fold(self, combine: str) -> Variant:
        return Variant(Fold(combine, self.data, widened(self.data), widened(self.data)), 1, None, UNWEIGHTED)


class _Work(NamedTuple):
    data: Pointer  # contiguous (outer, count, width)
    results: Pointer
    count: int  # type: ignore[assignment]
    width: int
    row_shares: int  # of a row's columns. The last two may overlap
    shares: int  # over the outer axis too
    counters: Pointer
    listed: Pointer  # the segment, start and share of each run of a long segment
    maxima: Pointer  # of the long segments, by their first slot, as is the next
    totals: Pointer


def suits(outer: int, count: int, width: int, segments: int) -> bool:
    """Folds and elementwise rules keep more threads busy on wide rows, on long segments, and on a short axis."""
    if width > tuning.softmax_most_width or outer * segments >= _MOST_SEGMENTS:
        return False
    is_small = outer * count <= _FEW_TERMS
    return is_small or (count * width >= tuning.softmax_threads and count <= tuning.softmax_mean_length * segments)


def softmax_family(
    device: Launcher, operation: str, data: Array, grouping: Grouping, ids: Array | None, dtype: DType
) -> Array:
    """Take contiguous (outer, count, width) data. A grouping with an order needs its ids, to tell the dropped terms."""
    (outer, count, width), wide = data.shape, widened(data.dtype)
    row_shares = ceil_div(width, _SECTOR_BYTES // wide.itemsize)
    columns, shares = int(ceil_div(width, row_shares)), outer * row_shares
    variant = SoftmaxVariant(operation, data.dtype, dtype, columns, grouping.offsets.dtype, grouping.order is not None)
    out = device.empty((outer, grouping.segments if operation == "logsumexp" else count, width), dtype)

    slots, cells = runs.slot_count(grouping.segments, count), shares * columns
    maxima, totals = (device.empty((slots, cells), wide) for _ in range(2))
    lists = device.zeros((_COUNTERS,), INT32), device.empty((slots * shares, 3), INT64)
    work = _Work(data, out, count, width, row_shares, shares, *lists, maxima, totals)
    tiles = ceil_div(count + grouping.segments, RUN * _windows(variant))
    to = outputs_for(device, variant.fold("max"), count, cells, grouping, Epilogue(), maxima)
    compiled = short_kernel(variant, INT32 if ids is None else ids.dtype)
    device.launch(compiled, tiles * shares, work, grouping, to, ids, out.size)
    blocks = minimum(slots * shares, device.hardware.multiprocessors * tuning.softmax_long_blocks_per_sm)
    to = outputs_for(device, variant.fold("add"), count, cells, grouping, Epilogue(), totals)
    if blocks:
        device.launch(long_kernel(variant), blocks, work, grouping, to)
    return out


def _windows(variant: SoftmaxVariant) -> int:
    return windows_in(tuning.softmax_staged_bytes, variant.columns * widened(variant.data).itemsize)


@functools.cache
def _steps(variant: SoftmaxVariant) -> Any:
    wide, columns, permuted = widened(variant.data), variant.columns, variant.permuted
    value, is_softmax = VecType(wide, 1), variant.operation == "softmax"
    last_rule = "divide" if is_softmax else "subtract log"

    @GPU.bind(value)
    def read(target: Target, work: Any, at: Vec) -> Vec:
        return work.data.load(at, variant.data, 1).astype(wide)

    @GPU.bind()
    def write(target: Target, work: Any, at: Vec, result: Vec) -> None:
        work.results.store(at, apply_rule("copy", variant.out, result))

    @GPU.bind()
    def write_dropped(target: Target, results: Memory, at: Vec) -> None:
        results.store(at, of_dropped_term(target, last_rule, variant.out, 1))

    @GPU.bind(value)
    def shifted(target: Target, x: Vec, largest: Vec) -> Vec:
        return x - apply_rule("if finite", wide, largest)

    @GPU.bind(value)
    def exp(target: Target, x: Vec) -> Vec:
        return apply_rule("exp", wide, x)

    @GPU.bind(value)
    def normaliser(target: Target, total: Vec) -> Vec:
        return total if is_softmax else apply_rule("log", wide, total)

    @GPU.bind(value)
    def normalised(target: Target, x: Vec, by: Vec) -> Vec:
        """Take a power for softmax, and else a shifted term."""
        return apply_rule(last_rule, wide, x, by)

    @GPU.bind(value)
    def logsumexp(target: Target, largest: Vec, log: Vec) -> Vec:
        return apply_rule("if finite", wide, largest) + log

    def share_start(work: _Work, share: int, rows: int) -> int:
        """Return where a share's columns begin, in an array with this many rows for each outer index."""
        outer_index = quotient(share, work.row_shares)
        column = min((share - outer_index * work.row_shares) * columns, work.width - columns)
        return outer_index * rows * work.width + column

    def locate(work: _Work, grouping: Grouping, first: int, element: int) -> int:
        """Return where an element of the share's rows from the position `first` on lies, from the share's start."""
        row = int64(uint32(element) // uint32(columns))
        return (grouping.order[first + row] if permuted else first + row) * work.width + element - row * columns

    return namespace(
        *(read, write, write_dropped, shifted, exp, normaliser, normalised, logsumexp),
        share_start=GPU.function(share_start),
        locate=GPU.function(locate),
        declare_batch=registers(value, IN_FLIGHT),
    )


@functools.cache
def short_kernel(variant: SoftmaxVariant, id_type: DType) -> Kernel:
    steps, tree = _steps(variant), partial_merger(variant.fold("max"))
    maxima, sums = (fold_arithmetic(GPU, variant.fold(combine)) for combine in ("max", "add"))
    threads, columns, windows, position = tuning.softmax_threads, variant.columns, _windows(variant), variant.position
    tiles, staged_bytes = tiling(windows), staged_elements(windows, columns) * widened(variant.data).itemsize
    is_softmax, is_per_term, permuted = (
        variant.operation == "softmax",
        variant.operation != "logsumexp",
        variant.permuted,
    )

    @kernel(
        threads,
        variant,
        _RESIDENT_THREADS // threads,
        offsets=position,
        order=position,
        arrivals=INT32,
        listed=INT64,
        ids=id_type,
    )
    def softmax_of_short_segments(work: _Work, grouping: Grouping, to: Outputs, ids: Pointer, size: int) -> None:
        staged, batch = pointer(cuda.shared.array(staged_bytes, uint8, alignment=16)), steps.declare_batch()
        number, thread = quotient(cuda.blockIdx.x, work.shares), int64(cuda.threadIdx.x)
        tile, share = tiles.find_tile(grouping, number), cuda.blockIdx.x - number * work.shares
        base, elements, element = steps.share_start(work, share, work.count), (tile.stop - tile.first) * columns, thread
        while element < elements:
            for k in range(IN_FLIGHT):
                nth = min(element + k * threads, elements - 1)
                batch[k] = steps.read(work, base + steps.locate(work, grouping, tile.first, nth))
            for k in range(IN_FLIGHT):
                if element + k * threads < elements:
                    sums.store(staged, padded(element + k * threads), batch[k])
            element += IN_FLIGHT * threads
        cuda.syncthreads()

        job = thread
        while job < tile.runs * columns:
            run = int64(uint32(job) // uint32(columns))
            column, job = job - run * columns, job + threads
            segment, origin, start = tiles.find_run(grouping, tile, run)
            if start < 0:
                continue
            end, largest, total = int64(grouping.offsets[segment + 1]), maxima.identity(), sums.identity()
            low, high = int32(start - tile.first), int32(min(start + RUN, end) - tile.first)
            for row in range(low, high):
                largest = maxima.combine(largest, sums.load_term(staged, padded(uint32(row * columns + column))))
            if end - origin > RUN:
                cell = share * columns + column
                at = first_slot(segment, origin) * to.cells + cell
                tree.deliver(to, at, cell, segment, origin, end, start, largest)
                tree.merge_partials(to, at, cell, segment, origin, end, start)
                if column == 0:
                    at = 3 * count_up(work.counters, _LISTED)
                    work.listed[at], work.listed[at + 1], work.listed[at + 2] = segment, start, share
                continue
            for row in range(low, high):
                at = padded(uint32(row * columns + column))
                x = steps.shifted(sums.load_term(staged, at), largest)
                power = steps.exp(x)
                total = sums.combine(total, power)
                sums.store(staged, at, power if is_softmax else x)
            by = steps.normaliser(total)
            if not is_per_term:
                at = steps.share_start(work, share, grouping.segments) + segment * work.width + column
                steps.write(work, at, steps.logsumexp(largest, by))
                continue
            for row in range(low, high):
                at = padded(uint32(row * columns + column))
                sums.store(staged, at, steps.normalised(sums.load_term(staged, at), by))
        if not is_per_term:
            return
        cuda.syncthreads()

        # What this writes for a long segment, the second launch replaces.
        element = thread
        while element < elements:
            at = base + steps.locate(work, grouping, tile.first, element)
            steps.write(work, at, sums.load_term(staged, padded(element)))
            element += threads

        low, high = grouping.offsets[0], grouping.offsets[grouping.segments]
        at = cuda.grid(1) if high - low < work.count else size
        while at < size:
            rows = quotient(at, work.width)
            row = rows - quotient(rows, work.count) * work.count
            is_kept = (low < high and 0 <= ids[row] < grouping.segments) if permuted else low <= row < high
            if not is_kept:
                steps.write_dropped(work.results, at)
            at += cuda.gridsize(1)

    return softmax_of_short_segments


@functools.cache
def long_kernel(variant: SoftmaxVariant) -> Kernel:
    steps, tree, sums = _steps(variant), partial_merger(variant.fold("add")), fold_arithmetic(GPU, variant.fold("add"))
    columns, position = variant.columns, variant.position
    threads, staged_bytes = tuning.softmax_long_threads, RUN * columns * widened(variant.data).itemsize
    stride, is_softmax = threads // columns * columns, variant.operation == "softmax"  # a thread keeps to one column
    is_per_term = variant.operation != "logsumexp"

    @kernel(threads, variant, offsets=position, order=position, arrivals=INT32, counters=INT32, listed=INT64)
    def softmax_of_long_segments(work: _Work, grouping: Grouping, to: Outputs) -> None:
        """Blocks take tickets in turn. So one that waits for the sums waits only for blocks that are running."""
        staged, batch = pointer(cuda.shared.array(staged_bytes, uint8, alignment=16)), steps.declare_batch()
        taken, thread, listed = pointer(cuda.shared.array(1, int64)), int64(cuda.threadIdx.x), work.counters[_LISTED]
        column = int64(uint32(thread) % uint32(columns))
        while listed:
            if thread == 0:
                ticket = taken[0] = count_up(work.counters, _TICKETS)
                while listed <= ticket < 2 * listed and load_count(work.counters, _SUMMED) < listed:
                    cuda.nanosleep(200)
                cuda.threadfence()
            cuda.syncthreads()
            ticket = taken[0]
            if ticket >= 2 * listed:
                return
            is_sum = ticket < listed
            entry = 3 * (ticket if is_sum else ticket - listed)
            segment, start, share = work.listed[entry], work.listed[entry + 1], work.listed[entry + 2]
            origin, end = int64(grouping.offsets[segment]), int64(grouping.offsets[segment + 1])
            base, elements = steps.share_start(work, share, work.count), min(RUN, end - start) * columns
            cell = share * columns + column
            slot = first_slot(segment, origin) * to.cells + cell
            largest = sums.load_term(work.maxima, slot)
            by = largest if is_sum else steps.normaliser(sums.load_term(work.totals, slot))

            element = thread if thread < stride and (is_sum or is_per_term) else elements
            while element < elements:
                for k in range(IN_FLIGHT):
                    nth = min(element + k * stride, elements - 1)
                    batch[k] = steps.read(work, base + steps.locate(work, grouping, start, nth))
                for k in range(IN_FLIGHT):
                    nth = element + k * stride
                    if nth < elements:
                        x = steps.shifted(batch[k], largest)
                        x = steps.exp(x) if is_sum or is_softmax else x
                        if is_sum:
                            sums.store(staged, nth, x)
                        else:
                            steps.write(work, base + steps.locate(work, grouping, start, nth), steps.normalised(x, by))
                element += IN_FLIGHT * stride
            if not (is_sum or is_per_term) and start == origin and thread < columns:
                at = steps.share_start(work, share, grouping.segments) + segment * work.width + column
                steps.write(work, at, steps.logsumexp(largest, by))
            cuda.syncthreads()

            if is_sum and thread < columns:
                total, element = sums.identity(), column
                while element < elements:
                    total, element = sums.combine(total, sums.load_term(staged, element)), element + columns
                tree.deliver(to, slot, cell, segment, origin, end, start, total)
                tree.merge_partials(to, slot, cell, segment, origin, end, start)
            cuda.syncwarp()
            if is_sum and thread == 0:
                cuda.threadfence()
                count_up(work.counters, _SUMMED)

    return softmax_of_long_segments
