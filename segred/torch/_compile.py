"""Hides segred's Python from Dynamo, which cannot follow it. The compiler's later stages run it, and see the operators.

Only tensors, constants and tuples can cross, so a `Segments` or a matrix goes as a tuple that starts with its kind.
"""

import inspect
from typing import Any

import numpy as np
from torch import Tensor, compiler, from_numpy, strided

from segred._ops.frozen import HeldIds
from segred._ops.segments import Segments
from segred._ops.sparse.matrices import COO, Matrix
from segred._runtime.arguments import as_dtype
from segred._runtime.dispatch import ENTRIES, is_dynamo_reading
from segred._runtime.plans import run_public
from segred.torch._internals import dynamo_callback


def call_unread(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Compiled code checks each global that is read here at every call, so there are few.
    if kwargs.get("dtype") is not None:
        kwargs = {**kwargs, "dtype": _name_of(kwargs["dtype"])}
    leaves: list[Any] = []
    keywords, values = (*kwargs,), [_packed(each, leaves) for each in (*args, *kwargs.values())]
    if None in leaves or kwargs.get("sparse_grad"):
        return call_unwatched(name, args, kwargs)
    for i in _counts_among(name, len(args), keywords):
        # A count in a tensor or a NumPy integer is read here, where Dynamo can break the graph for it.
        values[i] = values[i].item() if isinstance(values[i], Tensor) else values[i]
    result = _call(name, (*values,), keywords)
    follows_ids = not isinstance(args[0] if args else kwargs.get("data", ()), (np.ndarray, tuple, list))
    if "tensor" in leaves or (follows_ids and "tensor of ids" in leaves):
        return result
    # Dynamo turned the ndarrays into tensors.
    return tuple([each.numpy() for each in result]) if isinstance(result, tuple) else result.numpy()


@compiler.assume_constant_result
def _counts_among(name: str, positional: int, keywords: tuple[str, ...]) -> tuple[int, ...]:
    names = *tuple(inspect.signature(ENTRIES[name]).parameters)[:positional], *keywords
    return tuple(i for i, each in enumerate(names) if each in ("num_segments", "length", "minlength"))


@compiler.assume_constant_result
def _name_of(dtype: Any) -> str:
    return as_dtype(dtype).name


@compiler.disable(reason="a graph holds no sparse tensor: use segred.CSR or segred.COO, and no sparse_grad")
def call_unwatched(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_public(ENTRIES[name], (*args, *kwargs.values()), tuple(kwargs))


def _packed(value: Any, leaves: list[Any]) -> Any:
    """Note in `leaves` each of the caller's tensors, and None for anything that cannot cross."""
    if isinstance(value, Tensor):
        leaves.append("tensor" if value.layout == strided else None)
    elif isinstance(value, (tuple, list)):
        return tuple([_packed(each, leaves) for each in value])
    elif value is None or isinstance(value, (int, float, str)):
        pass
    elif isinstance(value, np.ndarray):
        return from_numpy(value)
    elif isinstance(value, Segments):
        held = _packed(value._held.arrays, [])
        leaves += ["tensor of ids" for each in value._held.arrays if isinstance(each, Tensor)]
        return "Segments", held, value._shape, value._count, value._trusted, value._validated
    elif isinstance(value, Matrix):
        sides = _packed([side.arrays for side in value._sides], [])
        return "Matrix", _packed(value._values, leaves), value._shape, sides, value._trusted, value._validated
    elif not isinstance(value, (complex, np.generic)):
        leaves.append(None)
    return value


def _unpacked(value: Any) -> Any:
    kind = value[0] if isinstance(value, tuple) and value and isinstance(value[0], str) else None
    if kind == "Matrix":
        _, values, shape, sides, trusted, validated = value
        return COO._of(
            values, shape, [HeldIds(*side) for side in sides], trusted, validated
        )  # a product does not ask which class it is
    return Segments._of(HeldIds(*value[1]), *value[2:]) if kind == "Segments" else value


@compiler.allow_in_graph
def _call(name: str, values: tuple[Any, ...], keywords: tuple[str, ...]) -> Any:
    split, values = len(values) - len(keywords), tuple(map(_unpacked, values))
    args, kwargs = values[:split], dict(zip(keywords, values[split:], strict=True))
    if is_dynamo_reading() or dynamo_callback():  # the graph broke here
        return call_unwatched(name, args, kwargs)
    return ENTRIES[name](*args, **kwargs)
