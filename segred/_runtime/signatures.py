"""What a plan's key holds of each kind of argument: all that a planner may depend on without a guard, and no size."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from segred._core.tracing import Symbol, Untraceable
from segred._runtime.adapters import adapter_of

_LONGEST_TUPLE = 8

Substitute: TypeAlias = Callable[[Symbol], Any]


class Static(NamedTuple):
    """An argument that is part of the key as it is."""

    value: Hashable


@dataclass(frozen=True)
class Real:
    """The placeholder of a float, which a planner cannot take for a size."""

    symbol: Symbol

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        self.symbol.__array__()


def _no_signature(value: Any) -> None:
    """A call with such an argument is planned only from its primitives on."""


class _Signers(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        return _first_signature


def _first_signature(value: Any) -> Hashable:
    """An adapter gives its arrays a signature as it is loaded."""
    if isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
        register(type(value), type, lambda number, substitute: number.trace.lookup(int, number))
    elif isinstance(value, np.floating):
        register(type(value), type, lambda number, substitute: Real(number))
    elif isinstance(value, np.dtype):
        register(type(value), _itself)
    else:
        adapter_of(value)
    return SIGNERS.get(type(value), _no_signature)(value)


SIGNERS = _Signers()
_MAKERS: dict[type, Callable[[Symbol, Substitute], Any] | None] = {}


def register(
    kind: type, signature: Callable[[Any], Hashable], make: Callable[[Symbol, Substitute], Any] | None = None
) -> None:
    """Let plans take a type. `make` gives its placeholder, unless it is an array or all in its signature."""
    _MAKERS[kind], SIGNERS[kind] = make, signature


def signature_of(value: Any) -> Hashable:
    return SIGNERS[type(value)](value)


def placeholder_maker(value: Any) -> Callable[[Symbol, Substitute], Any] | None:
    if type(value) not in _MAKERS or signature_of(value) is None:
        raise Untraceable(f"no plan takes this {type(value).__name__}")
    return _MAKERS[type(value)]


def register_tuple(kind: type) -> None:
    register(kind, _tuple_signature, lambda items, substitute: tuple(map(substitute, items.items())))


def _tuple_signature(items: tuple[Any, ...]) -> Hashable:
    return (tuple, *[SIGNERS[type(each)](each) for each in items]) if len(items) <= _LONGEST_TUPLE else None


def _itself(value: Hashable) -> Hashable:
    return value


register(int, type, lambda number, substitute: number)
register(type(None), type)
register(bool, bool)
register(np.bool_, bool)
register(str, str)
register(type, lambda kind: (type, kind))
register(float, type, lambda number, substitute: Real(number))
register(Static, _itself, lambda static, substitute: static.value.value)
register_tuple(tuple)
