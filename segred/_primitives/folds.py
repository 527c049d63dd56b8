"""Each reduction as folds: its types, its empty segments and its divisor."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from segred._dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    arithmetic_type,
    component,
    finite_range,
    is_integral,
    native,
    widened,
)
from segred._engine.backend import Backend
from segred._engine.records import (
    BY_COUNT,
    BY_ROOT,
    STEPWISE,
    TO_NEAREST,
    TO_ODD,
    UNSCALED,
    Array,
    Ending,
    Fold,
    Grouping,
    Ids,
    Shape,
    Terms,
    terms_of,
)
from segred._operands.arguments import fill_bits
from segred._primitives.checks import Resolved

_COMBINE = {"sum": "add", "mean": "add", "sqrt_n": "add", "prod": "multiply", "min": "min", "max": "max"}
_SCALING = {"mean": BY_COUNT, "sqrt_n": BY_ROOT}
COUNTING = Fold("add", INT64, INT64, INT64)


class Reduction(NamedTuple):
    fold: Fold
    ending: Ending
    exact: bool


@functools.cache
def default_result(operation: str, dtype: DType, is_sorted: bool) -> tuple[DType, int]:
    """Return the result's type, and the bits of an empty segment's min or max."""
    if operation in ("min", "max"):
        require_order(operation, dtype)
        return dtype, fill_bits(0 if is_sorted else finite_range(dtype)[operation == "min"], dtype, "fill_value")
    if not is_integral(dtype) or (operation == "mean" and is_sorted and dtype != BOOL):
        return dtype, 0
    if operation == "sqrt_n" or (operation == "mean" and not is_sorted):
        return float_type(dtype), 0
    return UINT64 if dtype == UINT64 else INT64, 0


def float_type(dtype: DType) -> DType:
    """Return the type of a result with a fraction. Bools count as int64."""
    if not is_integral(dtype):
        return dtype
    return FLOAT32 if dtype.itemsize <= 2 and dtype != BOOL else FLOAT64


def require_order(operation: str, dtype: DType) -> None:
    if dtype.kind == "c":
        raise TypeError(f"data of dtype {dtype} has no {operation}, since complex numbers have no order")


def sum_type(dtype: DType) -> DType:
    return default_result("sum", native(dtype), False)[0]


def rounding(exact: bool, accumulator: DType, out: DType) -> int:
    """Return `Fold.exact` for a sum that will be converted to `out`. Integers need no rounding."""
    if not exact or is_integral(accumulator):
        return STEPWISE
    return TO_ODD if component(out).itemsize < component(accumulator).itemsize else TO_NEAREST


def summing(data: DType, accumulator: DType, exact: bool = False, out: DType | None = None) -> Fold:
    """Return a sum whose result stays in the accumulator's type, even if that will be converted to `out`."""
    once = rounding(exact, accumulator, accumulator if out is None else out)
    return Fold("add", native(data), accumulator, accumulator, once)


@functools.lru_cache(256)
def plan(operation: str, data: DType, out: DType, fill: int, exact: bool = False) -> Reduction:
    ending = Ending(_SCALING.get(operation, UNSCALED), fill)
    if operation in ("min", "max"):
        accumulator = widened(data)
    else:
        accumulator = INT64 if is_integral(data) and ending.scaling != UNSCALED else arithmetic_type(data, out)
    once = rounding(exact, accumulator, out if ending.scaling == UNSCALED else accumulator)
    return Reduction(Fold(_COMBINE[operation], data, accumulator, out, once), ending, exact)


class Layout(NamedTuple):
    """The terms as the caller gave them. Their shape is ``before + along + after``, and `along` is that of the ids."""

    data: Array | None  # None for ones
    indices: Array | None
    weights: Array | None  # lined up with the terms' first axes
    before: Shape
    along: Shape
    after: Shape


def _is_one_fold(reduction: Reduction, weighted: bool) -> bool:
    """The others are quotients of two folds: weighted means, and those of integers."""
    fold, ending, _ = reduction
    return ending.scaling == UNSCALED or not (weighted or is_integral(fold.accumulator))


