"""What segred asks of an array library, and the operands that carry its arrays."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from segred._core.arrays import Array, Shape
from segred._core.device import Device, Team
from segred._core.dtypes import DType, native
from segred._core.settings import is_deterministic_by_default
from segred._core.tracing import Symbol

# The class of each library's arrays, and its adapter. Only a library that the user has imported can have made an array.
_LIBRARIES = {
    "torch": ("Tensor", "segred.torch"),
    "jax": ("Array", "segred._interop.jax"),
    "cupy": ("ndarray", "segred._interop.cupy"),
    "dask.array": ("Array", "segred._interop.dask"),
    "numba.cuda": ("", "segred._interop.numba"),
    "numpy": ("", "segred._interop.numpy"),
}
ADAPTERS: dict[str, Adapter] = {}  # each enters itself, under the name of its library


class Adapter:
    """Its methods take and return the library's own arrays, except where they name an `Operand` or a `Primitive`.

    A library moves values about itself, but does none of segred's arithmetic: a compiler would fuse and rewrite it.
    """

    level = 0  # among libraries that are tracing a call's operands, the highest sees the call first
    team: Team | None = None

    def require_usable(self, raw: Any, name: str) -> None:
        """Refuse a kind of array that segred cannot read."""

    def describe(self, raw: Any) -> tuple[Shape, DType]:
        return tuple(raw.shape), raw.dtype

    def is_on_gpu(self, raw: Any) -> bool | None:
        """Return None for a traced array whose device is not known yet."""
        raise NotImplementedError

    def is_concrete(self, raw: Any) -> bool:
        """Tell whether it has values, and nothing tracks what is done to it."""
        return True

    def may_keep(self, raw: Any) -> bool:
        """Tell whether what is computed from it now will hold in later calls."""
        return self.is_concrete(raw)

    def is_shared(self, raw: Any) -> bool:
        """Tell whether a matrix holds such values themselves, and not a copy."""
        return True

    def publish(self, raw: Any) -> None:
        """Make segred's later calls, on any stream, wait for the work that is computing this array."""

    def place_of(self, raw: Any) -> Hashable:
        """Return what is equal for arrays that `placed_like` would not move."""
        return self

    def placed_like(self, operand: Operand, like: Any) -> Any:
        """Return a concrete array of any library as this one's, on the device of `like`."""
        raise NotImplementedError

    def full(self, scalar: Operand, is_weak: bool, shape: Shape, like: Any) -> Any:
        """Return a NumPy scalar beside `like`, with this shape or none. A weak one takes the library's default type."""
        return self.placed_like(scalar, like)

    def reshape(self, raw: Any, shape: Shape) -> Any:
        return raw.reshape(shape)

    def transpose(self, raw: Any) -> Any:
        """Swap the last two axes."""
        return raw.swapaxes(-1, -2)

    def without_repeats(self, raw: Any) -> Any:
        """Return a view in which each axis of stride 0 has a length of at most 1, if the library shows its strides."""
        return raw

    def require_sparse_gradients(self, raw: Any, name: str) -> None:
        raise TypeError(f"sparse_grad=True needs {name} to be a PyTorch tensor, not of type {type(raw).__name__}")

    def default_setting(self, kind: str, raw: Any) -> Any:
        """Return the `Setting` of a call that gave none."""
        return self.current_setting(kind)

    def current_setting(self, kind: str) -> bool:
        return is_deterministic_by_default(kind)

    def under_mode(self, flag: bool) -> contextlib.AbstractContextManager[object]:
        """Return a context that goes with `deterministic_mode`."""
        return contextlib.nullcontext()

    def read_sparse(self, raw: Any, /) -> tuple[Any, str, Any, Any] | None:
        """Return a sparse matrix's values, their name, its rows and its columns; or None for a dense array."""

    def apply(self, call: Any) -> Sequence[Any]:
        """Return the results of a `Primitive` that has an operand from this library."""
        raise NotImplementedError

    def owns(self, operand: Operand | None) -> bool:
        return operand is not None and operand.adapter is self

    # What plans need. An array is direct if it has a signature, and its library need not see what is done with it.

    def as_direct(self, raw: Any, /) -> Any:
        """Return a direct array with the same values, if possible over the same memory."""
        return raw

    def is_tracked(self, raw: Symbol, /) -> bool:
        """Tell a trace whether `track` must hear of calls on an array. Raise `Untraceable` if it is not direct."""
        return False

    def view_of(self, raw: Symbol, /) -> Array:
        """Trace the reading of an array's address and layout."""
        raise NotImplementedError

    def allocate(self, device: Device, like: Symbol, array: Array) -> Symbol:
        """Trace the making of a result beside an array, and give its memory an address and an owner."""
        raise NotImplementedError

    def allocate_scratch(self, like: Symbol, size: int) -> Symbol | None:
        """Trace the taking of GPU memory from the library's pool until the plan returns, and return its address."""
        return None

    def reshape_result(self, raw: Any, shape: Shape) -> Any:
        return self.reshape(raw, shape)

    def await_published(self, stream: Any, arrays: Sequence[Symbol]) -> None:
        """Trace the wait for any of these GPU arrays that went through `publish`."""

    def track(self, form: str, sizes: tuple[int, ...], arrays: Sequence[Symbol], result: Symbol) -> Symbol:
        """Trace the recording of a flattened call that has run on tracked arrays, and return its result."""
        raise NotImplementedError


