"""What the graph's tasks do. They change none of their inputs, so any of them can be run again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, component, native, unsigned
from segred._core.layout import contiguous
from segred._core.records import COUNTED, KEPT, UNSCALED, Fold
from segred._core.tracing import value_of
from segred._interop.dask.partials import Arithmetic, Carried, Partial, arithmetic_of
from segred._interop.dask.tables import Groups, Table, groups_of, joined, totals
from segred._ops.pointwise import mapped
from segred._ops.reduce.folds import COUNTING, DATA, WEIGHTS, Addend, Reduction, addends, quotient
from segred._runtime.dispatch import on_device
from segred._runtime.ids import AnyIds, DeviceIds, PlainIds, Rule
from segred._runtime.operands import as_ids, as_operand, wrap
from segred._runtime.plans import run_direct
from segred._runtime.signatures import Static
from segred._runtime.tracer import Placeholder, device_holding

# One partial for each fold that the reduction is made of.
State: TypeAlias = list[tuple[Arithmetic, Partial]]
Selector: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]


class Job(NamedTuple):
    reduction: Reduction
    is_ordered: bool
    count: int  # type: ignore[assignment]
    axis: int
    data: DType | None  # as declared, like the next
    weights: DType | None
    carried_segments: int = 0  # all of them, if each chunk takes up the state of the one before


class IdRule(NamedTuple):
    """What a chunk of ids is checked against."""

    rule: Rule
    shape: Shape  # of all the ids
    bound: int

    @classmethod
    def of(cls, ids: AnyIds) -> "IdRule":
        return cls(ids.rule, tuple(map(int, ids.shape)), ids.known_bound)


def converted(chunk: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return mapped("copy", as_operand(chunk, "data"), dtype=dtype).raw


def full_like(scalar: NDArray[Any], chunk: NDArray[Any]) -> NDArray[Any]:
    return np.broadcast_to(scalar, chunk.shape)


class Before(NamedTuple):
    """What the check of a chunk of the flat ids needs of the earlier ones."""

    start: int = 0
    last_id: NDArray[Any] | None = None


def after(before: Before, ids: NDArray[Any]) -> Before:
    return Before(before.start + len(ids), ids[-1:].copy() if len(ids) else before.last_id)


def grouped(by: IdRule, before: Before, ids: NDArray[Any]) -> Groups:
    """Check and group a chunk of the flat ids."""
    ids = as_ids(ids, by.rule.argument, takes_bools=True).raw
    given = np.concatenate([before.last_id, ids]) if by.rule.ascending and before.last_id is not None else ids
    if by.rule.validate:
        start = before.start + len(ids) - len(given)
        run_direct(_check_chunk, given, by.bound, start, Static(by.rule), *by.shape)
    return groups_of(ids, by.bound)


def _check_chunk(chunk: Placeholder, bound: int, start: int, rule: Rule, *shape: int) -> None:
    device = device_holding(chunk)
    ids = DeviceIds(device, PlainIds(wrap(chunk), bound, rule))
    if (position := device.group.id_stats(device, *ids.tests())[0].first_fault) >= 0:
        raise ids.error(int(position), value_of(start), value_of(shape))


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


def declared(chunk: Any, name: str, dtype: DType | None) -> Any:
    """Dask holds no chunk to what its array declares."""
    chunk = chunk if chunk is None else as_operand(chunk, name).raw
    if chunk is not None and native(chunk.dtype) != dtype:
        raise TypeError(f"{name} has a chunk of dtype {chunk.dtype}, but its Dask array declares {dtype}")
    return chunk


def require_rows(chunk: Any, name: str, axis: int, count: int) -> None:
    if chunk is not None and chunk.shape[axis] != count:
        raise ValueError(f"{name} has a chunk of {chunk.shape[axis]} rows, where the ids have one of {count}")


def started(job: Job, groups: Groups, earlier: Table | State | None, data: Any, weights: Any) -> State:
    """`earlier` is the counts of the chunks before, or if the job carries its state, that state."""
    ranks, count = np.zeros(len(groups.segments), INT64), len(groups.order)
    data, weights = declared(data, "data", job.data), declared(weights, "weights", job.weights)
    require_rows(data, "data", job.axis, count)
    require_rows(weights, "weights", job.axis, count)
    if isinstance(earlier, Table):
        _, mine, theirs = np.intersect1d(groups.segments, earlier.segments, assume_unique=True, return_indices=True)
        ranks[mine] = earlier.values[0, theirs, 0]
    state: State = []
    for addend in addends(job.reduction, weights is not None):
        fold, values, factors = _without_missing(addend.fold, *_terms_of(job, addend, count, data, weights))
        arithmetic = arithmetic_of(fold, job.is_ordered, job.count, job.carried_segments)
        carried = earlier[len(state)][1] if isinstance(earlier, list) else None
        if isinstance(arithmetic, Carried):
            partial = arithmetic.start(values, factors, groups, carried)
        else:
            partial = arithmetic.start(values, factors, groups, ranks)
            partial = partial if carried is None else _merged(arithmetic, [carried, partial])
        state.append((arithmetic, partial))
    return state


def _terms_of(job: Job, addend: Addend, count: int, data: Any, weights: Any) -> tuple[NDArray[Any], Any]:
    """Return (outer, count, width) values, and any (outer or 1, count, groups) weights."""
    before, after = ((), ()) if data is None else (data.shape[: job.axis], data.shape[job.axis + 1 :])

    def as_rows(dtype: DType) -> NDArray[Any]:
        outer = weights.shape[: job.axis] if math.prod(weights.shape[: job.axis]) == 1 else before
        groups = weights.shape[job.axis + 1 :]
        whole = np.broadcast_to(converted(weights, dtype), (*outer, count, *groups))
        return whole.reshape(math.prod(outer), count, math.prod(groups))

    factors = None if addend.weights is None else as_rows(addend.weights)
    if addend.squares:
        factors = mapped("multiply", wrap(factors), wrap(factors)).raw
    if addend.terms == WEIGHTS:
        return as_rows(addend.fold.data), factors
    if addend.terms == DATA and data is not None:
        return data.reshape(math.prod(before), count, math.prod(after)), factors
    return np.broadcast_to(np.ones((), addend.fold.data), (1, count, 1)), factors


def _without_missing(fold: Fold, values: NDArray[Any], weights: Any) -> tuple[Fold, NDArray[Any], Any]:
    """Terms travel and are folded again, when a NaN among them would no longer be a missing value."""
    if not fold.missing or fold.selects:
        return fold, values, weights
    is_missing = np.isnan(values)
    if weights is not None:  # a weight that is not finite must be left out too
        weights = np.where(is_missing, 0, weights.repeat(values.shape[2] // weights.shape[2], 2)).astype(weights.dtype)
    if fold.missing == COUNTED:
        values, weights = ~is_missing if weights is None else weights, None
    else:
        values = np.where(is_missing, np.array(fold.combine == "multiply", values.dtype), values)
    return fold._replace(data=native(values.dtype), missing=KEPT), values, weights


def share_of_table(rows_for: Selector, table: Table) -> Table:
    return table.take(rows_for(table.segments))


def share_of_state(rows_for: Selector, state: State) -> State:
    return [(each, [share_of_table(rows_for, table) for table in partial]) for each, partial in state]


def merged_states(states: Sequence[State]) -> State:
    merged = []
    for same_fold in zip(*states, strict=True):
        (arithmetic, *_), partials = zip(*same_fold, strict=True)
        merged.append((arithmetic, _merged(arithmetic, partials)))
    return merged


def _merged(arithmetic: Arithmetic, partials: Sequence[Partial]) -> Partial:
    assert not isinstance(arithmetic, Carried)
    return arithmetic.shrink([joined(tables) for tables in zip(*partials, strict=True)])


def finished(job: Job, state: State) -> Table:
    """Return the results of the segments that are present in a part."""
    tables = [arithmetic.finish(partial) for arithmetic, partial in state]
    (segments, values, _), reduction = tables[0], job.reduction
    if reduction.epilogue.scaling != UNSCALED:
        return Table(segments, _quotient(Static(reduction), job.weights is not None, *(each.values for each in tables)))
    values = converted(values, reduction.fold.out)
    if reduction.fold.selects and reduction.fold.missing:
        values[np.isnan(values)] = _of_empty_segment(reduction)
    return Table(segments, values)


@on_device
def _quotient(device: Device, reduction: Reduction, weighted: bool, *sums: Array) -> Array:
    return quotient(device, reduction, weighted, [contiguous(device, each) for each in sums])


def nothing(shape: Shape, dtype: DType, checks: object) -> NDArray[Any]:
    return np.empty(shape, dtype)


def _of_empty_segment(reduction: Reduction) -> NDArray[Any]:
    fold, real = reduction.fold, component(reduction.fold.out)
    if fold.combine == "multiply":
        return np.ones((), fold.out)
    return np.array(reduction.epilogue.fill).astype(unsigned(real)).view(real).astype(fold.out)


def block(job: Job, start: int, shape: Shape, results: Table) -> NDArray[Any]:
    """Return the result's block that begins at segment `start`."""
    empty = _of_empty_segment(job.reduction)
    out = np.full((math.prod(shape[: job.axis]), shape[job.axis], math.prod(shape[job.axis + 1 :])), empty)
    out[:, results.segments - np.int64(start)] = results.values
    return out.reshape(shape)
