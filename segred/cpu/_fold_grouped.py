"""Folds grouped terms on the CPU, a block of columns at a time with its totals in vector registers."""

import functools
from typing import Any

from numba import int64

from segred._codegen import rules, runs
from segred._codegen.binding import Function, name_variant
from segred._codegen.fold import PER_ROW, Variant, fold_arithmetic, packed_variant, stretch_of
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, DType
from segred._core.records import RUN, Epilogue, Fold, Grouping, Pointer, Terms
from segred._core.tracing import ceil_div, is_same, maximum
from segred.cpu import _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    keep_subnormals,
    prefetch,
    register_bytes,
    restore_modes,
    share,
    vector_width_for,
)
from segred.cpu._jit import kernel

_ROWS_AHEAD, _ROW_BYTES_AHEAD, _LIST_BYTES_AHEAD = 16, 40 << 10, 1 << 10
_WORK_PER_ROW = 16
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

    variant, is_permuted = packed_variant(fold, terms, vector_width), grouping.order is not None
    compiled = _fold_kernel(variant, grouping.offsets.dtype, is_permuted, is_cached, is_same(blocks, 1))
    work = terms.outer * (terms.count + grouping.segments) * (terms.width * fold.data.itemsize + _WORK_PER_ROW)
    sharing = stretch, blocks, panels, slots
    _launch.spread(device, compiled, work, terms, grouping, epilogue, out, *sharing, partials, arrivals)


@functools.cache
def _run_folder(variant: Variant, position: DType, permuted: bool, is_cached: bool) -> Function:
    ops, vector_width, fold = fold_arithmetic(CPU, variant), variant.vector_width, variant.fold
    block_bytes = vector_width * fold.data.itemsize
    prefetches = not is_cached and (permuted or variant.is_indirect or block_bytes >= CACHE_LINE)
    rows_ahead = _ROWS_AHEAD if block_bytes > CACHE_LINE else 2 * _ROWS_AHEAD
    elements_ahead = _ROW_BYTES_AHEAD // fold.data.itemsize

    def lists_of(terms: Any) -> list[tuple[Memory, int]]:
        """Return the arrays with entries for the terms, and their size for each term."""
        indices = [] if variant.indices is None else [(terms.indices, variant.indices.itemsize >> variant.row_shift)]
        return indices + [(terms.weights, fold.accumulator.itemsize)] * (variant.weighting == PER_ROW)

    @CPU.bind(ops.totalled)
    def fold_run(
        target: Target, terms: Any, order: Memory, last: Vec, outer_index: Vec, start: Vec, stop: Vec, column: Vec
    ) -> Vec:
        """Fold one block of the positions from `start` to `stop`, and ask for later ones as far as `last`."""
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
            return [rules.combine(fold, total, ops.term.rule(target, terms, outer_index, item_at(i), column, group))]

        # In order, the processor's own prefetching falls behind, as the rows' misses crowd it out.
        for entries, size in () if permuted else lists_of(terms):
            for line in range(2):
                prefetch.rule(target, entries, start * size + (_LIST_BYTES_AHEAD + line * CACHE_LINE))
        return target.loop(start, stop, 1, add, ops.identity.rule(target))[0]

    folder: Function = fold_run
    return folder


@functools.cache
def _short_segment_folder(variant: Variant, position: DType, permuted: bool, is_cached: bool) -> Function:
    ops, fold_run = fold_arithmetic(CPU, variant), _run_folder(variant, position, permuted, is_cached)
    vector_width = variant.vector_width

    def fold_short_segments(
        terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Pointer, outer_index: int, segment: int, stop: int
    ) -> int:
        """Return the first segment that is long, or else `stop`."""
        offsets, order, segments = grouping
        origin, last = int64(offsets[segment]), offsets[segments] - 1
        while segment < stop:
            end = int64(offsets[segment + 1])
            if end - origin > RUN:
                break
            total = fold_run(terms, order, last, outer_index, origin, end, 0)
            ops.finish(out, (outer_index * segments + segment) * vector_width, total, end - origin, epilogue)
            segment, origin = segment + 1, end
        return segment

    name_variant(fold_short_segments, (variant, position, permuted, is_cached))
    folder: Function = CPU.function(fold_short_segments)
    return folder


