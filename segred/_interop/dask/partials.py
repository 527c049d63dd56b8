"""What stands for the terms of some consecutive chunks, in each kind of arithmetic.

A partial is a list of tables. Those of neighbours are joined table by table, in order, and then shrunk.
"""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from segred._codegen.limbs import words_of
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, is_integral, native
from segred._core.layout import contiguous
from segred._core.records import RUN, Fold, Grouping, terms_of
from segred._interop.dask.tables import Groups, Table, folded, groups_of, joined, totals
from segred._ops.reduce.folds import COUNTING
from segred._runtime.dispatch import on_device
from segred._runtime.signatures import Static
from segred.cpu import _limbs, _open_runs

Partial: TypeAlias = list[Table]


_limb_sums, _rounded_limbs, _closed = on_device(_limbs.sums), on_device(_limbs.rounded), on_device(_open_runs.closed)


def _terms(fold: Fold, values: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any]:
    return values if weights is None else _weighted(values, weights, fold.accumulator)


@on_device
def _weighted(device: Device, values: Array, weights: Array, dtype: DType) -> Array:
    return device.gather.rows(device, terms_of(values, None, values.shape[1], contiguous(device, weights)), dtype)


class AnyOrder(NamedTuple):
    """One row for each segment, where the order of combining changes nothing or may be any."""

    fold: Fold

    def start(
        self, values: NDArray[Any], weights: NDArray[Any] | None, groups: Groups, earlier: NDArray[Any]
    ) -> Partial:
        return [Table(groups.segments, folded(self.fold, values, groups.offsets, groups.order, weights))]

    def shrink(self, partial: Partial) -> Partial:
        return [totals(self.fold, partial[0])]

    def finish(self, partial: Partial) -> Table:
        return partial[0]


