"""Brings the factors of a sum or a product to its `dtype`."""

import numpy as np

from segred._dispatch import apply
from segred._dtypes import BOOL, FLOAT32, FLOAT64, DType, is_integral, native
from segred._operands.arguments import require_factor_type
from segred._primitives.calls import Operand
from segred._primitives.pointwise import Map


def data_for(data: Operand, name: str, dtype: DType, is_mean: bool = False) -> Operand:
    """Return the data as it is if kernels convert it as they read, and else a converted copy."""
    source = native(data.dtype)
    if source.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} of dtype {source} would lose its imaginary part in dtype {dtype}")
    if is_integral(source) and not is_mean:  # integers wrap to the same result before a sum or after it
        is_read_so = dtype.kind in "iu" or dtype in (FLOAT32, FLOAT64)
    elif is_integral(source):
        is_read_so = dtype.kind in "iu" and np.can_cast(source, dtype)
    else:
        is_read_so = dtype in (FLOAT32, FLOAT64) and source.itemsize < dtype.itemsize
    return data if is_read_so else converted(data, dtype)


def weights_for(weights: Operand, name: str, dtype: DType) -> Operand:
    """Kernels convert weights to the accumulation type, which for bools would keep their signs."""
    require_factor_type(name, weights.dtype, "a result", dtype, "choose another dtype")
    return converted(weights, dtype) if dtype == BOOL else weights


def converted(array: Operand, dtype: DType) -> Operand:
    return array if native(array.dtype) == dtype else apply(Map("copy", array, None, array.shape, dtype))
