"""exact=True gives the true sum, rounded once."""

import math

import numpy as np
import pytest
from exact_oracle import KINDS, hard_segments, hard_terms, true_sums
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import COMPLEX, FLOATS, assert_same_bits, bfloat16, times, wild

import segred

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("dtype", "row"),
    [*((dtype, ()) for dtype in FLOATS + COMPLEX), ("f4", (3,)), ("f4", (20,)), ("f8", (10,)), ("f2", (8,))],
)
@pytest.mark.sampled(3)
def test_equals_rational_arithmetic_in_any_order(device, rng, dtype, row):
    data, ids, segments = hard_segments(rng, [0, 1, 2, 9, 30, 300], row, dtype)
    want, order = true_sums(data, ids, segments), np.argsort(ids)
    assert_same_bits(device.call("unsorted_segment_sum", data, ids, segments, exact=True, deterministic=False), want)
    assert_same_bits(device.call("segment_sum", data[order], ids[order], segments, exact=True), want)
    assert device.call("segment_sum", data[order], ids[order], segments).tobytes() != want.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_segments(device, rng, monkeypatch, dtype):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    data, ids, segments = hard_segments(rng, [3, 1024, 5000], (), dtype)
    data, ids = np.append(data, hard_terms(rng, "ties", (70_000,), dtype)), np.append(ids, [segments] * 70_000)
    assert_same_bits(device.call("unsorted_segment_sum", data, ids, exact=True), true_sums(data, ids, segments + 1))


@settings(max_examples=60)
@given(st.sampled_from(FLOATS), st.sampled_from(KINDS), st.integers(1, 40), st.integers(0, 2**32))
def test_short_sums(dtype, kind, length, seed):
    data, ids, segments = hard_segments(np.random.default_rng(seed), [length] * 20, (), dtype, [kind])
    assert_same_bits(segred.unsorted_segment_sum(data, ids, exact=True), true_sums(data, ids, segments))


@settings(max_examples=300)
@given(st.lists(st.floats(-1e305, 1e305), min_size=1, max_size=30), st.integers(0, 30))
def test_equals_fsum(values, cancelled):
    values = values + [-each for each in values[1:cancelled]]
    assert segred.segment_sum(values, [0] * len(values), exact=True)[0] == math.fsum(values)