@functools.cache
def _fold_kernel(variant: Variant, position: DType, permuted: bool, is_cached: bool, one_block: bool) -> Function:
    ops, vector_width = fold_arithmetic(CPU, variant), variant.vector_width
    fold_run, fold_levels = _run_folder(variant, position, permuted, is_cached), _level_folder(variant)
    fold_short_segments = _short_segment_folder(variant, position, permuted, is_cached)
    # One narrow total is a single chain of dependent operations. Four runs at once hide their latency.
    interleaves = vector_width * variant.fold.total_bytes <= 16 and not permuted

    @kernel((variant, permuted, is_cached, one_block), offsets=position, order=position, arrivals=INT64)
    def fold(
        task: int,
        tasks: int,
        terms: Terms,
        grouping: Grouping,
        epilogue: Epilogue,
        out: Pointer,
        stretch: int,
        blocks: int,
        panels: int,
        slots: int,
        partials: Pointer,
        arrivals: Pointer,
    ) -> int:
        modes = keep_subnormals()
        offsets, order, segments = grouping
        keys, last_position = terms.count + segments, offsets[segments] - 1
        low, high = share(terms.outer * panels * keys, task, tasks), share(terms.outer * panels * keys, task + 1, tasks)
        for sweep in range(low // keys, (high + keys - 1) // keys):
            outer_index, panel = sweep // panels, sweep % panels
            first_block, stop_block = share(blocks, panel, panels), share(blocks, panel + 1, panels)
            segment, start = _first_run(offsets, segments, low - sweep * keys)
            stop_segment, stop = _first_run(offsets, segments, high - sweep * keys)
            while segment < stop_segment or start < stop:
                # A short segment of one block costs less than the bookkeeping below, so those have a loop of their own.
                if one_block:
                    following = fold_short_segments(terms, grouping, epilogue, out, outer_index, segment, stop_segment)
                    segment, start = following, int64(offsets[following]) if following > segment else start
                if segment == stop_segment and start >= stop:
                    break
                # This task has the segment's positions from start to end. A long segment may have others.
                origin = int64(offsets[segment])
                count = offsets[segment + 1] - origin
                end = origin + count if segment < stop_segment else stop
                out_row = (outer_index * segments + segment) * terms.width
                slot = outer_index * slots + _first_slot(segment, origin) if count > RUN else 0

                run, closing = start, False
                while True:
                    step = 4 * RUN if interleaves and end - run >= 4 * RUN else RUN
                    run_end = run + step if run + step < end else end
                    column, stretch_end = first_block * vector_width, stretch
                    for block in range(first_block, stop_block):
                        # A stretch's last block overlaps the one before, so that none needs a mask.
                        if column + vector_width > stretch_end:
                            column = stretch_end - vector_width
                        group = ops.weight_group(terms, column)
                        total = ops.identity()
                        if closing:
                            total = fold_levels(
                                partials, (slot * blocks + block) * vector_width, blocks * vector_width, count
                            )
                        elif interleaves and step > RUN:
                            second = third = fourth = total
                            for i in range(run, run + RUN):
                                total = ops.combine(total, ops.term(terms, outer_index, i, column, group))
                                second = ops.combine(second, ops.term(terms, outer_index, i + RUN, column, group))
                                third = ops.combine(third, ops.term(terms, outer_index, i + 2 * RUN, column, group))
                                fourth = ops.combine(fourth, ops.term(terms, outer_index, i + 3 * RUN, column, group))
                            base = ((slot + (run - origin) // RUN) * blocks + block) * vector_width
                            ops.store(partials, base + blocks * vector_width, second)
                            ops.store(partials, base + 2 * blocks * vector_width, third)
                            ops.store(partials, base + 3 * blocks * vector_width, fourth)
                        else:
                            total = fold_run(terms, order, last_position, outer_index, run, run_end, column)
                        if count <= RUN or closing:
                            ops.finish(out, out_row + column, total, count, epilogue)
                        else:
                            ops.store(partials, ((slot + (run - origin) // RUN) * blocks + block) * vector_width, total)
                        column += vector_width
                        if column == stretch_end:
                            stretch_end += stretch
                    run = run_end
                    if run == end:
                        # Whichever task completes a long segment goes round once more to close it.
                        if (
                            count <= RUN
                            or closing
                            or add_and_fetch(arrivals, slot * panels + panel, end - start) < count
                        ):
                            break
                        closing = True
                segment, start = segment + 1, end
        restore_modes(modes)
        return 0

    return fold


@functools.cache
def _level_folder(variant: Variant) -> Function:
    ops = fold_arithmetic(CPU, variant)

    def fold_levels(partials: Pointer, first: int, stride: int, count: int) -> Any:
        """Fold the runs of a segment of `count` terms, storing each level over the beginning of the one below."""
        total, level = ops.load(partials, first), (count + RUN - 1) // RUN
        while level > 1:
            for i in range(level):
                total = ops.combine(total if i % RUN else ops.identity(), ops.load(partials, first + i * stride))
                if i % RUN == RUN - 1 or i == level - 1:
                    ops.store(partials, first + i // RUN * stride, total)
            level = (level + RUN - 1) // RUN
        return total

    name_variant(fold_levels, variant)
    folder: Function = CPU.function(fold_levels)
    return folder
