"""Passes over narrow rows in input order, for work that needs more of a segment than its total: each has a state.

A sum keeps the fold order by its **carries**, one for each level of the tree above the open run. They lie apart from
the states, and only segments of several runs touch them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from segred._codegen.vec import Memory, Vec, where
from segred._core.dtypes import INT64, DType
from segred._core.records import RUN
from segred.cpu._intrinsics import CACHE_LINE, in_batches, prefetch

CACHED_BYTES = 1 << 19  # of states
LEVELS = 3
MOST_ROWS = RUN ** (LEVELS + 1) - 1
_IDS_AHEAD, _BYTES_AHEAD = 64, 2048


class Rows(NamedTuple):
    memory: Memory
    size: Vec  # in bytes, from one to the next
    read: Any = None
    row_bytes: int = 1  # that `read` takes


def over_rows(
    ids: Any,
    id_type: DType,
    reverse: Vec,
    rows: Rows | None,
    states: Rows | None,
    step: Callable[[Vec, Vec, Any], None],
    span: tuple[Vec, Vec] | None = None,
) -> Vec:
    """Do ``step(row, segment, rows.read(row))`` for each id in range. Return 1 if any id was too large.

    Given the states, ask for each well before its turn. Given a span, take only those rows.
    """
    target, zero = reverse.target, reverse.like(0)
    first_row, stride = where(reverse > 0, ids.count - 1, zero), where(reverse > 0, zero - 1, zero + 1)
    faults = target.variable(zero)

    def key_of(row: Vec) -> Vec:
        return ids.values.load(row, id_type, 1).astype(INT64)

    def take_batch(first: Vec, size: int) -> None:
        numbers = [first_row + (first + k) * stride for k in range(size)]
        prefetch.rule(target, ids.values, numbers[0] * id_type.itemsize + stride * _BYTES_AHEAD)
        if rows is not None:
            for row in numbers[:: max(CACHE_LINE // rows.row_bytes, 1)]:
                prefetch.rule(target, rows.memory, row * rows.size + stride * _BYTES_AHEAD)
        if states is not None:
            lead = where(first + (size + _IDS_AHEAD) <= ids.count, stride * _IDS_AHEAD, zero)
            for row in numbers:
                prefetch.rule(target, states.memory, key_of(row + lead) * states.size)
        for row, key, value in [(row, key_of(row), rows and rows.read(row)) for row in numbers]:
            with target.either(key.bits() < ids.bound.bits(), likely=True) as (in_range, out_of_range):
                with in_range:
                    step(row, key, value)
                with out_of_range:
                    faults.value |= ~key

    start, stop = span or (zero, ids.count)
    in_batches(start, stop, take_batch)
    return faults.value >> 63 & 1


class Carries(NamedTuple):
    """Those of one segment."""

    memory: Memory
    segment: Vec
    nothing: Vec  # a total of no terms
    combine: Callable[[Vec, Vec], Vec] = Vec.__add__

    def _at(self, level: Vec | int) -> Vec:
        return (self.segment * LEVELS + level) * len(self.nothing)

    def _load(self, level: Vec | int) -> Vec:
        return self.memory.load(self._at(level), self.nothing.dtype, len(self.nothing))

    def close_if_full(self, terms: Vec, total: Vec, place: Memory) -> None:
        """Store the total of a segment's open run in its place, or after the run's last term carry it up."""
        target, zero = total.target, terms.like(0)
        place.store(zero, total)
        with target.when((terms & (RUN - 1)).equals(0), likely=False):
            place.store(zero, self.nothing)
            with target.when(terms.equals(RUN)), target.counting(zero, terms.like(LEVELS)) as each:
                self.memory.store(self._at(each), self.nothing)
            level, term, left = (target.variable(each) for each in (zero, total, terms))
            with target.as_long_as(lambda: (left.value & (RUN - 1)).equals(0)):
                term.value, left.value = self.combine(self._load(level.value), term.value), left.value / RUN
                is_full = (left.value & (RUN - 1)).equals(0).repeat(len(total))
                self.memory.store(self._at(level.value), where(is_full, self.nothing, term.value))
                level.value += 1

    def sum_with(self, terms: Vec, total: Vec) -> Vec:
        """Return the sum so far, from the total of the open run and the count of terms at the last `close_if_full`."""

        def with_carries() -> Vec:
            return functools.reduce(lambda later, level: self.combine(self._load(level), later), range(LEVELS), total)

        return total.target.choose(terms >= RUN, with_carries, lambda: total)
