"""Folds narrow rows with unsorted ids in input order, since sorting them would take longer than the fold.

Each segment has a running total and a one-byte count. When the count wraps, the total is a finished run, and it
moves to the segment's ladder: one running total for each further level of the tree.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64, uint8, uint64

from segred._codegen.binding import Function, name_variant
from segred._codegen.toolkits import Variant, fold_toolkit, stretch_of, variant_for
from segred._dtypes import INT64, UINT8, DType, position_type
from segred._engine import RUN, Array, Ending, Fold, Ids, Pointer, Terms
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, add_and_fetch, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_WIDEST_BYTES = 32
_CACHED_BYTES = 1 << 19  # totals that stay in a core's own cache
_IDS_AHEAD = 32
_WORK_PER_ROW = 16


class _State(NamedTuple):
    totals: Pointer  # (panels, segments, width)
    counts: Pointer  # (panels, segments): terms in the unfinished run
    ladder_of: Pointer  # (panels, segments): 1 + the number of the segment's ladder, or 0
    ladders: Pointer  # (ladders, levels, width)
    finished_runs: Pointer  # (ladders,), and last the number of ladders in use
    ladder_count: int
    levels: int


def suits(fold: Fold, terms: Terms) -> bool:
    # A segment of exactly one run passes through its ladder, and multiplying by 1 + 0j can change a value.
    exact_identity = fold.combine != "multiply" or fold.accumulator.kind != "c"
    return (
        terms.width * fold.accumulator.itemsize <= _WIDEST_BYTES and stretch_of(terms) == terms.width and exact_identity
    )


def scatter(fold: Fold, terms: Terms, ids: Ids, ending: Ending, out: Array) -> bool:
    """Fill `out`, and tell whether any id broke its rule."""
    cells, row_bytes = terms.panels * ids.bound, terms.width * fold.accumulator.itemsize
    ladders, levels = min(cells, terms.panels * (terms.count // RUN)), max(1, (terms.count.bit_length() - 1) // 8)
    state = _State(
        out if fold.out == fold.accumulator else np.empty(out.size, fold.accumulator),
        np.zeros(cells, UINT8),
        np.zeros(cells, position_type(ladders)),
        np.empty(ladders * levels * terms.width, fold.accumulator),
        np.zeros(ladders + 1, INT64),
        ladders,
        levels,
    )
    cached = ids.bound * (row_bytes + 1) <= _CACHED_BYTES
    compiled = _scatter_kernel(variant_for(fold, terms, terms.width), ids.values.dtype, state.ladder_of.dtype, cached)
    threads = _threads.thread_count(terms.panels * (terms.count + ids.bound) * (row_bytes + _WORK_PER_ROW))
    return _threads.run(compiled, min(terms.panels, 4 * threads), threads, terms, ids, ending, out, state)


@functools.cache
def _scatter_kernel(variant: Variant, id_type: DType, ladder_type: DType, cached: bool) -> Function:
    ops, width = fold_toolkit(CPU, variant), variant.lanes
    row_bytes = width * variant.fold.accumulator.itemsize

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

    @kernel((variant, cached), values=id_type, ladder_of=ladder_type, finished_runs=INT64)
    def scatter(task: int, tasks: int, terms: Terms, ids: Ids, ending: Ending, out: Pointer, state: _State) -> int:
        modes = keep_subnormals()
        totals, counts, ladder_of, ladders, finished_runs, ladder_count, levels = state
        values, bound, faulty = ids.values, ids.bound, False
        for panel in range(share(terms.panels, task, tasks), share(terms.panels, task + 1, tasks)):
            first = panel * bound
            for cell in range(first, first + bound):
                ops.store(totals, cell * width, ops.identity())

            for i in range(ids.count):
                if not cached and i + _IDS_AHEAD < ids.count:
                    cell = first + values[i + _IDS_AHEAD]
                    prefetch(totals, cell * row_bytes)
                    prefetch(counts, cell)
                key = int64(values[i])
                if uint64(key) >= uint64(bound):
                    faulty |= key >= 0
                    continue
                cell = first + key
                total = ops.combine(ops.load(totals, cell * width), ops.term(terms, panel, i, 0, 0))
                count = uint8(counts[cell] + 1)
                counts[cell] = count
                if count == 0:
                    if not ladder_of[cell]:
                        ladder_of[cell] = add_and_fetch(finished_runs, ladder_count, 1)
                    ladder = ladder_of[cell] - 1
                    push(ladders, ladder * levels * width, finished_runs[ladder], total)
                    finished_runs[ladder] += 1
                    total = ops.identity()
                ops.store(totals, cell * width, total)

            for cell in range(first, first + bound):
                total, length = ops.load(totals, cell * width), int64(counts[cell])
                if ladder_of[cell]:
                    ladder = ladder_of[cell] - 1
                    rung, level = ladder * levels * width, finished_runs[ladder]
                    pending = length > 0
                    length += level * RUN
                    level += pending
                    while True:
                        if pending:
                            push(ladders, rung, level - 1, total)
                        total = ops.load(ladders, rung)
                        if level <= RUN:
                            break
                        rung, level, pending = rung + width, (level + RUN - 1) // RUN, True
                ops.finish(out, cell * width, total, length, ending)
        restore_modes(modes)
        return faulty

    return scatter
