"""Reductions over ids in any order."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import UNSORTED, reduce_segments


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
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Sum the rows of `data` that share a segment id.

    Args:
        data: A NumPy array, a list, a device array or a Dask array. The work runs where it lives.
        segment_ids: Integers in any order, of shape ``data.shape[axis:axis + segment_ids.ndim]``, or a `Segments`.
            A row with a negative id is dropped, and an id of `num_segments` or more is an `IndexError`.
        num_segments: By default the largest id + 1.
        axis: The axis of `data` at which the ids' axes begin.
        weights: Factors for the rows. They have the ids' shape, or with another rank the beginning of `data`'s.
        dtype: The type that the terms are converted to, and that of the result. By default it is that of `data`, but
            int64 for bools and for integers other than uint64.
        exact: If true, a sum is the true sum of its terms, rounded once, in whatever order they come.
        deterministic: If true, a segment's bits depend only on its own rows and their order, on any device. That is
            the default, unless `deterministic_mode` or the environment turns it off.
        validate: If false, the ids' values go unchecked and rows with an id out of range are dropped.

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
        axis=axis,
        weights=weights,
        dtype=dtype,
        exact=exact,
    )


@entry
def unsorted_segment_prod(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    dtype: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Multiply the rows of `data` that share a segment id.

    An empty segment holds 1. Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_prod([3.0, 2.0, 4.0], [2, 0, 2])
    array([ 2.,  1., 12.])
    """
    return reduce_segments(
        UNSORTED, "prod", data, segment_ids, num_segments, deterministic, validate, axis=axis, dtype=dtype
    )


@entry
def unsorted_segment_min(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Take the minimum of the rows of `data` that share a segment id.

    Any NaN gives NaN, and -0.0 is less than 0.0. An empty segment holds `fill_value`, by default the dtype's
    highest finite value. Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_min([3.0, 2.0, 4.0], [2, 0, 2], fill_value=np.inf)
    array([ 2., inf,  3.])
    """
    return reduce_segments(
        UNSORTED, "min", data, segment_ids, num_segments, deterministic, validate, axis=axis, fill_value=fill_value
    )


@entry
def unsorted_segment_max(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Take the maximum of the rows of `data` that share a segment id.

    Any NaN gives NaN, and 0.0 is greater than -0.0. An empty segment holds `fill_value`, by default the dtype's
    lowest finite value. Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_max(np.array([3, 2, 4], np.int8), [2, 0, 2])
    array([   2, -128,    4], dtype=int8)
    """
    return reduce_segments(
        UNSORTED, "max", data, segment_ids, num_segments, deterministic, validate, axis=axis, fill_value=fill_value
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
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Average the rows of `data` that share a segment id.

    The sum is divided by the number of rows, or by the sum of the `weights`; a zero divisor gives 0. Without `dtype`,
    integers of 8 or 16 bits give float32, and others float64. Arguments, dropped rows and the result's shape are as in
    `unsorted_segment_sum`.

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
        axis=axis,
        weights=weights,
        dtype=dtype,
        exact=exact,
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
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Sum the rows of `data` that share a segment id, and divide by the square root of their number.

    With `weights` the divisor is the root of the sum of their squares. There is no `dtype`. All else is as
    in `unsorted_segment_mean`.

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
        axis=axis,
        weights=weights,
        exact=exact,
    )
