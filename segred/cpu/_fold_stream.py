"""Folds wide unsorted rows in input order on all threads, when many of them belong to long segments.

Reading rows in order is several times as fast as gathering them. Each thread streams one chunk of the rows, and the
chunks' counts tell it every row's rank in its segment, and so its run. Every run has a cell for its total. A row whose
run began in an earlier chunk is put off, and added once all chunks are done.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from segred._codegen import rules
from segred._codegen.binding import Function, name_variant
from segred._codegen.fold import Variant, fold_arithmetic, stretch_of, variant_for
from segred._codegen.vec import Target, Vec
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, position_type
from segred._core.records import RUN, UNSCALED, Epilogue, Fold, Ids, Pointer, Terms
from segred.cpu import _launch
from segred.cpu._fold_grouped import level_folder
from segred.cpu._group import Counts
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    clamp,
    distance,
    keep_subnormals,
    prefetch,
    restore_modes,
    share,
)
from segred.cpu._jit import kernel

_STREAM, _FINISH = range(2)
_LEAST_BYTES = 4 << 20  # less is gathered from the cache
_ROWS_AHEAD = 16
_UNROLLED_LINES = 8
_OWNED_TOGETHER = 64  # adjacent segments


class _CellLayout(NamedTuple):
    """A segment of one run has the cell of its own number, and longer ones have cells after all those."""

    cursors: Pointer  # like the counts: RUN * cell + rank of the chunk's next row, inverted while rows are put off
    lengths: Pointer  # of the segments
    first_cells: Pointer
    owners: int  # a power of two: the tasks that lay out and finish, each for its own segments
    queue_ends: Pointer  # (chunks, queue_stride): where the chunk puts off its next row of that owner
    queue_stride: int


def _layout_pointees(position: DType) -> dict[str, DType]:
    return {"cursors": position, "lengths": position, "first_cells": position, "queue_ends": INT64}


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
    return large and not (terms.is_indirect or fold.exact) and terms.outer == 1 and stretch_of(terms) == terms.width


def fold_stream(
    device: Device, fold: Fold, terms: Terms, ids: Ids, counts: Counts, epilogue: Epilogue, out: Array
) -> bool:
    """Fill `out` if that is quicker than sorting, and tell whether it was."""
    planned = _assign_cells(device, ids, counts)
    if planned is None:
        return False
    layout, long_cells, put_off = planned
    chunks, position = counts.chunks, layout.cursors.dtype
    totals = out if fold.out == fold.accumulator else device.empty(out.shape, fold.accumulator)
    partials = device.empty((long_cells + 2 * chunks + 2, terms.width), fold.accumulator)
    spares = partials.view((2 * chunks + 2, terms.width), None, long_cells * partials.strides[0])
    _launch.numpy(device, np.ndarray.fill, spares, rules.identity(fold))
    queue = device.zeros((put_off + CACHE_LINE * chunks, 2), position)
    cells = _Cells(totals, partials, ids.bound + long_cells, queue, put_off)

    vector_width = CACHE_LINE // fold.accumulator.itemsize
    lines, rest = terms.width // vector_width, int(terms.width % vector_width)
    shape = int(lines) if lines <= _UNROLLED_LINES else 0, rest
    compiled = _stream_kernel(variant_for(fold, terms, vector_width), *shape, ids.values.dtype, position)
    for step, tasks in (_STREAM, chunks), (_FINISH, layout.owners):
        _launch.run(device, compiled, tasks, chunks, step, terms, ids, counts, layout, cells, epilogue, out)
    return True


@CPU.bind(int64)
def _if_negative(target: Target, test: Vec, if_so: Vec, if_not: Vec) -> Vec:
    """Choose with a mask. A branch on a row's fate would be mispredicted, and stall the stream."""
    return if_not + ((if_so - if_not) & (test >> 63))


