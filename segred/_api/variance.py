"""How far each segment's rows spread."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import SORTED, UNSORTED, segment_statistic


@entry
def unsorted_segment_var(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the variance of the rows that share a segment id. A large mean costs it no digits.

    The squared distances from the mean of n rows are divided by ``n - ddof``. An empty segment holds 0, and any other
    of at most `ddof` rows NaN. Complex data gives a real result, and integers the floats that `unsorted_segment_mean`
    does. Other arguments, dropped rows and the result's shape are as in `unsorted_segment_sum`.

    >>> segred.unsorted_segment_var([1.0, 7.0, 5.0], [2, 0, 2], ddof=1)
    array([nan,  0.,  8.])
    """
    return segment_statistic(UNSORTED, "var", data, segment_ids, num_segments, axis, deterministic, validate, ddof)


@entry
def segment_var(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_var` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_var(1e9 + np.arange(3), [0, 0, 0]).tolist() == [2 / 3]
    True
    """
    return segment_statistic(SORTED, "var", data, segment_ids, num_segments, axis, deterministic, validate, ddof)


@entry
def unsorted_segment_std(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the square root of `unsorted_segment_var`. Where that is 0, so is the gradient.

    >>> segred.unsorted_segment_std([1.0, 7.0, 5.0], [2, 0, 2])
    array([0., 0., 2.])
    """
    return segment_statistic(UNSORTED, "std", data, segment_ids, num_segments, axis, deterministic, validate, ddof)


@entry
def segment_std(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    ddof: int = 0,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return `unsorted_segment_std` for ids that are sorted and not negative, as in `segment_sum`.

    >>> segred.segment_std([1.0, 5.0, 7.0], [0, 0, 1])
    array([2., 0.])
    """
    return segment_statistic(SORTED, "std", data, segment_ids, num_segments, axis, deterministic, validate, ddof)
