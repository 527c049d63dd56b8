"""Folds narrow rows with unsorted ids in input order, since sorting them would take longer than the fold.

    count:  for each row: counts[id] += 1, and if that fills a run, list the row as a stop
    add:    for each row: totals[id] += row, and at a stop move that total to a log
    merge:  add each total in the log to its segment's accumulators, one for each further level of the tree
    close:  add each long segment's last run, and then each level to the one above
    finish: turn the totals into results

One thread counts, and another follows close behind to add. Each index of the outer axis has only one such thread:
threads that each pick out their own segments' rows spend more on picking than they save. So for more threads the rows
are first partitioned into ranges of segments, and one thread takes all the steps for a range.
"""

import functools
from typing import Any, NamedTuple

from numba import int64

from segred._codegen import rules
from segred._codegen.binding import Function, name_variant
from segred._codegen.fold import Variant, fold_arithmetic, packed_variant, stretch_of
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, UINT32, DType, is_half, position_type
from segred._core.records import RUN, UNSCALED, Epilogue, Fold, Ids, Pointer, Terms, kernel_rule
from segred._core.tracing import ceil_div, maximum, minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    advance,
    clamp,
    in_batches,
    keep_subnormals,
    prefetch,
    restore_modes,
    share,
)
from segred.cpu._jit import kernel
from segred.cpu._open_runs import pusher
from segred.cpu._partition import Ranges

_ANY_WIDTH_BYTES = 32
_THREADS_FOR_A_SORT = 4
_CACHED_BYTES = 1 << 19
_WORK_PER_ROW = 16
_KEY, _FULL_RUNS, _OWNER_FIELDS = range(3)
_BATCH = 8
_FEW_SEGMENTS = 4096
_RANGE_GAP = CACHE_LINE  # unused entries, so that no two threads write to one cache line
_IDS_AHEAD = 128  # skewed ids stall the loop at times, so that their misses no longer overlap by themselves
_BYTES_AHEAD, _STOP_BYTES_AHEAD = 1024, 256
_IDS_PER_REPORT = 1 << 14
_STARTED, _COUNTED, _LISTED, _FIRST_STOP = range(4)  # the words of `stops`, which then lists a row and an id for each

assert RUN == 1 << 8, "a byte's overflow marks the end of a run"


class _Scratch(NamedTuple):
    counts: Pointer  # of each segment's rows, modulo RUN
    stops: Pointer  # how many tasks have started, ids are counted and stops listed; then each stop's row and id
    # The rest are each adding task's own, and serve its outer indices in turn.
    totals: Pointer = None  # (tasks, segments, width), unless the result has their type
    log: Pointer = None  # (tasks, stops, width)
    long_segment_of: Pointer = None  # (tasks, segments): 0, or 1 + its number among the long segments
    owners: Pointer = None  # (tasks, most_long_segments, _OWNER_FIELDS)
    level_totals: Pointer = None  # (tasks, most_long_segments, levels, width)
    most_long_segments: int = 0
    levels: int = 1


def is_narrow(device: Device, count: int, row_bytes: int) -> bool:
    """Rows of a whole cache line are as quick to gather after a sort, on a few threads."""
    if row_bytes == CACHE_LINE:
        return _launch.thread_count(device, count * row_bytes) < _THREADS_FOR_A_SORT
    return row_bytes <= _ANY_WIDTH_BYTES


