"""Where each segment's extreme stands."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import SORTED, UNSORTED, segment_statistic


@entry
def unsorted_segment_argmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the position along `axis` of the largest of the rows that share a segment id, as int64.

    The first NaN wins, or else the first of equal values. An empty segment holds -1. Ids of several axes count their
    positions in C order. Arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_argmax([3, 3], [1, 1], 2)
    array([-1,  0])
    """
    return segment_statistic(UNSORTED, "argmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_argmax(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_argmax` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_argmax([1.0, 4.0, 2.0], [0, 0, 2])
    array([ 1, -1,  2])
    """
    return segment_statistic(SORTED, "argmax", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def unsorted_segment_argmin(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the position of the smallest of the rows that share a segment id, as `unsorted_segment_argmax` does.

    >>> segred.unsorted_segment_argmin([4.0, 2.0, 1.0], [2, 0, 2])
    array([ 1, -1,  2])
    """
    return segment_statistic(UNSORTED, "argmin", data, segment_ids, num_segments, axis, deterministic, validate)


@entry
def segment_argmin(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_argmin` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_argmin([1.0, 4.0, 2.0], [0, 0, 2])
    array([ 0, -1,  2])
    """
    return segment_statistic(SORTED, "argmin", data, segment_ids, num_segments, axis, deterministic, validate)
