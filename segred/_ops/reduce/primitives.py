"""Reduce, gather and row dot, with their gradient rules. They are each other's transposes, as the derivatives of

    the sum over i of weights[i] * x[rows[i]] * y[by[i]]

In each, `axis` is where the terms' axes stand, and weights line up with the terms' first axes.
"""

from __future__ import annotations

import math
from typing import cast

from segred._core.arrays import Array, Shape
from segred._core.device import Device, require_room
from segred._core.dtypes import BOOL, DType, arithmetic_type, native, position_type, widened
from segred._core.layout import contiguous, flat_integers
from segred._core.records import ENDS, Grouping, Terms, rounding
from segred._ops.pointwise import Map, fitted, mapped, only_where, then
from segred._ops.reduce.folds import Layout, Reduction, reduce, reduction_for, terms_for
from segred._ops.reduce.scans import ExclusiveProduct, is_first_of
from segred._runtime.adapters import Operand, Spec, array_of
from segred._runtime.autodiff import pullback
from segred._runtime.dispatch import apply
from segred._runtime.ids import AnyIds, DeviceIds, GroupedIds, Segmented, checked_ids, count_of_segments
from segred._runtime.primitive import Chain, LinearStep, Primitive


class Reduce(Segmented, stored_as="reduce"):
    """Reduce the terms ``weights * data[rows]`` over the segments of `by`."""

    operation: str
    data: Operand | None  # None for ones
    dtype: DType
    weights: Operand | None = None
    rows: AnyIds | None = None
    fill: int = 0  # as in `Epilogue`
    sparse_grad: bool = False
    skipna: bool = False

    sizes, operands = ("fill",), ("data", "weights")

    @property
    def around(self) -> tuple[Shape, Shape]:
        return ((), ()) if self.data is None else _around(self.data, self.axis, self.rows, self.by)

    @property
    def reduction(self) -> Reduction:
        data = arithmetic_type(self.dtype, self.dtype) if self.data is None else native(self.data.dtype)
        return reduction_for(self.operation, data, self.dtype, self.fill, self.is_exact, self.skipna)

    def specs(self) -> list[Spec]:
        before, after = self.around
        return [Spec((*before, self.by.known_bound, *after), self.dtype)]

    def plan(self, device: Device) -> list[Array]:
        # No CPU kernel checks unsorted ids for negative ones. Looking first also shows whether they are sorted after
        # all, as a matrix's often are, for which it is worth a GPU's wait.
        rule, (before, after), reduction = self.by.rule, self.around, self.reduction
        looks_first = bool(rule.validate) and not (rule.may_drop or rule.ascending)
        looks_first &= device.gpu is None or self.rows is not None
        by, *rows = checked_ids(device, self.by, *filter(None, [self.rows]), looks_first=looks_first)
        shape = *before, by.bound, *after
        require_room(device, count_of_segments(by), shape, self.dtype)
        if not math.prod(shape):
            return [device.empty(shape, self.dtype)]

        # Columns that repeat another have its results too.
        data = array_of(self.data)
        if self.operation == "count" and not self.skipna:
            data, before, after = None, (1,) * len(before), (1,) * len(after)
        elif data is not None and data.given_strides is not None:
            data = self._distinct_columns(data)
            before, after = _around(data, self.axis, self.rows, self.by)
        layout = Layout(data, None, array_of(self.weights), before, self.by.shape, after)
        form = by.for_fold(None if rows else math.prod(after) * reduction.fold.total_bytes)
        if (
            rows
            and isinstance(form, Grouping)
            and isinstance(self.by, GroupedIds)
            and self.by.sorted_rows
            and form.order
        ):
            # The kept sort has the indices in order. The weights may have changed since.
            indices = flat_integers(device, self.by.sorted_rows.array)
            layout = layout._replace(indices=indices, weights=self._weights_in(device, form.order))
            form = form._replace(order=None)
        elif rows:
            layout = layout._replace(indices=rows[0].flat().values)
        results = reduce(device, reduction, layout, form).reshape((*before, by.bound, *after))
        return [contiguous(device, results, shape=shape)]

    def _distinct_columns(self, data: Array) -> Array:
        """Undo a broadcast along the axes around the terms', unless the weights vary there."""
        terms_axes = range(self.axis, self.axis + (1 if self.rows else len(self.by.shape)))
        weights = () if self.weights is None else self.weights.shape
        weights = weights[: terms_axes.stop] + weights[self.axis + len(self.by.shape) :]  # lined up with the data
        shape = (
            1 if i not in terms_axes and not stride and (i >= len(weights) or weights[i] == 1) else length
            for i, (length, stride) in enumerate(zip(data.shape, data.strides, strict=True))
        )
        return data.view(tuple(shape), data.strides)

    def _weights_in(self, device: Device, order: Array) -> Array:
        weights = cast(Operand, self.weights).array
        layout = Layout(weights, order, None, weights.shape[: self.axis], self.by.shape, weights.shape[self.axis + 1 :])
        dtype = native(weights.dtype)
        return device.gather.rows(device, terms_for(device, layout, dtype), dtype).reshape(weights.shape)

    def has_sparse_gradient(self) -> bool:
        return self.sparse_grad

    def needs_result(self) -> bool:
        return self.operation in ("min", "max")

    def needs_operand(self, operand: str) -> bool:
        return self.skipna or self.operation not in (("sum", "mean", "sqrt_n") if operand == "data" else ("sum",))

    def derivative(self, operand: str, result: Operand) -> Chain:
        if self.operation == "sum" and not self.skipna:
            return self.as_step(operand)
        data = cast(Operand, self.data)
        wide = arithmetic_type(data.dtype, self.dtype)
        total = self.replace(operation="sum", dtype=wide, fill=0, skipna=False)
        if self.operation in ("min", "max"):
            return self._extreme_chain(total, result)
        present = mapped("present", data, dtype=BOOL) if self.skipna else None
        if self.operation in ENDS:
            present = present or mapped("true", data, dtype=BOOL)
            is_end = is_first_of(present, self.by, self.axis, self.operation == "last")
            return [only_where(data, is_end), *total.replace(dtype=self.dtype).as_step("data")]
        if present and self.weights is not None:
            return self._chain_without_missing(operand, present, result)
        masking = [only_where(data, present)] if present else []
        if self.operation == "prod":
            data = mapped("or one", data, present) if present else data
            factors = apply(ExclusiveProduct(_widened_to(wide, data), by=self.by, axis=self.axis))
            return masking + total.replace(weights=factors, dtype=self.dtype).as_step("data")
        if self.operation == "sum":
            return masking + total.replace(dtype=self.dtype).as_step("data")

        weights, divisor = self._divisor(total, present)
        if operand == "weights":
            # A weight adds its term to the total, and takes from the result by way of the divisor.
            mean = apply(self.replace(dtype=wide, fill=0))
            share = (
                self._per_term(mean)
                if self.operation == "mean"
                else self._per_term(mapped("divide", mean, divisor), weights)
            )
            terms = _widened_to(wide, data) if self.rows is None else _gathered(self, data, None, self.rows, wide)
            total = total.replace(data=mapped("subtract", terms, share, wide), rows=None)
        return then(masking + total.as_step(operand), "divide", divisor, self.dtype)

    def _chain_without_missing(self, operand: str, present: Operand, result: Operand) -> Chain:
        """Give each element a weight of its own. A missing one's becomes 0, as does its value, as both may be NaN."""
        data, weights = cast(Operand, self.data), cast(Operand, self.weights)
        counts = _gathered(self, present, None, self.rows, BOOL) if self.rows else present
        masking = Map("keep", weights, counts, counts.shape, widened(native(weights.dtype)))
        plain = self.replace(weights=apply(masking), skipna=False)
        if operand == "data":
            return [only_where(data, present), *(plain.derivative(operand, result) or [])]
        plain = plain.replace(data=mapped("keep", data, present))
        return masking.as_step("x") + (plain.derivative(operand, result) or [])

    def _extreme_chain(self, total: Reduce, result: Operand) -> Chain:
        """The terms that equal the result share it equally."""
        data, selection = cast(Operand, self.data), list[LinearStep]()
        if self.rows is not None:
            selected = Gather(data, None, self.rows, self.axis, native(data.dtype), deterministic=self.deterministic)
            selection, data = selected.as_step("data"), apply(selected)
            total = total.replace(data=data, rows=None)
        is_result = mapped("equal", data, self._per_term(result), BOOL)
        ties = apply(total.replace(data=is_result, dtype=position_type(self.by.size)))
        return then([*selection, only_where(data, is_result), *total.as_step("data")], "divide", ties, self.dtype)

    def _divisor(self, total: Reduce, present: Operand | None) -> tuple[Operand | None, Operand]:
        """Return the weights in full, if there are any, and what a mean or a sqrt_n divides by."""
        by_root, plain = self.operation == "sqrt_n", total.replace(rows=None, weights=None)
        if self.weights is None:
            counting = total.replace(data=present) if present else plain.replace(data=None, axis=0)
            counts = apply(counting.replace(dtype=position_type(self.by.size), sparse_grad=False))
            counts = counts if present else counts.reshape((1,) * self.axis + counts.shape)
            return None, mapped("root", mapped("copy", counts, dtype=total.dtype)) if by_root else counts
        (before, _), rank = self.around, self.axis + len(self.by.shape)
        weights = mapped(
            "copy", self.weights, dtype=total.dtype, shape=before + self.by.shape + self.weights.shape[rank:]
        )
        divisor = apply(plain.replace(data=weights, weights=weights if by_root else None))
        return weights, mapped("root", divisor) if by_root else divisor

    def _per_term(self, results: Operand, weights: Operand | None = None) -> Operand:
        """Give each term its segment's value."""
        return _gathered(self, results, weights, self.by, native(results.dtype))

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        data = cast(Operand, self.data)
        if self.operation != "sum":  # JAX may ask this of a mean
            return cast(Operand, pullback(self, cotangent, operand, cotangent))
        if operand == "weights":
            return _dots(self, data, self.rows, cotangent, self.by)
        return _sent(self, cotangent, self.weights, self.by, self.rows, data)


