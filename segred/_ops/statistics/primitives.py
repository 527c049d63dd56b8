"""The statistics as steps between terms and their segments, with their gradient rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

from segred._core.arrays import Array
from segred._core.device import Device, require_room
from segred._core.dtypes import (
    BOOL,
    INT64,
    DType,
    component,
    is_integral,
    native,
    position_type,
    widened,
)
from segred._ops.pointwise import Map, mapped, then
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.statistics.steps import DeviceSteps
from segred._ops.statistics.variance import deviations, only_present, variance
from segred._runtime.adapters import Operand, Spec
from segred._runtime.autodiff import pullback
from segred._runtime.dispatch import apply
from segred._runtime.ids import Segmented, checked_ids, count_of_segments
from segred._runtime.primitive import Chain, LinearStep

# Gradients need these two, which are linear in the terms and their own transposes.
TOTAL = "total"  # of each term's segment
SLOPE = "slope"  # of var or std at each term: (x - mean) / ((n - ddof) * spread), or 0 if n <= ddof
_VECTOR_WIDTH = 4


class Statistic(Segmented, stored_as="statistic"):
    operation: str
    data: Operand
    dtype: DType
    ddof: int = 0
    spreads: Operand | None = None  # for a `SLOPE`: each segment's std. Without them it is var's, whose spread is 1/2
    present: Operand | None = None  # for a `SLOPE`: which terms count. The others have the slope 0
    skipna: bool = False
    fill: int = 0  # the bits of an empty segment's var or std

    sizes, operands = ("fill",), ("data", "spreads", "present")

    def is_per_term(self) -> bool:
        return self.operation in ("softmax", "log_softmax", SLOPE, TOTAL)

    def specs(self) -> list[Spec]:
        shape = self.data.shape
        if not self.is_per_term():
            shape = *shape[: self.axis], self.by.known_bound, *shape[self.axis + len(self.by.shape) :]
        return [Spec(shape, self.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return _planned(device, self, self.data, _OPERATIONS[self.operation])

    def needs_result(self) -> bool:
        # A result that was rounded to a half type is worked out again.
        return self.operation in ("softmax", "log_softmax", "std") and self.dtype == widened(self.dtype)

    def needs_operand(self, operand: str) -> bool:
        if self.operation in (SLOPE, TOTAL):
            return operand == "spreads"
        return not (self.is_per_term() and self.needs_result())

    def derivative(self, operand: str, result: Operand) -> Chain:
        if operand == "spreads":
            return self._spreads_chain(cast(Operand, self.spreads))
        if self.operation in (SLOPE, TOTAL):
            return self.as_step(operand)
        data, wide = Spec.of(self.data), widened(native(self.data.dtype))
        if self.operation == "logsumexp":
            shares = apply(self.replace(operation="softmax", dtype=wide))
            return [_weighed(data, shares), self._summed(Spec.of(shares), self.dtype)]
        if self.operation != "var" and not self.needs_result():
            result = apply(self.replace(dtype=widened(self.dtype), fill=0))
        if self.operation in ("var", "std"):
            return self._variance_chain(result)

        shared: dict[str, Any] = {"by": self.by, "axis": self.axis, "deterministic": self.deterministic}
        if self.operation == "log_softmax":
            return [(Center(data, mapped("exp", result), self.dtype, transposed=False, masks=True, **shared), "x")]
        # The Jacobian is symmetric. Written this way round, it is reverse mode that takes the fewer passes.
        centered = Center(Spec(data.shape, wide), result, self.dtype, transposed=True, masks=False, **shared)
        return [_weighed(data, result), (centered, "x")]

    def _variance_chain(self, result: Operand) -> Chain:
        data, wide = Spec.of(self.data), widened(native(self.data.dtype))
        # The slopes of std are near 1 however large or small the data, unlike the two factors that they are made of.
        present = mapped("present", self.data, dtype=BOOL) if self.skipna else None
        spreads = result if self.operation == "std" else None
        slopes = apply(
            self.replace(operation=SLOPE, dtype=wide, spreads=spreads, present=present, skipna=False, fill=0)
        )
        # A slope of 0 passes no gradient, even the infinity or NaN that a segment with no spread may be sent.
        shares = mapped("conjugate", slopes) if wide.kind == "c" else slopes
        steps = [_weighed(data, shares), self._summed(Spec.of(shares), wide)]
        return steps if self.dtype == wide else then(steps, "copy", None, self.dtype)

    def _spreads_chain(self, given: Operand) -> Chain:
        """A slope falls by the share by which its spread grows."""
        spreads, wide = Spec.of(given), widened(native(self.data.dtype))
        # Too few rows have the spread NaN whatever they hold. A divisor of 0 gives them no gradient.
        divisors = mapped("keep", given, mapped("equal", given, given, BOOL))
        shares = Map("divide", spreads, divisors, spreads.shape, wide)
        slopes = mapped("negate", apply(self.replace(dtype=wide)))
        by = self.by.with_bound(spreads.shape[self.axis]).without_checks()
        return [
            (shares, "x"),
            (Gather(shares.specs()[0], slopes, by, self.axis, self.dtype, deterministic=self.deterministic), "data"),
        ]

    def _summed(self, data: Spec, dtype: DType) -> LinearStep:
        return Reduce("sum", data, dtype, by=self.by, axis=self.axis, deterministic=self.deterministic), "data"

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return apply(self.replace(data=cotangent, dtype=native(self.data.dtype)))


class Center(Segmented, stored_as="center"):
    """Return ``x - sum(shares * x)`` over each term's segment, or its transpose, ``x - shares * sum(x)``.

    The derivatives of the softmax family are made of this. As one primitive, it leaves a framework nothing to add.
    """

    x: Operand
    shares: Operand  # of the accumulation type
    dtype: DType
    transposed: bool
    masks: bool  # whether a segment whose shares are all 0 gives 0, as a dropped term does

    operands = "x", "shares"

    def is_per_term(self) -> bool:
        return True

    def specs(self) -> list[Spec]:
        return [Spec(self.x.shape, self.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return _planned(device, self, self.x, _centered)

    def derivative(self, operand: str, result: Operand) -> Chain:
        if operand == "x":
            return self.as_step(operand)
        shares = Spec.of(self.shares)
        totals = Statistic(TOTAL, shares, shares.dtype, by=self.by, axis=self.axis, deterministic=self.deterministic)
        factors = mapped("negate", apply(totals.replace(data=self.x)) if self.transposed else self.x)
        products = Map("multiply", shares, factors, shares.shape, self.dtype if self.transposed else shares.dtype)
        return [(products, "x")] if self.transposed else [(products, "x"), (totals.replace(dtype=self.dtype), "data")]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        if operand == "shares":
            return cast(Operand, pullback(self, cotangent, operand, cotangent))
        return apply(self.replace(x=cotangent, dtype=native(self.x.dtype), transposed=not self.transposed))


def _weighed(data: Spec, shares: Operand) -> LinearStep:
    return Map("weigh", data, shares, data.shape, shares.dtype), "x"


def _planned(
    device: Device, call: Statistic | Center, data: Operand, compute: Callable[[Any, DeviceSteps], Array]
) -> list[Array]:
    (by,) = checked_ids(device, call.by)
    shape = call.with_bound(by.bound).specs()[0].shape
    wide, is_empty = widened(call.dtype if is_integral(data.dtype) else native(data.dtype)), not math.prod(shape)
    require_room(device, count_of_segments(by), shape, call.dtype)
    if is_empty:
        return [device.empty(shape, call.dtype)]
    return [compute(call, DeviceSteps(device, by, call.as_rows(data.shape), wide)).reshape(shape)]


def _centered(call: Center, segments: DeviceSteps) -> Array:
    x, shares, wide = segments.terms(call.x), segments.terms(call.shares), segments.accumulator
    if call.transposed:
        out = segments.map("subtract", call.dtype, x, segments.each("multiply", shares, segments.fold("add", x), wide))
    else:
        out = segments.each("subtract", x, segments.fold("add", x, shares), call.dtype)
    if not (call.masks or call.transposed):
        return out
    # Every term that is not dropped has a segment whose count is not 0.
    live = segments.fold("add", shares) if call.masks else segments.map("copy", wide, segments.counts())
    return segments.each("keep", out, live, call.dtype)


def _softmax_family(call: Statistic, segments: DeviceSteps) -> Array:
    x, wide = segments.terms(call.data, call.dtype if is_integral(call.data.dtype) else None), segments.accumulator
    if fused := segments.fused_softmax(call.operation, x, call.dtype):
        return fused
    shift = segments.map("if finite", wide, segments.fold("max", x))
    # A kernel that looks up a segment takes one row at a time, which for a narrow one would leave exp scalar.
    if call.operation == "log_softmax" or x.shape[2] < _VECTOR_WIDTH:
        x = segments.each("subtract", x, shift, wide)
        powers = segments.map("exp", wide, x)
    else:
        powers = segments.each("exp of difference", x, shift, wide)
    totals = segments.fold("add", powers)
    if call.operation == "softmax":
        return segments.each("divide", powers, totals, call.dtype)
    logs = segments.map("log", wide, totals)
    if call.operation == "log_softmax":
        return segments.each("subtract log", x, logs, call.dtype)
    return segments.map("add", call.dtype, shift, logs)


def _position_of_extreme(call: Statistic, segments: DeviceSteps) -> Array:
    x = segments.terms(call.data)
    extremes = segments.fold(call.operation.removeprefix("arg"), x, skipna=call.skipna)
    matches = segments.each("match a number" if call.skipna else "match", x, extremes, position_type(x.shape[1]))
    return segments.map("if found", INT64, segments.fold("min", matches, fill=-1))


def _variance(call: Statistic, segments: DeviceSteps) -> Array:
    options = call.skipna, call.ddof, call.fill, call.dtype
    fused = segments.fused_variance(call.operation, call.data, *options)
    return fused or variance(segments, call.operation, segments.terms(call.data), *options)


def _slope(call: Statistic, segments: DeviceSteps) -> Array:
    present, real = call.present and segments.terms(call.present), component(segments.accumulator)
    offsets, scales, means, counts = deviations(segments, segments.terms(call.data), present)
    if call.spreads is None:
        factors = segments.map("half", real, scales)
    else:
        factors = segments.map("multiply", real, scales, segments.per_segment(call.spreads, real))
    divisors = segments.map("freedom", real, counts, segments.integer(call.ddof), factors)
    distances = segments.each("subtract", offsets, means, segments.accumulator)
    return only_present(segments, segments.each("divide", distances, divisors, call.dtype), present)


def _total(call: Statistic, segments: DeviceSteps) -> Array:
    x = segments.terms(call.data)
    return segments.each("second", x, segments.fold("add", x), call.dtype)


_OPERATIONS: dict[str, Callable[[Statistic, DeviceSteps], Array]] = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _softmax_family),
    **dict.fromkeys(("argmin", "argmax"), _position_of_extreme),
    **dict.fromkeys(("var", "std"), _variance),
    SLOPE: _slope,
    TOTAL: _total,
}
