"""The two loops over all ids of a scatter: one counts them, and the other adds their rows."""

import functools
from collections.abc import Callable
from typing import Any

from numba import int64

from segred._codegen import rules
from segred._codegen.binding import Function, name_variant
from segred._codegen.lanes import Lanes, Memory, Target, joined, where
from segred._codegen.toolkits import Variant, fold_toolkit
from segred._dtypes import INT64, UINT8, DType, is_half
from segred._engine.records import RUN, Ids, Pointer
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    clamp,
    prefetch,
)

BATCH = 8
_IDS_AHEAD = 128  # skewed ids stall the loop at times, so that their misses no longer overlap by themselves
_BYTES_AHEAD = 2048
IDS_PER_REPORT = 1 << 14
COUNTED, LISTED, FIRST_STOP = range(3)  # the words of `stops`, which then lists a row and an id for each

assert RUN == 1 << 8, "a byte's overflow marks the end of a run"


def _in_batches(start: Lanes, stop: Lanes, body: Callable[..., Any], *carried: Lanes) -> list[Lanes]:
    """Do ``carried = body(first, size, *carried)`` over a range. Reading a batch's ids before its stores is quicker."""
    middle, loop = stop - ((stop - start) & (BATCH - 1)), start.target.loop
    batched = loop(start, middle, BATCH, lambda first, *others: body(first, BATCH, *others), *carried)
    return loop(middle, stop, 1, lambda first, *others: body(first, 1, *others), *batched)


def _keys(ids: Any, id_type: DType, first: Lanes, size: int) -> list[Lanes]:
    return [ids.values.load(first + k, id_type, 1).astype(INT64) for k in range(size)]


@functools.cache
def counter(id_type: DType) -> Function:
    @CPU.bind(int64)
    def count_some(
        target: Target, ids: Any, counts: Memory, stops: Memory, start: Lanes, stop: Lanes, listed: Lanes
    ) -> Lanes:
        """Return how many stops are listed now, inverted if an id was too large."""
        length, faults = target.variable(listed), target.variable(listed.like(0))

        def count_batch(first: Lanes, size: int) -> None:
            prefetch.rule(target, ids.values, first * id_type.itemsize + _BYTES_AHEAD)
            for k, key in enumerate(_keys(ids, id_type, first, size)):
                with target.either(key.bits() < ids.bound.bits(), likely=True) as (in_range, out_of_range):
                    with in_range:
                        count = counts.load(key, UINT8, 1) + 1
                        counts.store(key, count)
                        with target.when(count.equals(0), likely=False):
                            stops.store(length.value * 2 + FIRST_STOP, joined(first + (k + 1), key))
                            length.value += 1
                    with out_of_range:
                        faults.value |= ~key >> 63

        _in_batches(start, stop, count_batch)
        return length.value ^ faults.value

    def count(ids: Ids, counts: Pointer, stops: Pointer) -> bool:
        listed, faulty = 0, False
        for first in range(0, ids.count, IDS_PER_REPORT):
            stop, reported = clamp(first + IDS_PER_REPORT, 0, ids.count), listed
            listed = count_some(ids, counts, stops, first, stop, listed)
            if listed < 0:
                listed, faulty = ~listed, True
            add_and_fetch(stops, LISTED, listed - reported)
            add_and_fetch(stops, COUNTED, stop - first)
        return faulty

    name_variant(count, id_type)
    counter: Function = CPU.function(count)
    return counter


@functools.cache
def row_adder(variant: Variant, id_type: DType, prefetches: bool) -> Function:
    fold, ops, width = variant.fold, fold_toolkit(CPU, variant), variant.lanes
    row_bytes = width * fold.total_bytes
    straddles_lines = CACHE_LINE % row_bytes > 0 and row_bytes % CACHE_LINE > 0
    # Half types convert a vector as quickly as one value.
    reads_at_once = variant.packed and is_half(fold.data) and not (variant.is_indirect or variant.weighting)

    @CPU.bind()
    def add_rows(target: Target, terms: Any, ids: Any, totals: Memory, panel: Lanes, start: Lanes, stop: Lanes) -> None:
        zero = start.like(0)
        lead = where(stop + _IDS_AHEAD <= ids.count, start.like(_IDS_AHEAD), zero)

        def add_batch(first: Lanes, size: int) -> None:
            if variant.packed:
                for line in range(0, size * width * fold.data.itemsize, CACHE_LINE):
                    prefetch.rule(target, terms.data, first * (width * fold.data.itemsize) + (line + _BYTES_AHEAD))
            prefetch.rule(target, ids.values, first * id_type.itemsize + _BYTES_AHEAD)
            for key in _keys(ids, id_type, first + lead, size * prefetches):
                for offset in (*range(0, row_bytes, CACHE_LINE), *[row_bytes - 1] * straddles_lines):
                    prefetch.rule(target, totals, key * row_bytes + offset)
            if reads_at_once:
                rows = terms.data.load(first * width, fold.data, size * width).astype(fold.accumulator).split(size)
            for k, key in enumerate(_keys(ids, id_type, first, size)):
                with target.when(key.bits() < ids.bound.bits(), likely=True):
                    term = rows[k] if reads_at_once else ops.term.rule(target, terms, panel, first + k, zero, zero)
                    total = rules.combine(fold, ops.load.rule(target, totals, key * width), term)
                    ops.store.rule(target, totals, key * width, total)

        _in_batches(start, stop, add_batch)

    adder: Function = add_rows
    return adder
