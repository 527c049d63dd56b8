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

from segred._codegen import rules, runs
from segred._codegen.binding import Function
from segred._codegen.fold import Variant, fold_arithmetic, packed_variant, stretch_of
from segred._codegen.vec import Memory, Target, Vec, greater, joined, lesser, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, UINT32, DType, is_half, position_type
from segred._core.records import RUN, UNSCALED, Epilogue, Fold, Ids, Pointer, Terms, kernel_rule
from segred._core.tracing import maximum, minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    call_kernel,
    clamp,
    in_batches,
    prefetch,
    share,
)
from segred.cpu._jit import Kernel
from segred.cpu._mirror import as_minimum, mirrored
from segred.cpu._open_runs import pusher
from segred.cpu._partition import Ranges
from segred.cpu._routine import routine

_ANY_WIDTH_BYTES = 32
_THREADS_FOR_A_SORT = 4
_CACHED_BYTES = 1 << 19
_WORK_PER_ROW = 16
_KEY, _FULL_RUNS, _OWNER_FIELDS = range(3)
_BATCH = 8
_FEW_SEGMENTS = 4096
_RANGE_GAP = CACHE_LINE  # unused entries, so that no two threads write to one cache line
_IDS_AHEAD = 128  # skewed ids stall the loop at times, so that their misses no longer overlap by themselves
_BYTES_AHEAD, _STOP_BYTES_AHEAD = 2048, 256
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
    return fold.out == fold.accumulator and fold.total_bytes == fold.accumulator.itemsize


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
        levels = maximum(runs.levels_above(ids.count), 1)
        scratch = scratch._replace(
            log=device.empty((adders, stops, row_bytes), UINT8),
            long_segment_of=device.zeros((adders, bound), position),
            owners=device.empty((adders, most, _OWNER_FIELDS), INT64),
            level_totals=device.empty((adders, most, levels, row_bytes), UINT8),
            most_long_segments=most,
            levels=levels,
        )
    misses_cache = not in_ranges and ids.bound * row_bytes > _CACHED_BYTES
    fold, mirror = as_minimum(fold._replace(data=terms.data.dtype))
    variant, id_type = packed_variant(fold, terms._replace(head=None), width), ids.values.dtype
    compiled = _scatter_kernel(variant, id_type, position, misses_cache, in_ranges)
    counter, check = _counting_kernel(id_type, count_type, misses_cache), device.claim(kernel_rule(ids))
    arguments = _Job(terms, ids, epilogue, out, scratch, mirror, counter, count_type.itemsize), ranges
    _launch.run(
        device, compiled, ranges.count if in_ranges else adders + (threads > 1), threads, *arguments, check=check
    )


class _Job(NamedTuple):
    terms: Terms
    ids: Ids
    epilogue: Epilogue
    out: Pointer
    scratch: _Scratch
    mirror: int
    counter: Kernel
    count_bytes: int


def _of_range(variant: Variant, position: DType, id_type: DType, job: Any, ranges: Any, number: Vec) -> Any:
    """Return a range's part of the job, as if it were all."""
    fold, width, scratch = variant.fold, variant.vector_width, job.scratch
    (start, end), first = ranges.starts.load(number, INT64, 2).split(), number << ranges.bits
    cell, stop, row_bytes = first + number * _RANGE_GAP, start / RUN, width * fold.total_bytes
    long_segment = lesser(stop, cell)
    own = scratch._replace(
        counts=scratch.counts.shifted(cell),
        stops=scratch.stops.shifted(number * (_FIRST_STOP + _RANGE_GAP) + stop * 2, INT64),
        totals=scratch.totals.shifted(cell * row_bytes),
        log=scratch.log.shifted(stop * row_bytes),
        long_segment_of=scratch.long_segment_of.shifted(cell, position),
        owners=scratch.owners.shifted(long_segment * _OWNER_FIELDS, INT64),
        level_totals=scratch.level_totals.shifted(long_segment * scratch.levels * row_bytes),
    )
    bound = lesser(job.ids.bound - first, number.like(1) << ranges.bits)
    return job._replace(
        terms=job.terms._replace(data=job.terms.data.shifted(start * width, fold.data)),
        ids=job.ids._replace(values=job.ids.values.shifted(start, id_type), count=end - start, bound=bound),
        out=job.out.shifted(first * width, fold.out),
        scratch=own,
    )


@functools.cache
def _scatter_kernel(variant: Variant, id_type: DType, position: DType, prefetches: bool, in_ranges: bool) -> Kernel:
    @routine((variant, id_type, position, prefetches, in_ranges), job=_Job, ranges=Ranges)
    def scatter_rows(target: Target, task: Vec, tasks: Vec, job: Any, ranges: Any) -> Vec:
        if in_ranges:
            job, tasks = _of_range(variant, position, id_type, job, ranges, task), tasks.like(1)
        # Tasks take their roles as they start, so none waits for a count that Ctrl-C kept from beginning.
        task = add_and_fetch.rule(target, job.scratch.stops, task.like(_STARTED), task.like(1)) - 1
        counting = job.ids, job.scratch.counts, job.scratch.stops
        faulty = target.choose(task.equals(0), lambda: call_kernel(job.counter, counting), lambda: task.like(0))
        with target.when((task > 0) | tasks.equals(1)):
            number, adders = greater(task - 1, 0), greater(tasks - 1, 1)
            first, stop = (share.rule(target, job.terms.outer, each, adders) for each in (number, number + 1))
            with target.counting(first, stop) as outer_index:
                adder = _Adder(
                    variant, position, _is_in_place(variant.fold) and not in_ranges, job, number, outer_index
                )
                long_segments = adder.merge(adder.add(_row_adder(variant, id_type, prefetches)))
                adder.close(long_segments)
                adder.finish(long_segments)
        return faulty

    return scatter_rows


