"""The reductions over selected rows of a table."""

from typing import Any

from segred._ops.reduce.segment import SPARSE, reduce_segments
from segred._runtime.arguments import Validate
from segred._runtime.dispatch import entry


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
    skipna: bool = False,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``segment_sum(data[indices], segment_ids)``, without building ``data[indices]``.

    `indices` is as long as `segment_ids`, and may repeat. One outside ``[0, len(data))`` is an `IndexError`, or with
    ``validate=False`` selects a row of zeros. The shape of `weights` is the beginning of that of ``data[indices]``.
    `sparse_grad` is as in `gather`. The result has shape ``(num_segments, *data.shape[1:])``.

    >>> segred.sparse_segment_sum([1.0, 2.0, 4.0], [2, 0, 2], [0, 0, 1])
    array([5., 4.])
    """
    return _reduce(
        "sum",
        data,
        indices,
        segment_ids,
        num_segments,
        sparse_grad,
        deterministic,
        validate,
        weights=weights,
        exact=exact,
        dtype=dtype,
        skipna=skipna,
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
    fill_value: Any = None,
    skipna: bool = False,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``segment_mean(data[indices], segment_ids)``, without building ``data[indices]``.

    An empty segment holds `fill_value`. Other arguments, errors and the result's shape are as in `sparse_segment_sum`.

    >>> segred.sparse_segment_mean([1.0, 2.0, 4.0], [2, 0, 2], [0, 0, 1])
    array([2.5, 4. ])
    """
    return _reduce(
        "mean",
        data,
        indices,
        segment_ids,
        num_segments,
        sparse_grad,
        deterministic,
        validate,
        weights=weights,
        exact=exact,
        dtype=dtype,
        fill_value=fill_value,
        skipna=skipna,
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
    skipna: bool = False,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``segment_sqrt_n(data[indices], segment_ids)``, without building ``data[indices]``.

    Arguments, errors and the result's shape are as in `sparse_segment_sum`.

    >>> segred.sparse_segment_sqrt_n([1.0, 2.0], [0, 1], [0, 0], weights=[3.0, 4.0])
    array([2.2])
    """
    return _reduce(
        "sqrt_n",
        data,
        indices,
        segment_ids,
        num_segments,
        sparse_grad,
        deterministic,
        validate,
        weights=weights,
        exact=exact,
        skipna=skipna,
    )


@entry
def sparse_segment_min(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    fill_value: Any = None,
    skipna: bool = False,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``segment_min(data[indices], segment_ids)``, without building ``data[indices]``.

    An empty segment holds `fill_value`, by default 0. Other arguments, errors and the result's shape are as in
    `sparse_segment_sum`.

    >>> segred.sparse_segment_min([1.0, 2.0, 4.0], [2, 0, 2], [0, 0, 1])
    array([1., 4.])
    """
    return _reduce(
        "min",
        data,
        indices,
        segment_ids,
        num_segments,
        sparse_grad,
        deterministic,
        validate,
        fill_value=fill_value,
        skipna=skipna,
    )


@entry
def sparse_segment_max(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    fill_value: Any = None,
    skipna: bool = False,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``segment_max(data[indices], segment_ids)``, without building ``data[indices]``.

    An empty segment holds `fill_value`, by default 0. Other arguments, errors and the result's shape are as in
    `sparse_segment_sum`.

    >>> segred.sparse_segment_max([1.0, 2.0, 4.0], [1, 0, 2], [0, 0, 2])
    array([2., 0., 4.])
    """
    return _reduce(
        "max",
        data,
        indices,
        segment_ids,
        num_segments,
        sparse_grad,
        deterministic,
        validate,
        fill_value=fill_value,
        skipna=skipna,
    )


def _reduce(
    operation: str,
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None,
    sparse_grad: bool,
    deterministic: bool | None,
    validate: Validate,
    **options: Any,
) -> Any:
    options |= {"indices": indices, "sparse_grad": sparse_grad}
    return reduce_segments(SPARSE, operation, data, segment_ids, num_segments, deterministic, validate, 0, **options)
