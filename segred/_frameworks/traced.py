"""What a function sees of its arguments inside `segred.vjp`."""

from __future__ import annotations

from typing import NoReturn

from segred._operands.library import Library
from segred._primitives.calls import Operand


class Traced:
    """An array inside `segred.vjp`. It has a shape and a dtype, and can be passed to segred's functions."""

    __slots__ = ("_number", "_segred_library", "_value")

    def __init__(self, tape: Library, value: Operand, number: int) -> None:
        self._segred_library, self._value, self._number = tape, value, number

    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    ndim = property(lambda self: len(self.shape))

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        return self.shape[0] if self.shape else refuse("len() of a scalar")

    def __deepcopy__(self, memo: object = None) -> Traced:
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else _Unsupported)(_refusal(f".{name}"))


class _Unsupported(TypeError, AttributeError):
    """A TypeError like the other refusals, which `hasattr` also understands."""


def _refusal(what: str) -> str:
    return (
        f"segred.vjp traces only segred's own functions, and not {what}; use PyTorch or JAX to differentiate other code"
    )


def refuse(what: str) -> NoReturn:
    raise TypeError(_refusal(what))


_BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "divmod",
]
_OTHER = [
    "neg",
    "pos",
    "abs",
    "invert",
    "round",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "bool",
    "int",
    "float",
    "complex",
    "index",
    "iter",
    "contains",
    "getitem",
    "setitem",
]
for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *_OTHER,
    "reduce_ex",
    "array",
    "array_ufunc",
    "array_function",
):
    setattr(Traced, f"__{_name}__", lambda *args, _what=f"__{_name}__", **kwargs: refuse(_what))