class Gather(Primitive, stored_as="gather"):
    """Return the terms ``weights * data[rows]``. Its setting is for the gradient."""

    data: Operand
    weights: Operand | None
    rows: AnyIds
    axis: int
    dtype: DType
    sparse_grad: bool = False

    operands, can_batch = ("data", "weights"), True

    def specs(self) -> list[Spec]:
        before, after = _around(self.data, self.axis, self.rows, self.rows)
        return [Spec(before + self.rows.shape + after, self.dtype)]

    def has_sparse_gradient(self) -> bool:
        return self.sparse_grad

    def batched(self, size: int) -> Gather:
        return self.replace(axis=self.axis + 1)

    def plan(self, device: Device) -> list[Array]:
        (spec,), accumulator = self.specs(), arithmetic_type(self.data.dtype, self.dtype)
        require_room(device, f"gathered values of shape {spec.shape}", spec.shape, self.dtype)
        (rows,) = checked_ids(device, self.rows)
        if not spec.size:
            return [device.empty(spec.shape, self.dtype)]
        terms = _terms(device, self.data, self.weights, self.axis, rows, self.rows, accumulator)
        return [device.gather.rows(device, terms, self.dtype).reshape(spec.shape)]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        if operand == "weights":
            return _dots(self, cotangent, None, self.data, self.rows)
        return _sent(self, cotangent, self.weights, None, self.rows, self.data)


