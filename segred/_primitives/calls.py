"""What all primitives share: their protocol, and the ways to take a call apart and put it together again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from segred._dtypes import DType, named, native
from segred._engine.backend import Backend
from segred._engine.records import Array, Shape

Operand: TypeAlias = Any  # an array of any library, a `Spec` in its place, or None
Setting: TypeAlias = Any  # for `resolve_setting`: a bool, `EXACT`, a kind of function, or an array that holds a bool
Form: TypeAlias = tuple[Any, ...]
R = TypeVar("R")


@dataclass(frozen=True)
class Spec:
    """Stands for an array whose values are unknown or not needed."""

    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, array: Operand) -> Spec:
        return cls(array.shape, native(array.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Call(Protocol):
    """A primitive with its arguments, as a NamedTuple."""

    def specs(self) -> Sequence[Spec]:
        """Describe the results without looking at any value."""

    def run(self, backend: Backend) -> Sequence[Array]:
        """Return new contiguous arrays."""


_RECORDS: dict[str, Any] = {}


def record(kind: type[R]) -> type[R]:
    """Let calls hold, or be, this NamedTuple.

    Exported programs store its name and its fields by position, so a new field must come last and have a default.
    """
    _RECORDS[kind.__name__] = kind
    return kind


def _is_nested(value: object) -> bool:
    return type(value) is tuple or type(value).__name__ in _RECORDS


def _is_array(value: object) -> bool:
    return hasattr(value, "dtype")


def arrays_of(call: Any) -> list[Operand]:
    arrays = []
    for value in call:
        if isinstance(value, tuple) and _is_nested(value):
            arrays += arrays_of(value)
        elif value is not None and _is_array(value):
            arrays.append(value)
    return arrays


def map_arrays(change: Callable[[Operand], Operand], value: Any) -> Any:
    if _is_nested(value):
        return tuple.__new__(type(value), [map_arrays(change, each) for each in value])
    return change(value) if _is_array(value) else value


def take_apart(call: Any) -> tuple[Form, list[Operand], list[Any]]:
    """Return a call's constants as nested tuples of literals, its arrays, and any sizes that a compiler left open."""
    arrays: list[Operand] = []
    sizes: list[Any] = []
    return _encoded(call, arrays, sizes), arrays, sizes


def _encoded(value: Any, arrays: list[Operand], sizes: list[Any]) -> Any:
    # As a closure this would refer to itself, and keep the arrays alive until the next garbage collection.
    if value is None or isinstance(value, int | str):
        return value
    if _is_nested(value):
        return type(value).__name__, *[_encoded(each, arrays, sizes) for each in value]
    if isinstance(value, np.dtype):
        return "dtype", value.name
    kind, found = ("array", arrays) if _is_array(value) else ("size", sizes)
    found.append(value)
    return kind, len(found) - 1


def put_together(form: Any, arrays: Sequence[Operand], sizes: Sequence[Any] = ()) -> Any:
    if not isinstance(form, tuple):
        return form
    kind = form[0]
    if kind == "dtype":
        return named(form[1])
    if kind in ("array", "size"):
        return (arrays if kind == "array" else sizes)[form[1]]
    fields = [put_together(each, arrays, sizes) for each in form[1:]]
    return _RECORDS[kind](*fields) if kind in _RECORDS else tuple(fields)


def fields_of(form: Form) -> dict[int, str]:
    """Return the name of each array that is a field of the call itself, by its number. Only those have gradients."""
    values = zip(_RECORDS[form[0]]._fields, form[1:], strict=False)
    return {value[1]: name for name, value in values if isinstance(value, tuple) and value[0] == "array"}


def batch_together(form: Form, mapped: Sequence[bool]) -> list[int] | None:
    """If one `batched` call can stand for a batch of calls, return the arrays that must first gain the batch's axis."""
    numbers = [i for i, field in fields_of(form).items() if field != "deterministic"]
    if not hasattr(_RECORDS[form[0]], "batched") or sum(mapped[i] for i in numbers) < sum(mapped):
        return None
    return [i for i in numbers if not mapped[i]]
