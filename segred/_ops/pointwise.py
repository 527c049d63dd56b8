"""Elementwise rules, sums over broadcast axes, and the conversions and gradient steps that are made of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping

import numpy as np

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_integral, native, widened
from segred._core.layout import reshaped
from segred._core.records import Epilogue, summing, terms_of
from segred._runtime.adapters import Operand, Spec
from segred._runtime.arguments import require_factor_type
from segred._runtime.autodiff import tangent_shares
from segred._runtime.dispatch import apply
from segred._runtime.primitive import EXACT, Chain, LinearStep, Primitive


class Map(Primitive, stored_as="map"):
    """Apply a rule of `_codegen.elementwise`. Operands line up with the result's first axes, and broadcast."""

    rule: str
    x: Operand
    y: Operand | None
    shape: Shape
    dtype: DType

    sizes, operands, can_batch = ("shape",), ("x", "y"), True

    def specs(self) -> list[Spec]:
        return [Spec(self.shape, self.dtype)]

    def batched(self, size: int) -> Map:
        return self.replace(shape=(size, *self.shape))

    def plan(self, device: Device) -> list[Array]:
        arrays = [each.array.reshape(_padded(each.shape, self.shape)) for each in (self.x, self.y) if each is not None]
        return [device.elementwise.apply(device, self.rule, arrays, self.shape, self.dtype)]

    def needs_operand(self, operand: str) -> bool:
        return self.rule in ("root", "exp") or (self.rule, operand) == ("divide", "y")

    def derivative(self, operand: str, result: Operand) -> Chain:
        spec = Spec.of(getattr(self, operand))

        def step(rule: str, y: Operand | None = None) -> Chain:
            return [(Map(rule, spec, y, self.shape, self.dtype), "x")]

        if self.rule in ("add", "subtract"):
            sign = "negate" if (self.rule, operand) == ("subtract", "y") else "copy"
            return [] if sign == "copy" and spec.fits(result) else step(sign)
        if self.rule == "or one":
            return step("keep", self.y)
        if self.rule == "exp":
            return step("multiply", apply(self))
        if self.rule == "root":
            root = apply(self)
            return step("divide", mapped("add", root, root))
        if (self.rule, operand) == ("divide", "y"):
            quotient = apply(self.replace(dtype=widened(native(self.x.dtype))))
            return step("multiply", mapped("negate", mapped("divide", quotient, self.y)))
        return self.as_step(operand)

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        own, other = getattr(self, operand), self.y if operand == "x" else self.x
        if self.rule in ("copy", "add"):
            return fitted(cotangent, own)
        # A gradient that has still to be summed is not rounded yet.
        dtype = native(own.dtype) if own.shape == self.shape else widened(native(cotangent.dtype))
        return fitted(mapped(self.rule, cotangent, other, dtype), own)


class Collapse(Primitive, stored_as="collapse"):
    """Sum `x` over the axes along which an operand of this shape would repeat in a `Map`."""

    x: Operand
    shape: Shape
    dtype: DType

    sizes, operands, can_batch = ("shape",), ("x",), True

    def specs(self) -> list[Spec]:
        return [Spec(self.shape, self.dtype)]

    def batched(self, size: int) -> Collapse:
        return self.replace(shape=(size, *self.shape))

    def plan(self, device: Device) -> list[Array]:
        x, accumulator = self.x.array, widened(native(self.x.dtype))
        if not x.size:
            return [device.zeros(self.shape, self.dtype)]
        lengths = _padded(self.shape, x.shape)
        if self.is_exact:  # adjacent axes are summed in one fold, and so rounded once
            order = sorted(range(len(lengths)), key=lambda axis: lengths[axis] > 1)
            x, lengths = x.transpose(*order), tuple(lengths[axis] for axis in order)
        pairs, outer, left = zip(x.shape, lengths, strict=True), 1, x.size
        for is_summed, axes in itertools.groupby(pairs, lambda pair: pair[1] == 1):
            count = math.prod(length for length, _ in axes)
            left //= count
            if is_summed and count > 1:
                terms = terms_of(reshaped(device, x, (outer, count, left)), None, count)
                fold = summing(x.dtype, accumulator, self.is_exact, self.dtype)
                x = device.fold.reduce(device, fold, terms, device.group.whole(device, count), Epilogue())
            elif not is_summed:
                outer *= count
        return [device.elementwise.apply(device, "copy", [x], x.shape, self.dtype).reshape(self.shape)]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return mapped("copy", cotangent, dtype=native(self.x.dtype), shape=self.x.shape)


def _padded(shape: Shape, like: Shape) -> Shape:
    return shape + (1,) * (len(like) - len(shape))


def mapped(
    rule: str, x: Operand, y: Operand | None = None, dtype: DType | None = None, shape: Shape | None = None
) -> Operand:
    return apply(Map(rule, x, y, x.shape if shape is None else shape, native(x.dtype) if dtype is None else dtype))


def only_where(x: Operand, mask: Operand) -> LinearStep:
    return Map("keep", Spec.of(x), mask, x.shape, native(x.dtype)), "x"


def then(steps: list[LinearStep], rule: str, y: Operand | None, dtype: DType) -> list[LinearStep]:
    (spec,) = steps[-1][0].specs()
    return [*steps, (Map(rule, spec, y, spec.shape, dtype), "x")]


def fitted(x: Operand, like: Operand, exact: bool = False) -> Operand:
    """Convert a gradient to its operand's type, summing over the axes along which that was broadcast."""
    spec = Spec.of(like)
    return x if spec.fits(x) else apply(Collapse(x, spec.shape, spec.dtype, deterministic=EXACT if exact else True))


def add(total: Operand | None, term: Operand) -> Operand:
    return term if total is None else mapped("add", total, term)


def pushforward(call: Primitive, result: Operand, tangents: Mapping[str, Operand]) -> Operand | None:
    """Return the result's tangent, or None for 0."""
    return functools.reduce(add, tangent_shares(call, result, tangents), None)


def copied(operand: Operand) -> Operand:
    return mapped("copy", operand)


def data_for(data: Operand, name: str, dtype: DType, is_mean: bool = False) -> Operand:
    """Return the data as it is if kernels convert it as they read, and else a converted copy."""
    source = native(data.dtype)
    if source.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} of dtype {source} would lose its imaginary part in dtype {dtype}")
    if is_integral(source) and not is_mean:  # integers wrap to the same result before a sum or after it
        is_read_so = dtype.kind in "iu" or dtype in (FLOAT32, FLOAT64)
    elif is_integral(source):
        is_read_so = dtype.kind in "iu" and np.can_cast(source, dtype)
    else:
        is_read_so = dtype in (FLOAT32, FLOAT64) and source.itemsize < dtype.itemsize
    return data if is_read_so else converted(data, dtype)


def weights_for(weights: Operand, name: str, dtype: DType) -> Operand:
    """Kernels convert weights to the accumulation type, which for bools would keep their signs."""
    require_factor_type(name, weights.dtype, "a result", dtype, "choose another dtype")
    return converted(weights, dtype) if dtype == BOOL else weights


def converted(array: Operand, dtype: DType) -> Operand:
    return array if native(array.dtype) == dtype else mapped("copy", array, dtype=dtype)
