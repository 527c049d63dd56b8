"""Goes on with only the ids that are present, so that a cost does not depend on their bound."""

from __future__ import annotations

from typing import cast

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, native, position_type
from segred._core.layout import contiguous
from segred._core.records import Grouping
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.segments import grouping_specs
from segred._runtime.adapters import Operand, Spec
from segred._runtime.dispatch import apply, apply_all
from segred._runtime.ids import AnyIds, GroupedIds, PlainIds, Rule, checked_ids
from segred._runtime.operands import as_flag
from segred._runtime.primitive import Primitive


def ranked(by: AnyIds, dtype: DType) -> tuple[Operand, AnyIds]:
    """Return the ids that are present, in ascending order, and ids that count among those."""
    is_grouped, rule = bool(by.given.is_on_gpu()), Rule(by.rule.argument)
    present, first, *order = apply_all(Unique(by, is_grouped, dtype))
    ranks = GroupedIds(by.shape, first, rule, order[0]) if is_grouped else PlainIds(first, present.shape[0], rule)
    return present, ranks


def as_sparse_grad(value: object, table: Operand, name: str, axis: int = 0) -> bool:
    if is_wanted := as_flag(value, "sparse_grad"):
        table.adapter.require_sparse_gradients(table.raw, name)
        if axis:
            raise ValueError(f"sparse_grad=True needs axis 0, not axis {axis}")
    return is_wanted


def on_selected_rows(call: Gather | Reduce) -> tuple[Operand, Gather | Reduce]:
    """Return the rows of the table that a call selects, and the same call on a table of only those.

    The gradient of that table is the values of the sparse one.
    """
    selection, ranks = selection_of(cast(Operand, call.data), cast(AnyIds, call.rows))
    table = apply(selection) if call.needs_operand("data") else selection.specs()[0]
    return selection.rows.given, call.replace(data=table, rows=ranks)


def selection_of(table: Operand, rows: AnyIds) -> tuple[Gather, AnyIds]:
    """Return a gather of each selected row once, and ids that select the same from its result."""
    present, ranks = ranked(rows, INT64)
    return Gather(table, None, PlainIds(present, table.shape[0], ranks.rule), 0, native(table.dtype)), ranks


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
        if isinstance(by, Grouping) and self.grouped:
            return [contiguous(device, present, self.dtype), by.offsets, by.order]
        # Ids on the host go to a GPU with the rest of their call.
        ranks = device.group.offsets_to_ids(device, by, self.by.size) if isinstance(by, Grouping) else by.values
        return [contiguous(device, present, self.dtype), ranks.reshape(self.by.shape)]
