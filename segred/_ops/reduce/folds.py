"""Each reduction as folds: its types, its empty segments and its divisor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import (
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
    unsigned,
    widened,
)
from segred._core.layout import contiguous, reshaped
from segred._core.records import (
    BY_COUNT,
    BY_ROOT,
    COUNTED,
    ENDS,
    SKIPPED,
    TALLIED,
    UNSCALED,
    Epilogue,
    Fold,
    Grouping,
    Ids,
    Terms,
    rounding,
    summing,
    terms_of,
    with_head,
)
from segred._runtime.arguments import fill_bits

_COMBINE = {"sum": "add", "mean": "add", "sqrt_n": "add", "count": "add", "prod": "multiply"}  # others go by their name
_SCALING = {"mean": BY_COUNT, "sqrt_n": BY_ROOT}

DATA, WEIGHTS, ONES = "data", "weights", "ones"
COUNTING = Fold("add", INT64, INT64, INT64)


class Reduction(NamedTuple):
    fold: Fold
    epilogue: Epilogue
    exact: bool
    floors: bool = False  # whether a mean of integers is rounded down, and not towards zero


@functools.cache
def default_result(operation: str, dtype: DType, is_sorted: bool) -> tuple[DType, int]:
    """Return the result's type, and the bits of an empty segment's min or max."""
    if operation in ("min", "max"):
        require_order(operation, dtype)
        return dtype, fill_bits(0 if is_sorted else finite_range(dtype)[operation == "min"], dtype, "fill_value")
    if operation in ENDS or operation == "count":
        return INT64 if operation == "count" else dtype, 0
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


def require_order(operation: str, dtype: DType, name: str = "data") -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} of dtype {dtype} has no {operation}, since complex numbers have no order")


def sum_type(dtype: DType) -> DType:
    return default_result("sum", native(dtype), False)[0]


def reduction_for(
    operation: str, data: DType, out: DType, fill: int, exact: bool = False, skipna: bool = False
) -> Reduction:
    epilogue = Epilogue(_SCALING.get(operation, UNSCALED), fill)
    if operation == "count":
        return Reduction(COUNTING._replace(data=data, missing=COUNTED) if skipna else COUNTING, epilogue, False)
    if operation not in _COMBINE:
        accumulator = widened(data)
    else:
        accumulator = INT64 if is_integral(data) and epilogue.scaling != UNSCALED else arithmetic_type(data, out)
    once = rounding(exact, accumulator, out if epilogue.scaling == UNSCALED else accumulator)
    return Reduction(
        Fold(_COMBINE.get(operation, operation), data, accumulator, out, once, SKIPPED * skipna), epilogue, exact
    )


class Layout(NamedTuple):
    """The terms as the caller gave them. Their shape is ``before + along + after``, and `along` is that of the ids."""

    data: Array | None  # None for ones
    indices: Array | None
    weights: Array | None  # lined up with the terms' first axes
    before: Shape
    along: Shape
    after: Shape
    head: Array | None = None  # (outer, rows, width) terms that come before those, with ids of their own


def _as_one_fold(reduction: Reduction, weighted: bool, count: int) -> Fold | None:
    """The others are quotients of two folds: weighted means, those of integers, and a few that skip NaN."""
    fold = reduction.fold
    if reduction.epilogue.scaling == UNSCALED:
        return fold
    if weighted or is_integral(fold.accumulator):
        return None
    if not fold.missing:
        return fold
    is_tallied = not fold.exact and fold.accumulator.kind == "f" and count < 1 << 32
    return fold._replace(missing=TALLIED) if is_tallied else None


def terms_for(device: Device, layout: Layout, accumulator: DType) -> Terms:
    data, indices, count = layout.data, layout.indices, math.prod(layout.along)
    if data is None:
        return ones(device, count, accumulator)
    outer, width = math.prod(layout.before), math.prod(layout.after)
    if indices is None:
        data = reshaped(device, data, (outer, count, width))
    else:
        data, indices = device.gather.as_table(device, data, len(layout.before), indices, outer, width)
    return with_head(terms_of(data, indices, count, _weights(device, layout, accumulator)), layout.head)


def reduce(device: Device, reduction: Reduction, layout: Layout, by: Ids | Grouping) -> Array:
    """Return the (outer, segments, width) results."""
    count, is_weighted = math.prod(layout.along), layout.weights is not None
    if fold := _as_one_fold(reduction, is_weighted, count):
        return fold_terms(device, fold, terms_for(device, layout, fold.accumulator), by, reduction.epilogue)
    by, sums = for_several_folds(device, by, math.prod(layout.after) * reduction.fold.total_bytes), []
    weights: Callable[[DType], Any] = functools.cache(functools.partial(_weights, device, layout))
    data = terms_for(device, layout._replace(weights=None), reduction.fold.accumulator)
    for fold, kind, weight_type, squares in addends(reduction, is_weighted):
        factors = None if weight_type is None else weights(weight_type)
        if factors and squares:
            factors = device.elementwise.apply(device, "multiply", [factors] * 2, factors.shape, factors.dtype)
        if kind == DATA:
            terms = with_head(terms_of(data.data, data.indices, count, factors), layout.head)
        elif kind == ONES:
            terms = ones(device, data.count, INT64)
        else:
            terms = terms_of(weights(fold.data), None, count, factors)
        sums.append(device.fold.reduce(device, fold, terms, by, Epilogue()))
    return quotient(device, reduction, is_weighted, sums)


def fold_terms(device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, epilogue: Epilogue) -> Array:
    """Like the device's own, but also for a first or last term that may be NaN, which the grouping alone shows."""
    if fold.combine not in ENDS or fold.missing:
        return device.fold.reduce(device, fold, terms, by, epilogue)
    offsets, order, segments = device.group.by_id(device, by) if isinstance(by, Ids) else by
    places, shape = offsets.along(0, int(fold.combine == "last"), segments), (segments,)
    if fold.combine == "last":
        places = device.elementwise.apply(device, "decrement", [places], shape, offsets.dtype)
    if order is not None:
        places = device.gather.rows(device, terms_of(order.reshape((1, order.size, 1)), places, segments), order.dtype)
    rows = device.gather.rows(device, terms_of(terms.data, places.reshape(shape), segments), fold.out)
    return filled(device, rows, lengths_of(device, offsets).reshape((1, segments, 1)), epilogue.fill)


