"""What follows from the order and the number of a segment's rows: running sums, the first, the last and the count."""

from typing import Any

from segred._core.settings import SEGMENTS
from segred._ops.pointwise import data_for
from segred._ops.reduce.folds import sum_type
from segred._ops.reduce.scans import RunningSum
from segred._ops.reduce.segment import SORTED, UNSORTED, as_segment_ids, as_skipna, as_terms, reduce_segments
from segred._runtime.arguments import Validate, as_dtype, as_ids_axis, as_validate
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.operands import require_together


@entry
def unsorted_segment_cumsum(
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
    """Return for each row the sum of the rows with its segment id, up to and including itself.

    The result has the shape of `data`, and each row the bits of the `unsorted_segment_sum` of the rows so far. A
    dropped row gets 0. With `skipna`, an element that is NaN gets the sum before it. Arguments, errors and the
    result's type are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_cumsum([1.0, 2.0, 4.0, 8.0], [2, 0, 2, -1])
    array([1., 2., 5., 0.])
    """
    return _cumsum(UNSORTED, data, segment_ids, num_segments, axis, dtype, skipna, deterministic, validate)


@entry
def segment_cumsum(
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
    """Return `unsorted_segment_cumsum` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_cumsum([1, 2, 4], [0, 0, 1])
    array([1, 3, 4])
    """
    return _cumsum(SORTED, data, segment_ids, num_segments, axis, dtype, skipna, deterministic, validate)


@entry
def unsorted_segment_first(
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
    """Return the first of the rows that share a segment id.

    With `skipna` that is each column's first value that is not NaN. An empty segment holds `fill_value`, by default 0.
    Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_first([np.nan, 2.0, 4.0], [2, 0, 2], skipna=True)
    array([2., 0., 4.])
    """
    return reduce_segments(
        UNSORTED,
        "first",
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
def segment_first(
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
    """Return `unsorted_segment_first` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_first([1, 2, 4], [0, 0, 2], fill_value=-1)
    array([ 1, -1,  4])
    """
    return reduce_segments(
        SORTED,
        "first",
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
def unsorted_segment_last(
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
    """Return the last of the rows that share a segment id, as `unsorted_segment_first` returns the first.

    >>> segred.unsorted_segment_last([1.0, 2.0, 4.0], [2, 0, 2])
    array([2., 0., 4.])
    """
    return reduce_segments(
        UNSORTED,
        "last",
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
def segment_last(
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
    """Return `unsorted_segment_last` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_last([1, 2, 4], [0, 0, 1])
    array([2, 4])
    """
    return reduce_segments(
        SORTED,
        "last",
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
def unsorted_segment_count(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Count the rows that share a segment id; or with `skipna`, each column's values that are not NaN.

    The counts are int64. Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_count([np.nan, 2.0, 4.0], [2, 0, 2], skipna=True)
    array([1, 0, 1])
    """
    return reduce_segments(
        UNSORTED, "count", data, segment_ids, num_segments, deterministic, validate, axis, skipna=skipna
    )


@entry
def segment_count(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_count` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_count([1.0, np.nan, 4.0], [0, 0, 1])
    array([2, 1])
    """
    return reduce_segments(
        SORTED, "count", data, segment_ids, num_segments, deterministic, validate, axis, skipna=skipna
    )


def _cumsum(
    prefix: str,
    data: Any,
    segment_ids: Any,
    num_segments: int | None,
    axis: int,
    dtype: Any,
    skipna: bool,
    deterministic: bool | None,
    validate: Validate,
) -> Any:
    by = as_segment_ids(prefix, "cumsum", segment_ids, num_segments, as_validate(validate))
    data = as_terms(data, by)
    axis, out = as_ids_axis(axis, data.shape, by.shape), sum_type(data.dtype) if dtype is None else as_dtype(dtype)
    require_together({"data": data, "segment_ids": by.given})
    setting, skipna = resolve_mode(deterministic, [data, by.given], SEGMENTS), as_skipna(skipna, data, out)
    return apply(
        RunningSum(data_for(data, "data", out), out, skipna=skipna, by=by, axis=axis, deterministic=setting)
    ).raw
