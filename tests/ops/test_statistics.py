"""The softmax family, positions of extremes, and variances."""

import numpy as np
import pytest
from layouts import LAYOUTS, placed
from oracle import assert_same_bits, bfloat16, ids_of_lengths, tree, wild

import segred
from segred._ops.pointwise import mapped
from segred._runtime.operands import wrap

PER_TERM = "softmax", "log_softmax"
OPERATIONS = *PER_TERM, "logsumexp", "argmin", "argmax", "var", "std"
INF, NAN = np.inf, np.nan


def own(rule, x):
    return mapped(rule, wrap(x)).raw


def by_formula(operation, data, ids, segments, ddof=0):
    """One segment at a time. Only exp and log are segred's, and other tests hold those to their error."""
    x = data.astype(np.float32 if data.itemsize == 2 else data.dtype)
    empty = {"softmax": 0, "log_softmax": -INF, "logsumexp": -INF, "var": 0, "std": 0}.get(operation, -1)
    out = np.full(x.shape if operation in PER_TERM else (segments, *x.shape[1:]), empty, x.dtype)
    for segment in np.unique(ids[ids >= 0]):
        rows = np.flatnonzero(ids == segment)
        terms, count = x[rows], x.dtype.type(len(rows))
        if operation.startswith("arg"):
            out[segment] = rows[getattr(np, operation)(terms, axis=0)]
        elif operation in ("var", "std"):
            offsets = terms - terms[0]
            squares = np.float64(offsets - tree(offsets) / count) ** 2
            variance = tree(squares) / (count - ddof) if count > ddof else NAN
            out[segment] = variance if operation == "var" else np.sqrt(variance)
        else:
            shifted = terms - terms.max(0)
            total = np.asarray(tree(own("exp", shifted)))
            if operation == "logsumexp":
                out[segment] = terms.max(0) + own("log", total)
            else:
                out[rows] = own("exp", shifted) / total if operation == "softmax" else shifted - own("log", total)
    return out.astype(np.int64 if operation.startswith("arg") else data.dtype)


def gradient(device, operation, data, ids, segments, cotangent=None, **options):
    function = getattr(segred, f"unsorted_segment_{operation}")
    out, pullback = segred.vjp(
        lambda x: function(x, device.put(ids), segments, deterministic=True, **options), device.put(data)
    )
    return device.take(pullback(np.ones(out.shape, out.dtype) if cotangent is None else cotangent)[0])


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("dtype", "row"), [(np.float32, ()), (np.float32, (20,)), (np.float64, (3,)), (bfloat16, (8,))]
)
@pytest.mark.sampled(3)
def test_bits(device, rng, operation, dtype, row):
    ids = ids_of_lengths([5, 0, 700, 1, 256, 30], rng) - 1
    data, order = wild(rng, (len(ids), *row), dtype), np.argsort(ids, kind="stable")[5:]
    want = by_formula(operation, data, ids, 6)
    assert_same_bits(device.call(f"unsorted_segment_{operation}", data, ids, 6), want)
    assert_same_bits(device.call(f"segment_{operation}", data, segred.Segments(device.put(ids), 6)), want)
    got = device.call(f"segment_{operation}", data[order], ids[order], 6)
    assert_same_bits(got, by_formula(operation, data[order], ids[order], 6))


@pytest.mark.cuda
@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp", "var", "std"])
def test_gradients_of_long_segments_have_the_bits_of_the_cpu(rng, operation):
    ids = ids_of_lengths([5, 0, 700, 1, 256], rng) - 1
    data, function = wild(rng, (len(ids), 4)), getattr(segred, f"unsorted_segment_{operation}")
    cotangent, results = wild(rng, function(data, ids).shape), []
    for put in (np.asarray, segred.cuda.to_device):
        with segred.deterministic_mode(True):
            results.append(segred.to_numpy(segred.vjp(lambda x: function(x, ids), put(data))[1](cotangent)[0]))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("operation", "data", "ids", "segments", "want"),
    [
        ("softmax", [0, 0, 1000], [0, 0, 1], 2, [0.5, 0.5, 1]),
        ("softmax", [-INF, -INF, -INF, 3, NAN], [0, 0, 1, 1, -1], 2, [0, 0, 0, 1, 0]),
        ("softmax", [NAN, 1, 2], [0, 0, 1], 2, [NAN, NAN, 1]),
        ("softmax", [1, 2], [-1, -1], 0, [0, 0]),
        ("log_softmax", [-INF, -INF, -INF, 3, NAN], [0, 0, 1, 1, -1], 2, [-INF, -INF, -INF, 0, -INF]),
        ("logsumexp", [1000, 1000], [0, 0], 1, [1000 + np.log(2)]),
        ("logsumexp", [-INF, -INF, NAN, 1, INF, 1], [0, 0, 2, 2, 3, 3], 4, [-INF, -INF, NAN, INF]),
        ("logsumexp", [], [], 2, [-INF, -INF]),
        ("var", [1e9, 1e9 + 1, 1e9 + 2], [0, 0, 0], 2, [2 / 3, 0]),
        ("var", [], [], 1, [0]),
        ("std", [0.1] * 3 + [INF], [0, 0, 0, 1], 2, [0, NAN]),
        ("argmax", [3, 3], [1, 1], 2, [-1, 0]),
        ("argmax", [9, 1, NAN, NAN, -INF, -INF], [-1, 0, 0, 0, 1, 1], 2, [2, 4]),
        ("argmin", [1, NAN, 0.0, -0.0, INF], [0, 0, 1, 1, 2], 3, [1, 2, 4]),
        ("argmin", [], [], 1, [-1]),
    ],
)
def test_special_values(device, deterministic, operation, data, ids, segments, want):
    arguments = np.float64(data), np.int32(ids), segments
    got = device.call(f"unsorted_segment_{operation}", *arguments, deterministic=deterministic)
    assert_same_bits(got, np.array(want, np.int64 if operation.startswith("arg") else np.float64))


