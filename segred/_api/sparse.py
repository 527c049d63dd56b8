"""Reductions over selected rows of a table, as in an embedding bag."""

from typing import Any

from segred._api.entry import entry
from segred._api.reduce import SPARSE, reduce_segments


@entry
def sparse_segment_sum(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return ``segment_sum(data[indices], segment_ids)``, without building ``data[indices]``.

    `indices` is as long as `segment_ids`, and may repeat. One outside ``[0, len(data))`` is an `IndexError`, or with
    ``validate=False`` selects a row of zeros. The shape of `weights` is the beginning of that of ``data[indices]``.
    The result has shape ``(num_segments, *data.shape[1:])``.

    >>> segred.sparse_segment_sum([1.0, 2.0, 4.0], [2, 0, 2], [0, 0, 1])
    array([5., 4.])
    """
    return reduce_segments(
        SPARSE,
        "sum",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        indices=indices,
        weights=weights,
        dtype=dtype,
        exact=exact,
    )


@entry
def sparse_segment_mean(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    dtype: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return ``segment_mean(data[indices], segment_ids)``, without building ``data[indices]``.

    Arguments, errors and the result's shape are as in `sparse_segment_sum`.

    >>> segred.sparse_segment_mean([1.0, 2.0, 4.0], [2, 0, 2], [0, 0, 1])
    array([2.5, 4. ])
    """
    return reduce_segments(
        SPARSE,
        "mean",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        indices=indices,
        weights=weights,
        dtype=dtype,
        exact=exact,
    )


@entry
def sparse_segment_sqrt_n(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return ``segment_sqrt_n(data[indices], segment_ids)``, without building ``data[indices]``.

    Arguments, errors and the result's shape are as in `sparse_segment_sum`.

    >>> segred.sparse_segment_sqrt_n([1.0, 2.0], [0, 1], [0, 0], weights=[3.0, 4.0])
    array([2.2])
    """
    return reduce_segments(
        SPARSE,
        "sqrt_n",
        data,
        segment_ids,
        num_segments,
        deterministic,
        validate,
        indices=indices,
        weights=weights,
        exact=exact,
    )
