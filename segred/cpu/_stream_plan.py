"""Decides from the chunks' counts whether to stream rows, and gives every run a cell and every chunk its cursors."""

import functools
from typing import NamedTuple

import numpy as np

from segred._codegen.binding import Function
from segred._dtypes import INT64, DType, position_type
from segred._engine.records import RUN, Ids, Pointer
from segred.cpu import _threads
from segred.cpu._group import Counts
from segred.cpu._intrinsics import CACHE_LINE, add_and_fetch, clamp
from segred.cpu._jit import kernel

OWNED_TOGETHER = 64  # adjacent segments


class Plan(NamedTuple):
    """A segment of one run has the cell of its own number, and longer ones have cells after all those."""

    cursors: Pointer  # like the counts: RUN * cell + rank of the chunk's next row, inverted while rows are put off
    lengths: Pointer  # of the segments
    first_cells: Pointer
    owners: int  # a power of two: the tasks that plan and finish, each for its own segments
    queue_ends: Pointer  # (chunks, queue_stride): where the chunk puts off its next row of that owner
    queue_stride: int


def plan_pointees(position: DType) -> dict[str, DType]:
    return {"cursors": position, "lengths": position, "first_cells": position, "queue_ends": INT64}


def plan_stream(ids: Ids, counts: Counts) -> tuple[Plan, int, int] | None:
    """Return the plan, the long segments' cells and the rows put off; or None if sorting would be quicker."""
    chunks, owners = counts.chunks, 1 << (counts.chunks - 1).bit_length()
    if int(counts.table.max()) * chunks <= RUN:
        return None
    position = position_type(RUN * ids.bound + 2 * ids.count)
    cursors, lengths, first_cells = (np.empty(size, position) for size in (counts.table.size, ids.bound, ids.bound))
    queue_stride = owners + CACHE_LINE // 4  # keeps threads' counters apart
    (sizes, queue_ends), tally = np.zeros((2, owners, queue_stride), INT64), np.zeros(2, INT64)
    plan = Plan(cursors, lengths, first_cells, owners, queue_ends, queue_stride)
    _threads.run(_plan_kernel(counts.table.dtype, position), owners, chunks, counts, ids.bound, plan, sizes, tally)
    (long_cells, long_rows), put_off = tally.tolist(), int(sizes.sum())
    # A row that is put off is read twice, and one of a short segment misses the cache at its cell.
    if 3 * put_off > ids.count or 4 * long_rows < ids.count:
        return None
    # An owner's queue holds the chunks' rows one chunk after another, which is input order.
    queue_ends[:, :owners] = (sizes.cumsum().reshape(sizes.shape) - sizes)[:, :owners].T
    return plan, long_cells, put_off


@functools.cache
def _plan_kernel(count_type: DType, position: DType) -> Function:
    @kernel(table=count_type, sizes=INT64, tally=INT64, **plan_pointees(position))
    def plan_cells(
        owner: int, owners: int, counts: Counts, segments: int, plan: Plan, sizes: Pointer, tally: Pointer
    ) -> int:
        """Plan an owner's segments. Count the rows that each chunk puts off, and the long segments' cells and rows."""
        for first in range(owner * OWNED_TOGETHER, segments, owners * OWNED_TOGETHER):
            for segment in range(first, clamp(first + OWNED_TOGETHER, 0, segments)):
                length, cell = 0, segment
                for chunk in range(counts.chunks):
                    length += counts.table[chunk * counts.stride + segment]
                if length > RUN:
                    runs = (length + RUN - 1) // RUN
                    cell = segments + add_and_fetch(tally, 0, runs) - runs
                    add_and_fetch(tally, 1, length)
                plan.lengths[segment], plan.first_cells[segment], cursor = length, cell, cell * RUN
                for chunk in range(counts.chunks):
                    count, unfinished = counts.table[chunk * counts.stride + segment], -cursor % RUN
                    plan.cursors[chunk * counts.stride + segment] = cursor ^ -(unfinished > 0)
                    sizes[owner * plan.queue_stride + chunk] += clamp(count, 0, unfinished)
                    cursor += count
        return 0

    return plan_cells