class RowDot(Primitive, stored_as="row dot"):
    """Sum ``left[left_rows] * right[right_rows]`` over all axes but the first `rank`, in the accumulation type."""

    left: Operand
    right: Operand
    left_rows: AnyIds | None
    right_rows: AnyIds
    axis: int
    rank: int
    destined: DType  # the type that the result will be converted to, which an exact one must allow for

    operands, can_batch = ("left", "right"), True

    def specs(self) -> list[Spec]:
        before, after = _around(self.right, self.axis, self.right_rows, self.right_rows)
        shape = (before + self.right_rows.shape + after)[: self.rank]
        return [Spec(shape, arithmetic_type(self.left.dtype, self.right.dtype))]

    def batched(self, size: int) -> RowDot:
        return self.replace(axis=self.axis + 1, rank=self.rank + 1)

    def plan(self, device: Device) -> list[Array]:
        (spec,), along = self.specs(), self.right_rows
        right_rows, *left_rows = checked_ids(device, along, *filter(None, [self.left_rows]))
        if not (spec.size and self.left.size and self.right.size):
            return [device.zeros(spec.shape, spec.dtype)]
        left = _terms(device, self.left, None, self.axis, left_rows[0] if left_rows else None, along, spec.dtype)
        right = _terms(device, self.right, None, self.axis, right_rows, along, spec.dtype)
        groups = math.prod(spec.shape[self.axis + len(along.shape) :])
        exact = rounding(self.is_exact, spec.dtype, self.destined)
        return [device.gather.row_dots(device, left, right, groups, spec.dtype, exact).reshape(spec.shape)]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        if operand == "left":
            return _sent(self, self.right, cotangent, self.right_rows, self.left_rows, self.left)
        return _sent(self, self.left, cotangent, self.left_rows, self.right_rows, self.right)


