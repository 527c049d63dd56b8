"""Scatters and gathers whose indices name a position along one axis, and may differ along the others."""

import math
from typing import Any

from segred._core.arrays import Shape, broadcast_shape
from segred._core.dtypes import native
from segred._ops.pointwise import converted
from segred._ops.reduce.folds import require_order
from segred._ops.reduce.primitives import Gather
from segred._ops.scatter.primitives import CellIds, Scatter
from segred._ops.scatter.steps import span_of
from segred._runtime.adapters import Operand
from segred._runtime.arguments import Validate, as_axis, as_validate, fill_bits, require_factor_type
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.ids import PlainIds, Rule
from segred._runtime.operands import as_flag, as_ids, as_operand, require_together

_REDUCTIONS = "sum", "prod", "mean", "min", "max"


@entry
def scatter_reduce(
    base: Any,
    indices: Any,
    values: Any,
    axis: int = 0,
    reduce: str = "sum",
    *,
    include_self: bool = True,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return `base` with each of `values` reduced into the element that its index names.

    This is `torch.scatter_reduce` as a pure function.

    Args:
        base: The array to update a copy of. The work runs where it lives, and the result has its shape and dtype.
        indices: Positions along `axis`, from 0 to ``base.shape[axis] - 1``; any other is an `IndexError`. They are 1-D,
            or have the rank of `values` and broadcast against them. Their axes of length 1 or stride 0 move whole rows.
        values: The updates, which are converted to the dtype of `base`. Once broadcast, they have its shape except
            along `axis`. One number stands for all.
        axis: The axis of `base` that the indices count along.
        reduce: "sum", "prod", "mean", "min" or "max". Bools sum as *or*, and a mean of integers is rounded down.
        include_self: If true, an element of `base` is the first term of its reduction. Either way, an element that no
            index names keeps its bits.
        exact: If true, a sum is the true sum of its terms, rounded once.
        deterministic: If true, an element's terms are reduced as a segment is, in their order along `axis`.
        validate: If false, the indices go unchecked, and an update whose index is out of range is dropped.

    >>> segred.scatter_reduce([[10.0, 20.0], [30.0, 40.0]], [[1, 0], [1, 1]], [[1.0, 2.0], [4.0, 8.0]])
    array([[10., 22.],
           [35., 48.]])
    """
    base, indices = as_operand(base, "base"), as_ids(indices, "indices")
    dtype = native(base.dtype)
    if isinstance(values, int) and dtype.kind in "iu":
        fill_bits(values, dtype, "values")  # as in NumPy, only arrays wrap
    values = as_operand(values, "values", if_empty=dtype)
    axis, include_self = as_axis(axis, "base", base.shape), as_flag(include_self, "include_self")
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, not {reduce!r}")
    if reduce in ("min", "max"):
        require_order(reduce, dtype, "base")
    if as_flag(exact, "exact") and reduce == "prod":
        raise ValueError("exact=True is for sums and means, and reduce is 'prod'")
    require_factor_type("values", values.dtype, "base", dtype, "convert one of them")
    shape = _shape_of_updates(base.shape, indices.shape, values.shape, axis)
    require_together({"base": base, "values": values, "indices": indices})
    setting = resolve_mode(deterministic, [base, values, indices], exact=exact)

    by, rows, first = _as_rows(base, indices, shape, axis, Rule("indices", "scatter_reduce", as_validate(validate)))
    values = converted(values if values.shape else values.reshape((1,) * len(shape)), dtype)
    call = Scatter(reduce, rows, values, include_self, by=by, axis=first, deterministic=setting)
    return apply(call).reshape(base.shape).raw


@entry
def take_along_axis(
    data: Any, indices: Any, axis: int | None = -1, *, deterministic: bool | None = None, validate: Validate = True
) -> Any:
    """Return ``numpy.take_along_axis(data, indices, axis)``, on the device of `data`.

    Args:
        data: An array of any numeric dtype, whose values are copied bit for bit.
        indices: Positions along `axis`. A negative one, or one too large, is an `IndexError`. They have the rank of
            `data`, and along the other axes the two broadcast against each other.
        axis: The axis that the indices count along. With None, they are 1-D and count through all of `data`.
        deterministic: The setting of the gradient, which is a `scatter_reduce` into zeros.
        validate: If false, the indices go unchecked, and one out of range gives 0.

    >>> segred.take_along_axis([[1, 2, 3], [4, 5, 6]], [[2], [0]])
    array([[3],
           [4]])
    """
    data, indices = as_operand(data, "data"), as_ids(indices, "indices")
    data = data.reshape((data.size,)) if axis is None else data
    axis = as_axis(0 if axis is None else axis, "data", data.shape)
    shape = len(indices.shape) == len(data.shape) and broadcast_shape(indices.shape, _with_length(data.shape, axis, 1))
    if not shape:
        raise ValueError(
            f"indices has shape {indices.shape}, but needs the rank of data, of shape {data.shape}, and must broadcast "
            f"against that except along axis {axis}"
        )
    require_together({"data": data, "indices": indices})
    setting = resolve_mode(deterministic, [data, indices])
    by, rows, first = _as_rows(data, indices, shape, axis, Rule("indices", "take_along_axis", as_validate(validate)))
    return apply(Gather(rows, None, by, first, native(data.dtype), deterministic=setting)).raw


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def _shape_of_updates(base: Shape, indices: Shape, values: Shape, axis: int) -> Shape:
    rank = len(base)
    lined_up = _with_length((1,) * rank, axis, indices[0]) if len(indices) == 1 else indices
    shape = None
    if len(lined_up) == rank and len(values) in (0, rank):
        shape = broadcast_shape(lined_up, values or _with_length(base, axis, 1))
    if shape is None:
        raise ValueError(
            f"indices has shape {indices} and values {values}, but they need the rank of base, {rank}, and must "
            f"broadcast against each other; indices may also be 1-D along axis {axis}"
        )
    if _with_length(shape, axis, base[axis]) != base:
        raise ValueError(
            f"values and indices have the shape {shape}, but need that of base, {base}, except along axis {axis}"
        )
    return shape


def _as_rows(array: Operand, indices: Operand, shape: Shape, axis: int, rule: Rule) -> tuple[PlainIds, Operand, int]:
    """For terms of this shape, return ids that name rows of the array; the array in those rows; and their axis."""
    indices, length = indices.without_repeats(), array.shape[axis]
    if len(indices.shape) == 1 and indices.shape[0] == shape[axis]:
        return PlainIds(indices, length, rule), array, axis
    rank = len(shape)
    if len(indices.shape) == 1:
        indices = indices.reshape(_with_length((1,) * rank, axis, indices.shape[0]))
    span = span_of([indices.shape], [axis, *(i for i in range(rank) if array.shape[i] != shape[i])])

    def in_span(shape: Shape) -> Shape:
        return (1,) * span.start + shape[span] + (1,) * (rank - span.stop)

    cells = apply(CellIds(PlainIds(indices, length, rule), axis, in_span(shape), in_span(array.shape)))
    count = math.prod(array.shape[span])
    rows = array.reshape((*array.shape[: span.start], count, *array.shape[span.stop :]))
    return PlainIds(cells.reshape(shape[span]), count, rule.without_checks()), rows, span.start
