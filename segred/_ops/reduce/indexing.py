"""Gathers by index, and the two sums that undo them: into bins, and over only the ids that are present."""

from __future__ import annotations

from typing import Any

from segred._core.dtypes import INT64, LARGEST_INT, native, position_type
from segred._core.settings import SEGMENTS
from segred._ops.pointwise import copied, data_for
from segred._ops.reduce.folds import sum_type
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.reduce.segment import as_skipna, as_terms
from segred._ops.reduce.unique import as_sparse_grad, ranked
from segred._ops.segments import OffsetsToIds, Segments, ids_of
from segred._runtime.adapters import load_adapter
from segred._runtime.arguments import Validate, as_axis, as_count, as_dtype, as_ids_axis, as_validate, require_rank
from segred._runtime.dispatch import apply, entry, placed_like, resolve_mode
from segred._runtime.ids import PlainIds, Rule
from segred._runtime.operands import as_ids, as_operand, require_together


@entry
def gather(
    params: Any,
    indices: Any,
    axis: int = 0,
    *,
    sparse_grad: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``numpy.take(params, indices, axis)``, on the device of `params`.

    Args:
        params: An array of any numeric dtype, whose values are copied bit for bit.
        indices: Integers of any shape. A negative one, or one too large, is an `IndexError`. A `Segments` of at most
            ``params.shape[axis]`` segments stands for its ids, and a row that it drops comes out as zeros.
        axis: The axis of `params` that the axes of `indices` replace.
        sparse_grad: If true, the gradient of `params` is a coalesced sparse tensor, with the bits of the dense one and
            a cost that does not grow with `params`. This needs a PyTorch tensor, and axis 0.
        deterministic: The setting of the gradient, which is an unsorted segment sum.
        validate: If false, the indices go unchecked, and one out of range gives zeros.

    >>> segred.gather([[1, 2], [3, 4]], [1, 1, 0])
    array([[3, 4],
           [3, 4],
           [1, 2]])
    """
    params = as_operand(params, "params")
    axis, is_grouped = as_axis(axis, "params", params.shape), isinstance(indices, Segments)
    length = params.shape[axis]
    rows = ids_of(indices, None if is_grouped else length, Rule("indices", "gather", as_validate(validate)))
    require_together({"params": params, "indices": rows.given})
    setting = resolve_mode(deterministic, [params, rows.given])
    if rows.known_bound > length:
        raise ValueError(f"indices is a Segments of {rows.bound}, but params has {length} along axis {axis}")
    if rows.known_bound < length:  # the gradient needs more segments than it has
        rows, setting = PlainIds(apply(OffsetsToIds(rows)), length, Rule("indices")), True
    sparse_grad = as_sparse_grad(sparse_grad, params, "params", axis)
    return apply(Gather(params, None, rows, axis, native(params.dtype), sparse_grad, deterministic=setting)).raw


@entry
def bincount(
    x: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    dtype: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Count how often each value occurs in `x`, or add up the weights of each.

    Args:
        x: 1-D integers or bools. A negative one is an `IndexError`.
        weights: One number for each of `x`. The work runs on a device if either array is on one.
        minlength: The result has ``max(minlength, max(x) + 1)`` bins.
        length: If given, the result has exactly this many bins instead, and larger values are dropped.
        dtype: The type that the weights are converted to, and that of the result.
        exact: If true, a bin is the true sum of its weights, rounded once.
        skipna: If true, weights that are NaN are left out.
        deterministic: If true, a bin has the bits of the same `unsorted_segment_sum`.
        validate: If false, negative values are dropped.

    Returns:
        Counts, which by default are int64; or sums of the type that `unsorted_segment_sum` gives the weights.

    >>> segred.bincount([2, 0, 2])
    array([1, 0, 2])
    >>> segred.bincount([2, 0, 2], [1.0, 2.0, 4.0], length=2)
    array([2., 0.])
    """
    x, minlength = as_ids(x, "x", lazy=True, takes_bools=True), as_count(minlength, "minlength")
    length = None if length is None else as_count(length, "length")
    require_rank(x, "x", 1)
    if weights is not None:
        weights = as_operand(weights, "weights", lazy=True)
        if weights.shape != x.shape:
            raise ValueError(f"weights has shape {weights.shape}, but x has shape {x.shape}")
    out = sum_type(INT64 if weights is None else weights.dtype) if dtype is None else as_dtype(dtype)
    skipna = as_skipna(skipna, weights or x, out)
    if weights is not None:
        weights = data_for(weights, "weights", out)
    if weights is not None and weights.place() is load_adapter("numpy"):  # these go with `x`, and others lead
        weights = placed_like(weights, x)
    by = PlainIds(x, length, Rule("x", "bincount", as_validate(validate), may_exceed=length is not None), minlength)
    setting = resolve_mode(deterministic, [weights, x], exact=exact)
    return apply(Reduce("sum", weights, out, skipna=skipna, by=by, axis=0, deterministic=setting)).raw


@entry
def unique_segment_sum(
    data: Any,
    segment_ids: Any,
    *,
    dtype: Any = None,
    exact: bool = False,
    skipna: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> tuple[Any, Any]:
    """Return the ids that are present, in ascending order, and the sum of each one's rows.

    This is the sparse form of a gather's gradient: neither time nor memory depends on how large the ids are.
    `segment_ids` has the shape of the first axes of `data`, or is a `Segments`. Rows with a negative id are dropped,
    and an id of 2**63 - 1 or more is an `IndexError`. An array of ids keeps its dtype. The sums have the type and the
    bits of a deterministic or an `exact` `unsorted_segment_sum`, whatever `deterministic` is.

    >>> segred.unique_segment_sum([1.0, 2.0, 4.0], [10**15, 7, 10**15])
    (array([               7, 1000000000000000]), array([2., 5.]))
    """
    by = ids_of(segment_ids, None, Rule("segment_ids", "unique_segment_sum", as_validate(validate), may_drop=True))
    data = as_terms(data, by)
    as_ids_axis(0, data.shape, by.shape)
    require_together({"data": data, "segment_ids": by.given})
    setting = resolve_mode(deterministic, [data], SEGMENTS, exact)
    out = sum_type(data.dtype) if dtype is None else as_dtype(dtype)
    skipna = as_skipna(skipna, data, out)
    data, by = data_for(data, "data", out), by.with_bound(LARGEST_INT)
    present, ranks = ranked(by, position_type(by.known_bound) if by.values is None else native(by.values.dtype))
    if present.place() != data.place():  # a copy is a result of the data's library, in a type that it holds
        present = copied(placed_like(present, data))
    sums = Reduce("sum", data, out, skipna=skipna, by=ranks, axis=0, deterministic=setting if exact else True)
    return present.raw, apply(sums).raw
