"""The softmax family, for attention over segments."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import SORTED, UNSORTED, segment_statistic


@entry
def unsorted_segment_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return ``exp(data)``, divided by its sum over the rows that share a segment id.

    The result has the shape of `data`, and each column is normalised by itself. Large values do not overflow. A
    dropped row, and each row of a segment of only -inf, gets 0. Integers give the floats that
    `unsorted_segment_mean` does. Arguments and errors are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_softmax([0.0, 1000.0, 0.0, 7.0], [0, 1, 0, -1])
    array([0.5, 1. , 0.5, 0. ])
    """
    return segment_statistic(UNSORTED, "softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_softmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_softmax([0.0, 0.0, 1000.0], [0, 0, 1])
    array([0.5, 0.5, 1. ])
    """
    return segment_statistic(SORTED, "softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_log_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the log of `unsorted_segment_softmax`, without the underflow of taking it afterwards.

    A dropped row, and each row of a segment of only -inf, gets -inf.

    >>> segred.unsorted_segment_log_softmax([0.0, 5.0, 1000.0], [1, 0, 1])
    array([-1000.,     0.,     0.])
    """
    return segment_statistic(UNSORTED, "log_softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_log_softmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_log_softmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_log_softmax([0.0, 1000.0, 5.0], [0, 0, 1])
    array([-1000.,     0.,     0.])
    """
    return segment_statistic(SORTED, "log_softmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_logsumexp(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the log of the sum of ``exp(data)`` over the rows that share a segment id, without overflow.

    An empty segment, or one of only -inf, holds -inf. Integers give the floats that `unsorted_segment_mean` does.
    Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_logsumexp([1000.0, 3.0, 1000.0], [2, 0, 2]).round(4).tolist()
    [3.0, -inf, 1000.6931]
    """
    return segment_statistic(UNSORTED, "logsumexp", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_logsumexp(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_logsumexp` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_logsumexp([1000.0, 1000.0], [0, 0]).round(4)
    array([1000.6931])
    """
    return segment_statistic(SORTED, "logsumexp", data, segment_ids, num_segments, axis, deterministic, validate)
