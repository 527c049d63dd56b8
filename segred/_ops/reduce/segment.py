"""The reductions over unsorted and sorted ids."""

from typing import Any

import numpy as np

from segred._core.dtypes import DType, component, is_integral, native
from segred._core.settings import SEGMENTS
from segred._ops.pointwise import data_for, mapped, weights_for
from segred._ops.reduce.folds import default_result
from segred._ops.reduce.primitives import Reduce
from segred._ops.reduce.unique import as_sparse_grad, selection_of
from segred._ops.segments import ids_of
from segred._runtime.adapters import Operand
from segred._runtime.arguments import (
    Validate,
    as_dtype,
    as_ids_axis,
    as_indices,
    as_segment_count,
    as_validate,
    as_weights,
    fill_bits,
    require_factor_type,
)
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.ids import AnyIds, PlainIds, Rule
from segred._runtime.operands import as_flag, as_operand, require_together, wrap

# The prefixes of the functions' names.
UNSORTED, SORTED, SPARSE = "unsorted_segment_", "segment_", "sparse_segment_"


@entry
def unsorted_segment_sum(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Sum the rows of `data` that share a segment id.

    Args:
        data: A NumPy array, a list, a device array or a Dask array. The work runs where it lives. A scalar stands for
            each row.
        segment_ids: Integers in any order, of shape ``data.shape[axis:axis + segment_ids.ndim]``, or a `Segments`.
            A row with a negative id is dropped, and an id of `num_segments` or more is an `IndexError`.
        num_segments: By default the largest id + 1.
        axis: The axis of `data` at which the ids' axes begin.
        weights: Factors for the rows. They have the ids' shape, or with another rank the beginning of `data`'s.
            Axes of length 1 may follow.
        dtype: The type that the terms are converted to, and that of the result. By default it is that of `data`, but
            int64 for bools and for integers other than uint64.
        exact: If true, a sum is the true sum of its terms, rounded once, in whatever order they come.
        skipna: If true, an element that is NaN is left out, with its weight, and a segment of only those is empty.
        deterministic: If true, a segment's bits depend only on its own rows and their order, on any device. That is
            the default, unless `deterministic_mode` or the environment turns it off.
        validate: If false, the ids' values go unchecked and rows with an id out of range are dropped. If "deferred",
            a GPU drops them too, and a later call or `segred.cuda.synchronize` raises the error.

    Returns:
        An array of the kind of `data`, with one axis of length `num_segments` in place of the ids' axes. An empty
        segment holds 0.

    >>> segred.unsorted_segment_sum(np.array([1.0, 2.0, 4.0]), np.array([2, 0, 2]), 3)
    array([2., 0., 5.])
    """
    return reduce_segments(
        UNSORTED,
        "sum",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        weights,
        exact,
        dtype,
        skipna=skipna,
    )


@entry
def unsorted_segment_prod(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    dtype: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Multiply the rows of `data` that share a segment id.

    An empty segment holds 1. Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_prod([3.0, 2.0, 4.0], [2, 0, 2])
    array([ 2.,  1., 12.])
    """
    return reduce_segments(
        UNSORTED, "prod", data, segment_ids, num_segments, deterministic, validate, axis, dtype=dtype, skipna=skipna
    )


@entry
def unsorted_segment_min(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Take the minimum of the rows of `data` that share a segment id.

    Any NaN gives NaN, and -0.0 is less than 0.0. An empty segment holds `fill_value`, by default the dtype's
    highest finite value. Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_min([3.0, 2.0, 4.0], [2, 0, 2], fill_value=np.inf)
    array([ 2., inf,  3.])
    """
    return reduce_segments(
        UNSORTED,
        "min",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def unsorted_segment_max(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Take the maximum of the rows of `data` that share a segment id.

    Any NaN gives NaN, and 0.0 is greater than -0.0. An empty segment holds `fill_value`, by default the dtype's
    lowest finite value. Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_max(np.array([3, 2, 4], np.int8), [2, 0, 2])
    array([   2, -128,    4], dtype=int8)
    """
    return reduce_segments(
        UNSORTED,
        "max",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def unsorted_segment_mean(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Average the rows of `data` that share a segment id.

    The sum is divided by the number of rows, or by the sum of the `weights`; a zero divisor gives 0. An empty segment
    holds `fill_value`, by default 0. Without `dtype`, integers of 8 or 16 bits give float32, and others float64. Other
    arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_mean([1, 2, 4], [2, 0, 2])
    array([2. , 0. , 2.5])
    """
    return reduce_segments(
        UNSORTED,
        "mean",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        weights,
        exact,
        dtype,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def unsorted_segment_sqrt_n(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Sum the rows of `data` that share a segment id, and divide by the square root of their number.

    With `weights` the divisor is the root of the sum of their squares. There is no `dtype` or
    `fill_value`. All else is as in `unsorted_segment_mean`.

    >>> segred.unsorted_segment_sqrt_n([1.0, 1.0, 7.0, 1.0, 1.0], [1, 1, 0, 1, 1])
    array([7., 2.])
    """
    return reduce_segments(
        UNSORTED,
        "sqrt_n",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        weights,
        exact,
        skipna=skipna,
    )


@entry
def segment_sum(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Sum the consecutive rows of `data` that share a segment id.

    `segment_ids` is 1-D and sorted, or a `Segments` in any order. An id that decreases is a `ValueError`, and one
    outside ``[0, num_segments)`` an `IndexError`. The result has `num_segments` entries along `axis`, and an empty
    segment holds 0. Other arguments, and the result's bits, are those of `unsorted_segment_sum`.

    >>> segred.segment_sum([[1, 2], [3, 4], [5, 6]], [0, 0, 2])
    array([[4, 6],
           [0, 0],
           [5, 6]])
    """
    return reduce_segments(
        SORTED,
        "sum",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        weights,
        exact,
        dtype,
        skipna=skipna,
    )


@entry
def segment_prod(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    dtype: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Multiply the consecutive rows of `data` that share a segment id.

    An empty segment holds 1. Arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_prod([3.0, 2.0, 4.0], [0, 0, 2])
    array([6., 1., 4.])
    """
    return reduce_segments(
        SORTED, "prod", data, segment_ids, num_segments, deterministic, validate, axis, dtype=dtype, skipna=skipna
    )


@entry
def segment_min(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Take the minimum of the consecutive rows of `data` that share a segment id.

    Any NaN gives NaN, and -0.0 is less than 0.0. An empty segment holds `fill_value`, by default 0. Other arguments,
    errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_min([3.0, 2.0, 4.0], [0, 0, 2])
    array([2., 0., 4.])
    """
    return reduce_segments(
        SORTED,
        "min",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def segment_max(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Take the maximum of the consecutive rows of `data` that share a segment id.

    Any NaN gives NaN, and 0.0 is greater than -0.0. An empty segment holds `fill_value`, by default 0. Other
    arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_max([3.0, 2.0, 4.0], [0, 0, 2], fill_value=-np.inf)
    array([  3., -inf,   4.])
    """
    return reduce_segments(
        SORTED,
        "max",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def segment_mean(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Average the consecutive rows of `data` that share a segment id.

    The sum is divided by the number of rows, or by the sum of the `weights`; a zero divisor gives 0. Integers keep
    their dtype, and the mean is truncated towards zero. An empty segment holds `fill_value`, by default 0. Other
    arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_mean([1.0, 4.0, 8.0], [0, 0, 1], weights=[2.0, 1.0, 5.0])
    array([2., 8.])
    """
    return reduce_segments(
        SORTED,
        "mean",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        axis,
        weights,
        exact,
        dtype,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def segment_sqrt_n(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    weights: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Sum the consecutive rows of `data` that share a segment id, and divide by the square root of their number.

    With `weights` the divisor is the root of the sum of their squares; a zero divisor gives 0. Integers of 8 or 16
    bits give float32, and others float64. Arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_sqrt_n([1.0, 1.0, 1.0, 1.0, 7.0], [0, 0, 0, 0, 1])
    array([2., 7.])
    """
    return reduce_segments(
        SORTED, "sqrt_n", data, segment_ids, num_segments, deterministic, validate, axis, weights, exact, skipna=skipna
    )


def reduce_segments(
    prefix: str,
    operation: str,
    data: Any,
    segment_ids: Any,
    num_segments: int | None,
    deterministic: bool | None,
    validate: Validate,
    axis: int,
    weights: Any = None,
    exact: bool = False,
    dtype: Any = None,
    *,
    fill_value: Any = None,
    indices: Any = None,
    sparse_grad: bool = False,
    skipna: bool = False,
) -> Any:
    validate, lazy = as_validate(validate), prefix != SPARSE
    by = as_segment_ids(prefix, operation, segment_ids, num_segments, validate, lazy)
    data = as_operand(data, "data") if prefix == SPARSE else as_terms(data, by, lazy)
    out, fill = default_result(operation, native(data.dtype), prefix != UNSORTED)
    out = out if dtype is None else as_dtype(dtype)
    fill = fill if fill_value is None else fill_bits(fill_value, component(out), "fill_value")
    skipna = as_skipna(skipna, data, data.dtype if dtype is None else out)
    rows: AnyIds | None = None
    if prefix == SPARSE:
        indices, terms_shape = as_indices(indices, data.shape, by.shape), by.shape + data.shape[1:]
        rows = PlainIds(indices, data.shape[0], Rule("indices", prefix + operation, validate))
    else:
        axis, terms_shape = as_ids_axis(axis, data.shape, by.shape), data.shape
    if weights is not None:
        weights = as_weights(weights, terms_shape, axis, by.shape, lazy)
        if dtype is None:
            require_factor_type("weights", weights.dtype, "data", data.dtype, "convert data")

    operands = {"data": data, "weights": weights, "segment_ids": by.given, "indices": indices}
    require_together(operands)
    setting = resolve_mode(deterministic, list(operands.values()), SEGMENTS, exact)
    sparse_grad = as_sparse_grad(sparse_grad, data, "data")
    if rows is not None and sparse_grad and dtype is not None:  # a conversion of the table would have a dense gradient
        selection, rows = selection_of(data, rows)
        data, sparse_grad = apply(selection.replace(sparse_grad=True)), False
    if dtype is not None:
        weights = None if weights is None else weights_for(weights, "weights", out)
        data = data_for(data, "data", out, is_mean=operation == "mean")
    return apply(
        Reduce(operation, data, out, weights, rows, fill, sparse_grad, skipna, by=by, axis=axis, deterministic=setting)
    ).raw


def as_terms(data: Any, by: AnyIds, lazy: bool = False) -> Operand:
    """Take in the argument `data`. A scalar stands for each row, and a number goes to the ids' library and device."""
    terms, ids = as_operand(data, "data", lazy=lazy), by.given
    if terms.shape or not by.shape:
        return terms
    if type(terms.raw) is np.ndarray:
        is_weak = isinstance(data, int | float | complex) and not isinstance(data, np.generic)
        terms = wrap(ids.adapter.full(terms, is_weak, by.shape, ids.raw))
    return terms if terms.shape else mapped("copy", terms, shape=by.shape)


def as_skipna(value: Any, data: Operand, converted_to: DType) -> bool:
    """Tell whether NaN is skipped, and may occur."""
    if not as_flag(value, "skipna") or is_integral(data.dtype):
        return False
    if is_integral(converted_to):
        raise TypeError(f"skipna=True cannot go with dtype {converted_to}, in which no value of data would be NaN")
    return True


def as_segment_ids(
    prefix: str, operation: str, segment_ids: Any, num_segments: int | None, validate: Validate, lazy: bool = False
) -> AnyIds:
    is_sorted = prefix != UNSORTED
    rule = Rule("segment_ids", prefix + operation, validate, may_drop=not is_sorted, ascending=is_sorted)
    by = ids_of(segment_ids, as_segment_count(num_segments), rule, lazy)
    if is_sorted and len(by.shape) != 1:
        raise ValueError(f"segment_ids must be 1-D for {rule.function}, not of shape {by.shape}")
    return by
