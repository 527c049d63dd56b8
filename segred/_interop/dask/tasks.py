"""What the graph's tasks do. They change none of their inputs, so any of them can be run again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, native, unsigned
from segred._core.layout import contiguous
from segred._core.records import UNSCALED
from segred._core.tracing import value_of
from segred._interop.dask.partials import Arithmetic, Carried, Partial, arithmetic_of
from segred._interop.dask.tables import Groups, Table, groups_of, joined, totals
from segred._ops.pointwise import mapped
from segred._ops.reduce.folds import COUNTING, DATA, WEIGHTS, Reduction, addends, quotient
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
    carried_segments: int = 0  # all of them, if each chunk takes up the state of the one before


class IdRule(NamedTuple):
    """What a chunk of ids is checked against."""

    rule: Rule
    shape: Shape  # of all the ids
    bound: int

    @classmethod
    def of(cls, ids: AnyIds) -> "IdRule":
        return cls(ids.rule, ids.shape, ids.known_bound)


def converted(chunk: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return mapped("copy", as_operand(chunk, "data"), dtype=dtype).raw


def last_id(ids: NDArray[Any]) -> NDArray[Any]:
    return ids[-1:].copy()


def grouped(by: IdRule, start: int, ids: NDArray[Any], previous: NDArray[Any] | None = None) -> Groups:
    """Check and group the chunk of the flat ids that begins at `start`. Sorted ones need the id before it."""
    ids = as_ids(ids, by.rule.argument, takes_bools=True).raw
    given = ids if previous is None else np.concatenate([previous, ids])
    if by.rule.validate:
        run_direct(_check_chunk, given, by.bound, start + len(ids) - len(given), Static(by.rule), *by.shape)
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


def started(job: Job, groups: Groups, earlier: Table | State | None, data: Any, weights: Any) -> State:
    """`earlier` is the counts of the chunks before, or if the job carries its state, that state."""
    fold, ranks = job.reduction.fold, np.zeros(len(groups.segments), INT64)
    # Dask holds no chunk to what its array declares.
    data, weights = (
        each if each is None else as_operand(each, name).raw for each, name in ((data, "data"), (weights, "weights"))
    )
    if data is not None and native(data.dtype) != fold.data:
        raise TypeError(f"data has a chunk of dtype {data.dtype}, but its Dask array declares {fold.data}")
    if isinstance(earlier, Table):
        _, mine, theirs = np.intersect1d(groups.segments, earlier.segments, assume_unique=True, return_indices=True)
        ranks[mine] = earlier.values[0, theirs, 0]
    count = len(groups.order)
    state: State = []
    before, after = ((), ()) if data is None else (data.shape[: job.axis], data.shape[job.axis + 1 :])

    def as_rows(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
        """Return (outer or 1, count, groups) weights."""
        outer = array.shape[: job.axis] if math.prod(array.shape[: job.axis]) == 1 else before
        shape = *outer, count, *array.shape[job.axis + 1 :]
        return np.broadcast_to(converted(array, dtype), shape).reshape(
            math.prod(outer), count, math.prod(shape[job.axis + 1 :])
        )

    for addend in addends(job.reduction, weights is not None):
        factors = None if addend.weights is None else as_rows(weights, addend.weights)
        if addend.terms == WEIGHTS:
            values = as_rows(weights, addend.fold.data)
        elif addend.terms == DATA and data is not None:
            values = data.reshape(math.prod(before), count, math.prod(after))
        else:
            values = np.broadcast_to(np.ones((), addend.fold.data), (1, count, 1))
        arithmetic = arithmetic_of(addend.fold, job.is_ordered, job.count, job.carried_segments)
        carried = earlier[len(state)][1] if isinstance(earlier, list) else None
        if isinstance(arithmetic, Carried):
            partial = arithmetic.start(values, factors, groups, carried)
        else:
            partial = arithmetic.start(values, factors, groups, ranks)
            partial = partial if carried is None else _merged(arithmetic, [carried, partial])
        state.append((arithmetic, partial))
    return state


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


def finished(reduction: Reduction, state: State) -> Table:
    """Return the results of the segments that are present in a part."""
    tables = [arithmetic.finish(partial) for arithmetic, partial in state]
    segments, values, _ = tables[0]
    if reduction.epilogue.scaling == UNSCALED:
        return Table(segments, converted(values, reduction.fold.out))
    return Table(segments, _quotient(Static(reduction), *(each.values for each in tables)).reshape(values.shape))


@on_device
def _quotient(device: Device, reduction: Reduction, *sums: Array) -> Array:
    return quotient(device, reduction, [contiguous(device, each) for each in sums])


def nothing(shape: Shape, dtype: DType, checks: object) -> NDArray[Any]:
    return np.empty(shape, dtype)


def block(job: Job, start: int, shape: Shape, results: Table) -> NDArray[Any]:
    """Return the result's block that begins at segment `start`."""
    fold, epilogue, *_ = job.reduction
    if fold.combine in ("min", "max"):
        empty = np.array(epilogue.fill).astype(unsigned(fold.out)).view(fold.out)
    else:
        empty = np.array(fold.combine == "multiply", fold.out)
    out = np.full((math.prod(shape[: job.axis]), shape[job.axis], math.prod(shape[job.axis + 1 :])), empty)
    out[:, results.segments - np.int64(start)] = results.values
    return out.reshape(shape)
