"""While its x64 mode is off, JAX narrows 64-bit types. segred narrows its results to match, and never an operand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import BOOL, INT64, UINT32, DType, finite_range, is_integral, native
from segred._ops.pointwise import Map
from segred._ops.reduce.primitives import Gather, Reduce
from segred._runtime.arguments import fill_bits
from segred._runtime.dispatch import to_numpy


def is_narrowed(dtype: DType) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(native(dtype)) != native(dtype))


def result_type(call: Any, dtype: DType) -> DType:
    """Return the type in which JAX holds one of a call's results."""
    if not is_narrowed(dtype):
        return dtype
    if isinstance(call, Map) and call.x.dtype != dtype and (is_integral(call.x.dtype) or is_integral(dtype)):
        return dtype  # these are terms that were converted to a sum's dtype, and no user sees them
    factors = (call.data, call.weights) if isinstance(call, Reduce) else ()
    if dtype == INT64 and np.result_type(BOOL, *(each.dtype for each in factors if each is not None)) == UINT32:
        return UINT32  # as int32, their sum could not even hold one term
    return jax.dtypes.canonicalize_dtype(dtype)


def for_narrow_result(call: Any) -> Any:
    """Refuse terms that a narrowed result could not hold, and give its empty segments a value that it can."""
    if not isinstance(call, Reduce | Gather | Map) or (narrow := result_type(call, call.dtype)) == call.dtype:
        return call
    terms = {"an array of ids": call.x} if isinstance(call, Map) else {"data": call.data, "weights": call.weights}
    if isinstance(call, Reduce) and call.operation == "mean":  # no weight, and no converted term, need fit by itself
        terms = {} if call.data and isinstance(call.data.raw, jax.Array) else {"data": call.data}
    for name, array in terms.items() if is_integral(narrow) else ():
        if (
            array is not None
            and array.is_concrete()
            and (is_narrowed(array.dtype) or isinstance(array.raw, np.ndarray))
        ):
            _require_fit(to_numpy(array.raw), name, narrow)
    if not isinstance(call, Reduce) or call.operation not in ("min", "max"):
        return call
    fill = np.int64(call.fill).view(call.dtype).item()
    fill = dict(zip(finite_range(call.dtype), finite_range(narrow), strict=True)).get(fill, fill)
    fill_bits(fill, narrow, "fill_value")  # only to refuse it
    return call.replace(fill=fill_bits(fill, call.dtype, "fill_value"))


def outgrows(values: NDArray[Any], dtype: DType) -> bool:
    """Tell whether these are integers that an integer type cannot hold."""
    if not (is_integral(values.dtype) and values.size) or np.can_cast(values.dtype, dtype):
        return False
    lowest, highest = finite_range(dtype)
    return not lowest <= int(values.min()) <= int(values.max()) <= highest


def _require_fit(values: NDArray[Any], name: str, dtype: DType) -> None:
    if outgrows(values, dtype):
        raise ValueError(
            f"{name} runs from {values.min()} to {values.max()}, but JAX holds the result as {dtype} while its x64 "
            "mode is off"
        )


def unnarrowed(array: Any) -> jax.Array:
    """Return an ndarray, or a copy of an array with a CUDA interface, as a JAX array of the same type."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        if isinstance(array, np.ndarray):
            return jax.device_put(np.asarray(array, native(array.dtype)))
        return jnp.array(array).block_until_ready()
