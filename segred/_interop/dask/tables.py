"""Rows that belong to segments, as they travel between tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import LARGEST_INT, component, native
from segred._core.layout import contiguous, flat_integers
from segred._core.records import Epilogue, Fold, Grouping, Ids, terms_of
from segred._ops.reduce.folds import fold_terms
from segred._runtime.arguments import fill_bits
from segred._runtime.dispatch import on_device
from segred._runtime.signatures import Static


class Table(NamedTuple):
    segments: NDArray[Any]  # of each row
    values: NDArray[Any]  # (outer, rows, width)
    ranks: Any = None  # of each row among its segment's terms, where their order counts

    def take(self, rows: NDArray[Any]) -> Table:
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

    segments: NDArray[Any]  # ascending
    offsets: NDArray[Any]
    order: NDArray[Any]

    @property
    def counts(self) -> NDArray[Any]:
        return np.diff(self.offsets).astype(np.int64)

    @property
    def rows(self) -> NDArray[Any]:
        """The rows that were not dropped, segment by segment."""
        return self.order[: self.offsets[-1]]


def groups_of(ids: NDArray[Any], bound: int = LARGEST_INT) -> Groups:
    return Groups(*_grouped(ids, bound))


@on_device
def _grouped(device: Device, ids: Array, bound: int) -> tuple[Array, ...]:
    present, ranks = device.group.unique(
        device, Ids(flat_integers(device, ids), ids.size, bound, may_drop=True, ascending=False)
    )
    return present, *device.group.by_id(device, ranks)[:2]


def folded(
    fold: Fold, values: NDArray[Any], offsets: NDArray[Any], order: NDArray[Any], weights: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Fold the (outer, rows, width) values of each segment of a grouping."""
    if len(offsets) == 1:
        return np.empty((values.shape[0], 0, values.shape[2]), fold.out)
    return _folded(values, weights, offsets, order, Static(fold._replace(data=native(values.dtype))))


@on_device
def _folded(device: Device, values: Array, weights: Array | None, offsets: Array, order: Array, fold: Fold) -> Array:
    terms = terms_of(values, None, values.shape[1], weights and contiguous(device, weights))
    grouping = Grouping(contiguous(device, offsets), contiguous(device, order, offsets.dtype), offsets.size - 1)
    # A segment whose terms are all skipped stays missing.
    fill = fill_bits(math.nan, component(fold.out), "fill_value") if fold.missing else 0
    return fold_terms(device, fold, terms, grouping, Epilogue(fill=fill))


def totals(fold: Fold, table: Table) -> Table:
    """Fold each segment's rows into one."""
    groups = groups_of(table.segments)
    return Table(groups.segments, folded(fold, table.values, groups.offsets, groups.order))
