"""While its x64 mode is off, JAX narrows 64-bit types. segred narrows its results to match, and never an operand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from segred._dtypes import INT64, UINT32, DType, native
from segred._primitives.sums import Reduce


def is_narrowed(dtype: DType) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(native(dtype)) != native(dtype))


def result_type(call: Any, dtype: DType) -> DType:
    """Return the type in which JAX holds one of a call's results."""
    # As int32, a sum of uint32 could not even hold one term.
    is_unsigned = isinstance(call, Reduce) and call.data is not None and call.data.dtype == UINT32
    return UINT32 if is_unsigned and dtype == INT64 and is_narrowed(dtype) else jax.dtypes.canonicalize_dtype(dtype)


def outgrows_jax(values: NDArray[Any]) -> bool:
    """Tell whether these are integers that narrowing would change."""
    if values.dtype.kind not in "iu" or not is_narrowed(values.dtype) or not values.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(native(values.dtype)))
    return bool(values.min() < limits.min or values.max() > limits.max)


def require_fit(values: NDArray[Any], name: str) -> None:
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
