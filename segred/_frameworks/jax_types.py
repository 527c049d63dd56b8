"""While its x64 mode is off, JAX narrows 64-bit types. segred narrows its results to match, and never an operand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from segred._dispatch import is_inert
from segred._dtypes import INT64, UINT32, DType, finite_range, is_integral, native
from segred._operands.arguments import fill_bits
from segred._operands.arrays import exported, to_numpy
from segred._primitives.pointwise import Map
from segred._primitives.sums import Gather, Reduce


def is_narrowed(dtype: DType) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(native(dtype)) != native(dtype))


def result_type(call: Any, dtype: DType) -> DType:
    """Return the type in which JAX holds one of a call's results."""
    if not is_narrowed(dtype):
        return dtype
    if isinstance(call, Map) and call.x.dtype != dtype and (is_integral(call.x.dtype) or is_integral(dtype)):
        return dtype  # these are terms that were converted to a sum's dtype, and no user sees them
    # As int32, a sum of uint32 could not even hold one term.
    is_unsigned = isinstance(call, Reduce) and call.data is not None and call.data.dtype == UINT32
    return UINT32 if is_unsigned and dtype == INT64 else jax.dtypes.canonicalize_dtype(dtype)


def for_narrow_result(call: Any) -> Any:
    """Refuse terms that a narrowed result could not hold, and give its empty segments a value that it can."""
    if not isinstance(call, Reduce | Gather | Map) or (narrow := result_type(call, call.dtype)) == call.dtype:
        return call
    terms = {"an array of ids": call.x} if isinstance(call, Map) else {"data": call.data, "weights": call.weights}
    if isinstance(call, Reduce) and call.operation == "mean":  # no weight, and no converted term, need fit by itself
        terms = {} if isinstance(exported(call.data), jax.Array) else {"data": call.data}
    for name, array in terms.items() if is_integral(narrow) else ():
        if array is not None and is_narrowed(array.dtype) and is_inert(array):
            _require_fit(to_numpy(exported(array)), name)
    if not isinstance(call, Reduce) or call.operation not in ("min", "max"):
        return call
    fill = np.int64(call.fill).view(call.dtype).item()
    fill = dict(zip(finite_range(call.dtype), finite_range(narrow), strict=True)).get(fill, fill)
    fill_bits(fill, narrow, "fill_value")  # only to refuse it
    return call._replace(fill=fill_bits(fill, call.dtype, "fill_value"))


def outgrows_jax(values: NDArray[Any]) -> bool:
    """Tell whether these are integers that narrowing would change."""
    if values.dtype.kind not in "iu" or not is_narrowed(values.dtype) or not values.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(native(values.dtype)))
    return bool(values.min() < limits.min or values.max() > limits.max)


def _require_fit(values: NDArray[Any], name: str) -> None:
    if outgrows_jax(values):
        raise ValueError(
            f"{name} runs from {values.min()} to {values.max()}, which JAX cannot hold while its x64 mode is off"
        )


def unnarrowed(array: Any) -> jax.Array:
    """Return an ndarray, or a copy of an array with a CUDA interface, as a JAX array of the same type."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        if isinstance(array, np.ndarray):
            return jax.device_put(np.asarray(array, native(array.dtype)))
        return jnp.array(array).block_until_ready()