class _Adder:
    """Writes the steps after the count, for one index of the outer axis."""

    def __init__(
        self, variant: Variant, position: DType, in_place: bool, job: Any, number: Vec, outer_index: Vec
    ) -> None:
        self._variant, self._position, self._in_place, self._job = variant, position, in_place, job
        self._ops, self._width, self._outer_index = fold_arithmetic(CPU, variant), variant.vector_width, outer_index
        self._target, self._zero, self._push = number.target, number.like(0), pusher(variant).rule
        scratch, bound, row_bytes = job.scratch, job.ids.bound, variant.vector_width * variant.fold.total_bytes
        self._results = job.out.shifted(outer_index * bound * self._width, variant.fold.out)
        self._totals = self._results if in_place else scratch.totals.shifted(number * bound * row_bytes)
        self._log = scratch.log.shifted(number * (job.ids.count / RUN) * row_bytes)
        self._long_segment_of = scratch.long_segment_of.shifted(number * bound, position)
        self._owners = scratch.owners.shifted(number * scratch.most_long_segments * _OWNER_FIELDS, INT64)
        self._level_totals = scratch.level_totals.shifted(
            number * scratch.most_long_segments * scratch.levels * row_bytes
        )

    def _load(self, totals: Memory, row: Vec) -> Vec:
        return self._ops.load.rule(self._target, totals, row * self._width)

    def _store(self, totals: Memory, row: Vec, total: Vec) -> None:
        self._ops.store.rule(self._target, totals, row * self._width, total)

    def _stop(self, entry: Vec, field: int) -> Vec:
        return self._job.scratch.stops.load(entry * 2 + (_FIRST_STOP + field), INT64, 1)

    def _owner(self, long_segment: Vec, field: int) -> Vec:
        return self._owners.load(long_segment * _OWNER_FIELDS + field, INT64, 1)

    def _rest_of(self, segment: Vec) -> Vec:
        """Return how many rows follow a segment's last full run. A count's first byte is its lowest."""
        return self._job.scratch.counts.load(segment * self._job.count_bytes, UINT8, 1).astype(INT64)

    def add(self, add_rows: Function) -> Vec:
        """Return how many totals are in the log."""
        target, job, zero = self._target, self._job, self._zero
        stops, head_rows, nothing = job.scratch.stops, job.terms.head_rows, self._ops.identity.rule(target)
        in_batches(
            zero, job.ids.bound, lambda first, size: self._totals.store(first * len(nothing), joined(*[nothing] * size))
        )
        added, counted, listed, passed = (target.variable(zero) for _ in range(4))
        with target.as_long_as(lambda: added.value < job.ids.count):
            start, entry = added.value, passed.value
            with target.when(start.equals(counted.value)):
                counted.value = lesser(add_and_fetch.rule(target, stops, zero + _COUNTED, zero), job.ids.count)
                listed.value = add_and_fetch.rule(target, stops, zero + _LISTED, zero)
            prefetch.rule(target, stops, entry * 16 + _STOP_BYTES_AHEAD)  # from the other thread's cache
            full = target.choose(entry < listed.value, lambda: self._stop(entry, 0), lambda: zero - 1)
            stop = clamp.rule(
                target, lesser(full.bits(), counted.value.bits()).view(INT64), start, start + _IDS_PER_REPORT
            )
            added.value = stop = where((start < head_rows) & (head_rows < stop), head_rows, stop)
            add_rows(job, self._totals, self._outer_index, start, stop)
            with target.when(stop.equals(full)):
                self._store(self._log, entry, self._load(self._totals, self._stop(entry, 1)))
                self._store(self._totals, self._stop(entry, 1), nothing)
                passed.value += 1
        return passed.value

    def merge(self, logged: Vec) -> Vec:
        """Return how many segments are long."""
        target, used = self._target, self._target.variable(self._zero)
        with target.counting(self._zero, logged) as entry:
            key = self._stop(entry, 1)
            with target.when(self._long_segment_of.load(key, self._position, 1).equals(0)):
                self._owners.store(used.value * _OWNER_FIELDS, joined(key, self._zero))
                used.value += 1
                self._long_segment_of.store(key, used.value.astype(self._position))
            long_segment = self._long_segment_of.load(key, self._position, 1).astype(INT64) - 1
            full_runs = self._owner(long_segment, _FULL_RUNS)
            self._push_up(long_segment * self._job.scratch.levels, full_runs, self._load(self._log, entry))
            self._owners.store(long_segment * _OWNER_FIELDS + _FULL_RUNS, full_runs + 1)
        return used.value

    def _push_up(self, row: Vec, index: Vec, total: Vec) -> None:
        self._push(self._target, self._level_totals, row * self._width, row.like(self._width), index, total)

    def close(self, long_segments: Vec) -> None:
        target = self._target
        with target.counting(self._zero, long_segments) as long_segment:
            key, row = self._owner(long_segment, _KEY), target.variable(long_segment * self._job.scratch.levels)
            rest, total = self._rest_of(key), target.variable(self._load(self._totals, key))
            terms = target.variable(self._owner(long_segment, _FULL_RUNS) + lesser(rest, 1))  # of the level in hand
            is_pending = target.variable(rest > 0)
            with target.as_long_as(lambda: terms.value > 0):
                with target.when(is_pending.value):
                    self._push_up(row.value, terms.value - 1, total.value)
                total.value, row.value, is_pending.value = (
                    self._load(self._level_totals, row.value),
                    row.value + 1,
                    self._zero.equals(0),
                )
                terms.value = where(terms.value > RUN, (terms.value + (RUN - 1)) / RUN, self._zero)
            self._store(self._totals, key, total.value)

    def finish(self, long_segments: Vec) -> None:
        target, job, zero, fold = self._target, self._job, self._zero, self._variant.fold
        bound, finished = job.ids.bound, zero
        if fold.combine in ("add", "multiply") and fold.total_bytes == fold.accumulator.itemsize:
            finished = where(job.epilogue.scaling.equals(UNSCALED), bound if self._in_place else bound & -_BATCH, zero)
            if not self._in_place:
                with target.counting(zero, finished * self._width, _BATCH) as at:
                    self._results.store(at, self._totals.load(at, fold.accumulator, _BATCH).astype(fold.out))
        with target.counting(finished, bound) as segment:
            length = target.variable(self._rest_of(segment))
            with target.when(long_segments > 0):
                number = self._long_segment_of.load(segment, self._position, 1).astype(INT64)
                with target.when(number > 0):
                    length.value += self._owner(number - 1, _FULL_RUNS) * RUN
            total = mirrored(fold, self._load(self._totals, segment), job.mirror)
            self._ops.finish.rule(target, self._results, segment * self._width, total, length.value, job.epilogue)
        with target.counting(zero, long_segments) as long_segment:
            self._long_segment_of.store(self._owner(long_segment, _KEY), zero.astype(self._position))


