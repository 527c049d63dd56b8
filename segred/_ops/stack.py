"""Joins arrays along a new axis and parts them again. Each is the other's gradient, which each library has itself."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from segred._core.arrays import Array
from segred._core.device import Device, require_room
from segred._core.dtypes import native
from segred._core.layout import copy, reshaped
from segred._runtime.adapters import Operand, Spec
from segred._runtime.arguments import as_axis
from segred._runtime.dispatch import apply, apply_all, entry
from segred._runtime.operands import as_operand, require_together
from segred._runtime.primitive import Primitive


@entry
def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape and dtype along a new axis, where the first of them lives.

    >>> segred.stack([[1, 2], [3, 4]], axis=1)
    array([[1, 3],
           [2, 4]])
    """
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"arrays must be a list or a tuple, not of type {type(arrays).__name__}")
    if not arrays:
        raise ValueError("arrays must hold at least one array")
    named = {f"arrays[{i}]": as_operand(each, f"arrays[{i}]") for i, each in enumerate(arrays)}
    first = named["arrays[0]"]
    for name, each in named.items():
        if each.shape != first.shape:
            raise ValueError(f"{name} has shape {each.shape}, but arrays[0] has shape {first.shape}")
        if native(each.dtype) != native(first.dtype):
            raise TypeError(f"{name} has dtype {each.dtype}, but arrays[0] has dtype {first.dtype}")
    require_together(named)
    axis = as_axis(axis, "a stack of arrays", first.shape, rank=len(first.shape) + 1)
    return apply(Stack(tuple(named.values()), axis)).raw


@entry
def unstack(array: Any, axis: int = 0) -> tuple[Any, ...]:
    """Return a copy of each slice along an axis.

    >>> segred.unstack([[1, 2], [3, 4]], axis=1)
    (array([1, 3]), array([2, 4]))
    """
    array = as_operand(array, "array")
    return tuple(each.raw for each in apply_all(Unstack(array, as_axis(axis, "array", array.shape))))


class Stack(Primitive, stored_as="stack"):
    parts: tuple[Operand, ...]
    axis: int

    is_move = True

    def specs(self) -> list[Spec]:
        shape = self.parts[0].shape
        return [Spec((*shape[: self.axis], len(self.parts), *shape[self.axis :]), native(self.parts[0].dtype))]

    def named_arrays(self) -> Iterator[tuple[str, Operand]]:
        return ((f"arrays[{i}]", each) for i, each in enumerate(self.parts))

    def plan(self, device: Device) -> list[Array]:
        (spec,), shape = self.specs(), self.parts[0].shape
        require_room(device, f"stacked values of shape {spec.shape}", spec.shape, spec.dtype)
        rows, width = math.prod(shape[: self.axis]), math.prod(shape[self.axis :])
        out = device.empty((rows, len(self.parts) * width), spec.dtype)
        for i, each in enumerate(self.parts):
            device.elementwise.assign(
                device, out.along(-1, i * width, width), reshaped(device, each.array, (rows, width))
            )
        return [out.reshape(spec.shape)]


class Unstack(Primitive, stored_as="unstack"):
    array: Operand
    axis: int

    is_move = True

    def specs(self) -> list[Spec]:
        before, (count, *after) = self.array.shape[: self.axis], self.array.shape[self.axis :]
        return [Spec((*before, *after), native(self.array.dtype))] * int(count)

    def plan(self, device: Device) -> list[Array]:
        shape, axis = self.array.shape, self.axis
        width = math.prod(shape[axis + 1 :])
        rows = reshaped(device, self.array.array, (math.prod(shape[:axis]), shape[axis] * width))
        return [
            copy(device, rows.along(-1, i * width, width), spec.dtype).reshape(spec.shape)
            for i, spec in enumerate(self.specs())
        ]
