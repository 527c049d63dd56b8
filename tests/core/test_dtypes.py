"""The types of sums and products: wide integers, `dtype=`, and the promotion of a matmul's operands."""

import numpy as np
import pytest
import scipy.sparse
from oracle import INTEGERS, assert_same_bits, bfloat16, ids_of_lengths, near_one, reduce, wild

import segred
from segred.testing import check_grads

LENGTHS = [300, 0, 2, 7]


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.sampled(5)
def test_integer_sums_are_as_wide_as_numpys(device, deterministic, rng, dtype, width):
    ids, limits = ids_of_lengths(LENGTHS, rng), np.iinfo(dtype)
    data = rng.integers(limits.min, limits.max, (len(ids), width), dtype, endpoint=True)
    want = np.stack([data[ids == segment].sum(0) for segment in range(len(LENGTHS))])
    got = device.call("unsorted_segment_sum", data, ids, deterministic=deterministic)
    assert_same_bits(got, want.astype(np.uint64 if dtype == np.uint64 else np.int64))


def test_no_integer_sum_product_or_count_wraps(device, deterministic):
    def call(*args, **kwargs):
        return device.call(*args, **kwargs, deterministic=deterministic)

    small, ids = np.int8([100, 100]), np.int32([0, 0])
    assert_same_bits(call("segment_sum", small, ids), np.int64([200]))
    assert_same_bits(call("segment_prod", small, ids), np.int64([10_000]))
    assert_same_bits(call("sparse_segment_sum", small, ids, ids), np.int64([200]))
    assert_same_bits(call("unique_segment_sum", small, ids)[1], np.int64([200]))
    assert_same_bits(call("segment_sum", np.uint8([1, 1]), ids, weights=[300, 1]), np.int64([301]))
    assert_same_bits(call("segment_sum", np.uint8([1, 1]), ids, weights=[-3, 1]), np.int64([-2]))
    assert_same_bits(call("bincount", ids, np.int32([2e9, 2e9])), np.int64([4e9]))
    assert_same_bits(call("bincount", ids), np.int64([2]))


def test_the_datas_own_dtype_wraps(device, deterministic):
    options = {"deterministic": deterministic}
    small, large = np.int8([100, 100, 100]), np.int32([2**16, 2**15])
    assert_same_bits(device.call("segment_sum", small, [0, 0, 0], dtype=small.dtype, **options), np.int8([44]))
    assert_same_bits(device.call("segment_prod", large, [0, 0], dtype="int32", **options), np.int32([-(2**31)]))


@pytest.mark.parametrize("operation", ["sum", "prod", "mean"])
@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (np.float32, np.float64),
        (np.float16, np.float32),
        (np.float64, np.float32),
        (np.float64, bfloat16),
        (np.float32, np.complex64),
        (np.int32, np.float32),
    ],
)
@pytest.mark.sampled(5)
def test_a_float_dtype_gives_the_bits_of_converted_data(device, rng, operation, source, dtype):
    ids = ids_of_lengths([300, 0, 2] if source != np.int32 or operation != "prod" else [3, 0, 2], rng)
    data = (near_one if operation == "prod" else wild)(rng, (len(ids), 3), np.float64)
    data = (data * 2**26 if source == np.int32 else data).astype(source)
    weights = {} if operation == "prod" else {"weights": wild(rng, len(ids), np.float64)}
    got = device.call(f"unsorted_segment_{operation}", data, ids, 3, dtype=dtype, **weights)
    assert_same_bits(got, reduce(operation, data.astype(dtype), ids, 3, **weights))


def test_a_wider_dtype_reaches_every_sum(device, deterministic):
    data, ids, want = np.float32([2**24, 1]), np.int32([0, 0]), np.float64([2**24 + 1])
    a, options = segred.COO(([1, 1], [0, 0], [0, 1]), (1, 2)), {"dtype": float, "deterministic": deterministic}
    for arguments in [
        ("segment_sum", data, ids),
        ("sparse_segment_sum", data, np.int32([1, 0]), ids),
        ("bincount", ids, data),
        ("sparse_dense_matmul", a, data),
    ]:
        assert_same_bits(device.call(*arguments, **options), want)
    assert_same_bits(device.call("unique_segment_sum", data, ids, **options)[1], want)
    assert_same_bits(device.call("segment_sum", data, ids, exact=True, **options), want)
    assert_same_bits(device.call("sparse_segment_mean", data, np.int32([1, 0]), ids, **options), want / 2)


@pytest.mark.parametrize(
    ("data", "dtype", "want"),
    [
        (np.float32([1.9, -0.9, -2.5]), np.int32, -1),
        (np.float64([np.nan, np.inf, 3]), np.int64, 3),
        (np.float64([2.0**63, 2048, 0]), np.uint64, 2**63 + 2048),
        (np.float64([1 + 2.0**-11 + 2.0**-40, 0, 0]), np.float16, 1 + 2.0**-10),
        (np.int32([256, -256, 0]), bool, True),
        (np.float32([0, -0.0, 0]), bool, False),
    ],
)
def test_each_term_is_converted_first(device, data, dtype, want):
    assert_same_bits(device.call("segment_sum", data, [0, 0, 0], dtype=dtype), np.array([want], dtype))


