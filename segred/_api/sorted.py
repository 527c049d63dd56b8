"""Reductions over sorted ids, which need no sort."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import SORTED, reduce_segments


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
    deterministic: bool | None = None,
    validate: bool = True,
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
        axis=axis,
        weights=weights,
        dtype=dtype,
        exact=exact,
    )


@entry
def segment_prod(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    dtype: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Multiply the consecutive rows of `data` that share a segment id.

    An empty segment holds 1. Arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_prod([3.0, 2.0, 4.0], [0, 0, 2])
    array([6., 1., 4.])
    """
    return reduce_segments(
        SORTED, "prod", data, segment_ids, num_segments, deterministic, validate, axis=axis, dtype=dtype
    )


@entry
def segment_min(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Take the minimum of the consecutive rows of `data` that share a segment id.

    Any NaN gives NaN, and -0.0 is less than 0.0. An empty segment holds `fill_value`, by default 0. Other arguments,
    errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_min([3.0, 2.0, 4.0], [0, 0, 2])
    array([2., 0., 4.])
    """
    return reduce_segments(
        SORTED, "min", data, segment_ids, num_segments, deterministic, validate, axis=axis, fill_value=fill_value
    )


@entry
def segment_max(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    fill_value: Any = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Take the maximum of the consecutive rows of `data` that share a segment id.

    Any NaN gives NaN, and 0.0 is greater than -0.0. An empty segment holds `fill_value`, by default 0. Other
    arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_max([3.0, 2.0, 4.0], [0, 0, 2], fill_value=-np.inf)
    array([  3., -inf,   4.])
    """
    return reduce_segments(
        SORTED, "max", data, segment_ids, num_segments, deterministic, validate, axis=axis, fill_value=fill_value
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
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Average the consecutive rows of `data` that share a segment id.

    The sum is divided by the number of rows, or by the sum of the `weights`; a zero divisor gives 0. Integers keep
    their dtype, and the mean is truncated towards zero. Arguments, errors and the result's shape are as in
    `segment_sum`.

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
        axis=axis,
        weights=weights,
        dtype=dtype,
        exact=exact,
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
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Sum the consecutive rows of `data` that share a segment id, and divide by the square root of their number.

    With `weights` the divisor is the root of the sum of their squares; a zero divisor gives 0. Integers of 8 or 16
    bits give float32, and others float64. Arguments, errors and the result's shape are as in `segment_sum`.

    >>> segred.segment_sqrt_n([1.0, 1.0, 1.0, 1.0, 7.0], [0, 0, 0, 0, 1])
    array([2., 7.])
    """
    return reduce_segments(
        SORTED,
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
