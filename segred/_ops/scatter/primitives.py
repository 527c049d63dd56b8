"""The scatter into an array, with its gradient rules, and the numbering of the cells that indices name."""

from __future__ import annotations

import math
from typing import cast

from segred._core.arrays import Array, Shape, c_strides
from segred._core.device import Device, require_room
from segred._core.dtypes import BOOL, UINT8, arithmetic_type, native, position_type
from segred._core.layout import contiguous, copy
from segred._ops.pointwise import Map, mapped, then
from segred._ops.reduce.folds import Layout, reduction_for
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.scatter.steps import Index, Places, cell_ids, scatter
from segred._runtime.adapters import Operand, Spec
from segred._runtime.autodiff import pullback
from segred._runtime.dispatch import apply
from segred._runtime.ids import PlainIds, Segmented, checked_ids
from segred._runtime.primitive import Chain, Primitive


class CellIds(Primitive, stored_as="cell ids"):
    """Number in C order the cells that indices along one axis name, with -1 for an index out of range."""

    indices: PlainIds
    axis: int
    shape: Shape  # to which the indices broadcast
    array_shape: Shape  # of the cells. Along another axis of length 1, all positions share theirs

    sizes = "shape", "array_shape"

    def specs(self) -> list[Spec]:
        return [Spec(self.shape, position_type(math.prod(self.array_shape)))]

    def plan(self, device: Device) -> list[Array]:
        (spec,), (indices,) = self.specs(), checked_ids(device, self.indices)
        require_room(device, f"indices of shape {self.shape}", spec.shape, spec.dtype)
        if not spec.size:
            return [device.empty(spec.shape, spec.dtype)]
        steps = c_strides(self.array_shape, UINT8)
        strides = tuple(0 if i == self.axis or self.array_shape[i] == 1 else step for i, step in enumerate(steps))
        index = Index(indices.flat().values.reshape(self.indices.shape), indices.bound, steps[self.axis])
        places = Places(self.shape, strides, [index], math.prod(self.array_shape))
        return [cell_ids(device, places).values.reshape(self.shape)]


class Scatter(Segmented, stored_as="scatter"):
    """Reduce the terms into the rows of `base` that `by` names."""

    operation: str
    base: Operand
    data: Operand  # of the same type, and broadcast to the terms' shape
    include_self: bool

    operands = "base", "data"

    @property
    def _terms_shape(self) -> Shape:
        return self.base.shape[: self.axis] + self.by.shape + self.base.shape[self.axis + 1 :]

    def specs(self) -> list[Spec]:
        return [Spec.of(self.base)]

    def plan(self, device: Device) -> list[Array]:
        (spec,), (by,) = self.specs(), checked_ids(device, self.by)
        require_room(device, f"results of the shape of base, {spec.shape},", spec.shape, spec.dtype)
        if not (spec.size and by.count):
            return [copy(device, self.base.array, spec.dtype)]
        before, after = spec.shape[: self.axis], spec.shape[self.axis + 1 :]
        base = contiguous(device, self.base.array).reshape((math.prod(before), by.bound, math.prod(after)))
        reduction = reduction_for(self.operation, spec.dtype, spec.dtype, 0, self.is_exact)._replace(floors=True)
        layout = Layout(self.data.array.broadcast_to(self._terms_shape), None, None, before, self.by.shape, after)
        places = Places.of(by.flat().values, by.bound)
        return [scatter(device, reduction, base, layout, places, self.include_self, in_place=False).reshape(spec.shape)]

    def needs_result(self) -> bool:
        return self.operation in ("min", "max")

    def needs_operand(self, operand: str) -> bool:
        return self.operation not in ("sum", "mean")

    def derivative(self, operand: str, result: Operand) -> Chain:
        base = Spec.of(self.base)
        if self.data.shape != self._terms_shape:
            spread = Map("copy", self.data, None, self._terms_shape, base.dtype)
            in_full = self.replace(data=apply(spread) if self.needs_operand("data") else spread.specs()[0])
            return (spread.as_step("x") if operand == "data" else []) + (in_full.derivative(operand, result) or [])
        if not self.include_self and operand == "base":
            return [(Map("drop", base, self._counts(), base.shape, base.dtype), "x")]
        if not self.include_self or (self.operation, operand) == ("sum", "data"):
            return self._of_terms().derivative("data", result)
        if self.operation in ("min", "max"):
            return self._extreme_chain(operand, result)

        wide = arithmetic_type(base.dtype, base.dtype)
        if operand == "data" and self.operation == "prod":
            steps = self._of_terms().replace(dtype=wide).derivative("data", result) or []
            return then(steps, "multiply", self.base, base.dtype)
        if self.operation == "mean":
            rule, factor = "divide", mapped("increment", self._counts())
        elif self.operation == "prod":
            rule, factor = "multiply", apply(self._of_terms().replace(dtype=wide))
        else:
            rule, factor = "copy", None
        if operand == "data":
            return then(self._of_terms().replace(operation="sum", dtype=wide).as_step("data"), rule, factor, base.dtype)
        return [(Map(rule, base, factor, base.shape, base.dtype), "x")]

    def _extreme_chain(self, operand: str, result: Operand) -> Chain:
        """The values that equal the result share it equally. An element that no index names is its own result."""
        dtype, total = native(self.base.dtype), self._of_terms().replace(operation="sum")
        per_term = apply(Gather(result, None, self.by, self.axis, dtype, deterministic=self.deterministic))
        wins = {
            "data": mapped("equal", self.data, per_term, BOOL),
            "base": mapped("or one", mapped("equal", self.base, result, BOOL), self._counts()),
        }
        ties = mapped(
            "add", apply(total.replace(data=wins["data"], dtype=position_type(self.by.size + 1))), wins["base"]
        )
        own = Spec.of(getattr(self, operand))
        steps = [(Map("keep", own, wins[operand], own.shape, dtype), "x")]
        summed = total.replace(dtype=arithmetic_type(dtype, dtype)).as_step("data") if operand == "data" else []
        return then([*steps, *summed], "divide", ties, dtype)

    def _of_terms(self) -> Reduce:
        """Return the reduction that leaves the base out."""
        shared = {"by": self.by, "axis": self.axis, "deterministic": self.deterministic}
        return Reduce(self.operation, self.data, native(self.base.dtype), **shared)  # type: ignore[arg-type]

    def _counts(self) -> Operand:
        counts = apply(Reduce("sum", None, position_type(self.by.size + 1), by=self.by, axis=0))
        return counts.reshape((1,) * self.axis + counts.shape)

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return cast(Operand, pullback(self, cotangent, operand, cotangent))  # JAX may ask this of a sum or a mean
