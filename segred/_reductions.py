"""Each reduction as folds: its types, its empty segments and its divisor."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from segred._arguments import count_of_segments, fill_bits, require_room
from segred._dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, finite_range, is_integral, native, widened
from segred._engine import (
    BY_COUNT,
    BY_ROOT,
    UNSCALED,
    Array,
    Backend,
    Ending,
    Fold,
    Grouping,
    Ids,
    Shape,
    Terms,
    segment_count,
    terms_of,
)

_COMBINE = {"sum": "add", "mean": "add", "sqrt_n": "add", "prod": "multiply", "min": "min", "max": "max"}
_SCALING = {"mean": BY_COUNT, "sqrt_n": BY_ROOT}


class Reduction(NamedTuple):
    fold: Fold
    ending: Ending


def plan(operation: str, dtype: DType, unsorted: bool = True, fill_value: Any = None) -> Reduction:
    reduction = _default_plan(operation, dtype, unsorted)
    if fill_value is None:
        return reduction
    return reduction._replace(ending=Ending(fill=fill_bits(fill_value, reduction.fold.out, "fill_value")))


@functools.cache
def _default_plan(operation: str, dtype: DType, unsorted: bool) -> Reduction:
    combine, scaling = _COMBINE[operation], _SCALING.get(operation, UNSCALED)
    if combine in ("min", "max"):
        if dtype.kind == "c":
            raise TypeError(f"data of dtype {dtype} has no {operation}, since complex numbers have no order")
        fill = finite_range(dtype)[combine == "min"] if unsorted else 0
        return Reduction(Fold(combine, dtype, widened(dtype), dtype), Ending(fill=fill_bits(fill, dtype, "fill_value")))
    out = INT64 if dtype == BOOL else dtype
    if not is_integral(dtype) or scaling == UNSCALED:
        return Reduction(Fold(combine, dtype, widened(out), out), Ending(scaling))
    if unsorted or scaling == BY_ROOT:
        out = FLOAT32 if out.itemsize <= 2 else FLOAT64
    return Reduction(Fold(combine, dtype, INT64, out), Ending(scaling))


class Layout(NamedTuple):
    """The terms as the caller gave them. Their shape is ``before + along + after``, and `along` is that of the ids."""

    data: Array
    indices: Array | None
    weights: Array | None  # lined up with the terms' first axes
    before: Shape
    along: Shape
    after: Shape


def _is_one_fold(reduction: Reduction, layout: Layout) -> bool:
    """The others are quotients of two folds: weighted means, and those of integers."""
    fold, ending = reduction
    return ending.scaling == UNSCALED or (layout.weights is None and not is_integral(fold.accumulator))


def _scratch_per_result(reduction: Reduction, layout: Layout) -> int:
    """Return the most bytes of totals, estimates and divisors that stand behind one element of the result."""
    accumulator = reduction.fold.accumulator
    if not _is_one_fold(reduction, layout):
        return (2 + is_integral(accumulator)) * accumulator.itemsize
    return 0 if accumulator == reduction.fold.out else accumulator.itemsize


def compute(backend: Backend, reduction: Reduction, layout: Layout, by: Ids | Grouping, subject: str = "") -> Any:
    """Return the result as the caller's kind of array. `subject` is what an error calls the segments."""
    segments, out_type = segment_count(by), reduction.fold.out
    shape = (*layout.before, segments, *layout.after)
    size = math.prod(shape)
    scratch = size * _scratch_per_result(reduction, layout) + 8 * segments if size else 0
    require_room(backend, subject or count_of_segments(segments), shape, out_type, scratch)
    return backend.export(_reduce(backend, reduction, layout, by) if size else backend.empty(shape, out_type), shape)


def _reduce(backend: Backend, reduction: Reduction, layout: Layout, by: Ids | Grouping) -> Array:
    """Return the (panels, segments, width) results."""
    (fold, ending), count = reduction, math.prod(layout.along)
    rows = count if layout.indices is None else layout.data.shape[0]
    data = backend.panels(layout.data, (math.prod(layout.before), rows, math.prod(layout.after)))
    terms = terms_of(data, layout.indices, count, _weights(backend, layout, fold.accumulator))
    if _is_one_fold(reduction, layout):
        return backend.fold(fold, terms, by, ending)

    by = backend.for_several_folds(by) if isinstance(by, Ids) else by

    def total(terms: Terms, accumulator: DType) -> Array:
        return backend.fold(
            Fold("add", native(terms.data.dtype), accumulator, accumulator), terms, by, Ending(), keep=False
        )

    weights, estimates = terms.weights, None
    if is_integral(fold.accumulator) and (weights is not None or fold.data.itemsize == 8):
        float_weights = _weights(backend, layout, FLOAT64)
        estimates = total(terms._replace(weights=float_weights), FLOAT64)
        if not is_integral(fold.out):
            weights = float_weights
    if weights is None:
        divisor_terms = terms_of(backend.panels(ones(count, INT64), (1, count, 1)), None, count)
    else:
        divisor_terms = terms_of(weights, None, count, weights if ending.scaling == BY_ROOT else None)
    divisors = total(divisor_terms, divisor_terms.data.dtype)
    return backend.divide(total(terms, fold.accumulator), estimates, divisors, ending.scaling, fold.out)


def ones(count: int, dtype: DType) -> Array:
    """Return terms whose sums are counts. Every backend reads them from one element."""
    return np.broadcast_to(dtype.type(1), count)


def _weights(backend: Backend, layout: Layout, dtype: DType) -> Array | None:
    if layout.weights is None:
        return None
    axis, shape = len(layout.before), layout.weights.shape
    panels = shape[:axis] if math.prod(shape[:axis]) == 1 else layout.before
    groups = shape[axis + len(layout.along) :]
    weights = backend.contiguous(layout.weights, dtype, panels + layout.along + groups)
    return weights.reshape((math.prod(panels), math.prod(layout.along), math.prod(groups)))
