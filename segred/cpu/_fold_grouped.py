"""Folds grouped terms on the CPU, a block of columns at a time with its totals in vector registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import int64

from segred._codegen import rules, runs
from segred._codegen.binding import Function
from segred._codegen.fold import PER_ROW, Variant, fold_arithmetic, packed_variant, stretch_of
from segred._codegen.vec import Memory, Target, Vec, joined, lesser, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT32, INT64, UINT8, DType
from segred._core.records import RUN, Epilogue, Fold, Grouping, Pointer, Terms
from segred._core.tracing import ceil_div, is_same, maximum
from segred.cpu import _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    call_kernel,
    over_columns,
    prefetch,
    register_bytes,
    share,
    vector_width_for,
)
from segred.cpu._jit import Kernel, kernel
from segred.cpu._mirror import as_minimum, mirrored
from segred.cpu._routine import routine

_SHORT, _RUNS, _CLOSE = range(3)  # the kinds of step
_ROWS_AHEAD, _ROW_BYTES_AHEAD, _LIST_BYTES_AHEAD = 16, 40 << 10, 1 << 10
_WORK_PER_ROW = 16
_LEAST_BLOCK_BYTES_BY_ROW, _MOST_TOTAL_BYTES_BY_ROW = 4 * CACHE_LINE, 8 << 10
_SHORTEST_BY_ROW = 4  # the segments' mean length
_PADDED, _FEWEST_TO_PAD = 16, 1 << 19  # scalars
_SHORTEST_PADDED, _LONGEST_PADDED = 6, 32  # the segments' mean length
_CACHED_BYTES, _CACHED_SCALAR_BYTES, _FEWEST_REUSES = 3 << 16, 4 << 20, 16

_first_run, _first_slot = CPU.function(runs.first_run), CPU.function(runs.first_slot)


def fold_grouped(device: Device, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array) -> None:
    stretch = stretch_of(terms)
    vector_width = vector_width_for(stretch, register_bytes() // max(fold.total_bytes, 4))
    blocks = 1 if terms.width == vector_width else terms.width // stretch * ceil_div(stretch, vector_width)
    slots = runs.slot_count(grouping.segments, terms.count)
    # Where a small table's rows are selected often, a few of its columns at a time stay in the cache.
    block_bytes, panels, is_cached = vector_width * fold.data.itemsize, 1, False
    if terms.indices is not None and stretch == terms.width and terms.count > _FEWEST_REUSES * terms.data_rows:
        is_cached = terms.data_rows * block_bytes <= (_CACHED_BYTES if vector_width > 1 else _CACHED_SCALAR_BYTES)
        if is_cached and terms.count > _FEWEST_REUSES * grouping.segments:
            panels = ceil_div(blocks, maximum(_CACHED_BYTES // (terms.data_rows * block_bytes + 1), 1))
    partials = device.empty((terms.outer, slots, blocks, vector_width * fold.total_bytes), UINT8) if slots else None
    arrivals = device.zeros((terms.outer, slots, panels), INT64) if slots else None

    fold, mirror = as_minimum(fold)
    variant, position = packed_variant(fold, terms, vector_width), grouping.offsets.dtype
    by_row = _is_quicker_by_row(variant, terms, grouping, blocks)
    access = _Access(grouping.order is not None, is_cached, _is_worth_padding(variant, terms, grouping), by_row)
    steps = _step_routine(variant, position, access, is_same(blocks, 1))
    work = terms.outer * (terms.count + grouping.segments) * (terms.width * fold.data.itemsize + _WORK_PER_ROW)
    job = _Job(terms, grouping, epilogue, out, mirror, stretch, blocks, partials)
    _launch.spread(device, _share_kernel(position), work, steps, job, panels, slots, arrivals)


def _is_worth_padding(variant: Variant, terms: Terms, grouping: Grouping) -> bool:
    """Summing about ten scalars takes less time than a mispredicted end of their loop."""
    fold = variant.fold
    is_plain_sum = fold.combine == "add" and fold.total_bytes == fold.accumulator.itemsize and not variant.weighting
    is_in_order = variant.packed and grouping.order is None and not variant.is_indirect
    if not (is_plain_sum and is_in_order and variant.vector_width == 1 and terms.count >= _FEWEST_TO_PAD):
        return False
    return _SHORTEST_PADDED * grouping.segments <= terms.count <= _LONGEST_PADDED * grouping.segments


def _is_quicker_by_row(variant: Variant, terms: Terms, grouping: Grouping, blocks: int) -> bool:
    """Memory read from end to end arrives so much sooner that it pays to keep a wide row's totals on the stack."""
    fold, vector_width = variant.fold, variant.vector_width
    if grouping.order is not None or variant.is_indirect:
        return False
    is_wide = vector_width * fold.data.itemsize >= _LEAST_BLOCK_BYTES_BY_ROW and blocks > 1
    if not (is_wide and blocks * vector_width * fold.total_bytes <= _MOST_TOTAL_BYTES_BY_ROW):
        return False
    return terms.row_stride == terms.width == stretch_of(terms) and terms.count >= _SHORTEST_BY_ROW * grouping.segments


