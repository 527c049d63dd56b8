"""The softmax family, positions of extremes, and variances: each a few folds and elementwise rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from segred._dtypes import FLOAT16, FLOAT64, INT64, DType, component, is_integral, position_type
from segred._engine.backend import Backend
from segred._engine.records import BY_COUNT, Array
from segred._primitives.calls import Operand, Setting, Spec, record
from segred._primitives.index import Index
from segred._primitives.segmented import Segmented, segmented

# Gradients need these two, which are linear in the terms and their own transposes.
TOTAL = "total"  # of each term's segment
SLOPE = "slope"  # of var or std at each term: (x - mean) / ((n - ddof) * spread), or 0 if n <= ddof
_VECTOR_WIDTH = 4


@record
class Statistic(NamedTuple):
    operation: str
    data: Operand
    by: Index
    axis: int
    dtype: DType
    deterministic: Setting
    ddof: int = 0
    spreads: Operand = None  # for a `SLOPE`: each segment's std. Without them it is that of var, whose spread is 1/2

    @property
    def is_per_term(self) -> bool:
        return self.operation in ("softmax", "log_softmax", SLOPE, TOTAL)

    def specs(self) -> list[Spec]:
        shape = self.data.shape
        if not self.is_per_term:
            shape = *shape[: self.axis], self.by.known_bound, *shape[self.axis + len(self.by.shape) :]
        return [Spec(shape, self.dtype)]

    def batched(self, size: int) -> Statistic:
        return self._replace(axis=self.axis + 1)

    def run(self, backend: Backend) -> list[Array]:
        compute = _OPERATIONS[self.operation]
        with segmented(backend, self, self.data, compute is _variance_family) as (segments, shape):
            if segments is None:
                return [backend.empty(shape, self.dtype)]
            return [compute(self, segments).reshape(shape)]


@record
class Center(NamedTuple):
    """Return ``x - sum(shares * x)`` over each term's segment, or its transpose, ``x - shares * sum(x)``.

    The derivatives of the softmax family are made of this. As one primitive, it leaves a framework nothing to add.
    """

    x: Operand
    shares: Operand  # of the accumulation type
    by: Index
    axis: int
    dtype: DType
    deterministic: Setting
    transposed: bool
    masks: bool  # whether a segment whose shares are all 0 gives 0, as a dropped term does

    @property
    def is_per_term(self) -> bool:
        return True

    def specs(self) -> list[Spec]:
        return [Spec(self.x.shape, self.dtype)]

    def batched(self, size: int) -> Center:
        return self._replace(axis=self.axis + 1)

    def run(self, backend: Backend) -> list[Array]:
        with segmented(backend, self, self.x) as (segments, shape):
            if segments is None:
                return [backend.empty(shape, self.dtype)]
            x, shares, wide = segments.terms(self.x), segments.terms(self.shares), segments.accumulator
            if self.transposed:
                taken = segments.each("multiply", shares, segments.fold("add", x), wide)
                out = segments.map("subtract", self.dtype, x, taken)
            else:
                out = segments.each("subtract", x, segments.fold("add", x, shares), self.dtype, keep=not self.masks)
            if self.masks or self.transposed:
                # Every term that is not dropped has a segment whose count is not 0.
                live = segments.fold("add", shares) if self.masks else segments.map("copy", wide, segments.counts())
                out = segments.each("keep", out, live, self.dtype, keep=True)
            return [out.reshape(shape)]


def _softmax_family(call: Statistic, segments: Segmented) -> Array:
    x, wide = segments.terms(call.data, call.dtype if is_integral(call.data.dtype) else None), segments.accumulator
    shift = segments.map("if finite", wide, segments.fold("max", x))
    # A kernel that looks up a segment takes one row at a time, which for a narrow one would leave exp scalar.
    if call.operation == "log_softmax" or x.shape[2] < _VECTOR_WIDTH:
        x = segments.each("subtract", x, shift, wide)
        powers = segments.map("exp", wide, x)
    else:
        powers = segments.each("exp of difference", x, shift, wide)
    totals = segments.fold("add", powers)
    if call.operation == "softmax":
        return segments.each("divide", powers, totals, call.dtype, keep=True)
    logs = segments.map("log", wide, totals)
    if call.operation == "log_softmax":
        return segments.each("subtract log", x, logs, call.dtype, keep=True)
    return segments.map("add", call.dtype, shift, logs, keep=True)


def _position_of_extreme(call: Statistic, segments: Segmented) -> Array:
    x = segments.terms(call.data)
    extremes = segments.fold(call.operation.removeprefix("arg"), x)
    matches = segments.each("match", x, extremes, position_type(x.shape[1]))
    return segments.map("copy", INT64, segments.fold("min", matches, fill=-1), keep=True)


def _variance_family(call: Statistic, segments: Segmented) -> Array:
    offsets, scales = _scaled_offsets(segments.terms(call.data), segments)
    means = segments.fold("add", offsets, scaling=BY_COUNT)
    sizes = segments.counts(), segments.integer(call.ddof)
    if call.operation == SLOPE:
        real = component(segments.accumulator)
        if call.spreads is None:
            factors = segments.map("half", real, scales)
        else:
            factors = segments.map("multiply", real, scales, segments.per_segment(call.spreads, real))
        deviations = segments.each("subtract", offsets, means, segments.accumulator)
        return segments.each("divide", deviations, segments.map("freedom", real, *sizes, factors), call.dtype, True)
    totals = segments.fold("add", segments.each("squared distance", offsets, means, FLOAT64))
    return segments.map(
        call.operation, call.dtype, segments.map("variance", FLOAT64, totals, *sizes), scales, keep=True
    )


def _scaled_offsets(x: Array, segments: Segmented) -> tuple[Array, Array]:
    """Return each term less its segment's first, times a power of two for each segment; and those powers.

    Measuring from the first term keeps the digits that a large mean would cancel. The scale keeps sums and squares
    from overflowing or underflowing, and changes no bit where they would not.
    """
    wide, real, firsts = segments.accumulator, component(segments.accumulator), segments.firsts(x)
    offsets = segments.each("difference", x, firsts, wide)
    if is_integral(x.dtype) or x.dtype == FLOAT16:  # their range is too small to need it
        return offsets, segments.ones(real)
    conjugates = segments.map("conjugate", wide, offsets) if wide.kind == "c" else offsets
    scales = segments.map("safe scale", real, segments.fold("add", offsets, conjugates))
    return segments.each("scale", offsets, scales, wide), segments.map("halving", real, firsts, scales)


def _total(call: Statistic, segments: Segmented) -> Array:
    x = segments.terms(call.data)
    return segments.each("second", x, segments.fold("add", x), call.dtype, keep=True)


_OPERATIONS: dict[str, Callable[[Statistic, Segmented], Array]] = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _softmax_family),
    **dict.fromkeys(("argmin", "argmax"), _position_of_extreme),
    **dict.fromkeys(("var", "std", SLOPE), _variance_family),
    TOTAL: _total,
}