@functools.cache
def _stream_kernel(variant: Variant, lines: int, rest: int, id_type: DType, position: DType) -> Function:
    """A row of totals is `lines` cache lines (or any number, if that is 0) and then `rest` more columns."""
    fold = variant.fold
    vector_width = variant.vector_width
    rest_variant = variant._replace(vector_width=rest or variant.vector_width)
    ops, rest_ops = fold_arithmetic(CPU, variant), fold_arithmetic(CPU, rest_variant)
    fold_levels, fold_rest_levels = level_folder(variant), level_folder(rest_variant)
    item_bytes, total_bytes, position_bytes = fold.data.itemsize, fold.accumulator.itemsize, position.itemsize
    is_final = fold.out == fold.accumulator

    def add_row(terms: Terms, item: int, totals: Pointer, source: int, at: int, next_item: int, next_at: int) -> None:
        """Store at one cell a row plus another cell. Ask for a later row and its cell, line by line."""
        whole, next_row = lines * vector_width if lines else terms.width - rest, ops.element(terms, 0, next_item, 0)
        for column in range(0, whole, vector_width):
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

    @kernel((variant, lines, rest), values=id_type, queue=position, **_layout_pointees(position))
    def stream_rows(
        task: int,
        tasks: int,
        step: int,
        terms: Terms,
        ids: Ids,
        counts: Counts,
        layout: _CellLayout,
        cells: _Cells,
        epilogue: Epilogue,
        out: Pointer,
    ) -> int:
        modes = keep_subnormals()
        values, bound, cursors, queue_ends = ids.values, ids.bound, layout.cursors, layout.queue_ends
        totals, queue, width = cells.totals, cells.queue, lines * vector_width + rest if lines else terms.width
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

                owner = task * layout.queue_stride + (key // _OWNED_TOGETHER & (layout.owners - 1))
                pair = 2 * _if_negative(waits, clamp(queue_ends[owner], 0, spare_pair), spare_pair)
                queue[pair], queue[pair + 1] = i, cell
                queue_ends[owner] -= waits

                at = _if_negative(waits, waste, cell * width + _if_negative(cell - bound, 0, gap))
                source = _if_negative((rank - 1) | waits, identity, at)
                next_key = int64(values[i + _ROWS_AHEAD if i + _ROWS_AHEAD < stop else i])
                prefetch(cursors, (mine + next_key) * position_bytes)
                add_row(terms, i, totals, source, at, i + 2 * _ROWS_AHEAD, next_key * width)
        else:
            owner = (counts.chunks - 1) * layout.queue_stride + task
            stop = clamp(queue_ends[owner], 0, cells.spare_pair)
            for i in range(queue_ends[owner - 1] if task else 0, stop):
                ahead = i + _ROWS_AHEAD if i + _ROWS_AHEAD < stop else i
                next_item, cell = int64(queue[2 * ahead]), int64(queue[2 * i + 1])
                prefetch(terms.data, ops.element(terms, 0, next_item, width - 1) * item_bytes)
                at = cell * width + _if_negative(cell - bound, 0, gap)
                add_row(terms, int64(queue[2 * i]), totals, at, at, next_item, queue[2 * ahead + 1] * width)

            for first in range(task * _OWNED_TOGETHER, bound, tasks * _OWNED_TOGETHER):
                for segment in range(first, clamp(first + _OWNED_TOGETHER, 0, bound)):
                    length = int64(layout.lengths[segment])
                    if is_final and 0 < length <= RUN and epilogue.scaling == UNSCALED:
                        continue
                    cell = int64(layout.first_cells[segment]) if length else cells.spare
                    at, out_row = cell * width + _if_negative(cell - bound, 0, gap), segment * width
                    for column in range(0, width - rest, vector_width):
                        ops.finish(
                            out, out_row + column, fold_levels(totals, at + column, width, length), length, epilogue
                        )
                    if rest:
                        last = fold_rest_levels(totals, at + width - rest, width, length)
                        rest_ops.finish(out, out_row + width - rest, last, length, epilogue)
        restore_modes(modes)
        return 0

    return stream_rows


def _assign_cells(device: Device, ids: Ids, counts: Counts) -> tuple[_CellLayout, int, int] | None:
    """Give every run a cell and every chunk its cursors.

    Return also how many cells the long segments take and how many rows are put off; or None if sorting is quicker.
    """
    chunks, owners = counts.chunks, 1 << (counts.chunks - 1).bit_length()
    if device.read(_launch.numpy(device, _largest, counts.table)) * chunks <= RUN:
        return None
    position = position_type(RUN * ids.bound + 2 * ids.count)
    cursors, lengths, first_cells = (
        device.empty((size,), position) for size in (counts.table.size, ids.bound, ids.bound)
    )
    queue_stride = owners + CACHE_LINE // 4  # keeps threads' counters apart
    sizes, queue_ends, tally = (device.zeros(shape, INT64) for shape in [(owners, queue_stride)] * 2 + [(2,)])
    layout = _CellLayout(cursors, lengths, first_cells, owners, queue_ends, queue_stride)
    _launch.run(
        device, _cells_kernel(counts.table.dtype, position), owners, chunks, counts, ids.bound, layout, sizes, tally
    )
    long_cells, long_rows, put_off = device.read(_launch.numpy(device, _place_queues, queue_ends, sizes, tally)).items()
    # A row that is put off is read twice, and one of a short segment misses the cache at its cell.
    return None if 3 * put_off > ids.count or 4 * long_rows < ids.count else (layout, long_cells, put_off)


def _largest(counts: NDArray[Any]) -> int:
    return int(counts.max())


def _place_queues(queue_ends: NDArray[Any], sizes: NDArray[Any], tally: NDArray[Any]) -> tuple[int, ...]:
    """An owner's queue holds the chunks' rows one chunk after another, which is input order."""
    queue_ends[:, : len(sizes)] = (sizes.cumsum().reshape(sizes.shape) - sizes)[:, : len(sizes)].T
    return *tally.tolist(), int(sizes.sum())


@functools.cache
def _cells_kernel(count_type: DType, position: DType) -> Function:
    @kernel(table=count_type, sizes=INT64, tally=INT64, **_layout_pointees(position))
    def assign_cells(
        owner: int, owners: int, counts: Counts, segments: int, layout: _CellLayout, sizes: Pointer, tally: Pointer
    ) -> int:
        """Serve an owner's segments. Count each chunk's rows to put off, and the long segments' cells and rows."""
        for first in range(owner * _OWNED_TOGETHER, segments, owners * _OWNED_TOGETHER):
            for segment in range(first, clamp(first + _OWNED_TOGETHER, 0, segments)):
                length, cell = 0, segment
                for chunk in range(counts.chunks):
                    length += counts.table[chunk * counts.stride + segment]
                if length > RUN:
                    runs = (length + RUN - 1) // RUN
                    cell = segments + add_and_fetch(tally, 0, runs) - runs
                    add_and_fetch(tally, 1, length)
                layout.lengths[segment], layout.first_cells[segment], cursor = length, cell, cell * RUN
                for chunk in range(counts.chunks):
                    count, unfinished = counts.table[chunk * counts.stride + segment], -cursor % RUN
                    layout.cursors[chunk * counts.stride + segment] = cursor ^ -(unfinished > 0)
                    sizes[owner * layout.queue_stride + chunk] += clamp(count, 0, unfinished)
                    cursor += count
        return 0

    return assign_cells
