"""A hash by which results can be compared between runs, machines and libraries."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import component, is_integral, native, unsigned
from segred._runtime.dispatch import to_numpy

_BLOCK = 1 << 16  # elements


def canonical_bits(values: NDArray[Any]) -> NDArray[Any]:
    """Return the bits of each value's parts, of shape (size, parts), with all bits set for every NaN."""
    part = component(native(values.dtype))
    bits = np.array(values, native(values.dtype), order="C").reshape(-1, 1).view(unsigned(part))
    if not is_integral(part):
        ones = np.iinfo(bits.dtype).max
        bits[bits & ones >> 1 > np.array(np.inf, part).view(bits.dtype)] = ones
    return bits


def fingerprint(array: Any) -> str:
    """Return 32 hex digits that stand for an array's dtype, shape and values, down to the last bit.

    The array's library, device, strides and byte order make no difference, and all NaNs count as one. -0.0 differs
    from 0.0. Every later release gives the same digits.

    >>> segred.testing.fingerprint(np.float32([1.0, np.nan]))
    'c638606e1bcc1530306231c6da64c4da'
    """
    if isinstance(array, tuple | list) and len({str(getattr(each, "dtype", "")) for each in array}) > 1:
        raise TypeError("array holds arrays of several dtypes, which one would round; take the fingerprint of each")
    values = to_numpy(array)
    digest, flat = hashlib.sha256(f"{values.dtype.name} {list(values.shape)}\n".encode()), values.reshape(-1)
    for start in range(0, flat.size, _BLOCK):
        bits = canonical_bits(flat[start : start + _BLOCK])
        digest.update(bits.astype(bits.dtype.newbyteorder("<"), copy=False).data)
    return digest.hexdigest()[:32]