class Operand:
    """An array of any library, with the attributes that segred's front end uses."""

    __slots__ = ("adapter", "dtype", "raw", "shape")
    shape: Shape
    dtype: DType

    def __init__(self, raw: Any, adapter: Adapter) -> None:
        self.raw, self.adapter = raw, adapter
        self.shape, self.dtype = adapter.describe(raw)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> Array:
        """The device's view of it, in a primitive's plan."""
        return self.raw.array

    def is_concrete(self) -> bool:
        return self.adapter.is_concrete(self.raw)

    def is_on_gpu(self) -> bool | None:
        return self.adapter.is_on_gpu(self.raw)

    def may_keep(self) -> bool:
        return self.adapter.may_keep(self.raw)

    def place(self) -> Hashable:
        return self.adapter.place_of(self.raw)

    def reshape(self, shape: Shape) -> Operand:
        is_same_shape = len(shape) == len(self.shape) and shape == self.shape
        return self if is_same_shape else Operand(self.adapter.reshape(self.raw, shape), self.adapter)

    def transpose(self) -> Operand:
        return self if len(self.shape) < 2 else Operand(self.adapter.transpose(self.raw), self.adapter)

    def without_repeats(self) -> Operand:
        return Operand(self.adapter.without_repeats(self.raw), self.adapter)


class Spec(Operand):
    """Stands for an array whose values are unknown or not needed."""

    __slots__ = ()

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.raw, self.adapter, self.shape, self.dtype = None, _NO_LIBRARY, shape, dtype

    @classmethod
    def of(cls, operand: Any) -> Spec:
        return cls(operand.shape, native(operand.dtype))

    def fits(self, operand: Operand) -> bool:
        return len(self.shape) == len(operand.shape) and (self.dtype, self.shape) == (
            native(operand.dtype),
            operand.shape,
        )


_NO_LIBRARY = Adapter()


def first_of_repeats(raw: Any, strides: Shape) -> Any:
    """Do `Adapter.without_repeats` for an array that takes slices."""
    return raw if all(strides) else raw[tuple(slice(None if stride else 1) for stride in strides)]


def array_of(operand: Operand | None) -> Array | None:
    return None if operand is None else operand.array


def load_adapter(library: str) -> Adapter:
    if library not in ADAPTERS:
        importlib.import_module(_LIBRARIES[library][1])
    return ADAPTERS[library]


def adapter_of(value: Any) -> Adapter | None:
    """Return None for anything that only NumPy's conversion can make an array of."""
    if type(value) is np.ndarray:
        return load_adapter("numpy")
    for library, (kind, _) in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(library), kind, ())):
            return load_adapter(library)
    if adapter := getattr(value, "_segred_adapter", None):
        return adapter
    return load_adapter("numba.cuda") if hasattr(value, "__cuda_array_interface__") else None
