"""Folds wide unsorted rows in input order on all threads, when many of them belong to long segments.

Reading rows in order is several times as fast as gathering them. Each thread streams one chunk of the rows, and the
chunks' counts tell it every row's rank in its segment, and so its run. Every run has a cell for its total. A row whose
run began in an earlier chunk is put off, and added once all chunks are done.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from segred._codegen import rules
from segred._codegen.binding import Function, name_variant
from segred._codegen.lanes import Lanes, Target
from segred._codegen.toolkits import Variant, fold_toolkit, stretch_of, variant_for
from segred._dtypes import DType
from segred._engine.records import RUN, UNSCALED, Array, Ending, Fold, Ids, Pointer, Terms
from segred.cpu import _memory, _threads
from segred.cpu._group import Counts
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    clamp,
    distance,
    keep_subnormals,
    prefetch,
    restore_modes,
    share,
)
from segred.cpu._jit import kernel
from segred.cpu._levels import level_folder
from segred.cpu._stream_plan import OWNED_TOGETHER, Plan, plan_pointees, plan_stream

_STREAM, _FINISH = range(2)
_LEAST_BYTES = 4 << 20  # less is gathered from the cache
_ROWS_AHEAD = 16
_UNROLLED_LINES = 8


class _Cells(NamedTuple):
    totals: Pointer  # the segments' own cells
    partials: Pointer  # the others
    spare: int  # this cell holds the identity, and each chunk throws sums away in one of those after it
    queue: Pointer  # (row, cell) pairs
    spare_pair: int  # likewise


def suits(fold: Fold, terms: Terms) -> bool:
    row_bytes = terms.width * fold.data.itemsize
    large = row_bytes >= 2 * CACHE_LINE and terms.count * row_bytes >= _LEAST_BYTES
    # Exact totals for every segment would outgrow the input.
    return large and not (terms.is_indirect or fold.exact) and terms.panels == 1 and stretch_of(terms) == terms.width


def stream(fold: Fold, terms: Terms, ids: Ids, counts: Counts, ending: Ending, out: Array) -> bool:
    """Fill `out` if that is quicker than sorting, and tell whether it was."""
    planned = plan_stream(ids, counts)
    if planned is None:
        return False
    plan, long_cells, put_off = planned
    chunks, position = counts.chunks, plan.cursors.dtype
    totals = out if fold.out == fold.accumulator else _memory.empty(out.shape, fold.accumulator)
    partials = _memory.empty((long_cells + 2 * chunks + 2, terms.width), fold.accumulator)
    partials[long_cells:] = rules.identity(fold)
    queue = np.zeros((put_off + CACHE_LINE * chunks, 2), position)
    arguments = terms, ids, counts, plan, _Cells(totals, partials, ids.bound + long_cells, queue, put_off), ending, out

    lanes = CACHE_LINE // fold.accumulator.itemsize
    lines, rest = divmod(terms.width, lanes)
    shape = lines if lines <= _UNROLLED_LINES else 0, rest
    compiled = _stream_kernel(variant_for(fold, terms, lanes), *shape, ids.values.dtype, position)
    _threads.run(compiled, chunks, chunks, _STREAM, *arguments)
    _threads.run(compiled, plan.owners, chunks, _FINISH, *arguments)
    return True


@CPU.bind(int64)
def _if_negative(target: Target, test: Lanes, if_so: Lanes, if_not: Lanes) -> Lanes:
    """Choose with a mask. A branch on a row's fate would be mispredicted, and stall the stream."""
    return if_not + ((if_so - if_not) & (test >> 63))


