"""Joins the runs of a long segment within the launch that folds them.

Each thread stores its run's result and counts it at its group of `RUN`. The last to arrive folds the group, stores
that over the group's first result, and counts it one level up. Nobody waits, and who is last changes no bit.
"""

import functools
from typing import Any, NamedTuple

from segred._codegen import runs
from segred._codegen.binding import namespace
from segred._codegen.fold import Variant, fold_arithmetic
from segred._core.dtypes import INT32, UINT8
from segred._core.records import RUN, Epilogue, Grouping, Pointer
from segred.cuda._atomics import count_up
from segred.cuda._intrinsics import GPU, fresh_loader, registers
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

IN_FLIGHT = 8  # loads that a thread issues before it uses the first
_PARTIAL_BYTES = 128  # in flight at most

first_run, first_slot = GPU.function(runs.first_run), GPU.function(runs.first_slot)


class Outputs(NamedTuple):
    out: Pointer
    epilogue: Epilogue
    partials: Pointer  # (slots, cells)
    arrivals: Pointer  # (slots, cells / vector_width)
    cells: int  # columns, over the outer axis too


def outputs_for(
    device: Launcher, variant: Variant, count: int, cells: int, grouping: Grouping, epilogue: Epilogue, out: Any
) -> Outputs:
    slots = runs.slot_count(grouping.segments, count)
    partials = device.empty((slots, cells, variant.fold.total_bytes), UINT8)
    return Outputs(out, epilogue, partials, device.zeros((slots, cells // variant.vector_width), INT32), cells)


@functools.cache
def partial_merger(variant: Variant) -> Any:
    ops, vector_width = fold_arithmetic(GPU, variant), variant.vector_width
    in_flight = max(min(tuning.partials_in_flight, _PARTIAL_BYTES // (vector_width * variant.fold.total_bytes)), 2)
    load_fresh = fresh_loader(ops.totalled.element, vector_width * ops.per_column)
    declare_batch = registers(ops.totalled, in_flight)

    def deliver(to: Outputs, at: int, cell: int, segment: int, origin: int, end: int, start: int, total: Any) -> None:
        """Hand in the run from `start` of the segment from `origin` to `end`, whose result belongs at ``out[at]``."""
        if end - origin <= RUN:
            ops.finish(to.out, at, total, end - origin, to.epilogue)
        else:
            ops.store(to.partials, (first_slot(segment, origin) + (start - origin) // RUN) * to.cells + cell, total)

    def merge_partials(to: Outputs, at: int, cell: int, segment: int, origin: int, end: int, start: int) -> None:
        """Follow `deliver` for a segment of several runs."""
        batch, slot = declare_batch(), first_slot(segment, origin)
        index, partial_count, spacing, level = (start - origin) // RUN, (end - origin + RUN - 1) // RUN, 1, 0
        while True:
            size, first = min(RUN, partial_count - (index & -RUN)), slot + (index & -RUN) * spacing
            if size > 1:
                # A group of two spans more than `level` slots, so this counter is its own.
                cuda.threadfence()
                if count_up(to.arrivals, ((first + level) * to.cells + cell) // vector_width) != size - 1:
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
            if partial_count <= RUN:
                ops.finish(to.out, at, total, end - origin, to.epilogue)
                return
            ops.store(to.partials, first * to.cells + cell, total)
            index = index // RUN
            partial_count = (partial_count + RUN - 1) // RUN
            spacing = spacing * RUN
            level = level + 1

    return namespace(deliver=GPU.function(deliver), merge_partials=GPU.function(merge_partials))
