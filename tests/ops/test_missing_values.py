"""With skipna, a NaN counts as the identity in its place, and is left out of divisors."""

import numpy as np
import oracle
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, near_one, wild, with_gaps

import segred
from segred.testing import check_grads

LONG = [65_535, 65_536, 65_537, 2]


def expected(operation, data, ids, count, weights=None, fill=0):
    wide = data.astype(np.float32 if data.itemsize == 2 else data.dtype)
    missing, real = np.isnan(wide), wide.real.dtype
    factors = np.ones(len(ids), real) if weights is None else weights.astype(real)
    factors = np.where(missing, 0, factors.reshape(-1, *[1] * (data.ndim - 1)))
    counts = oracle.reduce("sum", np.float64(~missing), ids, count)
    if operation in ("min", "max"):
        out = oracle.reduce(operation, np.where(missing, np.inf if operation == "min" else -np.inf, wide), ids, count)
    elif operation == "prod":
        out, fill = oracle.reduce("prod", np.where(missing, 1, wide), ids, count), 1
    else:
        out = oracle.reduce("sum", np.where(missing, 0, wide), ids, count, None if weights is None else factors)
    if operation in ("mean", "sqrt_n"):
        divisors = oracle.reduce("sum", factors if operation == "mean" else factors * factors, ids, count)
        divisors = np.where(counts, divisors if operation == "mean" else np.sqrt(divisors), 1)
        out = (out.view(real).reshape(*out.shape, -1) / divisors[..., None]).view(out.dtype).reshape(out.shape)
    return np.where(counts, out, fill).astype(data.dtype)


@pytest.mark.parametrize(
    ("dtype", "row"),
    [(np.float64, ()), (np.float32, (3,)), (np.float32, (40,)), (bfloat16, (8,)), (np.complex64, (2,))],
)
@pytest.mark.parametrize("operation", ["mean", "sum", "max", "prod", "sqrt_n", "min"])
@pytest.mark.sampled(2)
def test_the_bits_of_a_reduction(device, rng, operation, dtype, row):
    if dtype == np.complex64 and operation in ("min", "max"):
        dtype = np.float16
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    data = with_gaps(rng, (near_one if operation == "prod" else wild)(rng, (len(ids), *row), dtype))
    data[ids == 10] = np.nan
    options = {"fill_value": 7} if operation in ("mean", "min", "max") else {}
    want, order = expected(operation, data, ids, 15, fill=options.get("fill_value", 0)), np.argsort(ids, kind="stable")
    assert_same_bits(device.call(f"unsorted_segment_{operation}", data, ids, 15, skipna=True, **options), want)
    assert_same_bits(device.call(f"segment_{operation}", data[order], ids[order], 15, skipna=True, **options), want)
    if operation != "prod":
        assert_same_bits(
            device.call(f"sparse_segment_{operation}", data, order, ids[order], 15, skipna=True, **options), want
        )


@pytest.mark.parametrize("threads", ["1", "2", "16"])
@pytest.mark.parametrize("weighted", [False, True])
def test_three_levels_on_any_number_of_threads(rng, monkeypatch, threads, weighted):
    monkeypatch.setenv("SEGRED_NUM_THREADS", threads)
    ids = ids_of_lengths([*LONG, *[700] * 700], rng)
    data, weights = with_gaps(rng, wild(rng, len(ids))), wild(rng, len(ids)) if weighted else None
    got = segred.unsorted_segment_mean(data, ids, weights=weights, skipna=True)
    assert_same_bits(got, expected("mean", data, ids, 704, weights))


@pytest.mark.cuda
def test_three_levels_on_a_gpu(gpu, rng):
    ids = ids_of_lengths(LONG, rng)
    data = with_gaps(rng, wild(rng, len(ids), np.float64))
    for name in ("mean", "std", "cumsum", "last", "count"):
        function = f"unsorted_segment_{name}"
        assert_same_bits(gpu.call(function, data, ids, skipna=True), getattr(segred, function)(data, ids, skipna=True))


@pytest.mark.parametrize("operation", ["sum", "mean", "sqrt_n"])
def test_a_missing_elements_weight_is_left_out(device, rng, operation):
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    data, weights = with_gaps(rng, wild(rng, (len(ids), 2))), abs(wild(rng, len(ids)))
    weights[np.isnan(data).all(1)] = np.inf
    got = device.call(f"unsorted_segment_{operation}", data, ids, 15, weights=weights, skipna=True)
    assert_same_bits(got, expected(operation, data, ids, 15, weights))


def test_a_nan_that_arithmetic_makes_is_not_missing(device):
    data, ids = np.array([np.inf, -np.inf, np.nan, np.inf, 1.0]), np.array([0, 0, 0, 1, 1])
    for name, options in [("sum", {"weights": np.array([1.0, 1, 1, 0, 1])}), ("var", {}), ("std", {})]:
        assert np.isnan(device.call(f"unsorted_segment_{name}", data, ids, skipna=True, **options)).all()


def test_exact_sums(device, deterministic):
    data, ids = np.array([1e300, np.nan, 1.0, -1e300, 1e-300, 2.0, np.nan]), np.array([0, 0, 0, 0, 0, 0, 1])
    options = {"exact": True, "skipna": True, "deterministic": deterministic}
    assert device.call("unsorted_segment_sum", data, ids, **options).tolist() == [3, 0]
    assert_same_bits(device.call("unsorted_segment_mean", data, ids, fill_value=np.nan, **options), [0.6, np.nan])
    assert device.call("bincount", ids, data, **options).tolist() == [3, 0]
    assert device.call("unique_segment_sum", data, ids, **options)[1].tolist() == [3, 0]