@functools.cache
def _stream_kernel(variant: Variant, lines: int, rest: int, id_type: DType, position: DType) -> Function:
    """A row of totals is `lines` cache lines (or any number, if that is 0) and then `rest` more columns."""
    fold, lanes, rest_variant = variant.fold, variant.lanes, variant._replace(lanes=rest or variant.lanes)
    ops, rest_ops = fold_toolkit(CPU, variant), fold_toolkit(CPU, rest_variant)
    fold_levels, fold_rest_levels = level_folder(variant), level_folder(rest_variant)
    item_bytes, total_bytes, position_bytes = fold.data.itemsize, fold.accumulator.itemsize, position.itemsize
    is_final = fold.out == fold.accumulator

    def add_row(terms: Terms, item: int, totals: Pointer, source: int, at: int, next_item: int, next_at: int) -> None:
        """Store at one cell a row plus another cell. Ask for a later row and its cell, line by line."""
        whole, next_row = lines * lanes if lines else terms.width - rest, next_item * terms.row_stride
        for column in range(0, whole, lanes):
            prefetch(terms.data, (next_row + column) * item_bytes)
            prefetch(totals, (next_at + column) * total_bytes)
            total = ops.combine(ops.load(totals, source + column), ops.term(terms, 0, item, column, column))
            ops.store(totals, at + column, total)
        if rest:
            prefetch(terms.data, (next_row + whole) * item_bytes)
            prefetch(totals, (next_at + whole) * total_bytes)
            last = rest_ops.combine(rest_ops.load(totals, source + whole), rest_ops.term(terms, 0, item, whole, whole))
            rest_ops.store(totals, at + whole, last)

    name_variant(add_row, (variant, lines, rest))
    add_row = CPU.function(add_row)

    @kernel((variant, lines, rest), values=id_type, queue=position, **plan_pointees(position))
    def stream_rows(
        task: int,
        tasks: int,
        step: int,
        terms: Terms,
        ids: Ids,
        counts: Counts,
        plan: Plan,
        cells: _Cells,
        ending: Ending,
        out: Pointer,
    ) -> int:
        modes = keep_subnormals()
        values, bound, cursors, queue_ends = ids.values, ids.bound, plan.cursors, plan.queue_ends
        totals, queue, width = cells.totals, cells.queue, lines * lanes + rest if lines else terms.width
        # Partials are addressed from the totals too, across the gap between the two arrays.
        gap = distance(totals, cells.partials) // total_bytes - bound * width
        if step == _STREAM:
            mine, stop = task * counts.stride, share(ids.count, task + 1, tasks)
            spare_pair = cells.spare_pair + task * CACHE_LINE
            identity, waste = cells.spare * width + gap, (cells.spare + 2 * task + 2) * width + gap
            for i in range(share(ids.count, task, tasks), stop):
                key = int64(values[i])
                if uint64(key) >= uint64(bound):
                    continue
                cursor = int64(cursors[mine + key])
                waits = cursor >> 63
                place = cursor ^ waits
                # The clamps matter only if another thread has changed the ids since they were counted.
                cell, rank = clamp(place // RUN, 0, cells.spare), place % RUN
                cursors[mine + key] = (place + 1) ^ _if_negative(rank - (RUN - 1), waits, 0)

                owner = task * plan.queue_stride + (key // OWNED_TOGETHER & (plan.owners - 1))
                pair = 2 * _if_negative(waits, clamp(queue_ends[owner], 0, spare_pair), spare_pair)
                queue[pair], queue[pair + 1] = i, cell
                queue_ends[owner] -= waits

                at = _if_negative(waits, waste, cell * width + _if_negative(cell - bound, 0, gap))
                source = _if_negative((rank - 1) | waits, identity, at)
                next_key = int64(values[i + _ROWS_AHEAD if i + _ROWS_AHEAD < stop else i])
                prefetch(cursors, (mine + next_key) * position_bytes)
                add_row(terms, i, totals, source, at, i + 2 * _ROWS_AHEAD, next_key * width)
        else:
            owner = (counts.chunks - 1) * plan.queue_stride + task
            stop = clamp(queue_ends[owner], 0, cells.spare_pair)
            for i in range(queue_ends[owner - 1] if task else 0, stop):
                ahead = i + _ROWS_AHEAD if i + _ROWS_AHEAD < stop else i
                next_item, cell = int64(queue[2 * ahead]), int64(queue[2 * i + 1])
                prefetch(terms.data, (next_item * terms.row_stride + width - 1) * item_bytes)
                at = cell * width + _if_negative(cell - bound, 0, gap)
                add_row(terms, int64(queue[2 * i]), totals, at, at, next_item, queue[2 * ahead + 1] * width)

            for first in range(task * OWNED_TOGETHER, bound, tasks * OWNED_TOGETHER):
                for segment in range(first, clamp(first + OWNED_TOGETHER, 0, bound)):
                    length = int64(plan.lengths[segment])
                    if is_final and 0 < length <= RUN and ending.scaling == UNSCALED:
                        continue
                    cell = int64(plan.first_cells[segment]) if length else cells.spare
                    at, out_row = cell * width + _if_negative(cell - bound, 0, gap), segment * width
                    for column in range(0, width - rest, lanes):
                        ops.finish(
                            out, out_row + column, fold_levels(totals, at + column, width, length), length, ending
                        )
                    if rest:
                        last = fold_rest_levels(totals, at + width - rest, width, length)
                        rest_ops.finish(out, out_row + width - rest, last, length, ending)
        restore_modes(modes)
        return 0

    return stream_rows
