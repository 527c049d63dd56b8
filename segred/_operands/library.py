"""What segred asks of an array library other than NumPy and Numba."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from segred._determinism import resolve_setting
from segred._dtypes import DType
from segred._engine.records import Array, Shape


class Library:
    """Its methods take and return the library's own arrays, except where they take a call, which holds `Foreign`s.

    A library moves values about itself, but does none of segred's arithmetic: a compiler would fuse and rewrite it.
    """

    level = 0  # among libraries that are tracing a call's operands, the highest sees the call first

    def require_usable(self, raw: Any, name: str) -> None:
        """Refuse a kind of array that segred cannot read."""

    def dtype(self, raw: Any) -> DType:
        dtype: DType = raw.dtype
        return dtype

    def is_on_gpu(self, raw: Any) -> bool | None:
        raise NotImplementedError

    def is_inert(self, raw: Any) -> bool:
        """Tell whether it has values, and nothing tracks what is done to it."""
        return True

    def may_keep(self, raw: Any) -> bool:
        """Tell whether what is computed from it now will hold in later calls."""
        return self.is_inert(raw)

    def publish(self, raw: Any) -> None:
        """Make segred's later calls, on any stream, wait for the work that is computing this array."""

    def place_of(self, raw: Any) -> Hashable:
        """Return what is equal for arrays that `placed_like` would not move."""
        return self

    def view(self, raw: Any) -> Array:
        """Return an ndarray or a device array with the same memory."""
        raise NotImplementedError

    def placed_like(self, array: Array, like: Any) -> Any:
        """Return an inert array of any kind as this library's, on the device of `like`."""
        raise NotImplementedError

    def default_setting(self, kind: str, raw: Any) -> Any:
        """Return the `deterministic` of a call that gave none, as `resolve_setting` takes it."""
        return resolve_setting(kind)

    def apply(self, call: Any) -> Sequence[Any]:
        raise NotImplementedError

    def wraps(self, array: Array) -> bool:
        """Tell whether an operand is one of this library's arrays."""
        return isinstance(array, Foreign) and array.library is self

    def first_in(self, arrays: Sequence[Array]) -> Any:
        return next(each.raw for each in arrays if self.wraps(each))

    def reshape(self, raw: Any, shape: Shape) -> Any:
        return raw.reshape(shape)

    def transpose(self, raw: Any) -> Any:
        return raw.T


class Foreign:
    """A library's array, with the attributes of an ndarray that segred's front end uses."""

    __slots__ = ("dtype", "library", "raw", "shape")

    def __init__(self, raw: Any, library: Library) -> None:
        self.raw, self.library, self.shape, self.dtype = raw, library, tuple(raw.shape), library.dtype(raw)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inert(self) -> bool:
        return self.library.is_inert(self.raw)

    def reshape(self, shape: Shape) -> Foreign:
        return self if shape == self.shape else Foreign(self.library.reshape(self.raw, shape), self.library)

    def transpose(self) -> Foreign:
        return self if len(self.shape) < 2 else Foreign(self.library.transpose(self.raw), self.library)
