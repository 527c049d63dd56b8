"""One table of literal cases, over every operation, family, dtype, device and mode."""

import ml_dtypes
import numpy as np
import pytest
from oracle import COMPLEX, FLOATS, INTEGERS, assert_same_bits

DATA = [[1, 6], [2, 1], [5, 2], [3, 4], [7, 9]]
IDS = np.array([0, 0, 0, 0, 2], np.int32)
SHUFFLE = np.array([3, 4, 0, 2, 1], np.int32)
# Segment 0, and what the empty segments 1 and 3 hold.
TABLE = {
    "sum": ([11, 13], 0),
    "prod": ([30, 48], 1),
    "min": ([1, 1], 0),
    "max": ([5, 6], 0),
    "mean": ([2.75, 3.25], 0),
    "sqrt_n": ([5.5, 6.5], 0),
}
CASES = [
    pytest.param(operation, dtype, id=f"{operation}-{np.dtype(dtype).name}")
    for dtype in FLOATS + COMPLEX + INTEGERS
    for operation in TABLE
    if dtype not in COMPLEX or operation not in ("min", "max")
]


def expected(operation, dtype, unsorted):
    first, empty = TABLE[operation]
    if unsorted and operation in ("min", "max"):
        limits = np.iinfo(dtype) if dtype in INTEGERS else ml_dtypes.finfo(dtype)
        empty = limits.max if operation == "min" else limits.min
    if dtype in INTEGERS and (operation == "sqrt_n" or (operation == "mean" and unsorted)):
        dtype = np.float32 if np.dtype(dtype).itemsize <= 2 else np.float64
    if dtype in INTEGERS and dtype != np.uint64 and operation in ("sum", "prod"):
        dtype = np.int64
    return np.array([first, [empty] * 2, DATA[4], [empty] * 2], dtype)


@pytest.mark.parametrize(("operation", "dtype"), CASES)
@pytest.mark.sampled(5)
def test_every_operation_and_dtype(device, operation, dtype):
    data = np.array(DATA, dtype)
    for deterministic in (True, False):
        got = device.call(f"segment_{operation}", data, IDS, 4, deterministic=deterministic)
        assert_same_bits(got, expected(operation, dtype, unsorted=False))
        got = device.call(f"unsorted_segment_{operation}", data[SHUFFLE], IDS[SHUFFLE], 4, deterministic=deterministic)
        assert_same_bits(got, expected(operation, dtype, unsorted=True))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX + INTEGERS)
@pytest.mark.sampled(5)
def test_every_sparse_operation_and_dtype(device, deterministic, dtype):
    table, indices = np.array(DATA, dtype)[SHUFFLE], np.argsort(SHUFFLE).astype(np.int32)
    for operation in ("sum", "mean", "sqrt_n"):
        got = device.call(f"sparse_segment_{operation}", table, indices, IDS, 4, deterministic=deterministic)
        assert_same_bits(got, expected(operation, dtype, unsorted=False))


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        ("sum", np.int8),
        ("prod", np.uint16),
        ("min", np.int32),
        ("max", np.uint64),
        ("mean", np.uint8),
        ("max", np.float16),
    ],
)
@pytest.mark.sampled(3)
def test_wide_rows_of_other_types(device, deterministic, operation, dtype):
    data = np.tile(np.array(DATA, dtype), 80)
    got = device.call(f"segment_{operation}", data, IDS, 4, deterministic=deterministic)
    assert_same_bits(got, np.tile(expected(operation, dtype, unsorted=False), 80))


@pytest.mark.parametrize(
    ("operation", "want"),
    [
        ("sum", np.array([2, 1, 0])),
        ("prod", np.array([0, 1, 1])),
        ("min", np.array([False, True, True])),
        ("max", np.array([True, True, False])),
        ("mean", np.array([2 / 3, 1, 0])),
    ],
)
def test_bools(device, deterministic, operation, want):
    data, ids = np.array([True, True, False, True]), np.array([0, 1, 0, 0], np.int32)
    assert_same_bits(device.call(f"unsorted_segment_{operation}", data, ids, 3, deterministic=deterministic), want)
