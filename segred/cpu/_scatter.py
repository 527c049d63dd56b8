"""Folds narrow rows with unsorted ids in input order, since sorting them would take longer than the fold.

One thread counts the ids, and lists the rows at which a segment's run is full. Another follows close behind with a
bare scatter loop, which it leaves only at those rows, to move the total to a log. Afterwards the log goes up each
segment's ladder: one running total for each further level of the tree.

A panel has only one such thread. Threads that each pick out their own segments' rows spend more on picking than they
save.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import int64

from segred._codegen.binding import Function, name_variant
from segred._codegen.toolkits import Variant, fold_toolkit, packed_variant, stretch_of
from segred._dtypes import INT64, UINT8, DType, position_type
from segred._engine.records import RUN, UNSCALED, Array, Ending, Fold, Ids, Pointer, Terms
from segred.cpu import _memory, _threads
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    advance,
    clamp,
    keep_subnormals,
    restore_modes,
    share,
)
from segred.cpu._jit import kernel
from segred.cpu._scatter_loops import BATCH, COUNTED, FIRST_STOP, IDS_PER_REPORT, LISTED, counter, row_adder

_ANY_WIDTH_BYTES = 32
_CACHED_BYTES = 1 << 19
_WORK_PER_ROW = 16
_KEY, _FULL_RUNS, _LADDER_FIELDS = range(3)


class _Scratch(NamedTuple):
    counts: Pointer  # of each segment's rows, modulo RUN
    stops: Pointer  # how many ids are counted and how many stops listed, and then each one's row and id
    # The rest are each adding task's own, and serve its panels in turn.
    totals: Pointer = None  # (tasks, segments, width), unless the result has their type
    log: Pointer = None  # (tasks, stops, width)
    ladder_of: Pointer = None  # (tasks, segments): 0, or 1 + the number of its ladder
    owners: Pointer = None  # (tasks, ladder_count, _LADDER_FIELDS)
    ladders: Pointer = None  # (tasks, ladder_count, levels, width)
    ladder_count: int = 0
    levels: int = 1


def is_narrow(row_bytes: int) -> bool:
    return row_bytes <= _ANY_WIDTH_BYTES or row_bytes == CACHE_LINE


def suits(fold: Fold, terms: Terms, ids: Ids) -> bool:
    sort_and_a_quarter = ids.count * (4 + terms.width * fold.data.itemsize // 4)
    if fold.exact and ids.bound * terms.width * fold.total_bytes > sort_and_a_quarter:
        return False
    # A segment of exactly one run passes through its ladder, so it meets the identity twice.
    narrow = is_narrow(terms.width * fold.accumulator.itemsize)
    return narrow and stretch_of(terms) == terms.width and fold.has_exact_identity


def _is_in_place(fold: Fold) -> bool:
    return fold.out == fold.accumulator and not fold.exact


def scatter(fold: Fold, terms: Terms, ids: Ids, ending: Ending, out: Array) -> bool:
    """Fill `out`, and tell whether any id broke its rule."""
    threads = _threads.thread_count(terms.panels * (ids.count + ids.bound) * _WORK_PER_ROW)
    position = position_type(ids.count)
    adders, stops = min(terms.panels, threads), ids.count // RUN
    scratch = _Scratch(np.zeros(ids.bound, UINT8), np.zeros(FIRST_STOP + 2 * stops, INT64))
    row_bytes = terms.width * fold.total_bytes
    if not _is_in_place(fold):
        scratch = scratch._replace(totals=_memory.empty((adders, ids.bound, row_bytes), UINT8))
    if stops:
        ladders, levels = min(ids.bound, stops), 1
        while RUN ** (levels + 1) < ids.count:
            levels += 1
        scratch = scratch._replace(
            log=np.empty((adders, stops, row_bytes), UINT8),
            ladder_of=np.zeros((adders, ids.bound), position),
            owners=np.empty((adders, ladders, _LADDER_FIELDS), INT64),
            ladders=np.empty((adders, ladders, levels, row_bytes), UINT8),
            ladder_count=ladders,
            levels=levels,
        )
    misses_cache = ids.bound * row_bytes > _CACHED_BYTES
    compiled = _scatter_kernel(packed_variant(fold, terms, terms.width), ids.values.dtype, position, misses_cache)
    try:
        return _threads.run(compiled, adders + (threads > 1), threads, terms, ids, ending, out, scratch)
    finally:
        scratch.stops[COUNTED] = ids.count  # after Ctrl-C, no thread may wait for a count that never began


@functools.cache
def _scatter_kernel(variant: Variant, id_type: DType, position: DType, prefetches: bool) -> Function:
    fold, ops, width = variant.fold, fold_toolkit(CPU, variant), variant.lanes
    row_bytes, in_place = width * fold.total_bytes, _is_in_place(fold)
    only_converts = fold.combine in ("add", "multiply") and not fold.exact
    batch_ops = fold_toolkit(CPU, variant._replace(lanes=BATCH))
    out_bytes = fold.out.itemsize
    count, add_rows = counter(id_type), row_adder(variant, id_type, prefetches)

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

    @kernel((variant, prefetches), values=id_type, stops=INT64, ladder_of=position, owners=INT64)
    def scatter_rows(
        task: int, tasks: int, terms: Terms, ids: Ids, ending: Ending, out: Pointer, scratch: _Scratch
    ) -> int:
        # Tasks start in order, so the count is under way before any other waits for it.
        faulty = count(ids, scratch.counts, scratch.stops) if task == 0 else False
        if task == 0 and tasks > 1:
            return faulty
        modes, adder, adders = keep_subnormals(), clamp(task - 1, 0, task), clamp(tasks - 1, 1, tasks)
        bound, stops, log = ids.bound, scratch.stops, advance(scratch.log, adder * (ids.count // RUN) * row_bytes)
        ladder_of, owners = (
            advance(scratch.ladder_of, adder * bound),
            advance(scratch.owners, adder * scratch.ladder_count * _LADDER_FIELDS),
        )
        ladders = advance(scratch.ladders, adder * scratch.ladder_count * scratch.levels * row_bytes)
        for panel in range(share(terms.panels, adder, adders), share(terms.panels, adder + 1, adders)):
            totals = (
                advance(out, panel * bound * row_bytes)
                if in_place
                else advance(scratch.totals, adder * bound * row_bytes)
            )
            for segment in range(bound):
                ops.store(totals, segment * width, ops.identity())

            start = counted = listed = passed = used = 0
            while start < ids.count:
                if start == counted:
                    counted = clamp(add_and_fetch(stops, COUNTED, 0), 0, ids.count)
                    listed = add_and_fetch(stops, LISTED, 0)
                full = stops[FIRST_STOP + 2 * passed] if passed < listed else -1
                stop = clamp(full if 0 <= full <= counted else counted, start, start + IDS_PER_REPORT)
                add_rows(terms, ids, totals, panel, start, stop)
                start = stop
                if stop == full:
                    at = stops[FIRST_STOP + 2 * passed + 1] * width
                    ops.store(log, passed * width, ops.load(totals, at))
                    ops.store(totals, at, ops.identity())
                    passed += 1

            for entry in range(passed):
                key = stops[FIRST_STOP + 2 * entry + 1]
                if not ladder_of[key]:
                    owners[used * _LADDER_FIELDS + _KEY], owners[used * _LADDER_FIELDS + _FULL_RUNS] = key, 0
                    ladder_of[key] = used = used + 1
                ladder = ladder_of[key] - 1
                full_runs = ladder * _LADDER_FIELDS + _FULL_RUNS
                push(ladders, ladder * scratch.levels * width, owners[full_runs], ops.load(log, entry * width))
                owners[full_runs] += 1

            for ladder in range(used):
                key, rung = owners[ladder * _LADDER_FIELDS + _KEY], ladder * scratch.levels * width
                length = owners[ladder * _LADDER_FIELDS + _FULL_RUNS] * RUN + scratch.counts[key]
                total, level, pending = ops.load(totals, key * width), (length + RUN - 1) // RUN, length % RUN > 0
                while True:
                    if pending:
                        push(ladders, rung, level - 1, total)
                    total = ops.load(ladders, rung)
                    if level <= RUN:
                        break
                    rung, level, pending = rung + width, (level + RUN - 1) // RUN, True
                ops.store(totals, key * width, total)
            finished, result = 0, advance(out, panel * bound * width * out_bytes)
            if only_converts and ending.scaling == UNSCALED:
                finished = bound if in_place else bound & -BATCH
                for at in range(0, 0 if in_place else finished * width, BATCH):
                    batch_ops.finish(result, at, batch_ops.load(totals, at), 1, ending)
            for segment in range(finished, bound):
                length = int64(scratch.counts[segment])
                if used and ladder_of[segment]:
                    length += owners[(ladder_of[segment] - 1) * _LADDER_FIELDS + _FULL_RUNS] * RUN
                ops.finish(result, segment * width, ops.load(totals, segment * width), length, ending)
            for ladder in range(used):
                ladder_of[owners[ladder * _LADDER_FIELDS + _KEY]] = 0
        restore_modes(modes)
        return faulty

    return scatter_rows