def scratch_per_result(reduction: Reduction, weighted: bool) -> int:
    """Return the most bytes of totals, estimates and divisors that stand behind one element of the result."""
    accumulator = reduction.fold.accumulator
    if not _is_one_fold(reduction, weighted):
        return (2 + is_integral(accumulator)) * accumulator.itemsize
    return 0 if accumulator == reduction.fold.out else accumulator.itemsize


def best_form(backend: Backend, by: Resolved, row_bytes: int) -> Ids | Grouping:
    """Choose between the ids and the grouping that a `Segments` holds, for rows that are read in turn."""
    is_shuffled = by.index.ids is not None and by.index.order is not None
    return by.ids if is_shuffled and backend.prefers_ids(row_bytes) else by.by


def terms(backend: Backend, layout: Layout, accumulator: DType) -> Terms:
    data, indices, count, axis = layout.data, layout.indices, math.prod(layout.along), len(layout.before)
    if data is None:
        return ones(backend, count, accumulator)
    if indices is not None:
        data, indices = backend.narrowed(data, axis, indices)
    rows = count if indices is None else data.shape[axis]
    data = backend.panels(data, (math.prod(layout.before), rows, math.prod(layout.after)))
    return terms_of(data, indices, count, _weights(backend, layout, accumulator))


def reduce(backend: Backend, reduction: Reduction, layout: Layout, by: Ids | Grouping) -> Array:
    """Return the (panels, segments, width) results."""
    if _is_one_fold(reduction, layout.weights is not None):
        return backend.fold(reduction.fold, terms(backend, layout, reduction.fold.accumulator), by, reduction.ending)
    by = backend.for_several_folds(by) if isinstance(by, Ids) else by
    sums = quotient_sums(backend, reduction, layout)
    return quotient(backend, reduction, [backend.fold(*each, by, Ending(), keep=False) for each in sums])


def quotient_sums(backend: Backend, reduction: Reduction, layout: Layout) -> list[tuple[Fold, Terms]]:
    """Return what a mean or a sqrt_n is made from: totals, divisors, and for integers perhaps estimates."""
    fold, ending, exact = reduction
    totals, estimates = terms(backend, layout, fold.accumulator), []
    weights, count = totals.weights, totals.count
    if is_integral(fold.accumulator) and (weights is not None or fold.data.itemsize == 8):
        float_weights = _weights(backend, layout, FLOAT64)
        estimates = [(totals._replace(weights=float_weights), FLOAT64)]
        if not is_integral(fold.out):
            weights = float_weights
    if weights is None:
        divisors = ones(backend, count, INT64)
    else:
        divisors = terms_of(weights, None, count, weights if ending.scaling == BY_ROOT else None)
    sums = (totals, fold.accumulator), (divisors, divisors.data.dtype), *estimates
    return [(summing(each.data.dtype, accumulator, exact), each) for each, accumulator in sums]


def quotient(backend: Backend, reduction: Reduction, sums: Sequence[Array]) -> Array:
    """Divide the results of `quotient_sums`."""
    totals, divisors, *estimates = sums
    shape = *totals.shape[:2], divisors.shape[2], totals.shape[2] // divisors.shape[2]
    operands = (
        totals.reshape(shape),
        divisors.reshape((*divisors.shape, 1)),
        *(each.reshape(shape) for each in estimates),
    )
    rule = "sqrt_n" if reduction.ending.scaling == BY_ROOT else "mean"
    return backend.map(rule, operands, shape, reduction.fold.out)


def ones(backend: Backend, count: int, dtype: DType) -> Terms:
    return terms_of(backend.integer(1, dtype).reshape((1, 1, 1)), None, count)._replace(row_stride=0)


def _weights(backend: Backend, layout: Layout, dtype: DType) -> Array | None:
    if layout.weights is None:
        return None
    axis, shape = len(layout.before), layout.weights.shape
    panels = shape[:axis] if math.prod(shape[:axis]) == 1 else layout.before
    groups = shape[axis + len(layout.along) :]
    weights = backend.contiguous(layout.weights, dtype, panels + layout.along + groups)
    return weights.reshape((math.prod(panels), math.prod(layout.along), math.prod(groups)))
