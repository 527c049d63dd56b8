"""The atomic kernels: where they serve a deterministic call, each block's cache, and subnormals."""

import numpy as np
import pytest
from oracle import assert_same_bits, bfloat16, reduce, wild

from segred.cuda._tuning import tuning

pytestmark = pytest.mark.cuda
SLOTS = tuning.atomic_cache_slots
AROUND_THE_CACHE = [1, SLOTS // 32, SLOTS // 32 + 1, SLOTS // 2 + 1, SLOTS, SLOTS + 1, 5 * SLOTS]


def crowded_ids(rng, segments, count=6000):
    ids = np.where(rng.random(count) < 0.3, segments - 1, rng.integers(0, segments, count))
    return np.where(rng.random(count) < 0.02, rng.choice([-1, segments, -(2**40), 2**40], count), ids)


def kept(ids, segments):
    return (ids >= 0) & (ids < segments)


@pytest.mark.parametrize("segments", AROUND_THE_CACHE)
def test_integer_sums_carry_and_wrap(gpu, rng, kernels, segments):
    ids, want = crowded_ids(rng, segments), np.zeros(segments, np.int64)
    data = rng.integers(-(2**63), 2**63, len(ids)) >> rng.integers(0, 64, len(ids))
    np.add.at(want, ids[kept(ids, segments)], data[kept(ids, segments)])
    assert_same_bits(gpu.call("unsorted_segment_sum", data, ids, segments, validate=False), want)
    assert kernels == ["scatter_rows"]
    counts = gpu.call("bincount", ids, length=segments, validate=False)
    assert_same_bits(counts, np.bincount(ids[kept(ids, segments)], minlength=segments))


@pytest.mark.parametrize("segments", [3, SLOTS, 5 * SLOTS])
@pytest.mark.parametrize(("operation", "dtype"), [("max", np.float32), ("min", np.float64), ("max", np.int64)])
def test_extremes(gpu, rng, kernels, operation, dtype, segments):
    ids = crowded_ids(rng, segments)
    data = (wild(rng, (len(ids), 2)) * 100 + 0.5).astype(dtype)
    if dtype != np.int64:
        data[[5, 900, 901], 0] = np.nan, np.inf, -np.inf
    got = gpu.call(f"unsorted_segment_{operation}", data, ids, segments, fill_value=0, validate=False)
    assert_same_bits(got, reduce(operation, data, ids, segments))
    assert "scatter_rows" in kernels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_zeros_keep_their_order(gpu, dtype):
    data, ids = np.array([0.0, -0.0, -0.0, 0.0, -0.0, 0.0], dtype), np.int32([1, 0, 1, 0, 2, 3])
    assert np.signbit(gpu.call("unsorted_segment_max", data, ids, 4)).tolist() == [False, False, True, False]
    assert np.signbit(gpu.call("unsorted_segment_min", data, ids, 4)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("operation", "dtype", "width", "segments", "deterministic", "is_atomic"),
    [
        ("max", np.float32, 8, 9, True, True),
        ("max", np.float32, 9, 9, True, False),
        ("sum", np.float32, 1, 9, True, False),
        ("sum", bfloat16, 64, 7, False, True),
        ("sum", bfloat16, 64, 8, False, False),
    ],
)
def test_the_choice_of_atomics(gpu, rng, kernels, operation, dtype, width, segments, deterministic, is_atomic):
    data, ids = rng.integers(1, 3, (100, width)).astype(dtype), rng.permutation(100) % segments
    got = gpu.call(f"unsorted_segment_{operation}", data, ids, segments, deterministic=deterministic)
    assert_same_bits(got, reduce(operation, data, ids, segments))
    assert ("scatter_rows" in kernels) == is_atomic


@pytest.mark.parametrize("segments", [2, 5 * SLOTS])
@pytest.mark.parametrize("width", [1, 8])
def test_means_count_each_row_once(gpu, rng, segments, width):
    ids = crowded_ids(rng, segments)
    data = rng.integers(-9, 9, (len(ids), width)).astype(np.float32)
    got = gpu.call("unsorted_segment_mean", data, ids, segments, deterministic=False, validate=False)
    assert_same_bits(got, reduce("mean", data, ids, segments))


@pytest.mark.parametrize("function", ["unsorted_segment_sum", "segment_sum"])
@pytest.mark.parametrize("segments", [2, 3 * SLOTS])
def test_a_zero_beside_ordinary_values_flushes_no_subnormal_total(gpu, rng, function, segments):
    ids = rng.integers(0, segments, 10_000)
    ids = np.sort(ids) if function == "segment_sum" else ids
    data = rng.integers(1, 9, (len(ids), 8)).astype(np.float32)
    data[:, 1] = np.where(rng.random(len(ids)) < 0.5, 0, data[:, 1] * np.float32(2.0**-149))
    assert_same_bits(gpu.call(function, data, ids, segments, deterministic=False), reduce("sum", data, ids, segments))


@pytest.mark.parametrize("function", ["unsorted_segment_max", "segment_max"])
@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -np.inf), (np.int64, -(2**63))])
def test_a_segment_of_only_the_lowest_value_is_not_empty(gpu, deterministic, function, dtype, lowest):
    data, ids = np.array([[5, lowest], [lowest, 5], [lowest, lowest]], dtype), np.int32([0, 2, 3])
    got = gpu.call(function, data, ids, 4, fill_value=7, deterministic=deterministic)
    assert got.tolist() == [[5, lowest], [7, 7], [lowest, 5], [lowest, lowest]]
