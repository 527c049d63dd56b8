"""Brings terms of any layout to the one that CPU kernels read, copying no more of the data than it must."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT16, FLOAT32, INT64, DType, native
from segred._core.layout import contiguous, with_readable_rows
from segred._core.records import Terms, with_data
from segred.cpu import _launch
from segred.cpu._intrinsics import converts_float16


def handled(dtype: DType) -> DType:
    """Return the type in which kernels on this processor read and write `dtype`."""
    return FLOAT32 if native(dtype) == FLOAT16 and not converts_float16() else native(dtype)


def swapped(terms: Terms) -> Terms | None:
    """Return the terms with their outer axis and their columns changing places, if that reads them as they lie."""
    if terms.data.given_strides is None or not terms.data.is_readable() or terms.weight_groups != 1 or terms.head:
        return None
    # Rows that are selected repay a copy.
    is_column_major = not terms.is_indirect and terms.outer == 1 and terms.width > 1 and terms.row_stride == 1
    has_adjacent_outer = terms.width == 1 and terms.outer > 1 and terms.outer_stride == 1
    if (is_column_major and not terms.data.has_readable_rows()) or (
        has_adjacent_outer and not terms.weight_outer_stride
    ):
        return with_data(terms._replace(outer=terms.width, width=terms.outer), terms.data.transpose())
    return None


def readable(device: Device, terms: Terms, dtype: DType | None = None) -> Terms:
    """Return terms whose data has readable rows of `dtype`."""
    data, indices, dtype = terms.data, terms.indices, handled(terms.data.dtype) if dtype is None else dtype
    if terms.weights is not None:
        terms = terms._replace(weights=contiguous(device, terms.weights, handled(terms.weights.dtype)))
    if terms.head is not None:
        terms = terms._replace(head=contiguous(device, terms.head, dtype))
    if data.dtype == dtype and data.has_readable_rows():
        return terms
    if indices is not None:
        data, indices = only_selected(device, data, 1, indices)
    return with_data(terms._replace(indices=indices), with_readable_rows(device, data, dtype))


def only_selected(device: Device, array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
    """For an array that must be copied, return one with flat indices that select the same rows from fewer."""
    if indices.size >= array.shape[axis] or not array.size:
        return array, indices
    rows = device.empty((*array.shape[:axis], indices.size, *array.shape[axis + 1 :]), native(array.dtype))
    positions = device.empty(indices.shape, INT64)
    _launch.numpy(device, _select, rows, positions, array, axis, indices)
    return rows, positions


def _select(rows: NDArray[Any], positions: NDArray[Any], array: NDArray[Any], axis: int, indices: NDArray[Any]) -> None:
    selects = (indices >= 0) & (indices < array.shape[axis])
    rows[...] = array[(*[slice(None)] * axis, indices * selects)]
    positions[...] = np.where(selects, np.arange(indices.size), -1)
