"""Checks of the arguments that need no look at an array's values."""

import functools
import operator
import sys
from typing import Any, Final, Literal, TypeAlias

import numpy as np

from segred._core.arrays import Shape
from segred._core.dtypes import (
    FLOAT64,
    INT64,
    LARGEST_INT,
    DType,
    finite_range,
    is_integral,
    is_supported,
    named,
    native,
    unsigned,
)
from segred._core.tracing import Symbol
from segred._runtime.adapters import Operand
from segred._runtime.dispatch import to_numpy, values_of
from segred._runtime.operands import as_flag, as_ids, as_operand, require_computed
from segred._runtime.signatures import Real

DEFERRED: Final = "deferred"
Validate: TypeAlias = bool | Literal["deferred"]


def as_validate(value: object) -> Validate:
    if isinstance(value, str) and value == DEFERRED:
        return DEFERRED
    try:
        return as_flag(value, "validate")
    except TypeError:
        raise TypeError(f"validate must be True or False, or 'deferred', not {value!r}") from None


def as_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")
    return str(value)


def as_offsets(value: Any, name: str) -> Operand:
    offsets = as_ids(value, name)
    if len(offsets.shape) != 1 or not offsets.size:
        raise ValueError(f"{name} must be 1-D with at least one entry, not of shape {offsets.shape}")
    return offsets


def _is_symbolic(value: Any) -> bool:
    """Tell whether this is a size that torch.compile left open. Looking at its value would fix it."""
    return type(value).__name__ == "SymInt"


def as_integer(value: Any, name: str) -> int:
    if isinstance(value, Symbol) or type(value) is int or _is_symbolic(value):
        return value
    require_computed(value, name)
    try:
        if getattr(value, "shape", None) == () and not hasattr(value, "__index__"):  # a scalar of CuPy or Numba
            value = to_numpy(value)[()]
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_count(value: Any, name: str) -> int:
    count = as_integer(value, name)
    if not _is_symbolic(count) and not 0 <= count <= LARGEST_INT:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {count}")
    return count


def as_segment_count(value: Any) -> int | None:
    return None if value is None else as_count(value, "num_segments")


def as_dtype(value: Any) -> DType:
    """Read the argument `dtype`, as NumPy or a framework spells it."""
    try:
        name = value if isinstance(value, str) else getattr(value, "name", None)
        name = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else name
        dtype = named(name) if isinstance(name, str) else np.dtype(value)
        if is_supported(dtype):
            return native(dtype)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"dtype must be a type of bools, integers, floats or complex numbers, not {value!r}")


def as_shape(value: Any, name: str, rank: int) -> Shape:
    try:
        lengths = tuple(value)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of {rank} integers, not {value!r}") from None
    if len(lengths) != rank:
        raise ValueError(f"{name} must have {rank} entries, not {len(lengths)}")
    return tuple(as_count(length, f"{name}[{axis}]") for axis, length in enumerate(lengths))


def require_rank(array: Operand, name: str, rank: int, axes: str = "") -> None:
    if len(array.shape) != rank:
        raise ValueError(f"{name} must be {rank}-D{axes and f', ({axes})'}, not of shape {array.shape}")


def as_axis(value: Any, name: str, shape: Shape, rank: int | None = None, past_the_end: bool = False) -> int:
    axis, rank = int(as_integer(value, "axis")), len(shape) if rank is None else rank
    if not -rank <= axis < rank + past_the_end:
        raise np.exceptions.AxisError(f"axis {axis} is out of range for {name} of shape {shape}")
    return axis + rank if axis < 0 else axis


def as_ids_axis(value: Any, data_shape: Shape, ids_shape: Shape) -> int:
    """Return the axis of data at which the ids' axes begin."""
    axis = as_axis(value, "data", data_shape, past_the_end=not ids_shape)
    if data_shape[axis : axis + len(ids_shape)] != ids_shape:
        raise ValueError(
            f"segment_ids has shape {ids_shape}, which does not match data of shape {data_shape} from axis {axis} on"
        )
    return axis


def as_indices(value: Any, data_shape: Shape, ids_shape: Shape) -> Operand:
    indices = as_ids(value, "indices")
    if not data_shape:
        raise ValueError("data must have at least one axis for indices to select from")
    if indices.shape != ids_shape:
        raise ValueError(f"indices has shape {indices.shape}, but segment_ids has shape {ids_shape}")
    return indices


def as_weights(value: Any, terms_shape: Shape, axis: int, ids_shape: Shape, lazy: bool) -> Operand:
    """Return the weights with axes of length 1 added, so that they line up with the terms and cover the ids' axes."""
    weights = as_operand(value, "weights", INT64, lazy)
    # The rank alone decides what they line up with, so lengths that happen to be equal cannot change their meaning.
    shape = weights.shape
    while shape != terms_shape[(first := axis if len(shape) == len(ids_shape) else 0) :][: len(shape)]:
        if not len(ids_shape) < len(shape) <= len(terms_shape) or shape[-1] != 1:
            raise ValueError(
                f"weights has shape {weights.shape}, but needs that of segment_ids, {ids_shape}, "
                f"or with another rank the beginning of that of the terms, {terms_shape}; axes of length 1 may follow"
            )
        shape = shape[:-1]
    return weights.reshape((1,) * first + shape + (1,) * (axis + len(ids_shape) - first - len(shape)))


def require_factor_type(name: str, dtype: DType, data_name: str, data_type: DType, cure: str) -> None:
    """Refuse factors that would lose their fraction or imaginary part in the data's type."""
    if (is_integral(data_type) and not is_integral(dtype)) or (dtype.kind == "c" and data_type.kind != "c"):
        raise TypeError(f"{name} of dtype {dtype} cannot apply to {data_name} of dtype {data_type}; {cure}")


def fill_bits(value: Any, dtype: DType, name: str) -> int:
    """Return the bits of one number in the result's type, as a kernel takes them."""
    if isinstance(symbol := value.symbol if isinstance(value, Real) else value, Symbol):
        return symbol.trace.lookup(_remembered_fill_bits, symbol, dtype, name, symbol.trace.lookup(repr, symbol))
    beyond_64_bits = isinstance(value, int) and not -(2**63) <= value < 2**64
    if beyond_64_bits and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is an integer of {value.bit_length()} bits, which is too large for any dtype")
    fill = values_of(as_operand(float(value) if beyond_64_bits else value, name), name)
    if fill.ndim or fill.dtype.kind == "c":
        raise TypeError(f"{name} must be one real number, not {value!r}")
    with np.errstate(all="ignore"):
        converted = fill.astype(dtype)
    if is_integral(dtype):
        fits = not beyond_64_bits and converted.item() == fill.item()
    else:
        fits = np.isfinite(converted) or not np.isfinite(fill.astype(FLOAT64))
    if not fits:
        lowest, highest = finite_range(dtype)
        raise ValueError(f"{name} {value!r} is not a value of {dtype}, which runs from {lowest} to {highest}")
    return int(converted.view(unsigned(dtype)).astype(INT64))


@functools.lru_cache(64)
def _remembered_fill_bits(value: float, dtype: DType, name: str, text: str) -> int:
    """The text tells 0.0 from -0.0."""
    return fill_bits(value, dtype, name)


def require_counts(*sizes: int | None) -> None:
    """Refuse a negative size that torch.compile left open, and that `as_count` therefore let pass."""
    for size in sizes:
        if size is not None and not size >= 0:
            raise ValueError(f"num_segments, or another size, is {size}, but must be at least 0")
