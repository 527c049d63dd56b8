"""Hides segred's Python from Dynamo, which cannot follow it. The compiler's later stages run it, and see the operators.

Only tensors, constants and tuples can cross, so a `Segments` or a matrix goes as a tuple that starts with its kind.
"""

import inspect
from typing import Any

import numpy as np
import torch

import segred._frameworks.torch_library  # noqa: F401  (it registers the operators)
from segred._api.entry import ENTRIES
from segred._api.matrices import COO, Matrix
from segred._api.segments import Segments
from segred._operands.arguments import as_dtype

_COUNTS = "num_segments", "length", "minlength"
_PARAMETERS = {name: tuple(inspect.signature(function).parameters) for name, function in ENTRIES.items()}


def call_unread(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("dtype") is not None:
        kwargs = {**kwargs, "dtype": _name_of(kwargs["dtype"])}
    if not _can_cross(args) or not _can_cross(tuple(kwargs.values())):
        return _call_outside_the_graph(name, args, kwargs)
    result = _call(
        name, _arguments(_PARAMETERS[name], args), tuple(kwargs), _arguments(tuple(kwargs), tuple(kwargs.values()))
    )
    if _holds_a_tensor(args) or _holds_a_tensor(tuple(kwargs.values())):
        return result
    # Dynamo turned the ndarrays into tensors.
    return tuple([each.numpy() for each in result]) if isinstance(result, tuple) else result.numpy()


@torch.compiler.assume_constant_result
def _name_of(dtype: Any) -> str:
    return as_dtype(dtype).name


def _arguments(names: tuple[str, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pack arguments. A count in a tensor or a NumPy integer is read here, where Dynamo can break the graph for it."""
    packed = [_packed(each) for each in values]
    for i, name in enumerate(names[: len(values)]):
        if name in _COUNTS and isinstance(packed[i], torch.Tensor):
            packed[i] = packed[i].item()
    return tuple(packed)


def _can_cross(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all([_can_cross(each) for each in value])  # noqa: C419
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided
    return value is None or isinstance(value, (int, float, complex, str, np.ndarray, np.generic, Segments, Matrix))


@torch.compiler.disable(reason="only segred.CSR and segred.COO can stand for a sparse matrix in a compiled graph")
def _call_outside_the_graph(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return ENTRIES[name](*args, **kwargs)


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any([_holds_a_tensor(each) for each in value])  # noqa: C419
    return isinstance(value._values if isinstance(value, Matrix) else value, torch.Tensor)


def _packed(value: Any) -> Any:
    if isinstance(value, Segments):
        return "Segments", _packed(value._arrays), value._shape, value._count, value._trusted, value._validated
    if isinstance(value, Matrix):
        return "Matrix", _packed(value._values), value._shape, _packed(value._sides), value._trusted, value._validated
    if isinstance(value, (tuple, list)):
        return tuple([_packed(each) for each in value])
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _unpacked(value: Any) -> Any:
    kind = value[0] if isinstance(value, tuple) and value and isinstance(value[0], str) else None
    if kind == "Matrix":
        _, values, shape, sides, trusted, validated = value
        return COO._of(values, shape, list(sides), trusted, validated)  # a product does not ask which class it is
    return Segments._of(*value[1:]) if kind == "Segments" else value


@torch.compiler.allow_in_graph
def _call(name: str, args: tuple[Any, ...], keywords: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return ENTRIES[name](*map(_unpacked, args), **dict(zip(keywords, map(_unpacked, values), strict=True)))