@pytest.mark.parametrize(
    ("dtype", "values", "want"),
    [
        (np.float32, [2**24, 1, 2.0**-100], 2**24 + 2),
        (np.float32, [2**24, 1, -(2.0**-100)], 2**24),
        (np.float32, [3e38, 3e38, -3e38], 3e38),
        (np.float32, [3e38, 3e38], INF),
        (np.float32, [-0.0], 0.0),
        (np.float32, [INF, -3e38, -3e38], INF),
        (np.float32, [INF, -INF], NAN),
        (np.float64, [1e308, 1e308, -1e308], 1e308),
        (np.float64, [-1e308, -1e308, INF], INF),
        (np.float64, [-INF, 1], -INF),
        (np.float64, [INF, -INF], NAN),
        (np.float64, [1, NAN], NAN),
        (np.float64, [np.finfo(float).max, 2.0**970], INF),
        (np.float64, [np.finfo(float).max, 2.0**970, -5e-324], np.finfo(float).max),
        (np.float16, [2048, 1, 2.0**-24], 2050),
        (np.float16, [65504, 16, -(2.0**-24)], 65504),
        (bfloat16, [256, 1, 2.0**-100], 258),
        (bfloat16, [3e38] * 3, INF),
        (np.int64, [2**62, 1], 2**62 + 1),
    ],
)
def test_literal_sums(device, dtype, values, want):
    got = device.call("segment_sum", np.array(values, dtype), np.zeros(len(values), np.int32), 1, exact=True)
    assert_same_bits(got, np.array([want], dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_means_divide_the_rounded_sums(device, rng, dtype):
    data, ids, segments = hard_segments(rng, [1, 300], (2,), dtype, ["cancelling", "ordinary"])
    weights, counts = wild(rng, len(ids)), np.bincount(ids).astype(np.float32)[:, None]

    def total(terms):
        return true_sums(terms.astype(np.float32).reshape(len(ids), -1), ids, segments)

    data /= 64
    for operation, options, want in [
        ("mean", {}, total(data) / counts),
        ("sqrt_n", {}, total(data) / np.sqrt(counts)),
        ("mean", {"weights": weights}, total(data * weights[:, None]) / total(weights)),
        ("sqrt_n", {"weights": weights}, total(data * weights[:, None]) / np.sqrt(total(weights * weights))),
    ]:
        got = device.call(f"unsorted_segment_{operation}", data, ids, exact=True, **options)
        assert_same_bits(got, want.astype(dtype))


def test_every_function_that_takes_it(device, rng):
    values, ids, segments = hard_segments(rng, [300], (), np.float32, ["ties", "cancelling"])
    want, order = true_sums(values, ids, segments), np.argsort(ids)
    assert_same_bits(device.call("bincount", ids, values, exact=True), want)
    assert_same_bits(device.call("unique_segment_sum", values, ids * 9, exact=True)[1], want)
    assert_same_bits(device.call("sparse_segment_sum", values, order, ids[order], exact=True), want)
    got = device.call("unsorted_segment_sum", np.stack([values, -values]), ids, axis=1, exact=True)
    assert_same_bits(got, np.stack([want, 0 - want]))
    b, columns = rng.uniform(-1, 1, (2, 4)).astype(np.float32), rng.integers(0, 2, len(ids))
    for adjoint in (False, True):
        a = segred.COO((device.put(values), *((columns, ids) if adjoint else (ids, columns))), (2, 2))
        got = device.call("sparse_dense_matmul", a, b, adjoint, exact=True)
        assert_same_bits(got, true_sums(values[:, None] * b[columns], ids, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex128])
def test_gradients_that_sum_are_exact(device, rng, dtype):
    ids, indices = np.sort(rng.integers(0, 4, 600)), rng.integers(0, 4, 600)
    table = np.stack([hard_terms(rng, kind, (12,), dtype) for kind in ("ties", "ties", "cancelling", "ordinary")])
    weights, cotangent = wild(rng, 600, dtype), wild(rng, (4, 12), dtype) / 64
    cotangent[:2] = 1

    def f(table, weights):
        return segred.sparse_segment_sum(table, indices, ids, weights=weights, exact=True)

    for_table, for_weights = map(device.take, segred.vjp(f, device.put(table), device.put(weights))[1](cotangent))
    table, weights, cotangent = (each.astype(np.promote_types(dtype, "f4")) for each in (table, weights, cotangent))
    assert_same_bits(for_table, true_sums(times(cotangent[ids], weights[:, None]), indices, 4, dtype))
    products = times(table[indices], cotangent[ids]).T
    assert_same_bits(for_weights, true_sums(products, np.zeros(12), 1, dtype)[0])


@pytest.mark.parametrize(
    ("data", "want"),
    [
        (np.float32([[[1e30, 1]], [[-1e30, 0]]]), 1),
        (np.float64([[[2**24, 1, 2.0**-100]]]), 2**24 + 2),
        (np.float64([[[1e300, 2**24, 1e200]], [[1, -1e300, 2.0**-100]], [[-1e200, 0, 0]]]), 2**24 + 2),
    ],
)
def test_a_shared_or_narrower_weights_gradient_is_rounded_once(device, data, want):
    out, pullback = segred.vjp(
        lambda w: segred.segment_sum(device.put(data), [0], axis=1, weights=w, exact=True), device.put(np.float32([1]))
    )
    assert_same_bits(device.take(pullback(np.ones(out.shape, out.dtype))[0]), np.float32([want]))


def test_bad_ids_and_a_bad_flag(device):
    data = np.float32([2**24, 1, 2.0**-100, 5])
    with pytest.raises(IndexError, match=r"segment_ids\[3\] is 7"):
        device.call("unsorted_segment_sum", data, np.int32([0, 0, 0, 7]), 1, exact=True)
    got = device.call("unsorted_segment_sum", data, np.int32([0, 0, 0, 7]), 1, exact=True, validate=False)
    assert got.tolist() == [2**24 + 2]
    with pytest.raises(TypeError, match="exact must be True or False"):
        device.call("segment_sum", data, np.int32([0] * 4), exact="no")


def test_terms_that_are_not_finite_need_no_fallback(rng, monkeypatch, fresh_plans):
    monkeypatch.setattr("segred.cpu._fold.plan_exact_fallback", None)
    data, ids = rng.standard_normal(2400), np.arange(2400) // 600
    data[[5, 700, 1300, 1799, 2000]] = np.nan, np.inf, np.inf, -np.inf, -np.inf
    np.testing.assert_array_equal(segred.segment_sum(data, ids, exact=True), [np.nan, np.inf, np.nan, -np.inf])
