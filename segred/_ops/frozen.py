"""What `Segments` and the matrices share: their checks stay true because they cannot be changed."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable
from typing import Any, NoReturn, Self, cast

import numpy as np

from segred._core.arrays import Shape
from segred._core.dtypes import named, native
from segred._runtime.adapters import Operand, load_adapter
from segred._runtime.dispatch import is_dynamo_reading, kept, to_numpy
from segred._runtime.ids import AnyIds, GroupedIds, PlainIds, Rule
from segred._runtime.operands import as_ids
from segred._runtime.signatures import register, signature_of

_PACKED = "segred array"


class Frozen:
    __slots__ = ("__weakref__",)

    @classmethod
    def _holding(cls, **fields: object) -> Self:
        if "jax" in sys.modules and not is_dynamo_reading():
            load_adapter("jax")  # it makes these classes pytrees
        frozen = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(frozen, name, value)
        return frozen

    def __copy__(self) -> Self:
        return self

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    __delattr__ = __setattr__


class HeldIds:
    """The arrays of some ids, each of one library or None, as an object that was checked once holds them."""

    __slots__ = ("_signature", "arrays")

    def __init__(self, values: Any = None, offsets: Any = None, order: Any = None, sorted_rows: Any = None) -> None:
        self.arrays = values, offsets, order, sorted_rows
        self._signature: Hashable = None

    @classmethod
    def of(cls, ids: AnyIds) -> HeldIds:
        parts = (ids.values,) if isinstance(ids, PlainIds) else (ids.values, ids.offsets, ids.order, ids.sorted_rows)
        return cls(*(each and kept(each) for each in parts))

    def operands(self, name: str) -> list[Operand | None]:
        """Take the arrays in. JAX may have replaced them with anything."""
        if any(getattr(getattr(each, "dtype", None), "itemsize", None) == 0 for each in self.arrays):
            raise TypeError(
                f"{name} is a gradient from JAX, which has no indices; use matrix.with_values(gradient.values)"
            )
        return [None if each is None else as_ids(each, name) for each in self.arrays]

    def as_ids(self, shape: Shape, bound: int, rule: Rule, trusted: bool) -> AnyIds:
        values, offsets, order, sorted_rows = operands = self.operands(rule.argument)
        for operand, wanted in zip(operands, (shape, (bound + 1,), *[(math.prod(shape),)] * 2), strict=True):
            if operand is not None and operand.shape != wanted:
                raise ValueError(
                    f"{rule.argument} was rebuilt with an array of shape {operand.shape} in place of {wanted}"
                )
        rule = rule.without_checks() if trusted else rule
        if offsets is None:
            return PlainIds(cast(Operand, values), bound, rule)
        return GroupedIds(shape, offsets, rule, order, values, sorted_rows, trusted)

    def signature(self) -> Hashable:
        if self._signature is None:
            self._signature = signature_of(self.arrays)
        return self._signature


register(HeldIds, HeldIds.signature, lambda held, substitute: HeldIds(*substitute(held.get(".arrays"))))


def packed(array: Any) -> tuple[str, str, Shape, bytes]:
    """Return an array in a form that a pickle holds with no class of NumPy's, which `torch.load` would refuse."""
    values = to_numpy(array)
    return _PACKED, values.dtype.name, values.shape, values.astype(native(values.dtype), copy=False).tobytes()


def unpacked(value: Any) -> Any:
    """Undo `packed`, and leave anything else as it is."""
    if not (type(value) is tuple and len(value) == 4 and isinstance(value[0], str) and value[0] == _PACKED):
        return value
    _, name, shape, data = value
    return np.frombuffer(data, named(name)).reshape(shape)
