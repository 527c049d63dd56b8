"""Folds narrow rows with unsorted ids in input order, since sorting them would take longer than the fold.

Each segment has a record of its running total and its count, side by side in one cache line. When the count shows
that a run is full, the total moves to the segment's ladder: one running total for each further level of the tree.

A panel takes one thread. Threads that each pick out their own segments' rows spend more on picking than they save.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from segred._codegen.binding import Function, name_variant
from segred._codegen.toolkits import Variant, fold_toolkit, stretch_of, variant_for
from segred._dtypes import UINT8, DType, position_type
from segred._engine import RUN, Array, Ending, Fold, Ids, Pointer, Terms
from segred.cpu import _memory, _threads
from segred.cpu._intrinsics import CACHE_LINE, CPU, advance, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_WIDEST_BYTES = 32
_IDS_AHEAD = 32
_WORK_PER_ROW = 16


class _Scratch(NamedTuple):
    """Each task's records and ladders, which serve its panels in turn."""

    totals: Pointer  # (tasks, records)
    counts: Pointer  # the same records
    ladder_of: Pointer  # (tasks, records), for segments that have filled a run
    ladders: Pointer  # (tasks, ladder_count, levels, width)
    records: int
    ladder_count: int
    levels: int


def suits(fold: Fold, terms: Terms) -> bool:
    # A segment of exactly one run passes through its ladder, so it meets the identity twice.
    narrow = terms.width * fold.accumulator.itemsize <= _WIDEST_BYTES
    return narrow and stretch_of(terms) == terms.width and fold.has_exact_identity


def _record_bytes(fold: Fold, width: int, position: DType) -> int:
    unit = max(fold.accumulator.itemsize, position.itemsize)
    return -(-(width * fold.accumulator.itemsize + position.itemsize) // unit) * unit


def scatter(fold: Fold, terms: Terms, ids: Ids, ending: Ending, out: Array) -> bool:
    """Fill `out`, and tell whether any id broke its rule."""
    position = position_type(ids.count)
    record_bytes = _record_bytes(fold, terms.width, position)
    tasks = min(terms.panels, _threads.thread_count(terms.panels * (ids.count + ids.bound) * _WORK_PER_ROW))
    records, ladder_count, levels = ids.bound + CACHE_LINE // 4, min(ids.bound, ids.count // RUN), 1
    while RUN ** (levels + 1) < ids.count:
        levels += 1
    table = _memory.empty((tasks * records * record_bytes,), UINT8)
    ladder_of = np.empty(tasks * records, position) if ladder_count else None
    ladders = np.empty(tasks * ladder_count * levels * terms.width, fold.accumulator) if ladder_count else None
    scratch = _Scratch(table, table, ladder_of, ladders, records, ladder_count, levels)
    compiled = _scatter_kernel(variant_for(fold, terms, terms.width), ids.values.dtype, position)
    return _threads.run(compiled, tasks, tasks, terms, ids, ending, out, scratch)


@functools.cache
def _scatter_kernel(variant: Variant, id_type: DType, position: DType) -> Function:
    ops, width = fold_toolkit(CPU, variant), variant.lanes
    row_bytes, record_bytes = width * variant.fold.accumulator.itemsize, _record_bytes(variant.fold, width, position)
    total_step, count_step = record_bytes // variant.fold.accumulator.itemsize, record_bytes // position.itemsize

    def push(ladders: Pointer, rung: int, index: int, value: Pointer) -> None:
        """Add term number `index` of a level. If that begins a new run, the old one climbs."""
        while True:
            total = ops.load(ladders, rung)
            ops.store(ladders, rung, ops.combine(total if index % RUN else ops.identity(), value))
            if index % RUN or not index:
                break
            rung, index, value = rung + width, index // RUN - 1, total

    name_variant(push, variant)
    push = CPU.function(push)

    @kernel(variant, values=id_type, counts=position, ladder_of=position)
    def scatter_rows(
        task: int, tasks: int, terms: Terms, ids: Ids, ending: Ending, out: Pointer, mine: _Scratch
    ) -> int:
        modes = keep_subnormals()
        first, values, bound, faulty = task * mine.records, ids.values, ids.bound, False
        # A record ends with its count.
        totals, counts = advance(mine.totals, first * record_bytes), advance(mine.counts, (first + 1) * count_step - 1)
        ladder_of = advance(mine.ladder_of, first)
        ladders = advance(mine.ladders, task * mine.ladder_count * mine.levels * row_bytes)
        for panel in range(share(terms.panels, task, tasks), share(terms.panels, task + 1, tasks)):
            for segment in range(bound):
                ops.store(totals, segment * total_step, ops.identity())
                counts[segment * count_step] = 0

            i, free_ladder, last_ahead = 0, 0, ids.count - _IDS_AHEAD
            while i < ids.count:
                # Rare events leave this loop, so that all it needs stays in registers.
                key = count = 0
                while i < ids.count:
                    if i < last_ahead:
                        prefetch(totals, values[i + _IDS_AHEAD] * record_bytes)
                    key, i = int64(values[i]), i + 1
                    if uint64(key) < uint64(bound):
                        total = ops.combine(ops.load(totals, key * total_step), ops.term(terms, panel, i - 1, 0, 0))
                        ops.store(totals, key * total_step, total)
                        count = counts[key * count_step] + 1
                        counts[key * count_step] = count
                        if count % RUN == 0:
                            break
                    elif key >= 0:
                        break
                if key >= bound:
                    faulty = True
                elif key >= 0 and count % RUN == 0:
                    if count == RUN:
                        ladder_of[key], free_ladder = free_ladder, free_ladder + 1
                    rung = ladder_of[key] * mine.levels * width
                    push(ladders, rung, count // RUN - 1, ops.load(totals, key * total_step))
                    ops.store(totals, key * total_step, ops.identity())

            for segment in range(bound):
                total, length = ops.load(totals, segment * total_step), int64(counts[segment * count_step])
                if length >= RUN:
                    rung = ladder_of[segment] * mine.levels * width
                    level, pending = (length + RUN - 1) // RUN, length % RUN > 0
                    while True:
                        if pending:
                            push(ladders, rung, level - 1, total)
                        total = ops.load(ladders, rung)
                        if level <= RUN:
                            break
                        rung, level, pending = rung + width, (level + RUN - 1) // RUN, True
                ops.finish(out, (panel * bound + segment) * width, total, length, ending)
        restore_modes(modes)
        return faulty

    return scatter_rows
