"""The primitives that give each term a result from the others in its segment."""

from __future__ import annotations

from typing import cast

from segred._core.arrays import Array
from segred._core.device import Device, require_room
from segred._core.dtypes import BOOL, INT64, DType, native, widened
from segred._core.layout import contiguous, reshaped
from segred._core.records import terms_of
from segred._ops.pointwise import fitted, mapped, only_where
from segred._ops.reduce.folds import reduction_for
from segred._runtime.adapters import Operand, Spec
from segred._runtime.dispatch import apply
from segred._runtime.ids import AnyIds, DeviceIds, Segmented, checked_ids
from segred._runtime.primitive import Chain


class RunningSum(Segmented, stored_as="running sum"):
    """Give each term the sum of its segment's terms up to it, or from it on. A dropped term gets 0."""

    data: Operand
    dtype: DType
    reverse: bool = False
    skipna: bool = False

    operands = ("data",)

    def is_per_term(self) -> bool:
        return True

    def specs(self) -> list[Spec]:
        return [Spec(self.data.shape, self.dtype)]

    def plan(self, device: Device) -> list[Array]:
        shape, (by,) = self.data.shape, checked_ids(device, self.by)
        require_room(device, f"running sums of shape {shape}", shape, self.dtype)
        out = device.zeros(shape, self.dtype)
        if out.size:
            rows = reshaped(device, self.data.array, self.as_rows(shape))
            fold = reduction_for("sum", native(rows.dtype), self.dtype, 0, skipna=self.skipna).fold
            form = by.for_fold(rows.shape[2] * fold.total_bytes)
            device.scan.running_sums(device, fold, terms_of(rows, None, by.count), form, self.reverse, out)
        return [out]

    def needs_operand(self, operand: str) -> bool:
        return self.skipna

    def derivative(self, operand: str, result: Operand) -> Chain:
        masking = [only_where(self.data, mapped("present", self.data, dtype=BOOL))] if self.skipna else []
        return masking + self.replace(skipna=False).as_step("data")

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return apply(self.replace(data=cotangent, dtype=native(self.data.dtype), reverse=not self.reverse))


def is_first_of(present: Operand, by: AnyIds, axis: int, reverse: bool) -> Operand:
    """Tell for each term whether it is the first, or the last, in its segment that is present."""
    ranks = apply(RunningSum(present, INT64, reverse, by=by, axis=axis))
    return mapped("is the first", ranks, present, BOOL)


class ExclusiveProduct(Segmented, stored_as="exclusive product"):
    """Give each term the product of the others in its segment; or with `tangents`, that product's derivative."""

    data: Operand
    tangents: Operand | None = None

    operands = "data", "tangents"

    def is_per_term(self) -> bool:
        return True

    def specs(self) -> list[Spec]:
        return [Spec(self.data.shape, widened(native(self.data.dtype)))]

    def plan(self, device: Device) -> list[Array]:
        (spec,) = self.specs()
        if not spec.size:
            return [device.empty(spec.shape, spec.dtype)]
        shape = self.as_rows(spec.shape)
        values, tangents = (
            each and contiguous(device, each.array, spec.dtype).reshape(shape) for each in (self.data, self.tangents)
        )
        grouping = DeviceIds(device, self.by).grouping()
        return [device.scan.exclusive_product(device, values, tangents, grouping).reshape(spec.shape)]

    def needs_operand(self, operand: str) -> bool:
        return operand == "data"

    def derivative(self, operand: str, result: Operand) -> Chain:
        if operand == "tangents":
            return self.as_step(operand)
        if self.tangents is not None:
            raise NotImplementedError("the derivatives of a segment product are available up to the second")
        return [(self.replace(tangents=Spec.of(self.data)), "tangents")]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return fitted(apply(self.replace(tangents=cotangent)), cast(Operand, self.tangents))  # a Hessian is symmetric