def _keys(ids: Any, id_type: DType, first: Vec, size: int) -> list[Vec]:
    return [ids.values.load(first + k, id_type, 1).astype(INT64) for k in range(size)]


@functools.cache
def _counting_kernel(id_type: DType, count_type: DType, prefetches: bool) -> Kernel:
    @routine((id_type, count_type, prefetches), ids=Ids)
    def count_rows(target: Target, ids: Any, counts: Memory, stops: Memory) -> Vec:
        """Tell whether an id was too large."""
        zero = ids.count.like(0)
        listed, faults = target.variable(zero), target.variable(zero)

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
                            stops.store(listed.value * 2 + _FIRST_STOP, joined(first + (k + 1), key))
                            listed.value += 1
                    with out_of_range:
                        faults.value |= ~key

        with target.counting(zero, ids.count, _IDS_PER_REPORT) as start:
            stop, reported = lesser(start + _IDS_PER_REPORT, ids.count), listed.value
            lead = where(stop + _IDS_AHEAD <= ids.count, zero + _IDS_AHEAD, zero)
            in_batches(start, stop, count_batch)
            add_and_fetch.rule(target, stops, zero + _LISTED, listed.value - reported)
            add_and_fetch.rule(target, stops, zero + _COUNTED, stop - start)
        return faults.value >> 63 & 1

    return count_rows


def _row_adder(variant: Variant, id_type: DType, prefetches: bool) -> Function:
    fold, ops, width = variant.fold, fold_arithmetic(CPU, variant), variant.vector_width
    row_bytes = width * fold.total_bytes
    straddles_lines = CACHE_LINE % row_bytes > 0 and row_bytes % CACHE_LINE > 0
    # Half types convert a vector as quickly as one value.
    reads_at_once = (
        variant.packed and is_half(fold.data) and not (variant.is_indirect or variant.weighting or fold.missing)
    )

    def add_rows(job: Any, totals: Memory, outer_index: Vec, start: Vec, stop: Vec) -> None:
        """Add some rows of the head, or some of the data. The loop then need not ask which each one is."""
        target, terms, ids = start.target, job.terms, job.ids
        zero, is_head = start.like(0), start < terms.head_rows
        data = terms.data.shifted(-terms.head_rows * terms.row_stride, fold.data)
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
                    term = mirrored(fold, term, job.mirror)
                    total = rules.combine(fold, ops.load.rule(target, totals, key * width), term)
                    ops.store.rule(target, totals, key * width, total)

        in_batches(start, stop, add_batch)

    return add_rows