@pytest.mark.parametrize(
    ("dtype", "s"),
    [
        *((np.float32, s) for s in (2e19, 1e-25, 3e38, 1e-45)),
        *((np.float64, s) for s in (1e200, 1e-200, 1.7e308, 5e-324)),
        *((np.complex64, s) for s in (3e38, 1e-25)),
        (bfloat16, 2e30),
    ],
)
@pytest.mark.parametrize("pairs", [1, 256])
def test_a_std_that_fits_its_type_is_found_with_its_gradient(device, dtype, s, pairs):
    data, ids = np.array([s, -s] * pairs + [1, 3], dtype), ids_of_lengths([2 * pairs, 2])
    std = device.call("unsorted_segment_std", data, ids)
    np.testing.assert_allclose(np.float64(std), np.array([s, 1], std.dtype).astype(float), rtol=1e-5)
    want = [0.5 / pairs, -0.5 / pairs] * pairs + [-0.5, 0.5]
    np.testing.assert_allclose(gradient(device, "std", data, ids, 2).astype(complex), want, rtol=1e-5)


def test_a_variance_that_fits_its_type_is_found(device):
    data = np.float64([1e155] + [0] * 199)
    np.testing.assert_allclose(device.call("segment_var", data, np.zeros(200, np.int32)), [4.975e307])
    np.testing.assert_allclose(device.call("segment_std", 1e300 + np.array([1e-10j, -1e-10j]), [0, 0]), [1e-10])


def test_too_few_rows_for_ddof(device):
    data, ids = np.float64([1, 5, 3, 2, 4, 9]), np.int32([0, 1, 1, 3, 3, 3])
    assert_same_bits(device.call("segment_var", data, ids, ddof=1), np.float64([NAN, 2, 0, 13]))
    assert_same_bits(device.call("segment_var", data, ids, ddof=2), np.float64([NAN, NAN, 0, 26]))
    assert_same_bits(device.call("segment_std", data, ids, ddof=2**40), np.float64([NAN, NAN, 0, NAN]))


@pytest.mark.parametrize("cotangent", [INF, NAN])
def test_no_cotangent_reaches_a_segment_without_spread(device, cotangent):
    data, ids = np.float32([7, 2, 2, 1, 2, 3]), np.int32([0, 1, 1, 2, 2, 2])
    got = gradient(device, "std", data, ids, 3, np.float32([cotangent, cotangent, 1]), ddof=1)
    assert got.tolist() == [0, 0, 0, -0.5, 0, 0.5]


@pytest.mark.parametrize("ddof", [0, 1])
def test_std_has_no_gradient_without_spread(device, ddof):
    got = gradient(device, "std", np.float32([7, 0.1, 0.1, 0.1, 1, 3]), np.int32([0, 1, 1, 1, 2, 2]), 3, ddof=ddof)
    np.testing.assert_allclose(got, np.array([0, 0, 0, 0, -1, 1]) * 0.5 ** (1 - ddof / 2), rtol=1e-6)


@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp"])
def test_dropped_and_masked_rows_have_no_gradient(device, operation):
    data, ids = np.float32([-INF, -INF, NAN, 0, 0]), np.int32([0, 0, -1, 1, 1])
    cotangent = np.float32([NAN, 4] if operation == "logsumexp" else [INF, 2, NAN, 4, 0])
    want = {"softmax": [1, -1], "log_softmax": [2, -2], "logsumexp": [2, 2]}[operation]
    np.testing.assert_allclose(gradient(device, operation, data, ids, 2, cotangent), [0, 0, 0, *want], rtol=1e-6)


