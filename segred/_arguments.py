"""Checks of the arguments that need no look at an array's values."""

import operator
from typing import Any

import numpy as np

from segred._devices import as_any_array, as_array, describe, download
from segred._dtypes import FLOAT64, INT64, LARGEST_INT, DType, finite_range, is_integral, unsigned
from segred._engine import Array, Backend, Shape


def as_ids(value: Any, name: str) -> Array:
    array = as_any_array(value, name, if_empty=INT64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers of up to 64 bits, not {describe(value, array)}")
    return array


def as_integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_segment_count(value: Any) -> int | None:
    if value is None:
        return None
    count = as_integer(value, "num_segments")
    if not 0 <= count <= LARGEST_INT:
        raise ValueError(f"num_segments must be from 0 to 2**63 - 1, not {count}")
    return count


def as_axis(value: Any, data_shape: Shape, ids_shape: Shape) -> int:
    """Return the axis of data at which the ids' axes begin."""
    axis, rank = as_integer(value, "axis"), len(data_shape)
    if not -rank <= axis < rank + (not ids_shape):
        raise np.exceptions.AxisError(f"axis {axis} is out of range for data of shape {data_shape}")
    axis += rank if axis < 0 else 0
    if data_shape[axis : axis + len(ids_shape)] != ids_shape:
        raise ValueError(
            f"segment_ids has shape {ids_shape}, which does not match data of shape {data_shape} from axis {axis} on"
        )
    return axis


def as_indices(value: Any, data_shape: Shape, ids_shape: Shape) -> Array:
    indices = as_ids(value, "indices")
    if not data_shape:
        raise ValueError("data must have at least one axis for indices to select from")
    if indices.shape != ids_shape:
        raise ValueError(f"indices has shape {indices.shape}, but segment_ids has shape {ids_shape}")
    return indices


def as_weights(value: Any, data_type: DType, terms_shape: Shape, axis: int, ids_shape: Shape) -> Array:
    """Return the weights with axes of length 1 added, so that they line up with the terms and cover the ids' axes."""
    weights = as_array(value, "weights", if_empty=INT64)
    fractional = is_integral(data_type) and not is_integral(weights.dtype)
    if fractional or (weights.dtype.kind == "c" and data_type.kind != "c"):
        raise TypeError(f"weights of dtype {weights.dtype} cannot apply to data of dtype {data_type}; convert the data")
    # The rank alone decides what they line up with, so lengths that happen to be equal cannot change their meaning.
    rank = len(weights.shape)
    first = axis if rank == len(ids_shape) else 0
    if weights.shape != terms_shape[first : first + rank]:
        raise ValueError(
            f"weights has shape {weights.shape}, but needs that of segment_ids, {ids_shape}, "
            f"or with another rank the beginning of that of the terms, {terms_shape}"
        )
    return weights.reshape((1,) * first + weights.shape + (1,) * (axis + len(ids_shape) - first - rank))


def fill_bits(value: Any, dtype: DType) -> int:
    """Return the bits of `fill_value` in the result's type, as a kernel takes them."""
    beyond_64_bits = isinstance(value, int) and not -(2**63) <= value < 2**64
    fill = download(as_array(float(value) if beyond_64_bits else value, "fill_value"))
    if fill.ndim or fill.dtype.kind == "c":
        raise TypeError(f"fill_value must be one real number, not {value!r}")
    with np.errstate(all="ignore"):
        converted = fill.astype(dtype)
    if is_integral(dtype):
        fits = not beyond_64_bits and converted.item() == fill.item()
    else:
        fits = np.isfinite(converted) or not np.isfinite(fill.astype(FLOAT64))
    if not fits:
        lowest, highest = finite_range(dtype)
        raise ValueError(f"fill_value {value!r} is not a value of {dtype}, which runs from {lowest} to {highest}")
    return int(converted.view(unsigned(dtype)).astype(INT64))


def require_room(backend: Backend, segments: int, result_bytes: int = 0, scratch_bytes: int = 0) -> None:
    """Refuse what cannot fit. Allocating may not: a system that overcommits kills the process later instead."""
    needed = result_bytes + scratch_bytes + 8 * segments
    if needed > backend.capacity():
        raise MemoryError(
            f"{segments} segments need {needed:,} bytes ({result_bytes:,} of them for the result), and the "
            f"device has {backend.capacity():,}; num_segments is the largest id + 1 unless it is given"
        )