def suits(device: Device, fold: Fold, terms: Terms, ids: Ids) -> bool:
    sort_and_a_quarter = ids.count * (4 + terms.width * fold.data.itemsize // 4)
    if fold.exact and ids.bound * terms.width * fold.total_bytes > sort_and_a_quarter:
        return False
    # A segment of exactly one run passes through the next level, so it meets the identity twice.
    narrow = is_narrow(device, ids.count, terms.width * fold.accumulator.itemsize)
    return narrow and stretch_of(terms) == terms.width and fold.has_exact_identity


def _is_in_place(fold: Fold) -> bool:
    return fold.out == fold.accumulator and not fold.exact


def fold_scatter(
    device: Device, fold: Fold, terms: Terms, ids: Ids, ranges: Ranges, epilogue: Epilogue, out: Array
) -> None:
    threads = _launch.thread_count(device, terms.outer * (ids.count + ids.bound) * _WORK_PER_ROW)
    position, width, in_ranges = position_type(ids.count), int(terms.width), ranges.starts is not None
    adders, stops = 1 if threads == 1 else minimum(terms.outer, threads), ids.count // RUN
    bound = ranges.count * ((1 << ranges.bits) + _RANGE_GAP) if in_ranges else ids.bound
    headers = (_FIRST_STOP + _RANGE_GAP) * ranges.count if in_ranges else _FIRST_STOP
    # Among few counters, a load would often wait for a store to another byte of its word.
    count_type = UINT32 if ids.bound <= _FEW_SEGMENTS and threads > 1 and not in_ranges else UINT8
    scratch = _Scratch(device.zeros((bound,), count_type), device.zeros((headers + 2 * stops,), INT64))
    row_bytes = width * fold.total_bytes
    if in_ranges or not _is_in_place(fold):
        scratch = scratch._replace(totals=device.empty((adders, bound, row_bytes), UINT8))
    if stops:
        most = minimum(bound, stops)
        levels = maximum(ceil_div((ids.count - 1).bit_length(), RUN.bit_length() - 1) - 1, 1)
        scratch = scratch._replace(
            log=device.empty((adders, stops, row_bytes), UINT8),
            long_segment_of=device.zeros((adders, bound), position),
            owners=device.empty((adders, most, _OWNER_FIELDS), INT64),
            level_totals=device.empty((adders, most, levels, row_bytes), UINT8),
            most_long_segments=most,
            levels=levels,
        )
    misses_cache = not in_ranges and ids.bound * row_bytes > _CACHED_BYTES
    variant = packed_variant(fold._replace(data=terms.data.dtype), terms._replace(head=None), width)
    compiled = _scatter_kernel(variant, ids.values.dtype, position, count_type, misses_cache, in_ranges)
    arguments, check = (terms, ids, epilogue, out, scratch, ranges), device.claim(kernel_rule(ids))
    _launch.run(
        device, compiled, ranges.count if in_ranges else adders + (threads > 1), threads, *arguments, check=check
    )


@functools.cache
def _range_finder(variant: Variant) -> Function:
    fold, width = variant.fold, variant.vector_width
    data_bytes, row_bytes, out_bytes = (
        width * each for each in (fold.data.itemsize, fold.total_bytes, fold.out.itemsize)
    )

    def of_range(
        number: int, ranges: Ranges, terms: Terms, ids: Ids, out: Pointer, scratch: _Scratch
    ) -> tuple[Any, ...]:
        """Return a range's part of each, as if it were all."""
        start, first = ranges.starts[number], number << ranges.bits
        count, bound = ranges.starts[number + 1] - start, clamp(ids.bound - first, 0, 1 << ranges.bits)
        cell, stop = first + number * _RANGE_GAP, start // RUN
        long_segment = clamp(stop, 0, cell)
        own = _Scratch(
            advance(scratch.counts, cell),
            advance(scratch.stops, number * (_FIRST_STOP + _RANGE_GAP) + 2 * stop),
            advance(scratch.totals, cell * row_bytes),
            advance(scratch.log, stop * row_bytes),
            advance(scratch.long_segment_of, cell),
            advance(scratch.owners, long_segment * _OWNER_FIELDS),
            advance(scratch.level_totals, long_segment * scratch.levels * row_bytes),
            scratch.most_long_segments,
            scratch.levels,
        )
        rows = Terms(advance(terms.data, start * data_bytes), *terms[1:])
        return rows, Ids(advance(ids.values, start), count, bound, *ids[3:]), advance(out, first * out_bytes), own

    name_variant(of_range, variant)
    finder: Function = CPU.function(of_range)
    return finder


@functools.cache
def _scatter_kernel(
    variant: Variant, id_type: DType, position: DType, count_type: DType, prefetches: bool, in_ranges: bool
) -> Function:
    fold, ops, width = variant.fold, fold_arithmetic(CPU, variant), variant.vector_width
    row_bytes, in_place, of_range = (
        width * fold.total_bytes,
        _is_in_place(fold) and not in_ranges,
        _range_finder(variant),
    )
    only_converts = fold.combine in ("add", "multiply") and not fold.exact
    batch_ops = fold_arithmetic(CPU, variant._replace(vector_width=_BATCH))
    out_bytes = fold.out.itemsize
    count, add_rows, push = (
        _counter(id_type, count_type, prefetches),
        _row_adder(variant, id_type, prefetches),
        pusher(variant),
    )

    @kernel(
        (variant, prefetches),
        values=id_type,
        counts=count_type,
        stops=INT64,
        starts=INT64,
        long_segment_of=position,
        owners=INT64,
    )
    def scatter_rows(
        task: int,
        tasks: int,
        terms: Terms,
        ids: Ids,
        epilogue: Epilogue,
        out: Pointer,
        scratch: _Scratch,
        ranges: Ranges,
    ) -> int:
        if in_ranges:
            terms, ids, out, scratch = of_range(task, ranges, terms, ids, out, scratch)
            tasks = 1
        # Count. Tasks take their roles as they start, so none waits for a count that Ctrl-C kept from beginning.
        task = add_and_fetch(scratch.stops, _STARTED, 1) - 1
        faulty = count(ids, scratch.counts, scratch.stops) if task == 0 else False
        if task == 0 and tasks > 1:
            return faulty
        modes, adder, adders = keep_subnormals(), clamp(task - 1, 0, task), clamp(tasks - 1, 1, tasks)
        bound, stops, log = ids.bound, scratch.stops, advance(scratch.log, adder * (ids.count // RUN) * row_bytes)
        long_segment_of = advance(scratch.long_segment_of, adder * bound)
        owners = advance(scratch.owners, adder * scratch.most_long_segments * _OWNER_FIELDS)
        level_totals = advance(scratch.level_totals, adder * scratch.most_long_segments * scratch.levels * row_bytes)
        for outer_index in range(share(terms.outer, adder, adders), share(terms.outer, adder + 1, adders)):
            totals = (
                advance(out, outer_index * bound * row_bytes)
                if in_place
                else advance(scratch.totals, adder * bound * row_bytes)
            )
            for segment in range(bound):
                ops.store(totals, segment * width, ops.identity())

            # Add.
            start = counted = listed = passed = used = 0
            while start < ids.count:
                if start == counted:
                    counted = clamp(add_and_fetch(stops, _COUNTED, 0), 0, ids.count)
                    listed = add_and_fetch(stops, _LISTED, 0)
                prefetch(stops, 16 * passed + _STOP_BYTES_AHEAD)  # from the other thread's cache
                full = stops[_FIRST_STOP + 2 * passed] if passed < listed else -1
                stop = clamp(full if 0 <= full <= counted else counted, start, start + _IDS_PER_REPORT)
                stop = terms.head_rows if start < terms.head_rows < stop else stop
                add_rows(terms, ids, totals, outer_index, start, stop)
                start = stop
                if stop == full:
                    at = stops[_FIRST_STOP + 2 * passed + 1] * width
                    ops.store(log, passed * width, ops.load(totals, at))
                    ops.store(totals, at, ops.identity())
                    passed += 1

            # Merge.
            for entry in range(passed):
                key = stops[_FIRST_STOP + 2 * entry + 1]
                if not long_segment_of[key]:
                    owners[used * _OWNER_FIELDS + _KEY], owners[used * _OWNER_FIELDS + _FULL_RUNS] = key, 0
                    long_segment_of[key] = used = used + 1
                long_segment = long_segment_of[key] - 1
                full_runs = long_segment * _OWNER_FIELDS + _FULL_RUNS
                push(
                    level_totals,
                    long_segment * scratch.levels * width,
                    width,
                    owners[full_runs],
                    ops.load(log, entry * width),
                )
                owners[full_runs] += 1

            # Close.
            for long_segment in range(used):
                key, level_at = owners[long_segment * _OWNER_FIELDS + _KEY], long_segment * scratch.levels * width
                length = owners[long_segment * _OWNER_FIELDS + _FULL_RUNS] * RUN + scratch.counts[key]
                total, level, pending = ops.load(totals, key * width), (length + RUN - 1) // RUN, length % RUN > 0
                while True:
                    if pending:
                        push(level_totals, level_at, width, level - 1, total)
                    total = ops.load(level_totals, level_at)
                    if level <= RUN:
                        break
                    level_at, level, pending = level_at + width, (level + RUN - 1) // RUN, True
                ops.store(totals, key * width, total)

            # Finish.
            finished, result = 0, advance(out, outer_index * bound * width * out_bytes)
            if only_converts and epilogue.scaling == UNSCALED:
                finished = bound if in_place else bound & -_BATCH
                for at in range(0, 0 if in_place else finished * width, _BATCH):
                    batch_ops.finish(result, at, batch_ops.load(totals, at), 1, epilogue)
            for segment in range(finished, bound):
                length = int64(scratch.counts[segment])
                if used and long_segment_of[segment]:
                    length += owners[(long_segment_of[segment] - 1) * _OWNER_FIELDS + _FULL_RUNS] * RUN
                ops.finish(result, segment * width, ops.load(totals, segment * width), length, epilogue)
            for long_segment in range(used):
                long_segment_of[owners[long_segment * _OWNER_FIELDS + _KEY]] = 0
        restore_modes(modes)
        return faulty

    return scatter_rows


def _keys(ids: Any, id_type: DType, first: Vec, size: int) -> list[Vec]:
    return [ids.values.load(first + k, id_type, 1).astype(INT64) for k in range(size)]


@functools.cache
def _counter(id_type: DType, count_type: DType, prefetches: bool) -> Function:
    @CPU.bind(int64)
    def count_some(target: Target, ids: Any, counts: Memory, stops: Memory, start: Vec, stop: Vec, listed: Vec) -> Vec:
        """Return how many stops are listed now, inverted if an id was too large."""
        length, faults = target.variable(listed), target.variable(listed.like(0))

        lead = where(stop + _IDS_AHEAD <= ids.count, start.like(_IDS_AHEAD), start.like(0))

        def count_batch(first: Vec, size: int) -> None:
            for key in _keys(ids, id_type, first + lead, size * prefetches):
                prefetch.rule(target, counts, key)
            prefetch.rule(target, ids.values, first * id_type.itemsize + _BYTES_AHEAD)
            for k, key in enumerate(_keys(ids, id_type, first, size)):
                with target.either(key.bits() < ids.bound.bits(), likely=True) as (in_range, out_of_range):
                    with in_range:
                        count = (counts.load(key, count_type, 1) + 1) & (RUN - 1)
                        counts.store(key, count)
                        with target.when(count.equals(0), likely=False):
                            stops.store(length.value * 2 + _FIRST_STOP, joined(first + (k + 1), key))
                            length.value += 1
                    with out_of_range:
                        faults.value |= ~key >> 63

        in_batches(start, stop, count_batch)
        return length.value ^ faults.value

    def count(ids: Ids, counts: Pointer, stops: Pointer) -> bool:
        listed, faulty = 0, False
        for first in range(0, ids.count, _IDS_PER_REPORT):
            stop, reported = clamp(first + _IDS_PER_REPORT, 0, ids.count), listed
            listed = count_some(ids, counts, stops, first, stop, listed)
            if listed < 0:
                listed, faulty = ~listed, True
            add_and_fetch(stops, _LISTED, listed - reported)
            add_and_fetch(stops, _COUNTED, stop - first)
        return faulty

    name_variant(count, (id_type, count_type, prefetches))
    counter: Function = CPU.function(count)
    return counter


@functools.cache
def _row_adder(variant: Variant, id_type: DType, prefetches: bool) -> Function:
    fold, ops, width = variant.fold, fold_arithmetic(CPU, variant), variant.vector_width
    row_bytes = width * fold.total_bytes
    straddles_lines = CACHE_LINE % row_bytes > 0 and row_bytes % CACHE_LINE > 0
    # Half types convert a vector as quickly as one value.
    reads_at_once = variant.packed and is_half(fold.data) and not (variant.is_indirect or variant.weighting)

    @CPU.bind()
    def add_rows(target: Target, terms: Any, ids: Any, totals: Memory, outer_index: Vec, start: Vec, stop: Vec) -> None:
        """Add some rows of the head, or some of the data. The loop then need not ask which each one is."""
        zero, is_head = start.like(0), start < terms.head_rows
        data = Memory(target, terms.data.address(-terms.head_rows * terms.row_stride, fold.data))
        terms = terms._replace(
            data=terms.head.if_else(is_head, data),
            outer_stride=where(is_head, terms.head_rows * width, terms.outer_stride),
            row_stride=where(is_head, zero + width, terms.row_stride),
        )
        lead = where(stop + _IDS_AHEAD <= ids.count, start.like(_IDS_AHEAD), zero)

        def add_batch(first: Vec, size: int) -> None:
            if variant.packed:
                for line in range(0, size * width * fold.data.itemsize, CACHE_LINE):
                    prefetch.rule(target, terms.data, first * (width * fold.data.itemsize) + (line + _BYTES_AHEAD))
            prefetch.rule(target, ids.values, first * id_type.itemsize + _BYTES_AHEAD)
            for key in _keys(ids, id_type, first + lead, size * prefetches):
                for offset in (*range(0, row_bytes, CACHE_LINE), *[row_bytes - 1] * straddles_lines):
                    prefetch.rule(target, totals, key * row_bytes + offset)
            if reads_at_once:
                rows = terms.data.load(first * width, fold.data, size * width).astype(fold.accumulator).split(size)
            for k, key in enumerate(_keys(ids, id_type, first, size)):
                with target.when(key.bits() < ids.bound.bits(), likely=True):
                    term = (
                        rows[k] if reads_at_once else ops.term.rule(target, terms, outer_index, first + k, zero, zero)
                    )
                    total = rules.combine(fold, ops.load.rule(target, totals, key * width), term)
                    ops.store.rule(target, totals, key * width, total)

        in_batches(start, stop, add_batch)

    adder: Function = add_rows
    return adder
