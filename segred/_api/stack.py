"""Joins arrays along a new axis and parts them again. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

from segred._api.entry import entry
from segred._dispatch import apply, apply_all
from segred._dtypes import native
from segred._operands.arguments import as_axis
from segred._operands.arrays import as_array, exported, require_together
from segred._primitives.pointwise import Stack, Unstack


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
    named = {f"arrays[{i}]": as_array(each, f"arrays[{i}]") for i, each in enumerate(arrays)}
    first = named["arrays[0]"]
    for name, each in named.items():
        if each.shape != first.shape:
            raise ValueError(f"{name} has shape {each.shape}, but arrays[0] has shape {first.shape}")
        if native(each.dtype) != native(first.dtype):
            raise TypeError(f"{name} has dtype {each.dtype}, but arrays[0] has dtype {first.dtype}")
    require_together(named)
    axis = as_axis(axis, "a stack of arrays", first.shape, rank=len(first.shape) + 1)
    return exported(apply(Stack(tuple(named.values()), axis)))


@entry
def unstack(array: Any, axis: int = 0) -> tuple[Any, ...]:
    """Return a copy of each slice along an axis.

    >>> segred.unstack([[1, 2], [3, 4]], axis=1)
    (array([1, 3]), array([2, 4]))
    """
    array = as_array(array, "array")
    return tuple(map(exported, apply_all(Unstack(array, as_axis(axis, "array", array.shape)))))
