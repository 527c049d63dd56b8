"""Takes in arrays of every kind, and picks the backend where they live."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._dtypes import DType, is_supported
from segred._engine import Array, Backend
from segred.cpu._backend import CpuBackend


def as_array(value: Any, name: str, if_empty: DType | None = None) -> Array:
    """Like `as_any_array`, for numbers."""
    array = as_any_array(value, name, if_empty)
    if not is_supported(array.dtype):
        raise TypeError(f"{name} must hold bools, integers, floats or complex numbers, not {describe(value, array)}")
    return array


def as_any_array(value: Any, name: str, if_empty: DType | None = None) -> Array:
    """Return an ndarray, or a view of a device array, without copying one. An empty list has the type `if_empty`."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__cuda_array_interface__"):
        from segred.cuda._arrays import view_of

        return view_of(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None
    if _holds_a_mask(value, array.ndim):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use its filled() method")
    if if_empty is not None and not array.size and isinstance(value, list | tuple | range):
        return array.astype(if_empty)
    return array


def describe(value: Any, array: Array) -> str:
    if getattr(value, "dtype", None) is array.dtype or not on_host(array):
        return str(array.dtype)
    return f"{array.dtype}, which is how NumPy reads this {type(value).__name__}"


def _holds_a_mask(value: Any, depth: int) -> bool:
    if masked := sys.modules.get("numpy.ma"):  # none exists before that import, which is slow
        items = [value]
        for _ in range(depth + 1):
            kinds = set(map(type, items))
            if any(issubclass(kind, masked.MaskedArray) for kind in kinds):
                return True
            if not any(issubclass(kind, list | tuple) for kind in kinds):
                break
            items = list(itertools.chain.from_iterable(item for item in items if isinstance(item, list | tuple)))
    return False


def on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def device_name(array: Array) -> str:
    return "cpu" if on_host(array) else "cuda"


def backend_for(operands: Mapping[str, Array | None], deterministic: bool = True) -> Backend:
    """Return the backend of the first operand. The others must be with it, or on the host."""
    (leader, array), *others = operands.items()
    if not on_host(array):
        from segred.cuda._backend import CudaBackend

        return CudaBackend(operands, deterministic)
    for name, other in others:
        if other is not None and not on_host(other):
            raise ValueError(f"{name} is on a GPU but {leader} is on the host; see segred.cuda.to_device")
    return CpuBackend()


def to_numpy(array: Any) -> NDArray[Any]:
    """Return an array's values as a NumPy array. A device array is copied, once the work on its stream is done.

    >>> segred.to_numpy([1, 2])
    array([1, 2])
    """
    return download(as_array(array, "array"))


def download(array: Array) -> NDArray[Any]:
    with backend_for({"array": array}) as backend:
        return backend.download(array)