def _around(data: Operand | Array, axis: int, rows: AnyIds | None, along: AnyIds) -> tuple[Shape, Shape]:
    """Return the axes before and after those of the terms."""
    return data.shape[:axis], data.shape[axis + (len(along.shape) if rows is None else 1) :]


def _terms(
    device: Device,
    data: Operand,
    weights: Operand | None,
    axis: int,
    rows: DeviceIds | None,
    along: AnyIds,
    accumulator: DType,
) -> Terms:
    before, after = _around(data, axis, rows.ids if rows else None, along)
    layout = Layout(data.array, rows.flat().values if rows else None, array_of(weights), before, along.shape, after)
    return terms_for(device, layout, accumulator)


def _widened_to(dtype: DType, data: Operand) -> Operand:
    """Return data that a step which computes in its operand's accumulation type will compute on in `dtype`."""
    return data if widened(native(data.dtype)) == dtype else mapped("copy", data, dtype=dtype)


def _gathered(
    call: Reduce | Gather | RowDot, data: Operand, weights: Operand | None, rows: AnyIds, dtype: DType
) -> Operand:
    return apply(Gather(data, weights, rows, call.axis, dtype, deterministic=call.deterministic))


def _sent(
    call: Reduce | Gather | RowDot,
    data: Operand,
    weights: Operand | None,
    rows: AnyIds | None,
    to: AnyIds | None,
    like: Operand,
) -> Operand:
    """Send ``weights * data[rows]`` to the rows of `like` that `to` names, or without that to its terms in turn."""
    dtype = native(like.dtype)
    if to is None:
        return _gathered(call, data, weights, cast(AnyIds, rows), dtype)
    return apply(Reduce("sum", data, dtype, weights, rows, by=to, axis=call.axis, deterministic=call.deterministic))


def _dots(
    call: Reduce | Gather, left: Operand, left_rows: AnyIds | None, right: Operand, right_rows: AnyIds
) -> Operand:
    weights = Spec.of(call.weights)
    dots = RowDot(
        left,
        right,
        left_rows,
        right_rows,
        call.axis,
        len(weights.shape),
        weights.dtype,
        deterministic=call.deterministic,
    )
    if call.is_exact and (spec := dots.specs()[0]).shape != weights.shape:
        # A shared weight's products must meet in one sum, so no row is summed by itself.
        dots = dots.replace(rank=len(right.shape) - 1 + len(right_rows.shape), destined=spec.dtype)
    return fitted(apply(dots), weights, call.is_exact)