def lengths_of(device: Device, offsets: Array) -> Array:
    segments = offsets.size - 1
    ends, starts = (offsets.along(0, first, segments) for first in (1, 0))
    return device.elementwise.apply(device, "subtract", [ends, starts], (segments,), INT64)


def filled(device: Device, results: Array, counts: Array, fill: int) -> Array:
    """Put the value of some bits where the counts, which broadcast, are 0."""
    real, rank = component(results.dtype), len(results.shape)
    value = device.integer(fill % (1 << 8 * real.itemsize), unsigned(real)).view((1,) * rank, None, dtype=real)
    return device.elementwise.apply(device, "or fill", [results, counts, value], results.shape, results.dtype)


def for_several_folds(device: Device, by: Ids | Grouping, row_bytes: int | None = None) -> Ids | Grouping:
    """Group ids once, unless rows of this size fold sooner without that."""
    if not (isinstance(by, Ids) and device.is_ordered):
        return by
    is_direct = row_bytes is not None and not by.ascending and device.fold.prefers_ids(device, by.count, row_bytes)
    return by if is_direct else device.group.by_id(device, by)


class Addend(NamedTuple):
    """One of the sums that a reduction is made of. Its result stays in the accumulator's type."""

    fold: Fold
    terms: str  # DATA, WEIGHTS or ONES
    weights: DType | None  # the type in which the weights multiply the terms, if they do
    squares: bool = False  # whether their squares do instead


def addends(reduction: Reduction, weighted: bool) -> list[Addend]:
    """Return the totals; and for a mean or a sqrt_n the divisors, perhaps estimates of integers, and perhaps counts."""
    (fold, epilogue, exact, _), accumulator = reduction, reduction.fold.accumulator
    factors = accumulator if weighted else None
    if epilogue.scaling == UNSCALED:
        return [Addend(fold._replace(out=accumulator), DATA, factors)]
    sums = [Addend(summing(fold.data, accumulator, exact)._replace(missing=fold.missing), DATA, factors)]
    counts = (
        Addend(COUNTING._replace(data=fold.data, missing=COUNTED), DATA, None)
        if fold.missing
        else Addend(COUNTING, ONES, None)
    )
    needs_estimates, by_root = (
        is_integral(accumulator) and (weighted or fold.data.itemsize == 8),
        epilogue.scaling == BY_ROOT,
    )
    if not weighted:
        sums.append(counts)
    elif fold.missing:
        sums.append(Addend(sums[0].fold._replace(missing=COUNTED), DATA, accumulator, by_root))
    else:
        dtype = FLOAT64 if needs_estimates and not is_integral(fold.out) else accumulator
        sums.append(Addend(summing(dtype, dtype, exact), WEIGHTS, dtype if by_root else None))
    sums += [Addend(summing(fold.data, FLOAT64, exact), DATA, FLOAT64 if weighted else None)] * needs_estimates
    return [*sums, counts] if weighted and epilogue.fill else sums


def quotient(device: Device, reduction: Reduction, weighted: bool, sums: Sequence[Array]) -> Array:
    """Divide the results of the `addends`."""
    totals, divisors, *estimates = sums
    counts = estimates.pop() if weighted and reduction.epilogue.fill else divisors
    shape = *totals.shape[:2], divisors.shape[2], totals.shape[2] // divisors.shape[2]
    operands = (
        totals.reshape(shape),
        divisors.reshape((*divisors.shape, 1)),
        *(each.reshape(shape) for each in estimates),
    )
    rule = "sqrt_n" if reduction.epilogue.scaling == BY_ROOT else "mean"
    rule = "floored mean" if reduction.floors and is_integral(totals.dtype) else rule
    results = device.elementwise.apply(device, rule, operands, shape, reduction.fold.out).reshape(totals.shape)
    return filled(device, results, counts, reduction.epilogue.fill) if reduction.epilogue.fill else results


def ones(device: Device, count: int, dtype: DType) -> Terms:
    return terms_of(device.integer(1, dtype).view((1, count, 1), (0, 0, 0)), None, count)


def _weights(device: Device, layout: Layout, dtype: DType) -> Array | None:
    if layout.weights is None:
        return None
    axis, shape = len(layout.before), layout.weights.shape
    outer = shape[:axis] if math.prod(shape[:axis]) == 1 else layout.before
    groups = shape[axis + len(layout.along) :]
    weights = contiguous(device, layout.weights, dtype, outer + layout.along + groups)
    return weights.reshape((math.prod(outer), math.prod(layout.along), math.prod(groups)))
