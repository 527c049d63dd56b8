"""Takes in arrays of every kind, the values that NumPy makes arrays of, and flags."""

import itertools
import sys
from collections import UserList, deque
from collections.abc import Mapping
from numbers import Number
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import INT64, DType, is_supported
from segred._core.tracing import Symbol
from segred._runtime.adapters import Adapter, Operand, adapter_of

_NESTS = list, tuple, deque, UserList


_MOST_AXES = 64  # NumPy's limit


def wrap(raw: Any) -> Operand:
    """Return an operand for an array that a library or a plan gave."""
    return Operand(raw, cast(Adapter, adapter_of(raw)))


def as_operand(value: Any, name: str, if_empty: DType | None = None, lazy: bool = False) -> Operand:
    """Like `_as_any_operand`, for numbers."""
    operand = _as_any_operand(value, name, if_empty, lazy)
    if not is_supported(operand.dtype):
        raise TypeError(f"{name} must hold bools, integers, floats or complex numbers, not {_describe(value, operand)}")
    return operand


def as_ids(value: Any, name: str, lazy: bool = False, takes_bools: bool = False) -> Operand:
    operand = _as_any_operand(value, name, INT64, lazy)
    if operand.dtype.kind not in ("biu" if takes_bools else "iu"):
        raise TypeError(f"{name} must be integers of up to 64 bits, not {_describe(value, operand)}")
    return operand


def _as_any_operand(value: Any, name: str, if_empty: DType | None, lazy: bool) -> Operand:
    """An empty list has the type `if_empty`. A Dask array is refused unless it may be `lazy`."""
    adapter = adapter_of(value)
    if not (lazy and adapter):
        require_computed(value, name)
    if adapter:
        adapter.require_usable(value, name)
        return Operand(value, adapter)
    _require_nothing_lost(value, name)
    try:
        array = _unmasked(value, name)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None
    is_empty_list = not array.size and isinstance(value, list | tuple | range)
    return wrap(array.astype(if_empty) if is_empty_list and if_empty is not None else array)


def _describe(value: Any, operand: Operand) -> str:
    if value is operand.raw or getattr(value, "dtype", None) is operand.dtype:
        return str(operand.dtype)
    return f"{operand.dtype}, which is how NumPy reads this {type(value).__name__}"


def require_computed(value: Any, name: str) -> None:
    """Refuse a Dask collection, which a conversion would compute in silence."""
    if not isinstance(value, type) and hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{name} is a lazy Dask collection; call its compute(). Only the data, ids and weights of bincount and "
            "of segment sum, mean, sqrt_n, prod, min, max, first, last, count, var and std may be Dask arrays"
        )


def _unmasked(value: Any, name: str) -> NDArray[Any]:
    array = np.asanyarray(value)
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):  # importing that is slow
        raise TypeError(f"{name} is a masked array, or gives one, whose mask would be lost; use its filled() method")
    return np.asarray(array)


def _require_nothing_lost(value: Any, name: str) -> None:
    """Refuse a list whose items, at any depth, `np.asarray` would strip of a mask or a derivative."""
    items = value if isinstance(value, _NESTS) else ()
    for _ in range(_MOST_AXES):
        kinds = set(map(type, items))
        if any(kind is not np.ndarray and not issubclass(kind, (Number, np.generic, *_NESTS)) for kind in kinds):
            for item in items:
                require_computed(item, name)
                if (adapter := adapter_of(item)) and not adapter.is_concrete(item):
                    raise TypeError(f"{name} is a list of arrays that are traced or need gradients; use segred.stack")
                if not adapter and hasattr(item, "__array__"):
                    _unmasked(item, name)
        if not any(issubclass(kind, _NESTS) for kind in kinds):
            return
        lists = {id(item): item for item in items if isinstance(item, _NESTS)}
        items = list(itertools.chain.from_iterable(lists.values()))


def device_name(value: Any) -> str:
    """Name the device of anything that JAX may have put in a pytree."""
    adapter = adapter_of(value)
    return {True: "cuda", False: "cpu", None: "traced"}[adapter.is_on_gpu(value) if adapter else False]


def require_together(operands: Mapping[str, Operand | None]) -> None:
    """The first operand decides where a call runs. The others must be with it, or on the host."""
    (leader, first), *others = operands.items()
    for name, other in others:
        if first is not None and other is not None and other.is_on_gpu() and first.is_on_gpu() is False:
            raise ValueError(f"{name} is on a GPU but {leader} is on the host; see segred.cuda.to_device")


def as_flag(value: object, name: str) -> bool:
    # A string such as "false" would otherwise count as true.
    if isinstance(value, int | np.integer | np.bool_ | Symbol) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")
