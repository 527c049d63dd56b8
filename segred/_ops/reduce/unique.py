"""Goes on with only the ids that are present, so that a cost does not depend on their bound."""

from __future__ import annotations

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, position_type
from segred._core.layout import contiguous
from segred._core.records import Grouping
from segred._ops.segments import grouping_specs
from segred._runtime.adapters import Operand, Spec
from segred._runtime.dispatch import apply_all
from segred._runtime.ids import AnyIds, GroupedIds, PlainIds, Rule, checked_ids
from segred._runtime.operands import as_flag, wrap
from segred._runtime.primitive import Primitive


def ranked(by: AnyIds, dtype: DType) -> tuple[Operand, AnyIds]:
    """Return the ids that are present, in ascending order, and ids that count among those."""
    is_grouped, rule = bool(by.given.is_on_gpu()), Rule(by.rule.argument)
    present, first, *order = apply_all(Unique(by, is_grouped, dtype))
    return present, GroupedIds(by.shape, first, rule, order[0]) if is_grouped else PlainIds(
        first, present.shape[0], rule
    )


def for_sparse_grad(
    sparse_grad: object, table: Operand, name: str, rows: AnyIds, axis: int = 0
) -> tuple[Operand, AnyIds]:
    """If a sparse gradient is wanted, return only the selected rows, and ids that select the same from those."""
    if not as_flag(sparse_grad, "sparse_grad"):
        return table, rows
    table.adapter.require_sparse_gradients(table.raw, name)
    if axis:
        raise ValueError(f"sparse_grad=True needs axis 0, not axis {axis}")
    if table.is_concrete():
        return table, rows
    present, ranks = ranked(rows, INT64)
    return wrap(table.adapter.rows_with_sparse_gradient(table.raw, present)), ranks


class Unique(Primitive, stored_as="unique"):
    """Return the ids that are present, and then either each term's rank among them or the offsets and the order."""

    by: AnyIds
    grouped: bool  # which a GPU's way of finding them gives
    dtype: DType
    present: int | None = None  # how many there are

    sizes, is_structural = ("present",), True

    def waits(self) -> bool:
        return True

    def has_open_shape(self) -> bool:
        return self.present is None

    def with_bound(self, bound: int) -> Unique:
        return self.replace(present=bound)

    def specs(self) -> list[Spec]:
        if self.present is None:
            raise ValueError(
                f"{self.by.rule.argument} cannot be traced here, since the result's shape depends on its values"
            )
        ranks = [Spec(self.by.shape, position_type(self.by.size))]
        return [
            Spec((self.present,), self.dtype),
            *(grouping_specs(self.by.size, self.present) if self.grouped else ranks),
        ]

    def plan(self, device: Device) -> list[Array]:
        present, by = device.group.unique(device, checked_ids(device, self.by)[0].flat())
        parts = (by.offsets, by.order) if isinstance(by, Grouping) else (by.values.reshape(self.by.shape),)
        return [contiguous(device, present, self.dtype), *parts]
