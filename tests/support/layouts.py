"""The same values, laid out in memory in untidy ways."""

from types import SimpleNamespace

import numpy as np

import segred


def placed(device, view):
    """Put an array on the device with its strides, offset and byte order as they are."""
    if device.name == "cpu":
        return view
    low, high = np.lib.array_utils.byte_bounds(view)
    skew = low % 16
    interface = {"shape": (high - low + skew,), "typestr": "|u1", "data": (low - skew, True), "version": 3}
    memory = segred.cuda.to_device(np.asarray(SimpleNamespace(__array_interface__=interface)))
    address = memory.__cuda_array_interface__["data"][0] + view.ctypes.data - low + skew
    interface = {"shape": view.shape, "strides": view.strides, "typestr": view.dtype.str, "data": (address, True)}
    return SimpleNamespace(__cuda_array_interface__=interface | {"version": 3}, memory=memory)


def unaligned(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other row": lambda a: np.repeat(a, 2, 0)[::2],
    "every other column": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "inner columns": lambda a: np.concatenate([a[..., :1], a, a[..., :1]], -1)[..., 1:-1],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "read-only": read_only,
}