def test_with_the_setting_off(device):
    data, ids = np.float32([np.nan, 1, 2, np.nan]), np.array([0, 0, 0, 1])
    for name, want in (("sum", [3, 0]), ("mean", [1.5, 0]), ("min", [1, np.finfo(np.float32).max])):
        assert device.call(f"unsorted_segment_{name}", data, ids, skipna=True, deterministic=False).tolist() == want


def test_a_variance_keeps_its_digits(device):
    data = np.array([np.nan, 1e9, 1e9 + 1, np.nan, 1e9 + 2])
    assert device.call("segment_var", data, np.zeros(5, int), skipna=True).tolist() == [2 / 3]


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float64, 1), (np.float32, 1), (np.float32, 1e30), (np.float64, 1e-200), (np.float16, 1)]
)
@pytest.mark.parametrize("skipna", [True, False])
def test_a_variance_has_the_same_bits_in_a_narrow_row_and_a_wide_one(device, rng, dtype, scale, skipna):
    ids = ids_of_lengths([*AROUND_A_RUN, *LONG[2:] * (dtype == np.float32 and device.name == "cpu")], rng)
    data = with_gaps(rng, wild(rng, (len(ids), 8), dtype) * dtype(scale), 0.2 if skipna else 1e-3)
    options = {"ddof": 1, "skipna": skipna, "fill_value": -1}
    wide = device.call("unsorted_segment_std", data, ids, 18, **options)
    assert_same_bits(segred.unsorted_segment_std(data[:, :2], ids, 18, **options), wide[:, :2])
    assert (wide[0] == -1).all()
    want = (np.nanstd if skipna else np.std)(np.float64(data[ids == 12]) / scale, 0, ddof=1) * scale
    np.testing.assert_allclose(wide[12], want, 1e-3)


def test_positions_of_extremes(device):
    data, ids = np.array([np.nan, 3, np.nan, -np.inf, 3, np.nan]), np.array([0, 0, 1, 0, 0, 1])
    assert device.call("unsorted_segment_argmax", data, ids, 3, skipna=True).tolist() == [1, -1, -1]
    assert device.call("unsorted_segment_argmin", data, ids, 3, skipna=True).tolist() == [3, -1, -1]


@pytest.mark.parametrize("name", "sum mean sqrt_n prod min max first last cumsum var std".split())
def test_a_missing_element_gets_no_gradient(rng, name):
    ids, data = np.array([2, 0, 2, 2, 0, 1, 2, 0]), rng.uniform(1, 2, (8, 2))
    missing = np.zeros((8, 2), bool)
    missing[[0, 3, 5, 5, 7], [0, 1, 0, 1, 1]] = True
    gaps, function = np.where(missing, np.nan, 1), getattr(segred, f"unsorted_segment_{name}")
    options = {"fill_value": 5} if name in ("mean", "min", "max", "var", "std") else {}

    out, pullback = segred.vjp(lambda x: function(x, ids, skipna=True, **options), data * gaps)
    (gradient,) = pullback(np.ones_like(out))
    assert not gradient[missing].any()
    for place in zip(*np.nonzero(~missing), strict=True):
        step = np.zeros((8, 2))
        step[place] = 1e-6
        ends = [function((data + sign * step) * gaps, ids, skipna=True, **options).sum() for sign in (1, -1)]
        assert gradient[place] == pytest.approx((ends[0] - ends[1]) / 2e-6, abs=1e-6)
    if name in ("sum", "mean", "sqrt_n"):
        check_grads(lambda weights: function(data * gaps, ids, weights=weights, skipna=True), [data[:, 0]])
        sparse = getattr(segred, f"sparse_segment_{name}")
        check_grads(lambda w: sparse(data * gaps, ids + 3, np.sort(ids), weights=w, skipna=True), [data[:, 0]])


@pytest.mark.parametrize("name", ["sum", "mean", "sqrt_n"])
@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_missing_elements_weight_spoils_no_gradient(device, name, weight):
    def gradients(data, weights):
        function, ids = getattr(segred, f"segment_{name}"), [0] * len(data)
        primals = (device.put(np.array(each)) for each in (data, weights))
        _, pullback = segred.vjp(lambda x, w: function(x, ids, weights=w, skipna=True), *primals)
        return list(map(segred.to_numpy, pullback([1.0])))

    for got, want in zip(gradients([1, np.nan, 3], [1, weight, 2]), gradients([1.0, 3], [1.0, 2]), strict=True):
        assert_same_bits(got, np.insert(want, 1, 0))


@pytest.mark.parametrize(
    ("data", "fill"), [(np.float16([1, 3]), np.nan), (np.int64([1, 3]), -0.5), (np.complex128([1, 3]), -2)]
)
def test_an_empty_segment_holds_the_fill_value(device, deterministic, data, fill):
    ids, options = np.array([1, 1]), {"fill_value": fill, "deterministic": deterministic}
    for name, want in (("mean", 2), ("var", 1), ("std", 1)):
        np.testing.assert_array_equal(device.call(f"unsorted_segment_{name}", data, ids, 2, **options), [fill, want])
    # A zero divisor is not an empty segment.
    np.testing.assert_array_equal(
        device.call("unsorted_segment_mean", data, ids, 2, weights=np.array([1, -1]), **options), [fill, 0]
    )


def test_integers_have_nothing_to_skip_and_floats_must_stay_floats():
    assert segred.segment_mean([1, 3], [0, 0], skipna=True).tolist() == [2]
    with pytest.raises(TypeError, match="skipna=True cannot go with dtype int32"):
        segred.segment_prod([np.nan], [0], dtype=np.int32, skipna=True)
    with pytest.raises(TypeError, match="skipna must be True or False"):
        segred.segment_sum([1], [0], skipna="no")
