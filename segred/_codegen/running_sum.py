"""For each term, the sum of its segment's terms so far, with the bits that a fold of just those would have.

That sum is the total of the open run, added to a **carry** for each level of the tree, the lowest first. A level's
carry is the fold of its terms before the open one, within their own run. So a long segment takes these steps:

    0:         each run's total, which is a term of level 1
    1, 2, ...: within each run of that level, put the carry in place of each term; the total goes up a level
    WRITE:     the sums within each run
"""

import functools
from typing import Any, NamedTuple

from numba import int64

from segred._codegen import runs
from segred._codegen.binding import Compiler, Function
from segred._codegen.fold import Variant, fold_arithmetic
from segred._codegen.vec import Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType
from segred._core.records import RUN, Grouping, Pointer, Terms
from segred._core.tracing import ceil_div

WRITE = -1
RUN_BITS = RUN.bit_length() - 1
_MOST_LEVELS = 4  # enough for 2**40 terms


class RunningSums(NamedTuple):
    terms: Terms
    grouping: Grouping
    out: Pointer  # contiguous (outer, count, width)
    reverse: int  # whether the sums run from each segment's end
    carries: Pointer  # (levels + 1, outer, slots, blocks, vector_width), each at the slot of the first run under it
    slots: int
    blocks: int  # vectors in a row. The last may overlap the one before
    tiles: int  # of RUN keys


def plan_running_sums(
    device: Device, variant: Variant, terms: Terms, grouping: Grouping, reverse: bool, out: Array
) -> tuple[RunningSums, list[int]]:
    """Return also the steps that are needed."""
    levels, slots = int(runs.levels_above(terms.count)), runs.slot_count(grouping.segments, terms.count)
    blocks, tiles = ceil_div(terms.width, variant.vector_width), ceil_div(terms.count + grouping.segments, RUN)
    carries = device.empty((levels + 1, terms.outer, slots, blocks, variant.vector_width), variant.fold.accumulator)
    work = RunningSums(terms, grouping, out, reverse, carries, slots, blocks, tiles)
    return work, [*range(levels + 1 if levels else 0), WRITE]


@functools.cache
def tile_summer(compiler: Compiler, variant: Variant, position: DType, permuted: bool, batch: int) -> Function:
    """`batch` terms are loaded before the first of them is used."""
    ops, vector_width = fold_arithmetic(compiler, variant), variant.vector_width
    first_run, first_slot = compiler.function(runs.first_run), compiler.function(runs.first_slot)

    @compiler.bind()
    def visit_run(
        target: Target, work: Any, step: Vec, outer_index: Vec, block: Vec, slot: Vec, origin: Vec, end: Vec, start: Vec
    ) -> None:
        terms, nothing = work.terms, ops.identity.rule(target)
        column = where((block + 1) * vector_width > terms.width, terms.width - vector_width, block * vector_width)
        stop, run = where(start + RUN < end, start + RUN, end), (start - origin) >> RUN_BITS
        run_count = (end - origin + (RUN - 1)) >> RUN_BITS

        def cell(level: Vec, number: Vec) -> Vec:
            row = ((level - 1) * terms.outer + outer_index) * work.slots + slot + number
            return (row * work.blocks + block) * vector_width

        def item_at(i: Vec) -> Vec:
            i = where(work.reverse > 0, origin + (end - 1) - i, i)
            return work.grouping.order.load(i, position, 1).astype(INT64) if permuted else i

        def fold_run(carries: list[Vec] | None) -> Vec:
            """Given carries, write the sums too."""

            def add(first: Vec, total: Vec) -> list[Vec]:
                items = [item_at(where(first + k < stop, first + k, first)) for k in range(batch)]
                values = [ops.term.rule(target, terms, outer_index, item, column, column) for item in items]
                for k, (item, value) in enumerate(zip(items, values, strict=True)):
                    is_there = first + k < stop
                    total = where(is_there.repeat(vector_width), total + value, total) if k else total + value
                    if carries is not None:
                        with target.when(is_there):
                            at = (outer_index * terms.count + item) * terms.width + column
                            work.out.store(at, functools.reduce(Vec.__add__, carries, total).astype(variant.fold.out))
                return [total]

            return target.loop(start, stop, batch, add, nothing)[0]

        def carry_of(level: int) -> Vec:
            spacing = 1 << RUN_BITS * (level - 1)
            at = cell(run.like(level), run & -spacing)
            return target.choose(run_count > spacing, lambda: ops.load.rule(target, work.carries, at), lambda: nothing)

        def scan_level() -> None:
            bits = (step - 1) * RUN_BITS
            left = (run_count - run + ((run.like(1) << bits) - 1)) >> bits

            def replace(i: Vec, total: Vec) -> list[Vec]:
                at = cell(step, run + (i << bits))
                term = ops.load.rule(target, work.carries, at)
                work.carries.store(at, total)
                return [total + term]

            with target.when((run & ((run.like(RUN) << bits) - 1)).equals(0) & ((run_count - 1) >> bits > 0)):
                (total,) = target.loop(run.like(0), where(left < RUN, left, left.like(RUN)), 1, replace, nothing)
                work.carries.store(cell(step + 1, run), total)

        with target.when(step.equals(WRITE) & (run_count <= 1)):
            fold_run([])
        with target.when(run_count > 1):
            with target.when(step.equals(0)):
                work.carries.store(cell(run.like(1), run), fold_run(None))
            with target.when(step > 0):
                scan_level()
            with target.when(step.equals(WRITE)):
                fold_run([carry_of(level + 1) for level in range(_MOST_LEVELS)])

    def sum_tile(step: int, work: RunningSums, tile: int, outer_index: int, block: int) -> None:
        offsets, _, segments = work.grouping
        segment, start = first_run(offsets, segments, tile * RUN)
        stop_segment, stop = first_run(offsets, segments, (tile + 1) * RUN)
        while segment < stop_segment or start < stop:
            origin, end = int64(offsets[segment]), int64(offsets[segment + 1])
            visit_run(work, step, outer_index, block, first_slot(segment, origin), origin, end, start)
            segment, start = (segment, start + RUN) if start + RUN < end else (segment + 1, end)

    summer: Function = compiler.function(sum_tile)
    return summer