@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp", "var", "std"])
def test_half_types_round_their_gradient_once(rng, operation):
    ids, data = ids_of_lengths([3, 300], rng), wild(rng, (303, 4), np.float16)
    function = getattr(segred, f"unsorted_segment_{operation}")
    cotangent = wild(rng, function(data, ids).shape, np.float16)
    half, single = (segred.vjp(lambda x: function(x, ids), x)[1](cotangent)[0] for x in (data, np.float32(data)))
    assert_same_bits(half, single.astype(np.float16))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_axis_and_ids_of_rank_two(device, rng, operation):
    data, ids = wild(rng, (2, 4, 5, 3)), rng.integers(-1, 4, (4, 5))
    want = np.stack([by_formula(operation, panel.reshape(20, 3), ids.ravel(), 4) for panel in data])
    got = device.call(f"unsorted_segment_{operation}", data, ids, 4, axis=1)
    assert_same_bits(got, want.reshape(data.shape) if operation in PER_TERM else want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, rng, layout):
    data, ids = wild(rng, (40, 20)), rng.integers(0, 4, 40)
    for operation in ("softmax", "argmax", "var"):
        got = device.call(f"unsorted_segment_{operation}", placed(device, LAYOUTS[layout](data)), ids, 4)
        assert_same_bits(got, by_formula(operation, data, ids, 4))


@pytest.mark.parametrize(("dtype", "result"), [(bool, np.float64), (np.int8, np.float32), (np.uint64, np.float64)])
def test_integers(device, dtype, result):
    data, ids = np.array([0, 1, 1, 0, 1], dtype), np.int32([0, 1, 0, 1, 1])
    for operation in ("softmax", "std", "argmax"):
        got = device.call(f"unsorted_segment_{operation}", data, ids, 2)
        assert_same_bits(got, by_formula(operation, data.astype(result), ids, 2))


def test_integers_beyond_float64_keep_their_order(device):
    assert device.call("segment_argmax", np.int64([2**62, 2**62 + 1]), np.int32([0, 0])).tolist() == [1]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_keep_their_variance(device, dtype):
    limits = np.iinfo(dtype)
    data = np.array([2**60 + 1, 2**60, 2**60 + 2, limits.max, limits.min], dtype)
    assert device.call("segment_var", data, np.int32([0, 0, 0, 1, 1])).tolist() == [2 / 3, 2.0**126]


def test_complex_data_has_a_real_variance_and_no_order(device, rng):
    data, ids = wild(rng, (9, 2), np.complex64), np.zeros(9, np.int32)
    got = device.call("segment_var", data, ids, ddof=1)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got[0], data.var(0, ddof=1), rtol=1e-5)
    for operation in ("softmax", "logsumexp", "argmin"):
        with pytest.raises(TypeError, match=f"data of dtype complex64 has no {operation}"):
            device.call(f"segment_{operation}", data, ids)


@pytest.mark.parametrize("operation", ["softmax", "argmax", "var"])
def test_bad_ids(device, deterministic, operation):
    data, name = np.float32([1, 2, 4]), f"unsorted_segment_{operation}"
    for segments in (0, 2):
        with pytest.raises(IndexError, match=r"segment_ids\[1\] is 5"):
            device.call(name, data, np.int32([-1, 5, 0]), segments, deterministic=deterministic)
    with pytest.raises(ValueError, match=f"must be sorted.*{name}"):
        device.call(f"segment_{operation}", data, np.int32([1, 0, 1]), 2, deterministic=deterministic)
    with pytest.raises(MemoryError, match="segments"):
        device.call(name, data, np.int64([0, 2**50, 0]))
    got = device.call(name, data, np.int32([0, 5, 0]), 2, validate=False, deterministic=deterministic)
    assert_same_bits(got, by_formula(operation, data, np.int32([0, -1, 0]), 2))


@pytest.mark.parametrize(("ddof", "error"), [(-1, ValueError), (0.5, TypeError), (None, TypeError)])
def test_a_bad_ddof(ddof, error):
    with pytest.raises(error, match="ddof"):
        segred.segment_var([1.0], [0], ddof=ddof)


def test_float16(device, rng):
    data, ids = wild(rng, (50, 8), np.float16), rng.integers(0, 3, 50)
    for operation in OPERATIONS:
        assert_same_bits(device.call(f"unsorted_segment_{operation}", data, ids), by_formula(operation, data, ids, 3))
