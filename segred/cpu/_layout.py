"""Brings terms of any layout to the one that kernels read, copying no more of the data than it must."""

import math

import numpy as np

from segred._dtypes import DType
from segred._engine.records import Array, Terms


def is_plain(data: Array) -> bool:
    return bool(data.dtype.isnative and data.flags.aligned and not math.gcd(*data.strides) % data.itemsize)


def has_plain_rows(data: Array) -> bool:
    return (data.shape[-1] == 1 or not data.size or data.strides[-1] == data.itemsize) and is_plain(data)


def narrowed(array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
    if array.flags.c_contiguous or indices.size >= array.shape[axis] or not array.size:
        return array, indices
    merges = array[(*[0] * (axis + 1), ...)].flags.c_contiguous and axis <= 1
    return (array, indices) if merges else _selected(array, axis, indices)


def _selected(array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
    selects = (indices >= 0) & (indices < array.shape[axis])
    return array[(*[slice(None)] * axis, indices * selects)], np.where(selects, np.arange(indices.size), -1)


def as_columns(terms: Terms) -> Terms | None:
    """If the terms are in Fortran order, return them where they lie, with each column as a panel."""
    read_once = not terms.is_indirect  # other rows repay a copy
    if read_once and terms.panels == terms.weight_groups == terms.row_stride == 1 and is_plain(terms.data):
        stride = terms.data.strides[2] // terms.data.itemsize
        return terms._replace(data=terms.data.T, panels=terms.width, width=1, panel_stride=stride)
    return None


def copied(terms: Terms, dtype: DType) -> Terms:
    """Return readable terms of `dtype`. Rows that no index selects, and broadcast repeats, are not copied."""
    data, indices = terms.data, terms.indices
    if indices is not None and terms.count < terms.data_rows:
        data, indices = _selected(data, 1, indices)
    distinct = data[tuple(slice(None if stride else 1) for stride in data.strides[:2])]
    data = np.broadcast_to(distinct.astype(dtype, order="C"), data.shape)
    panel_stride, row_stride = (stride // dtype.itemsize for stride in data.strides[:2])
    return terms._replace(
        data=data, indices=indices, data_rows=data.shape[1], panel_stride=panel_stride, row_stride=row_stride
    )