def test_an_integer_dtype_truncates_a_mean(device):
    assert_same_bits(device.call("unsorted_segment_mean", np.int8([-1, -2]), [0, 0], dtype=np.int16), np.int16([-1]))
    assert_same_bits(device.call("segment_mean", np.int32([256, 4]), [0, 0], dtype=np.int8), np.int8([2]))
    assert_same_bits(device.call("segment_mean", np.int8([-1, -2]), [0, 0], dtype=np.float64), np.float64([-1.5]))


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float64, np.complex64, bool])
@pytest.mark.sampled(3)
def test_counts_of_any_type(device, deterministic, dtype):
    got = device.call("bincount", np.int32([0] * 512 + [2]), dtype=dtype, deterministic=deterministic)
    assert_same_bits(got, np.array([512, 0, 1]).astype(dtype))


def test_bincount_takes_bools(device, deterministic):
    x, weights = np.array([True, False, True]), np.float64([1, 2, 4])
    assert_same_bits(device.call("bincount", x, deterministic=deterministic), np.bincount(x))
    assert_same_bits(device.call("bincount", x, weights, 3, deterministic=deterministic), np.bincount(x, weights, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "text"}, "dtype must be a type of .*'text'"),
        ({"dtype": object}, "dtype must be a type of"),
        ({"dtype": np.ones(2)}, "dtype must be a type of"),
        ({"dtype": int, "weights": [0.5]}, "weights of dtype float64 cannot apply to a result of dtype int64"),
        ({"dtype": float, "data": [1j]}, "data of dtype complex128 would lose its imaginary part"),
    ],
)
def test_a_dtype_that_cannot_serve(options, message):
    with pytest.raises(TypeError, match=message):
        segred.segment_sum(**{"data": [1.0], "segment_ids": [0]} | options)


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [
        (np.int64, np.uint8),
        (np.uint8, np.int8),
        (np.uint8, np.int32),
        (np.int64, np.uint64),
        (np.float32, np.uint8),
        (np.float32, np.int64),
        (np.float32, bool),
        (np.complex64, np.float64),
        (np.complex64, np.int8),
    ],
)
@pytest.mark.sampled(4)
def test_a_matmul_promotes_as_scipy_does(device, deterministic, a_type, b_type):
    a = scipy.sparse.csr_array(np.array([[200, 100], [0, 7]], a_type) * (1 + 0.5j if a_type == np.complex64 else 1))
    b = np.array([1, 3], b_type)
    assert_same_bits(device.call("sparse_dense_matmul", a, b, deterministic=deterministic), a @ b)


def test_a_matmul_of_floats_keeps_the_type_of_b_and_one_of_bools_counts(device):
    a = segred.COO((np.float64([0.5, 1]), [0, 0], [0, 1]), (1, 2))
    assert_same_bits(device.call("sparse_dense_matmul", a, np.float32([1, 1])), np.float32([1.5]))
    assert_same_bits(device.call("sparse_dense_matmul", a.with_values(np.int8([99, 99])), np.ones(2, bool)), [198])


@pytest.mark.parametrize("operation", ["sum", "mean", "prod"])
@pytest.mark.sampled(2)
def test_gradients_with_a_wider_dtype_are_those_of_converted_data(device, rng, operation):
    ids, cotangent = np.int32([1, 0, 1, 1]), wild(rng, (2, 3), np.float64)
    primals = [near_one(rng, (4, 3)), *[near_one(rng, 4, np.float64)] * (operation != "prod")]

    def gradients(data, *weights, **options):
        def f(data, *weights):
            more = {"weights": weights[0]} if weights else {}
            return getattr(segred, f"unsorted_segment_{operation}")(data, ids, 2, **more, **options)

        return [segred.to_numpy(each) for each in segred.vjp(f, *map(device.put, (data, *weights)))[1](cotangent)]

    wanted = gradients(primals[0].astype(np.float64), *primals[1:])
    for got, want, primal in zip(gradients(*primals, dtype=np.float64), wanted, primals, strict=True):
        assert_same_bits(got, want.astype(primal.dtype))


def test_floats_beside_integers_have_gradients(device):
    b, values = device.put(np.int16([[3, -1], [2, 5]])), device.put(np.float64([0.5, 1.5, -2]))

    def product(values):
        return segred.sparse_dense_matmul(segred.COO((values, [0, 1, 0], [0, 1, 1]), (2, 2)), b)

    check_grads(product, [values], order=2)
    check_grads(lambda w: segred.sparse_segment_mean(b, [1, 0, 1], [0, 0, 1], weights=w, dtype=float), [values], 2)
    check_grads(lambda x: segred.sparse_dense_matmul(segred.COO(([2 + 1j], [0], [1]), (1, 3)), x), [values], 2)
