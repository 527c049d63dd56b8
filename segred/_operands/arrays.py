"""Takes in arrays of every kind, and gives results back as the caller's kind."""

from __future__ import annotations

import importlib
import itertools
import sys
from collections import UserList, deque
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._dtypes import DType, is_supported
from segred._engine.records import Array
from segred._operands.devices import download, on_host
from segred._operands.library import Foreign, Library

# Only a library that the user has imported can have made an array.
_ADAPTERS = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray", "dask.array": "Array"}
_NESTS = list, tuple, deque, UserList
_MOST_AXES = 64  # NumPy's limit


def library_of(value: Any) -> Library | None:
    for module, kind in _ADAPTERS.items():
        if isinstance(value, getattr(sys.modules.get(module), kind, ())):
            library: Library = importlib.import_module(f"segred._frameworks.{module.split('.')[0]}_library").LIBRARY
            return library
    return getattr(value, "_segred_library", None)


def as_array(value: Any, name: str, if_empty: DType | None = None, lazy: bool = False) -> Array:
    """Like `as_any_array`, for numbers."""
    array = as_any_array(value, name, if_empty, lazy)
    if not is_supported(array.dtype):
        raise TypeError(f"{name} must hold bools, integers, floats or complex numbers, not {describe(value, array)}")
    return array


def as_any_array(value: Any, name: str, if_empty: DType | None = None, lazy: bool = False) -> Array:
    """Return an ndarray, a device array or a `Foreign`, without a copy.

    An empty list has the type `if_empty`. A Dask array is refused unless it may be `lazy`.
    """
    if type(value) is np.ndarray:
        return value
    library = library_of(value)
    if not (lazy and library):
        require_computed(value, name)
    if library:
        library.require_usable(value, name)
        return Foreign(value, library)
    if hasattr(value, "__cuda_array_interface__"):
        from segred.cuda._arrays import view_of

        return view_of(value, name)
    _require_nothing_lost(value, name)
    try:
        array = _unmasked(value, name)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None
    if if_empty is not None and not array.size and isinstance(value, list | tuple | range):
        return array.astype(if_empty)
    return array


def require_computed(value: Any, name: str) -> None:
    """Refuse a Dask collection, which a conversion would compute in silence."""
    if not isinstance(value, type) and hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{name} is a lazy Dask collection; call its compute(). Only the data, ids and weights of segment sums, "
            "means, sqrt_n, products, minima, maxima and bincount may be Dask arrays"
        )


def describe(value: Any, array: Array) -> str:
    if getattr(value, "dtype", None) is array.dtype or not isinstance(array, np.ndarray):
        return str(array.dtype)
    return f"{array.dtype}, which is how NumPy reads this {type(value).__name__}"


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
                if (library := library_of(item)) and not library.is_inert(item):
                    raise TypeError(f"{name} is a list of arrays that are traced or need gradients; use segred.stack")
                if not library and hasattr(item, "__array__"):
                    _unmasked(item, name)
        if not any(issubclass(kind, _NESTS) for kind in kinds):
            return
        lists = {id(item): item for item in items if isinstance(item, _NESTS)}
        items = list(itertools.chain.from_iterable(lists.values()))


def exported(array: Array) -> Any:
    """Undo `as_any_array`."""
    if isinstance(array, Foreign):
        return array.raw
    if array is None or on_host(array):
        return array
    from segred.cuda._arrays import exported

    return exported(array)


def natively(array: Array, name: str) -> Array:
    """Return an ndarray or a device array with the same memory."""
    if not isinstance(array, Foreign):
        return array
    if not array.is_inert:
        raise TypeError(f"{name} is traced or needs a gradient, which would be lost here")
    return array.library.view(array.raw)


def is_on_gpu(array: Array) -> bool | None:
    """Return None for a traced array whose device is not settled."""
    return array.library.is_on_gpu(array.raw) if isinstance(array, Foreign) else not on_host(array)


def device_name(value: Any) -> str:
    """Name the device of anything that JAX may have put in a pytree."""
    library = library_of(value)
    on_gpu = library.is_on_gpu(value) if library else hasattr(value, "__cuda_array_interface__")
    return {True: "cuda", False: "cpu", None: "traced"}[on_gpu]


def require_together(operands: Mapping[str, Array | None]) -> None:
    """The first operand decides where a call runs. The others must be with it, or on the host."""
    (leader, array), *others = operands.items()
    for name, other in others:
        if other is not None and is_on_gpu(other) and is_on_gpu(array) is False:
            raise ValueError(f"{name} is on a GPU but {leader} is on the host; see segred.cuda.to_device")


def to_numpy(array: Any) -> NDArray[Any]:
    """Return an array's values as a NumPy array. A device array is copied, once the work on its stream is done.

    >>> segred.to_numpy([1, 2])
    array([1, 2])
    """
    values = as_array(array, "array")
    return download(values.library.view(values.raw) if isinstance(values, Foreign) else values)
