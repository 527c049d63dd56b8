"""What the graph's tasks do. They change none of their inputs, so any of them can be run again."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from segred._dask.partials import Arithmetic, Partial, arithmetic_of
from segred._dask.tables import Groups, Table, groups_of, joined, totals
from segred._dtypes import INT64, DType, native, unsigned
from segred._engine.records import UNSCALED, Array, Shape
from segred._operands.arguments import as_ids
from segred._operands.arrays import as_array
from segred._primitives import folds
from segred._primitives.calls import Spec
from segred._primitives.checks import Checks
from segred._primitives.folds import COUNTING, Layout, Reduction
from segred._primitives.index import Index
from segred.cpu._backend import CpuBackend

# One partial for each fold that the reduction is made of.
State: TypeAlias = list[tuple[Arithmetic, Partial]]
Selector: TypeAlias = Callable[[Array], Array]


class Job(NamedTuple):
    reduction: Reduction
    is_ordered: bool
    count: int  # type: ignore[assignment]
    axis: int


def converted(chunk: Array, dtype: DType) -> Array:
    chunk = as_array(chunk, "data")
    return CpuBackend().map("copy", [chunk], chunk.shape, dtype)


def last_id(ids: Array) -> Array:
    return ids[-1:].copy()


def grouped(by: Index, start: int, ids: Array, previous: Array | None = None) -> Groups:
    """Check and group the chunk of the flat ids that begins at `start`. Sorted ones need the id before it."""
    ids = as_ids(ids, by.name, takes_bools=True)
    given = ids if previous is None else np.concatenate([previous, ids])
    chunk = by._replace(ids=given, shape=given.shape, origin=(start + len(ids) - len(given), by.shape))
    Checks(CpuBackend(), chunk, at_once=True)
    return groups_of(ids, by.limit)


def counts(groups: Groups) -> Table:
    return Table(groups.segments, groups.counts.reshape(1, -1, 1))


def merged_counts(tables: Sequence[Table]) -> Table:
    return totals(COUNTING, joined(tables))


def earlier_counts(tables: Sequence[Table], wanted: Table | None = None) -> Table:
    """Add up counts, and keep those of the segments in `wanted`, or else all."""
    if not tables:
        return Table(np.empty(0, INT64), np.empty((1, 0, 1), INT64))
    table = merged_counts(tables)
    return table if wanted is None else table.take(np.flatnonzero(np.isin(table.segments, wanted.segments)))


def started(job: Job, groups: Groups, earlier: Table | None, data: Array | None, weights: Array | None) -> State:
    backend, fold, shape = CpuBackend(), job.reduction.fold, groups.grouping.order.shape
    # Dask holds no chunk to what its array declares.
    data, weights = (
        each if each is None else as_array(each, name) for each, name in ((data, "data"), (weights, "weights"))
    )
    if data is not None and native(data.dtype) != fold.data:
        raise TypeError(f"data has a chunk of dtype {data.dtype}, but its Dask array declares {fold.data}")
    before, after = ((), ()) if data is None else (data.shape[: job.axis], data.shape[job.axis + 1 :])
    layout, ranks = Layout(data, None, weights, before, shape, after), np.zeros(len(groups.segments), INT64)
    if earlier is not None:
        _, mine, theirs = np.intersect1d(groups.segments, earlier.segments, assume_unique=True, return_indices=True)
        ranks[mine] = earlier.values[0, theirs, 0]
    if job.reduction.ending.scaling == UNSCALED:
        sums = [(fold._replace(out=fold.accumulator), folds.terms(backend, layout, fold.accumulator))]
    else:
        sums = folds.quotient_sums(backend, job.reduction, layout)
    arithmetics = [arithmetic_of(each, job.is_ordered, job.count) for each, _ in sums]
    return [(each, each.start(terms, groups, ranks)) for each, (_, terms) in zip(arithmetics, sums, strict=True)]


def share_of_table(rows_for: Selector, table: Table) -> Table:
    return table.take(rows_for(table.segments))


def share_of_state(rows_for: Selector, state: State) -> State:
    return [(each, [share_of_table(rows_for, table) for table in partial]) for each, partial in state]


def merged_states(states: Sequence[State]) -> State:
    merged = []
    for same_fold in zip(*states, strict=True):
        (arithmetic, *_), partials = zip(*same_fold, strict=True)
        merged.append((arithmetic, arithmetic.shrink([joined(tables) for tables in zip(*partials, strict=True)])))
    return merged


def finished(reduction: Reduction, state: State) -> Table:
    """Return the results of the segments that are present in a part."""
    backend, tables = CpuBackend(), [arithmetic.finish(partial) for arithmetic, partial in state]
    segments, values, _ = tables[0]
    if reduction.ending.scaling == UNSCALED:
        return Table(segments, backend.map("copy", [values], values.shape, reduction.fold.out))
    return Table(segments, folds.quotient(backend, reduction, [each.values for each in tables]).reshape(values.shape))


def nothing(spec: Spec, checks: object) -> Array:
    return np.empty(spec.shape, spec.dtype)


def block(job: Job, start: int, shape: Shape, results: Table) -> Array:
    """Return the result's block that begins at segment `start`."""
    fold, ending, _ = job.reduction
    if fold.combine in ("min", "max"):
        empty = np.array(ending.fill).astype(unsigned(fold.out)).view(fold.out)
    else:
        empty = np.array(fold.combine == "multiply", fold.out)
    out = np.full((math.prod(shape[: job.axis]), shape[job.axis], math.prod(shape[job.axis + 1 :])), empty)
    out[:, results.segments - np.int64(start)] = results.values
    return out.reshape(shape)