class InOrder(NamedTuple):
    """A table for each level of the fold's tree, in which every whole run has given way to its result one level up."""

    fold: Fold
    levels: int

    def start(
        self, values: NDArray[Any], weights: NDArray[Any] | None, groups: Groups, earlier: NDArray[Any]
    ) -> Partial:
        """`earlier` says how many rows each of the segments has in the chunks before."""
        counts, starts = groups.counts, groups.offsets[:-1]
        ranks = np.arange(len(groups.rows)) + np.repeat(earlier - starts, counts)
        rest, results = self._merge_runs(
            np.repeat(groups.segments, counts), ranks, _terms(self.fold, values, weights), groups.rows
        )
        return [rest, *self._shrunk([results, *[results.take(np.arange(0))] * (self.levels - 2)])]

    def shrink(self, partial: Partial) -> Partial:
        return self._shrunk(partial, are_in_order=True)

    def _shrunk(self, tables: Partial, are_in_order: bool = False) -> Partial:
        shrunk, results = [], None
        for table in tables:
            if results is not None or not are_in_order:
                table = table if results is None else joined([table, results])
                table = table.take(np.argsort(table.ranks))
            rows = groups_of(table.segments).rows
            rest, results = self._merge_runs(table.segments[rows], table.ranks[rows], table.values, rows)
            shrunk.append(rest)
        return shrunk

    def _merge_runs(
        self, segments: NDArray[Any], ranks: NDArray[Any], values: NDArray[Any], rows: NDArray[Any]
    ) -> tuple[Table, Table]:
        """Return the terms outside whole runs, and those runs' results. The rows are sorted by segment and rank."""
        firsts = np.flatnonzero(ranks[: max(0, len(rows) - RUN + 1)] & (RUN - 1) == 0)
        lasts = firsts + RUN - 1
        firsts = firsts[(segments[lasts] == segments[firsts]) & (ranks[lasts] == ranks[firsts] + RUN - 1)]
        in_runs, is_left = (firsts[:, None] + np.arange(RUN)).ravel(), np.ones(len(rows), bool)
        is_left[in_runs] = False
        results = folded(self.fold, values, np.arange(len(firsts) + 1, dtype=rows.dtype) * RUN, rows[in_runs])
        rest = Table(segments[is_left], values.take(rows[is_left], 1), ranks[is_left])
        return rest, Table(segments[firsts], results, ranks[firsts] // RUN)

    def finish(self, partial: Partial) -> Table:
        """What is left at each level is a segment's last run there. A root needs no more folding."""
        carried, roots = totals(self.fold, partial[0]), []
        for level, table in enumerate(partial[1:], 1):
            table = joined([table._replace(ranks=None), carried])
            above = np.concatenate([each.segments for each in partial[level + 1 :]] + [table.segments[:0]])
            groups = groups_of(table.segments)
            is_root = (groups.counts == 1) & ~np.isin(groups.segments, above)
            roots.append(table.take(groups.rows[groups.offsets[:-1][is_root]]))
            carried = totals(self.fold, table.take(groups.rows[np.repeat(~is_root, groups.counts)]))
        return _ascending(joined([*roots, carried]))


class Carried(NamedTuple):
    """The open runs of all segments, which pass from chunk to chunk as one table. Its ranks are the counts."""

    fold: Fold
    levels: int
    segments: int

    def start(
        self, values: NDArray[Any], weights: NDArray[Any] | None, groups: Groups, earlier: Partial | None
    ) -> Partial:
        if earlier is None:
            open_runs = np.zeros((values.shape[0], self.segments, self.levels, values.shape[2]), self.fold.accumulator)
            earlier = [Table(np.arange(self.segments), open_runs, np.zeros(self.segments, INT64))]
        (table,), lists = earlier, (each.astype(INT64) for each in groups)
        counts = table.ranks.copy()
        counts[groups.segments] += groups.counts
        if len(groups.segments):
            fold = Static(self.fold._replace(data=native(values.dtype)))
            table = table._replace(values=_advanced(fold, values, weights, *lists, table.values, table.ranks))
        return [table._replace(ranks=counts)]

    def finish(self, partial: Partial) -> Table:
        (table,) = partial
        return Table(table.segments, _closed(Static(self.fold), table.values, table.ranks)).take(
            np.flatnonzero(table.ranks)
        )


@on_device
def _advanced(
    device: Device,
    fold: Fold,
    values: Array,
    weights: Array | None,
    segments: Array,
    offsets: Array,
    order: Array,
    *state: Array,
) -> Array:
    terms = terms_of(values, None, values.shape[1], weights and contiguous(device, weights))
    return _open_runs.advanced(device, fold, terms, Grouping(offsets, order, segments.size), segments, *state)


class Exactly(NamedTuple):
    """The terms themselves, and limbs for each segment whose terms would take more room."""

    fold: Fold

    def start(
        self, values: NDArray[Any], weights: NDArray[Any] | None, groups: Groups, earlier: NDArray[Any]
    ) -> Partial:
        shape = values.shape[0], 0, values.shape[2] * words_of(self.fold.accumulator)
        return self._deposited(
            _terms(self.fold, values, weights), groups, Table(groups.segments[:0], np.empty(shape, INT64))
        )

    def shrink(self, partial: Partial) -> Partial:
        terms, limbs = partial
        return self._deposited(terms.values, groups_of(terms.segments), limbs)

    def _deposited(self, values: NDArray[Any], groups: Groups, limbs: Table) -> Partial:
        counts = groups.counts
        is_long = counts * values.itemsize > 8 * words_of(self.fold.accumulator)
        is_long |= np.isin(groups.segments, limbs.segments)
        moves = np.repeat(is_long, counts)
        offsets = np.concatenate([[0], counts[is_long].cumsum()])
        new = _limb_sums(Static(self.fold), values, offsets, groups.rows[moves].astype(INT64))
        rest = Table(np.repeat(groups.segments[~is_long], counts[~is_long]), values.take(groups.rows[~moves], 1))
        return [rest, totals(COUNTING, joined([limbs, Table(groups.segments[is_long], new)]))]

    def finish(self, partial: Partial) -> Table:
        terms, limbs = partial
        return _ascending(
            joined([totals(self.fold, terms), limbs._replace(values=_rounded_limbs(Static(self.fold), limbs.values))])
        )


def _ascending(table: Table) -> Table:
    return table.take(np.argsort(table.segments, kind="stable"))


Arithmetic: TypeAlias = AnyOrder | InOrder | Carried | Exactly


def needs_order(fold: Fold) -> bool:
    return fold.combine in ("add", "multiply") and not (fold.exact or is_integral(fold.accumulator))


def levels_for(count: int) -> int:
    return next(levels for levels in itertools.count(2) if RUN**levels > count)


def arithmetic_of(fold: Fold, is_ordered: bool, count: int, carried_segments: int) -> Arithmetic:
    """Choose for a fold of `count` terms in all."""
    if fold.exact:
        return Exactly(fold)
    if not (is_ordered and needs_order(fold)):
        return AnyOrder(fold)
    return Carried(fold, levels_for(count), carried_segments) if carried_segments else InOrder(fold, levels_for(count))
