"""The rules for unusual values, which hold in both modes."""

from fractions import Fraction

import numpy as np
import pytest
from oracle import FLOATS, INTEGERS, assert_same_bits, bfloat16, ids_of_lengths, reduce, wild

inf, nan = np.inf, np.nan


@pytest.fixture(params=["segment_", "unsorted_segment_"])
def run(request, device, deterministic):
    """Reduce each of a list of groups, as two equal columns, and return one of them."""

    def reduce_groups(operation, groups, dtype=np.float32, **kwargs):
        data = np.array([[value] * 2 for group in groups for value in group], dtype).reshape(-1, 2)
        ids = ids_of_lengths([len(group) for group in groups])
        got = device.call(request.param + operation, data, ids, len(groups), deterministic=deterministic, **kwargs)
        assert_same_bits(got[:, 0], got[:, 1])
        return got[:, 0]

    reduce_groups.is_sorted = request.param == "segment_"
    return reduce_groups


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_infinity_and_signed_zero_in_extremes(run, dtype):
    groups = [[nan, 1], [1, -nan], [-1, nan, -2], [0.0, -0.0], [-0.0, 0.0], [inf], [-inf], [-3, -2], [-1] * 40 + [nan]]
    assert_same_bits(run("max", groups, dtype), np.array([nan, nan, nan, 0.0, 0.0, inf, -inf, -2, nan], dtype))
    assert_same_bits(run("min", groups, dtype), np.array([nan, nan, nan, -0.0, -0.0, inf, -inf, -3, nan], dtype))


def test_sums_follow_ieee(run):
    assert_same_bits(run("sum", [[inf, -inf], [inf, 1], [-0.0], [3e38, 3e38]]), np.float32([nan, inf, 0.0, inf]))


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float16, 2.0**-24), (np.float32, 2.0**-149), (np.float64, 2.0**-1074)])
def test_subnormals_are_kept(run, dtype, tiny):
    assert_same_bits(run("sum", [[tiny] * 50, [tiny] + [0] * 50], dtype), np.array([50 * tiny, tiny], dtype))
    assert_same_bits(run("mean", [[4 * tiny, 0]], dtype), np.array([2 * tiny], dtype))
    assert_same_bits(run("max", [[0, tiny]], dtype), np.array([tiny], dtype))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_accumulate_in_float32(run, dtype):
    assert_same_bits(run("sum", [[1] * 5000], dtype), np.array([5000], dtype))
    assert_same_bits(run("mean", [[60_000] * 4], dtype), np.array([60_000], dtype))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_half_value_rounds_as_numpy_does(device, rng, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    data = np.stack([values, rng.permutation(values, axis=1)])
    with np.errstate(all="ignore"):
        want = (0 + data[0].astype(np.float32) + data[1].astype(np.float32)).astype(dtype)
    assert_same_bits(device.call("segment_sum", data, np.int32([0, 0]), 1)[0], want)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_means_do_not_overflow(run, rng, dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    groups = [[high] * 3, [low] * 3, [high, high - 1], [low, low + 1], [low, high], [high] * 300 + [low] * 299, [0, 1]]
    groups += [rng.integers(low, high, 7, dtype).tolist() for _ in range(20)]
    means, got = [Fraction(sum(group), len(group)) for group in groups], run("mean", groups, dtype)
    if run.is_sorted:
        assert got.tolist() == [int(mean) for mean in means]
    else:
        np.testing.assert_allclose(got, [float(mean) for mean in means], rtol=2 * np.finfo(got.dtype).eps)


def test_weighted_integer_means(run):
    groups, weights = [[2**62, 2**62 - 7], [3, 4], [5, 6], [1, 8]], np.array([3, 4, -1, -1, 2, -2, 3, -4])
    want = [2**62 - 4, 3, 0, 29] if run.is_sorted else [2.0**62, 3.5, 0.0, 29.0]
    assert run("mean", groups, np.int64, weights=weights).tolist() == want
    assert run("sqrt_n", [[5, 10]], np.int64, weights=np.array([3, 4])).tolist() == [11.0]


def test_a_zero_divisor_gives_zero(run):
    assert_same_bits(run("mean", [[1, 2], [], [3]], weights=np.float32([1, -1, 2])), np.float32([0, 0, 3]))
    assert_same_bits(run("sqrt_n", [[inf], [3]], weights=np.float32([0, -2])), np.float32([0, -3]))


def test_complex_weights(run):
    values, weights = np.array([1 + 2j, 3 - 1j, 2j, 5, 1]), np.array([2 + 1j, 1 - 3j, 0.5 - 2j, 3j, 0])
    totals = np.add.reduceat(values * weights, [0, 2, 3])
    groups = [values[:2], values[2:3], values[3:4], values[4:]]
    for operation, divisors in [
        ("mean", np.add.reduceat(weights, [0, 2, 3])),
        ("sqrt_n", np.sqrt(np.add.reduceat(weights**2, [0, 2, 3]))),
    ]:
        got = run(operation, groups, np.complex128, weights=weights)
        np.testing.assert_allclose(got, [*(totals / divisors), 0], rtol=1e-14)


def test_a_complex_product_meets_the_identity_once(run):
    assert_same_bits(run("prod", [[inf]], np.complex64).view(np.float32), np.float32([inf, nan]))


def test_a_complex_mean_divides_each_part(run):
    assert_same_bits(run("mean", [[complex(inf, 1), 2j]], np.complex64), np.complex64([complex(inf, 1.5)]))


@pytest.mark.parametrize(
    ("dtype", "fill"), [(np.float32, -inf), (np.float64, 2**70), (bfloat16, 2.5), (np.int8, -7), (np.uint64, 2**64 - 1)]
)
def test_fill_value_is_only_for_empty_segments(run, dtype, fill):
    assert_same_bits(run("min", [[], [9, 8], []], dtype, fill_value=fill), np.array([fill, 8, fill], dtype))


def test_negative_ids_drop_their_rows(device, deterministic):
    data, ids = np.float32([nan, 2, inf, 4]), np.array([-1, 1, -(2**40), 1])
    assert_same_bits(device.call("unsorted_segment_mean", data, ids, deterministic=deterministic), np.float32([0, 3]))


@pytest.mark.parametrize("width", [1, 6, 64])
@pytest.mark.parametrize("operation", ["sum", "mean", "max"])
def test_nondeterministic_results_are_close(device, rng, operation, width):
    lengths = [700, 0, 1, 2, 33, 5, 1, 1, 64, 0]
    data = wild(rng, (sum(lengths), width))
    for function, ids in ("segment_", ids_of_lengths(lengths)), ("unsorted_segment_", ids_of_lengths(lengths, rng)):
        fill = {"fill_value": 0} if operation == "max" else {}
        got = device.call(function + operation, data, ids, len(lengths), deterministic=False, **fill)
        np.testing.assert_allclose(got, reduce(operation, data, ids, len(lengths)), atol=1e-3)
