"""Joins the runs of a long segment within the launch that folds them.

Each thread stores its run's result and counts it at its group of `RUN`. The last to arrive folds the group, stores
that over the group's first result, and counts it one level up. Nobody waits, and who is last changes no bit.
"""

import functools
from typing import Any, NamedTuple

from segred._codegen import runs
from segred._codegen.binding import toolkit
from segred._codegen.toolkits import Variant, fold_toolkit
from segred._dtypes import INT32, UINT8
from segred._engine.records import RUN, Ending, Grouping, Pointer, Terms
from segred.cuda._intrinsics import GPU, count_up, fresh_loader, registers
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

IN_FLIGHT = 8  # loads that a thread issues before it uses the first

first_run, _first_slot = GPU.function(runs.first_run), GPU.function(runs.first_slot)


class Outputs(NamedTuple):
    out: Pointer
    ending: Ending
    partials: Pointer  # (slots, cells)
    arrivals: Pointer  # (slots, cells / lanes)
    cells: int  # columns, over all panels


def outputs_for(queue: Queue, variant: Variant, terms: Terms, grouping: Grouping, ending: Ending, out: Any) -> Outputs:
    slots = runs.slot_count(grouping.segments, terms.count)
    cells = terms.panels * terms.width
    partials = queue.empty((slots, cells, variant.fold.total_bytes), UINT8)
    return Outputs(out, ending, partials, queue.zeros((slots, cells // variant.lanes), INT32), cells)


@functools.cache
def climb_toolkit(variant: Variant) -> Any:
    ops, lanes = fold_toolkit(GPU, variant), variant.lanes
    in_flight = IN_FLIGHT * variant.fold.accumulator.itemsize // variant.fold.total_bytes
    load_fresh = fresh_loader(ops.totalled.element, lanes * ops.per_column)
    declare_batch = registers(ops.totalled, in_flight)

    def deliver(to: Outputs, at: int, cell: int, segment: int, origin: int, end: int, start: int, total: Any) -> None:
        """Hand in the run from `start` of the segment from `origin` to `end`, whose result belongs at ``out[at]``."""
        if end - origin <= RUN:
            ops.finish(to.out, at, total, end - origin, to.ending)
        else:
            ops.store(to.partials, (_first_slot(segment, origin) + (start - origin) // RUN) * to.cells + cell, total)

    def climb(to: Outputs, at: int, cell: int, segment: int, origin: int, end: int, start: int) -> None:
        """Follow `deliver` for a segment of several runs."""
        batch, slot = declare_batch(), _first_slot(segment, origin)
        index, members, spacing, level = (start - origin) // RUN, (end - origin + RUN - 1) // RUN, 1, 0
        while True:
            size, first = min(RUN, members - (index & -RUN)), slot + (index & -RUN) * spacing
            if size > 1:
                # A group of two spans more than `level` slots, so this counter is its own.
                cuda.threadfence()
                if count_up(to.arrivals, ((first + level) * to.cells + cell) // lanes) != size - 1:
                    return
                cuda.threadfence()
            total, done = ops.identity(), 0
            while done < size:
                for k in range(in_flight):
                    partial = (first + min(done + k, size - 1) * spacing) * to.cells + cell
                    batch[k] = load_fresh(to.partials, partial * ops.per_column)
                for k in range(in_flight):
                    if done + k < size:
                        total = ops.combine(total, batch[k])
                done += in_flight
            if members <= RUN:
                ops.finish(to.out, at, total, end - origin, to.ending)
                return
            ops.store(to.partials, first * to.cells + cell, total)
            index, members, spacing, level = index // RUN, (members + RUN - 1) // RUN, spacing * RUN, level + 1

    return toolkit(deliver=GPU.function(deliver), climb=GPU.function(climb))
