"""The statistics over unsorted and sorted ids."""

from typing import Any

from segred._core.dtypes import INT64, component, native
from segred._core.settings import SEGMENTS
from segred._ops.reduce.folds import float_type, require_order
from segred._ops.reduce.segment import SORTED, UNSORTED, as_segment_ids, as_skipna, as_terms
from segred._ops.statistics.primitives import Statistic
from segred._runtime.arguments import Validate, as_count, as_ids_axis, as_validate, fill_bits
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.operands import require_together


@entry
def unsorted_segment_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``exp(data)``, divided by its sum over the rows that share a segment id.

    The result has the shape of `data`, and each column is normalised by itself. Large values do not overflow. A
    dropped row, and each row of a segment of only -inf, gets 0. Integers give the floats that
    `unsorted_segment_mean` does. Arguments and errors are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_softmax([0.0, 1000.0, 0.0, 7.0], [0, 1, 0, -1])
    array([0.5, 1. , 0.5, 0. ])
    """
    return _statistic(UNSORTED, "softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_softmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_softmax([0.0, 0.0, 1000.0], [0, 0, 1])
    array([0.5, 0.5, 1. ])
    """
    return _statistic(SORTED, "softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_log_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the log of `unsorted_segment_softmax`, without the underflow of taking it afterwards.

    A dropped row, and each row of a segment of only -inf, gets -inf.

    >>> segred.unsorted_segment_log_softmax([0.0, 5.0, 1000.0], [1, 0, 1])
    array([-1000.,     0.,     0.])
    """
    return _statistic(UNSORTED, "log_softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_log_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_log_softmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_log_softmax([0.0, 1000.0, 5.0], [0, 0, 1])
    array([-1000.,     0.,     0.])
    """
    return _statistic(SORTED, "log_softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_logsumexp(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the log of the sum of ``exp(data)`` over the rows that share a segment id, without overflow.

    An empty segment, or one of only -inf, holds -inf. Integers give the floats that `unsorted_segment_mean` does.
    Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_logsumexp([1000.0, 3.0, 1000.0], [2, 0, 2]).round(4).tolist()
    [3.0, -inf, 1000.6931]
    """
    return _statistic(UNSORTED, "logsumexp", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_logsumexp(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_logsumexp` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_logsumexp([1000.0, 1000.0], [0, 0]).round(4)
    array([1000.6931])
    """
    return _statistic(SORTED, "logsumexp", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_argmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the position along `axis` of the largest of the rows that share a segment id, as int64.

    The first NaN wins, or else the first of equal values. An empty segment holds -1. Ids of several axes count their
    positions in C order. Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_argmax([3, 3], [1, 1], 2)
    array([-1,  0])
    """
    return _statistic(UNSORTED, "argmax", data, segment_ids, num_segments, axis, deterministic, validate, skipna=skipna)


@entry
def segment_argmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_argmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_argmax([1.0, 4.0, 2.0], [0, 0, 2])
    array([ 1, -1,  2])
    """
    return _statistic(SORTED, "argmax", data, segment_ids, num_segments, axis, deterministic, validate, skipna=skipna)


@entry
def unsorted_segment_argmin(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the position of the smallest of the rows that share a segment id, as `unsorted_segment_argmax` does.

    >>> segred.unsorted_segment_argmin([4.0, 2.0, 1.0], [2, 0, 2])
    array([ 1, -1,  2])
    """
    return _statistic(UNSORTED, "argmin", data, segment_ids, num_segments, axis, deterministic, validate, skipna=skipna)


@entry
def segment_argmin(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_argmin` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_argmin([1.0, 4.0, 2.0], [0, 0, 2])
    array([ 0, -1,  2])
    """
    return _statistic(SORTED, "argmin", data, segment_ids, num_segments, axis, deterministic, validate, skipna=skipna)


@entry
def unsorted_segment_var(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the variance of the rows that share a segment id. A large mean costs it no digits.

    The squared distances from the mean of n rows are divided by ``n - ddof``. An empty segment holds `fill_value`,
    by default 0, and any other of at most `ddof` rows NaN. Complex data gives a real result, and integers the floats
    that `unsorted_segment_mean` does. Other arguments, dropped rows and the result's shape are as in
    `unsorted_segment_sum`.

    >>> segred.unsorted_segment_var([1.0, 7.0, 5.0], [2, 0, 2], ddof=1)
    array([nan,  0.,  8.])
    """
    return _statistic(
        UNSORTED,
        "var",
        data,
        segment_ids,
        num_segments,
        axis,
        deterministic,
        validate,
        ddof,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def segment_var(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_var` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_var(1e9 + np.arange(3), [0, 0, 0]).tolist() == [2 / 3]
    True
    """
    return _statistic(
        SORTED,
        "var",
        data,
        segment_ids,
        num_segments,
        axis,
        deterministic,
        validate,
        ddof,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def unsorted_segment_std(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return the square root of `unsorted_segment_var`. Where that is 0, so is the gradient.

    >>> segred.unsorted_segment_std([1.0, 7.0, 5.0], [2, 0, 2])
    array([0., 0., 2.])
    """
    return _statistic(
        UNSORTED,
        "std",
        data,
        segment_ids,
        num_segments,
        axis,
        deterministic,
        validate,
        ddof,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def segment_std(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `unsorted_segment_std` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_std([1.0, 5.0, 7.0], [0, 0, 1])
    array([2., 0.])
    """
    return _statistic(
        SORTED,
        "std",
        data,
        segment_ids,
        num_segments,
        axis,
        deterministic,
        validate,
        ddof,
        fill_value=fill_value,
        skipna=skipna,
    )


def _statistic(
    prefix: str,
    operation: str,
    data: Any,
    segment_ids: Any,
    num_segments: int | None,
    axis: int,
    deterministic: bool | None,
    validate: Validate,
    ddof: int = 0,
    fill_value: Any = None,
    skipna: bool = False,
) -> Any:
    lazy, ddof = operation in ("var", "std"), as_count(ddof, "ddof")
    by = as_segment_ids(prefix, operation, segment_ids, num_segments, as_validate(validate), lazy)
    data = as_terms(data, by, lazy)
    if operation not in ("var", "std"):
        require_order(operation, data.dtype)
    dtype = INT64 if operation in ("argmin", "argmax") else component(float_type(native(data.dtype)))
    axis, fill = (
        as_ids_axis(axis, data.shape, by.shape),
        0 if fill_value is None else fill_bits(fill_value, dtype, "fill_value"),
    )
    require_together({"data": data, "segment_ids": by.given})
    setting, skipna = resolve_mode(deterministic, [data, by.given], SEGMENTS), as_skipna(skipna, data, data.dtype)
    return apply(
        Statistic(operation, data, dtype, ddof, skipna=skipna, fill=fill, by=by, axis=axis, deterministic=setting)
    ).raw
