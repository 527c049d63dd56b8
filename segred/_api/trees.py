"""Walks the nests of tuples, lists, dicts and sparse matrices that `vjp` takes and returns."""

from collections.abc import Callable
from numbers import Number
from typing import Any

from segred._api.matrices import Matrix


def map_leaves(change: Callable[..., Any], name: str, tree: Any, *twins: Any) -> Any:
    """Replace each leaf by ``change(its name, leaf, what the twins hold there)``. None stands for any part."""
    if tree is None:
        return None
    if isinstance(tree, Matrix):
        values = (twin.values if isinstance(twin, Matrix) else twin for twin in twins)
        return tree._sharing_entries(change(f"{name}.values", tree.values, *values))
    if not isinstance(tree, dict | tuple | list) or (isinstance(tree, list) and _holds_numbers(tree)):
        return change(name, tree, *twins)
    keys = _keys(tree)
    for twin in twins:
        if twin is not None and not (isinstance(twin, dict | tuple | list) and set(_keys(twin)) == set(keys)):
            raise ValueError(f"{name} must be a {type(tree).__name__} of {len(keys)}, as the output is")
    parts = [
        map_leaves(change, f"{name}[{key!r}]", tree[key], *(None if twin is None else twin[key] for twin in twins))
        for key in keys
    ]
    if isinstance(tree, dict):
        return dict(zip(keys, parts, strict=True))
    return getattr(tree, "_make", type(tree))(parts)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda name, leaf: found.append(leaf), "", tree)
    return found


def _keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _holds_numbers(items: list[Any]) -> bool:
    """Such a list is an array, as it is everywhere in segred."""
    return bool(items) and (_holds_numbers(items[0]) if isinstance(items[0], list) else isinstance(items[0], Number))
