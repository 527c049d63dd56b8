"""Folds grouped terms on the CPU, a block of columns at a time with its totals in vector registers."""

import functools
from typing import Any

import numpy as np
from numba import int64

from segred._codegen import rules, runs
from segred._codegen.binding import Function, name_variant
from segred._codegen.lanes import Lanes, Memory, Target, where
from segred._codegen.toolkits import PER_ROW, Variant, fold_toolkit, packed_variant, stretch_of
from segred._dtypes import INT64, UINT8, DType
from segred._engine.records import RUN, Array, Ending, Fold, Grouping, Pointer, Terms
from segred.cpu import _threads
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    keep_subnormals,
    lanes_within,
    prefetch,
    restore_modes,
    share,
)
from segred.cpu._jit import kernel
from segred.cpu._levels import level_folder

_BLOCK_BYTES = 256  # eight AVX2 registers
_MOST_LANES = 64
_ROWS_AHEAD, _ROW_BYTES_AHEAD, _LIST_BYTES_AHEAD = 16, 40 << 10, 1 << 10
_WORK_PER_ROW = 16

_first_run, _first_slot = CPU.function(runs.first_run), CPU.function(runs.first_slot)


def fold_groups(fold: Fold, terms: Terms, grouping: Grouping, ending: Ending, out: Array) -> None:
    stretch = stretch_of(terms)
    lanes = lanes_within(min(stretch, _BLOCK_BYTES // fold.total_bytes, _MOST_LANES))
    blocks = terms.width // stretch * -(-stretch // lanes)
    slots = runs.slot_count(grouping.segments, terms.count)
    partials = np.empty(terms.panels * slots * blocks * lanes * fold.total_bytes, UINT8) if slots else None
    arrivals = np.zeros(terms.panels * slots, INT64) if slots else None

    compiled = _fold_kernel(
        packed_variant(fold, terms, lanes), grouping.offsets.dtype, grouping.order is not None, blocks == 1
    )
    work = terms.panels * (terms.count + grouping.segments) * (terms.width * fold.data.itemsize + _WORK_PER_ROW)
    _threads.spread(compiled, work, terms, grouping, ending, out, stretch, blocks, slots, partials, arrivals)


@functools.cache
def _run_folder(variant: Variant, position: DType, permuted: bool) -> Function:
    ops, lanes, fold = fold_toolkit(CPU, variant), variant.lanes, variant.fold
    block_bytes = lanes * fold.data.itemsize
    prefetches = permuted or variant.is_indirect or block_bytes >= CACHE_LINE
    rows_ahead = _ROWS_AHEAD if block_bytes > CACHE_LINE else 2 * _ROWS_AHEAD
    elements_ahead = _ROW_BYTES_AHEAD // fold.data.itemsize

    def lists_of(terms: Any) -> list[tuple[Memory, int]]:
        """Return the arrays with one entry for each term, and the size of an entry."""
        indices = [] if variant.indices is None else [(terms.indices, variant.indices.itemsize)]
        return indices + [(terms.weights, fold.accumulator.itemsize)] * (variant.weighting == PER_ROW)

    @CPU.bind(ops.totalled)
    def fold_run(
        target: Target, terms: Any, order: Memory, last: Lanes, panel: Lanes, start: Lanes, stop: Lanes, column: Lanes
    ) -> Lanes:
        """Fold one block of the positions from `start` to `stop`, and ask for later ones as far as `last`."""
        panel, column = (panel.like(0), panel.like(0)) if variant.packed else (panel, column)
        group = ops.weight_group.rule(target, terms, column)
        lead = where(stop + 3 * rows_ahead <= last, last.like(rows_ahead), last.like(0))

        def item_at(i: Lanes) -> Lanes:
            return order.load(i, position, 1).astype(INT64) if permuted else i

        def wanted_later(i: Lanes) -> Lanes:
            row = ops.unchecked_row.rule(target, terms, item_at(i + lead))
            below = ops.element.rule(target, terms, panel, row, column)
            if permuted or variant.is_indirect or variant.packed:
                return below
            # A short run's blocks together ask for a stretch of memory in order, which arrives sooner than columns.
            first, rows = ops.element.rule(target, terms, panel, start, start.like(0)), stop - start
            is_short = terms.row_stride.equals(terms.width) & (rows * terms.width <= elements_ahead)
            return where(is_short, first + elements_ahead + column * rows + (i - start) * lanes, below)

        def add(i: Lanes, total: Lanes) -> list[Lanes]:
            if prefetches:
                byte = wanted_later(i) * fold.data.itemsize
                for offset in (*range(0, block_bytes, CACHE_LINE), *[block_bytes - 1] * (lanes > 1)):
                    prefetch.rule(target, terms.data, byte + offset)
            # Out of order, a term's index and its weight miss the cache as its row does.
            for entries, size in lists_of(terms) if permuted else ():
                prefetch.rule(target, entries, item_at(i + lead * 3) * size)
            return [rules.combine(fold, total, ops.term.rule(target, terms, panel, item_at(i), column, group))]

        # In order, the processor's own prefetching falls behind, as the rows' misses crowd it out.
        for entries, size in () if permuted else lists_of(terms):
            for line in range(2):
                prefetch.rule(target, entries, start * size + (_LIST_BYTES_AHEAD + line * CACHE_LINE))
        return target.loop(start, stop, 1, add, ops.identity.rule(target))[0]

    folder: Function = fold_run
    return folder


@functools.cache
def _short_segment_folder(variant: Variant, position: DType, permuted: bool) -> Function:
    ops, fold_run = fold_toolkit(CPU, variant), _run_folder(variant, position, permuted)
    lanes = variant.lanes

    def fold_short_segments(
        terms: Terms, grouping: Grouping, ending: Ending, out: Pointer, panel: int, segment: int, stop: int
    ) -> int:
        """Return the first segment that is long, or else `stop`."""
        offsets, order, segments = grouping
        origin, last = int64(offsets[segment]), offsets[segments] - 1
        while segment < stop:
            end = int64(offsets[segment + 1])
            if end - origin > RUN:
                break
            total = fold_run(terms, order, last, panel, origin, end, 0)
            ops.finish(out, (panel * segments + segment) * lanes, total, end - origin, ending)
            segment, origin = segment + 1, end
        return segment

    name_variant(fold_short_segments, (variant, position, permuted))
    folder: Function = CPU.function(fold_short_segments)
    return folder


@functools.cache
def _fold_kernel(variant: Variant, position: DType, permuted: bool, one_block: bool) -> Function:
    ops, lanes = fold_toolkit(CPU, variant), variant.lanes
    fold_run, fold_levels = _run_folder(variant, position, permuted), level_folder(variant)
    fold_short_segments = _short_segment_folder(variant, position, permuted)
    # One narrow total is a single chain of dependent operations. Four runs at once hide their latency.
    interleaves = lanes * variant.fold.total_bytes <= 16 and not permuted

    @kernel((variant, permuted, one_block), offsets=position, order=position, arrivals=INT64)
    def fold(
        task: int,
        tasks: int,
        terms: Terms,
        grouping: Grouping,
        ending: Ending,
        out: Pointer,
        stretch: int,
        blocks: int,
        slots: int,
        partials: Pointer,
        arrivals: Pointer,
    ) -> int:
        modes = keep_subnormals()
        offsets, order, segments = grouping
        keys, last_position = terms.count + segments, offsets[segments] - 1
        low, high = share(terms.panels * keys, task, tasks), share(terms.panels * keys, task + 1, tasks)
        for panel in range(low // keys, (high + keys - 1) // keys):
            segment, start = _first_run(offsets, segments, low - panel * keys)
            stop_segment, stop = _first_run(offsets, segments, high - panel * keys)
            while segment < stop_segment or start < stop:
                # A short segment of one block costs less than the bookkeeping below, so those have a loop of their own.
                if one_block:
                    following = fold_short_segments(terms, grouping, ending, out, panel, segment, stop_segment)
                    segment, start = following, int64(offsets[following]) if following > segment else start
                if segment == stop_segment and start >= stop:
                    break
                # This task has the segment's positions from start to end. A long segment may have others.
                origin = int64(offsets[segment])
                count = offsets[segment + 1] - origin
                end = origin + count if segment < stop_segment else stop
                out_row = (panel * segments + segment) * terms.width
                slot = panel * slots + _first_slot(segment, origin) if count > RUN else 0

                run, closing = start, False
                while True:
                    step = 4 * RUN if interleaves and end - run >= 4 * RUN else RUN
                    run_end = run + step if run + step < end else end
                    column, stretch_end = 0, stretch
                    for block in range(blocks):
                        # A stretch's last block overlaps the one before, so that none needs a mask.
                        if column + lanes > stretch_end:
                            column = stretch_end - lanes
                        group = ops.weight_group(terms, column)
                        total = ops.identity()
                        if closing:
                            total = fold_levels(partials, (slot * blocks + block) * lanes, blocks * lanes, count)
                        elif interleaves and step > RUN:
                            second = third = fourth = total
                            for i in range(run, run + RUN):
                                total = ops.combine(total, ops.term(terms, panel, i, column, group))
                                second = ops.combine(second, ops.term(terms, panel, i + RUN, column, group))
                                third = ops.combine(third, ops.term(terms, panel, i + 2 * RUN, column, group))
                                fourth = ops.combine(fourth, ops.term(terms, panel, i + 3 * RUN, column, group))
                            base = ((slot + (run - origin) // RUN) * blocks + block) * lanes
                            ops.store(partials, base + blocks * lanes, second)
                            ops.store(partials, base + 2 * blocks * lanes, third)
                            ops.store(partials, base + 3 * blocks * lanes, fourth)
                        else:
                            total = fold_run(terms, order, last_position, panel, run, run_end, column)
                        if count <= RUN or closing:
                            ops.finish(out, out_row + column, total, count, ending)
                        else:
                            ops.store(partials, ((slot + (run - origin) // RUN) * blocks + block) * lanes, total)
                        column += lanes
                        if column == stretch_end:
                            stretch_end += stretch
                    run = run_end
                    if run == end:
                        # Whichever task completes a long segment goes round once more to close it.
                        if count <= RUN or closing or add_and_fetch(arrivals, slot, end - start) < count:
                            break
                        closing = True
                segment, start = segment + 1, end
        restore_modes(modes)
        return 0

    return fold
