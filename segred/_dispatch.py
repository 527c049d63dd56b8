"""Sends a call of a primitive to the library that must see it, or else straight to a backend."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from segred._determinism import EXACT, OTHERS, as_flag, resolve_setting
from segred._dtypes import native
from segred._engine.backend import Backend
from segred._engine.records import Allocator, Array
from segred._operands.arrays import as_any_array, exported, natively
from segred._operands.devices import backend_for, download, on_host
from segred._operands.library import Foreign, Library
from segred._primitives.calls import Call, Operand, Setting, arrays_of, map_arrays
from segred._primitives.checks import Checks
from segred._primitives.index import Index
from segred._primitives.pointwise import Map


def leading(arrays: Sequence[Operand]) -> Foreign | None:
    """Return an array of the library that a result belongs to: one that tracks an operand, or else the first's."""
    foreign = [each for each in arrays if isinstance(each, Foreign)]
    if not foreign:
        return None
    first = arrays[0] if isinstance(arrays[0], Foreign) else None
    if first and all(each.library is first.library for each in foreign):
        return first
    return max((each for each in foreign if not each.is_inert), key=lambda each: each.library.level, default=first)


def settle(deterministic: bool | None, arrays: Sequence[Operand], kind: str = OTHERS, exact: bool = False) -> Setting:
    """Return the setting of a call on these arrays, which its gradient keeps."""
    flag = None if deterministic is None else as_flag(deterministic, "deterministic")
    if as_flag(exact, "exact"):
        return EXACT
    if flag is not None:
        return flag
    leader = leading(arrays)
    return leader.library.default_setting(kind, leader.raw) if leader else resolve_setting(kind)


def apply_all(call: Call) -> list[Operand]:
    arrays = arrays_of(call)
    if leader := leading(arrays):
        return [as_any_array(each, "a result", lazy=True) for each in leader.library.apply(call)]
    return list(run(viewed(call) if any(isinstance(each, Foreign) for each in arrays) else call))


def viewed(call: Any) -> Any:
    return map_arrays(lambda each: natively(each, "an operand"), call)


def apply(call: Call) -> Operand:
    return apply_all(call)[0]


def run(
    call: Any, allocator: Allocator | None = None, deliver: Callable[[Backend, Sequence[Array]], Any] | None = None
) -> Any:
    """Run a call of ndarrays and device arrays. `deliver` gets the results while the backend is still open."""
    deterministic = bool(resolve_setting(getattr(call, "deterministic", True)))
    with backend_for(_named(call), deterministic, allocator) as backend:
        results = call.run(backend)
        return deliver(backend, results) if deliver else results


def _named(call: Any) -> dict[str, Array]:
    named = {}
    for field, value in zip(call._fields, call, strict=True):
        for i, array in enumerate(arrays_of((value,))):
            name = value.name if isinstance(value, Index) else field
            named[f"{name} (part {i + 1})" if i else name] = array
    return named


def with_known_bound(call: Any) -> Any:
    """Find the number of segments from the ids, if they have values, for a library that needs shapes in advance."""
    by = getattr(call, "by", None)
    if by is None or by.bound is not None or not may_keep(by.ids):
        return call
    index = by._replace(ids=natively(by.ids, by.name))
    with backend_for({by.name: index.ids}) as backend:
        return call._replace(by=by._replace(bound=Checks(backend, index).resolved[0].bound, validate=False))


def copied(array: Operand) -> Operand:
    return apply(Map("copy", array, None, array.shape, native(array.dtype)))


def is_inert(array: Operand) -> bool:
    return not isinstance(array, Foreign) or array.is_inert


def may_keep(array: Operand) -> bool:
    return not isinstance(array, Foreign) or array.library.may_keep(array.raw)


def kept(array: Operand) -> Any:
    """Export an array that a `Segments` or a matrix will hold, for later calls on any stream to read."""
    if isinstance(array, Foreign) and may_keep(array):
        array.library.publish(array.raw)
    return exported(array)


def place_of(array: Operand) -> Hashable:
    """Return what is equal for arrays of one kind on one device."""
    return array.library.place_of(array.raw) if isinstance(array, Foreign) else type(array).__name__


def placed_like(array: Operand, like: Operand) -> Operand:
    """Return an array as the kind of `like`, on its device, unless a library is tracking it."""
    if isinstance(like, Foreign):
        if isinstance(array, Foreign) and array.library is not like.library and not array.is_inert:
            return array
        return as_any_array(like.library.placed_like(array, like.raw), "an operand")
    if not is_inert(array):
        return array
    array = natively(array, "an operand")
    if on_host(like) or not on_host(array):
        return download(array) if on_host(like) else array
    with backend_for({"like": like}) as backend:
        return backend.copy(array, native(array.dtype))


def raw_of(array: Operand, library: Library) -> Any:
    """Return a library's own array as it is, and any other as an ndarray or an array with a CUDA interface."""
    return array.raw if library.wraps(array) else exported(natively(array, "an operand from another library"))
