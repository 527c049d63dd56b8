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
from segred.cpu._intrinsics import in_batches, prefetch

LEVELS = 3
MOST_ROWS = RUN ** (LEVELS + 1) - 1
_IDS_AHEAD, _BYTES_AHEAD = 64, 1024


def over_rows(
    ids: Any, id_type: DType, reverse: Vec, ask_for: Callable[[Vec, Vec], None], step: Callable[[Vec, Vec], None]
) -> Vec:
    """Do ``step(row, segment)`` for each id in range, and earlier `ask_for`. Return 1 if any id was too large."""
    target, zero = reverse.target, reverse.like(0)
    first_row, stride = where(reverse > 0, ids.count - 1, zero), where(reverse > 0, zero - 1, zero + 1)
    faults = target.variable(zero)

    def key_of(row: Vec) -> Vec:
        return ids.values.load(row, id_type, 1).astype(INT64)

    def take_batch(first: Vec, size: int) -> None:
        rows = [first_row + (first + k) * stride for k in range(size)]
        lead = where(first + (size + _IDS_AHEAD) <= ids.count, stride * _IDS_AHEAD, zero)
        prefetch.rule(target, ids.values, rows[0] * id_type.itemsize + stride * _BYTES_AHEAD)
        for row in rows:
            ask_for(row + lead, key_of(row + lead))
        for row in rows:
            key = key_of(row)
            with target.either(key.bits() < ids.bound.bits(), likely=True) as (in_range, out_of_range):
                with in_range:
                    step(row, key)
                with out_of_range:
                    faults.value |= ~key

    in_batches(zero, ids.count, take_batch)
    return faults.value >> 63 & 1


class Carries(NamedTuple):
    """Those of one segment."""

    memory: Memory
    segment: Vec
    nothing: Vec  # a total of no terms

    def _at(self, level: Vec | int) -> Vec:
        return (self.segment * LEVELS + level) * len(self.nothing)

    def _load(self, level: Vec | int) -> Vec:
        return self.memory.load(self._at(level), self.nothing.dtype, len(self.nothing))

    def before_term(self, earlier: Vec, total: Vec) -> Vec:
        """Return the total that a term after `earlier` others adds to. If it begins a run, the last one goes up."""
        target = total.target

        def carried() -> Vec:
            with target.when(earlier.equals(RUN)), target.counting(earlier.like(0), earlier.like(LEVELS)) as each:
                self.memory.store(self._at(each), self.nothing)
            level, term, terms = (target.variable(each) for each in (earlier.like(0), total, earlier))
            with target.as_long_as(lambda: (terms.value & (RUN - 1)).equals(0)):
                term.value, terms.value = self._load(level.value) + term.value, terms.value / RUN
                is_full = (terms.value & (RUN - 1)).equals(0).repeat(len(total))
                self.memory.store(self._at(level.value), where(is_full, self.nothing, term.value))
                level.value += 1
            return self.nothing

        # One test, since two would each be hard to predict. The first term is no multiple of RUN after this.
        begins_run = (where(earlier > 0, earlier, earlier.like(1)) & (RUN - 1)).equals(0)
        return target.choose(begins_run, carried, lambda: total, likely=False)

    def sum_with(self, terms: Vec, total: Vec) -> Vec:
        """Return the sum of a segment's terms so far, given the total of its open run."""
        return total.target.choose(
            terms > RUN, lambda: functools.reduce(Vec.__add__, map(self._load, range(LEVELS)), total), lambda: total
        )