class _Access(NamedTuple):
    """How the terms are read."""

    permuted: bool
    is_cached: bool
    is_padded: bool
    by_row: bool  # a whole row at a time, which the processor's own prefetching follows best


class _Job(NamedTuple):
    terms: Terms
    grouping: Grouping
    epilogue: Epilogue
    out: Pointer
    mirror: int
    stretch: int
    blocks: int  # vectors in a row
    partials: Pointer  # (outer, slots, blocks) totals


class _Step(NamedTuple):
    kind: int
    outer_index: int
    first_block: int
    stop_block: int
    segment: int
    slot: int
    start: int
    stop: int  # a segment, a position, or a count


@CPU.bind(int64)
def _take_step(target: Target, steps: Vec, job: Any, step: Any) -> Vec:
    return call_kernel(steps, (job, step))


@functools.cache
def _share_kernel(position: DType) -> Kernel:
    @kernel(offsets=position, arrivals=INT64)
    def fold_share(task: int, tasks: int, steps: int, job: _Job, panels: int, slots: int, arrivals: Pointer) -> int:
        """Walk the runs of a task's share. All that depends on the fold's types is in the routine `steps`."""
        offsets, _, segments = job.grouping
        keys = job.terms.count + segments
        total = job.terms.outer * panels * keys
        low, high = share(total, task, tasks), share(total, task + 1, tasks)
        for sweep in range(low // keys, (high + keys - 1) // keys):
            outer_index, panel = sweep // panels, sweep % panels
            place = outer_index, share(job.blocks, panel, panels), share(job.blocks, panel + 1, panels)
            segment, start = _first_run(offsets, segments, low - sweep * keys)
            stop_segment, stop = _first_run(offsets, segments, high - sweep * keys)
            while segment < stop_segment or start < stop:
                origin = int64(offsets[segment])
                count = offsets[segment + 1] - origin
                if count <= RUN:
                    segment = _take_step(steps, job, (_SHORT, place, segment, 0, 0, stop_segment))
                    start = int64(offsets[segment])
                    continue
                # This task has the segment's positions from start to end, and whichever completes it closes it.
                end = origin + count if segment < stop_segment else stop
                slot = outer_index * slots + _first_slot(segment, origin)
                _take_step(steps, job, (_RUNS, place, segment, slot + (start - origin) // RUN, start, end))
                if add_and_fetch(arrivals, slot * panels + panel, end - start) == count:
                    _take_step(steps, job, (_CLOSE, place, segment, slot, 0, count))
                segment, start = segment + 1, end
        return 0

    return fold_share


def _term_adder(variant: Variant, position: DType, access: _Access) -> Function:
    ops, vector_width, fold = fold_arithmetic(CPU, variant), variant.vector_width, variant.fold
    block_bytes, permuted = vector_width * fold.data.itemsize, access.permuted
    outruns_hardware = permuted or variant.is_indirect or block_bytes >= CACHE_LINE
    prefetches = outruns_hardware and not (access.is_cached or access.by_row)
    rows_ahead = _ROWS_AHEAD if block_bytes > CACHE_LINE else 2 * _ROWS_AHEAD
    elements_ahead = _ROW_BYTES_AHEAD // fold.data.itemsize

    def lists_of(terms: Any) -> list[tuple[Memory, int]]:
        """Return the arrays with entries for the terms, and their size for each term."""
        indices = [] if variant.indices is None else [(terms.indices, variant.indices.itemsize >> variant.row_shift)]
        return indices + [(terms.weights, fold.accumulator.itemsize)] * (variant.weighting == PER_ROW)

    def add_padded(terms: Any, stop: Vec, first: Vec, total: Vec) -> list[Vec]:
        """Add a fixed number of scalars, those from `stop` on as zeros. No total is -0.0, so they change none."""
        prefetch.rule(first.target, terms.data, first * fold.data.itemsize + 2 * _LIST_BYTES_AHEAD)
        values = rules.term(fold, terms.data.load(first, fold.data, _PADDED), None)
        places = joined(*(first.target.constant(k, INT32, 1) for k in range(_PADDED)))
        values = where(places < (stop - first).astype(INT32).repeat(_PADDED), values, values.like(0))
        return [functools.reduce(Vec.__add__, values.split(), total)]

    def add_terms(job: Any, last: Vec, outer_index: Vec, start: Vec, stop: Vec, column: Vec, total: Vec) -> Vec:
        """Add one block of the positions from `start` to `stop`, and ask for later ones as far as `last`."""
        target, terms, order = last.target, job.terms, job.grouping.order
        outer_index, column = (outer_index.like(0), outer_index.like(0)) if variant.packed else (outer_index, column)
        group = ops.weight_group.rule(target, terms, column)
        lead = where(stop + 3 * rows_ahead <= last, last.like(rows_ahead), last.like(0))

        def item_at(i: Vec) -> Vec:
            return order.load(i, position, 1).astype(INT64) if permuted else i

        def wanted_later(i: Vec) -> Vec:
            row = ops.unchecked_row.rule(target, terms, item_at(i + lead))
            below = ops.element.rule(target, terms, outer_index, row, column)
            if permuted or variant.is_indirect or variant.packed:
                return below
            # A short run's blocks together ask for a stretch of memory in order, which arrives sooner than columns.
            first, rows = ops.element.rule(target, terms, outer_index, start, start.like(0)), stop - start
            is_short = terms.row_stride.equals(terms.width) & (rows * terms.width <= elements_ahead)
            return where(is_short, first + elements_ahead + column * rows + (i - start) * vector_width, below)

        def add(i: Vec, total: Vec) -> list[Vec]:
            if prefetches:
                memory, at = ops.locate(terms, wanted_later(i))
                for offset in (*range(0, block_bytes, CACHE_LINE), *[block_bytes - 1] * (vector_width > 1)):
                    prefetch.rule(target, memory, at * fold.data.itemsize + offset)
            # Out of order, a term's index and its weight miss the cache as its row does.
            for entries, size in lists_of(terms) if permuted else ():
                prefetch.rule(target, entries, item_at(i + lead * 3) * size)
            term = ops.term.rule(target, terms, outer_index, item_at(i), column, group)
            return [rules.combine(fold, total, mirrored(fold, term, job.mirror))]

        # In order, the processor's own prefetching falls behind, as the rows' misses crowd it out.
        for entries, size in () if permuted else lists_of(terms):
            for line in range(2):
                prefetch.rule(target, entries, start * size + (_LIST_BYTES_AHEAD + line * CACHE_LINE))
        if access.is_padded:
            end = where(stop + _PADDED <= last, stop, start)
            (total,), start = target.loop(start, end, _PADDED, functools.partial(add_padded, terms, stop), total), end
        return target.loop(start, stop, 1, add, total)[0]

    return add_terms


@functools.cache
def _step_routine(variant: Variant, position: DType, access: _Access, one_block: bool) -> Kernel:
    ops, vector_width, fold = fold_arithmetic(CPU, variant), variant.vector_width, variant.fold
    add_terms = _term_adder(variant, position, access)
    # One narrow total is a single chain of dependent operations. Four runs at once hide their latency.
    interleaves = vector_width * fold.total_bytes <= 16 and not access.permuted

    @routine((variant, position, access, one_block), job=_Job, step=_Step)
    def take_step(target: Target, job: Any, step: Any) -> Vec:
        terms, (offsets, _, segments), outer_index = job.terms, job.grouping, step.outer_index
        nothing, zero, segment = ops.identity.rule(target), segments.like(0), target.variable(step.segment)
        width, stretch, blocks = (
            (zero + each for each in (vector_width, vector_width, 1))
            if one_block
            else (terms.width, job.stretch, job.blocks)
        )

        def offset(number: Vec) -> Vec:
            return offsets.load(number, position, 1).astype(INT64)

        def over_blocks(body: Callable[[Vec, Vec], None]) -> None:
            if one_block:
                return body(zero, zero)
            block = target.variable(step.first_block)
            stop = where(step.stop_block < blocks, step.stop_block * vector_width, width)
            with over_columns(vector_width, stop, stretch, step.first_block * vector_width) as column:
                body(block.value, column)
                block.value += 1

        def fold_blocks(start: Vec, stop: Vec, take: Callable[[Vec, Vec, Vec], None]) -> None:
            """Fold a run, and do ``take(block, column, total)``."""
            add_rows = functools.partial(add_terms, job, last, outer_index)
            if not access.by_row:
                return over_blocks(lambda block, column: take(block, column, add_rows(start, stop, column, nothing)))
            totals = target.local(UINT8, _MOST_TOTAL_BYTES_BY_ROW, CACHE_LINE)

            def total(block: Vec) -> Vec:
                return ops.load.rule(target, totals, block * vector_width)

            def keep(block: Vec, value: Vec) -> None:
                ops.store.rule(target, totals, block * vector_width, value)

            over_blocks(lambda block, _: keep(block, nothing))
            with target.counting(start, stop) as i:
                over_blocks(lambda block, column: keep(block, add_rows(i, i + 1, column, total(block))))
            over_blocks(lambda block, column: take(block, column, total(block)))

        def partial(run: Vec, block: Vec) -> Vec:
            return ((step.slot + run) * blocks + block) * vector_width

        def finish(column: Vec, total: Vec, count: Vec) -> None:
            at = (outer_index * segments + segment.value) * width + column
            ops.finish.rule(target, job.out, at, mirrored(fold, total, job.mirror), count, job.epilogue)

        def fold_short_segments() -> None:
            """Go on until a segment is long."""
            stop, origin = target.variable(step.stop), target.variable(offset(step.segment))
            with target.as_long_as(lambda: segment.value < stop.value):
                start, end = origin.value, offset(segment.value + 1)
                with target.either(end - start <= RUN, likely=True) as (is_short, is_long):
                    with is_short:
                        fold_blocks(start, end, lambda _, column, total: finish(column, total, end - start))
                        segment.value, origin.value = segment.value + 1, end
                    with is_long:
                        stop.value = segment.value

        def fold_four_runs(start: Vec, block: Vec, column: Vec) -> None:
            group = ops.weight_group.rule(target, terms, column)

            def add(i: Vec, *totals: Vec) -> list[Vec]:
                if variant.packed and not variant.is_indirect:  # ask in order for the four runs after the next four
                    ahead = (start + (i - start) * 4 + 8 * RUN) * vector_width
                    prefetch.rule(target, terms.data, ahead * fold.data.itemsize)
                values = (ops.term.rule(target, terms, outer_index, i + k * RUN, column, group) for k in range(4))
                return [
                    rules.combine(fold, total, mirrored(fold, each, job.mirror))
                    for total, each in zip(totals, values, strict=True)
                ]

            for k, total in enumerate(target.loop(start, start + RUN, 1, add, *[nothing] * 4)):
                ops.store.rule(target, job.partials, partial((start - step.start) / RUN + k, block), total)

        def keep_run(start: Vec, block: Vec, column: Vec, total: Vec) -> None:
            ops.store.rule(target, job.partials, partial((start - step.start) / RUN, block), total)

        def fold_runs() -> None:
            middle = step.start + (step.stop - step.start & -4 * RUN) if interleaves else step.start
            if interleaves:
                with target.counting(step.start, middle, 4 * RUN) as start:
                    over_blocks(functools.partial(fold_four_runs, start))
            with target.counting(middle, step.stop, RUN) as start:
                fold_blocks(start, lesser(start + RUN, step.stop), functools.partial(keep_run, start))

        def close(block: Vec, column: Vec) -> None:
            """Fold the runs of a segment of `step.stop` terms, storing each level over the start of the one below."""

            def add(run: Vec, total: Vec) -> list[Vec]:
                return [rules.combine(fold, total, ops.load.rule(target, job.partials, partial(run, block)))]

            level = target.variable((step.stop + (RUN - 1)) / RUN)
            with target.as_long_as(lambda: level.value > 1):
                with target.counting(zero, level.value, RUN) as first:
                    (total,) = target.loop(first, lesser(first + RUN, level.value), 1, add, nothing)
                    ops.store.rule(target, job.partials, partial(first / RUN, block), total)
                level.value = (level.value + (RUN - 1)) / RUN
            finish(column, ops.load.rule(target, job.partials, partial(zero, block)), step.stop)

        last = offset(segments) - 1
        for kind, take in ((_SHORT, fold_short_segments), (_RUNS, fold_runs), (_CLOSE, lambda: over_blocks(close))):
            with target.when(step.kind.equals(kind)):
                take()
        return segment.value

    return take_step
