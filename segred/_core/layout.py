"""Brings arrays of any layout and place to a form that kernels read, with no copy if they have it already."""

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT64, DType, id_type, native

_MOST_WIDENED = 1 << 20


def copy(device: Device, array: Array, dtype: DType) -> Array:
    """Return a converted copy on the device, in C order."""
    out = device.empty(array.shape, dtype)
    device.elementwise.assign(device, out, array)
    return out


def contiguous(device: Device, array: Array, dtype: DType | None = None, shape: Shape | None = None) -> Array:
    """Return an array on the device: converted, broadcast to `shape`, and in C order."""
    dtype, shape = native(array.dtype) if dtype is None else dtype, array.shape if shape is None else shape
    if not device.holds(array):
        array = copy(device, array, dtype)
    array = array.broadcast_to(shape)
    is_ready = array.dtype == dtype and array.is_readable() and array.is_contiguous()
    return array.view(shape, None) if is_ready else copy(device, array, dtype)


def reshaped(device: Device, array: Array, shape: Shape) -> Array:
    """Return an array on the device in another shape, as a view if it can be."""
    if not device.holds(array):
        array = contiguous(device, array.without_repeats()).broadcast_to(array.shape)
    return array.try_reshape(shape) or contiguous(device, array).reshape(shape)


def with_readable_rows(device: Device, array: Array, dtype: DType | None = None) -> Array:
    """Return an array whose last axis is adjacent, aligned elements. Repeats along the others are not copied."""
    dtype = native(array.dtype) if dtype is None else dtype
    if device.holds(array) and array.dtype == dtype and array.has_readable_rows():
        return array
    return copy(device, array.without_repeats(len(array.shape) - 1), dtype).broadcast_to(array.shape)


def flat_integers(device: Device, array: Array) -> Array:
    """Return integers as a contiguous row of int32 or int64. Those too large become the largest int64."""
    if native(array.dtype) == UINT64:
        return device.elementwise.apply(device, "saturate", [array], array.shape, INT64).reshape((array.size,))
    # Unless they are many, narrow ones take the type that NumPy's own ids have, and share its kernels.
    is_widened = device.gpu is None and array.dtype.itemsize < 4 and array.size <= _MOST_WIDENED
    return contiguous(device, array, INT64 if is_widened else id_type(array.dtype)).reshape((array.size,))
