"""Hides segred's Python from Dynamo, which cannot follow it. The compiler's later stages run it, and see the operators.

Only tensors, constants and tuples can cross, so a `Segments` or a matrix goes as a tuple that starts with its kind.
"""

from typing import Any

import numpy as np
import torch

import segred._frameworks.torch_library  # noqa: F401  (it registers the operators)
from segred._dispatch import ENTRIES
from segred._matrices import COO, Matrix
from segred._segments import Segments


def call_unread(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _call(name, _packed(args), tuple(kwargs), _packed(tuple(kwargs.values())))
    if _holds_a_tensor(args) or _holds_a_tensor(tuple(kwargs.values())):
        return result
    # Dynamo turned the ndarrays into tensors.
    return tuple([each.numpy() for each in result]) if isinstance(result, tuple) else result.numpy()


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any([_holds_a_tensor(each) for each in value])  # noqa: C419
    return isinstance(value._values if isinstance(value, Matrix) else value, torch.Tensor)


def _packed(value: Any) -> Any:
    if isinstance(value, Segments):
        return "Segments", _packed(value._arrays), value._shape, value._count, value._trusted
    if isinstance(value, Matrix):
        return "Matrix", _packed(value._values), value._shape, _packed(value._sides), value._trusted
    if isinstance(value, (tuple, list)):
        return tuple([_packed(each) for each in value])
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _unpacked(value: Any) -> Any:
    kind = value[0] if isinstance(value, tuple) and value and isinstance(value[0], str) else None
    if kind == "Matrix":
        _, values, shape, sides, trusted = value
        return COO._of(values, shape, list(sides), trusted)  # a product does not ask which class it is
    return Segments._of(*value[1:]) if kind == "Segments" else value


@torch.compiler.allow_in_graph
def _call(name: str, args: tuple[Any, ...], keywords: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return ENTRIES[name](*map(_unpacked, args), **dict(zip(keywords, map(_unpacked, values), strict=True)))
