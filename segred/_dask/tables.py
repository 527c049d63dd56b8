"""Rows that belong to segments, as they travel between tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segred._dtypes import LARGEST_INT, native
from segred._engine.records import Array, Ending, Fold, Grouping, Ids, Terms, terms_of
from segred.cpu._backend import CpuBackend


class Table(NamedTuple):
    segments: Array  # of each row
    values: Array  # (panels, rows, width)
    ranks: Array = None  # of each row among its segment's terms, where their order counts

    @property
    def terms(self) -> Terms:
        return terms_of(self.values, None, len(self.segments))

    def take(self, rows: Array) -> Table:
        return Table(self.segments[rows], self.values.take(rows, 1), None if self.ranks is None else self.ranks[rows])


def joined(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    segments, values, ranks = zip(*tables, strict=True)
    return Table(
        np.concatenate(segments), np.concatenate(values, 1), None if ranks[0] is None else np.concatenate(ranks)
    )


class Groups(NamedTuple):
    """The rows of each segment that is present."""

    segments: Array  # ascending
    grouping: Grouping

    @property
    def counts(self) -> Array:
        return np.diff(self.grouping.offsets).astype(np.int64)

    @property
    def rows(self) -> Array:
        """The rows that were not dropped, segment by segment."""
        return self.grouping.order[: self.grouping.offsets[-1]]


def groups_of(ids: Array, bound: int = LARGEST_INT) -> Groups:
    backend = CpuBackend()
    present, numbers, _ = backend.unique(Ids(backend.integers(ids), len(ids), bound, may_drop=True, ascending=False))
    return Groups(present, backend.group(numbers))


def folded(fold: Fold, terms: Terms, grouping: Grouping) -> Array:
    if not grouping.segments:
        return np.empty((terms.panels, 0, terms.width), fold.out)
    return CpuBackend().fold(fold._replace(data=native(terms.data.dtype)), terms, grouping, Ending())


def totals(fold: Fold, table: Table) -> Table:
    """Fold each segment's rows into one."""
    groups = groups_of(table.segments)
    return Table(groups.segments, folded(fold, table.terms, groups.grouping))
