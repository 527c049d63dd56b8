"""The element types that segred takes, and the types that it computes in."""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL, UINT8, UINT32, UINT64 = map(np.dtype, ("bool", "uint8", "uint32", "uint64"))
INT32, INT64 = map(np.dtype, ("int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))

LARGEST_INT = 2**63 - 1
_INT32_LIMIT = 2**31


def is_bfloat16(dtype: DType) -> bool:
    # By name, so that ml_dtypes is imported only for those who use it.
    return dtype.type.__name__ == "bfloat16"


def named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_integral(dtype: DType) -> bool:
    return dtype.kind in "biu"


def native(dtype: DType) -> DType:
    """Return `dtype` in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_supported(dtype: DType) -> bool:
    return dtype.char in "?bBhHiIlLqQefdFD" or is_bfloat16(dtype)


def widened(dtype: DType) -> DType:
    """Return the type that arithmetic on `dtype` takes place in."""
    if is_half(dtype):
        return FLOAT32
    return UINT8 if dtype == BOOL else dtype


def arithmetic_type(operand: DType, result: DType) -> DType:
    """Return the type in which to add and multiply, on the way from an operand to a result."""
    floats = [widened(native(each)) for each in (operand, result) if not is_integral(each)]
    return np.result_type(*floats) if floats else INT64 if result == BOOL else native(result)


def component(dtype: DType) -> DType:
    """Return the type of a complex number's parts; any other type is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def position_type(count: int) -> DType:
    """Return the smaller of int32 and int64 that holds 0 to `count`."""
    return INT32 if count < _INT32_LIMIT else INT64


@functools.cache
def id_type(dtype: DType) -> DType:
    """Return the type in which kernels read ids of an integer type."""
    return INT32 if np.can_cast(dtype, INT32) else INT64


def finite_range(dtype: DType) -> tuple[float, float]:
    """Return the lowest and the highest finite value of a real type."""
    if dtype == BOOL:
        return 0, 1
    if is_integral(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = float.fromhex("0x1.fep127") if is_bfloat16(dtype) else float(np.finfo(dtype).max)
    return -highest, highest
