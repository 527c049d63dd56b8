"""Folds grouped terms on the CPU, a block of columns at a time with its totals in vector registers."""

import functools
from typing import Any

import numpy as np
from numba import int64

from segred._codegen import runs
from segred._codegen.binding import Function, name_variant
from segred._codegen.toolkits import PER_ROW, Variant, fold_toolkit, stretch_of, variant_for
from segred._dtypes import INT64, DType
from segred._engine import RUN, Array, Ending, Fold, Grouping, Pointer, Terms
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
_ROWS_AHEAD = 16
_WORK_PER_ROW = 16

_first_run, _first_slot = CPU.function(runs.first_run), CPU.function(runs.first_slot)


def fold_groups(fold: Fold, terms: Terms, grouping: Grouping, ending: Ending, out: Array) -> None:
    stretch = stretch_of(terms)
    lanes = lanes_within(min(stretch, _BLOCK_BYTES // fold.accumulator.itemsize, _MOST_LANES))
    blocks = terms.width // stretch * -(-stretch // lanes)
    slots = runs.slot_count(grouping.segments, terms.count)
    partials = np.empty(terms.panels * slots * blocks * lanes, fold.accumulator) if slots else None
    arrivals = np.zeros(terms.panels * slots, INT64) if slots else None

    compiled = _fold_kernel(
        variant_for(fold, terms, lanes), grouping.offsets.dtype, grouping.order is not None, blocks == 1
    )
    work = terms.panels * (terms.count + grouping.segments) * (terms.width * fold.data.itemsize + _WORK_PER_ROW)
    _threads.spread(compiled, work, terms, grouping, ending, out, stretch, blocks, slots, partials, arrivals)


@functools.cache
def _run_folder(variant: Variant, permuted: bool) -> Function:
    ops, lanes, item_bytes = fold_toolkit(CPU, variant), variant.lanes, variant.fold.data.itemsize
    block_bytes = lanes * item_bytes
    prefetches = permuted or variant.is_indirect or block_bytes >= CACHE_LINE
    rows_ahead = _ROWS_AHEAD if block_bytes > CACHE_LINE else 2 * _ROWS_AHEAD
    # Out of order, a term's index and its weight miss the cache as its row does.
    index_bytes = variant.indices.itemsize if permuted and variant.indices is not None else 0
    weight_bytes = variant.fold.accumulator.itemsize if permuted and variant.weighting == PER_ROW else 0

    def fold_run(terms: Terms, order: Pointer, last: int, panel: int, start: int, stop: int, column: int) -> Any:
        """Fold one block of the positions from `start` to `stop`, and ask for later ones as far as `last`."""
        total, group = ops.identity(), ops.weight_group(terms, column)
        lead = rows_ahead if stop + 3 * rows_ahead <= last else 0
        for i in range(start, stop):
            if prefetches:
                ahead = i + lead
                row = ops.unchecked_row(terms, order[ahead] if permuted else ahead)
                byte = (panel * terms.panel_stride + row * terms.row_stride + column) * item_bytes
                for line in range(0, block_bytes, CACHE_LINE):
                    prefetch(terms.data, byte + line)
                if lanes > 1:
                    prefetch(terms.data, byte + block_bytes - 1)
            if index_bytes or weight_bytes:
                later = order[i + 3 * lead]
                if index_bytes:
                    prefetch(terms.indices, later * index_bytes)
                if weight_bytes:
                    prefetch(terms.weights, later * weight_bytes)
            total = ops.combine(total, ops.term(terms, panel, order[i] if permuted else i, column, group))
        return total

    name_variant(fold_run, (variant, permuted))
    folder: Function = CPU.function(fold_run)
    return folder


@functools.cache
def _fold_kernel(variant: Variant, position: DType, permuted: bool, one_block: bool) -> Function:
    ops, lanes = fold_toolkit(CPU, variant), variant.lanes
    fold_run, fold_levels = _run_folder(variant, permuted), level_folder(variant)
    # One narrow total is a single chain of dependent operations. Four runs at once hide their latency.
    interleaves = lanes * variant.fold.accumulator.itemsize <= 16 and not permuted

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
                while one_block and segment < stop_segment:
                    origin, end = int64(offsets[segment]), int64(offsets[segment + 1])
                    if end - origin > RUN:
                        break
                    total = fold_run(terms, order, last_position, panel, origin, end, 0)
                    ops.finish(out, (panel * segments + segment) * lanes, total, end - origin, ending)
                    segment, start = segment + 1, end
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
