"""The gradient rules, through `segred.vjp`."""

import math

import crop_oracle
import numpy as np
import pytest
from operations import BOXES, CASES, IMAGE, IMAGES, by_vjp, checked_in, hard_arguments
from oracle import assert_same_bits, bfloat16, ids_of_lengths, near_one, reduce, row_sum, times, wild

import segred
from segred.testing import check_grads


def gradient(device, function, data, *arguments, cotangent=None, **options):
    def f(x):
        return getattr(segred, function)(x, *map(device.put, arguments), **{"deterministic": True} | options)

    out, pullback = segred.vjp(f, device.put(data))
    return device.take(pullback(np.ones(out.shape, out.dtype) if cotangent is None else cotangent)[0])


@pytest.mark.parametrize("name", checked_in(np.float64))
@pytest.mark.sampled(4)
def test_first_and_second_derivatives(name):
    case = CASES[name]
    check_grads(case.bound(np.asarray), case.arguments(np.float64), order=2)


@pytest.mark.parametrize("name", checked_in(np.complex128))
@pytest.mark.sampled(4)
def test_complex_derivatives(name):
    case = CASES[name]
    check_grads(case.bound(np.asarray), case.arguments(np.complex128))


def test_real_weights_on_complex_data():
    case = CASES["mean, weighted"]
    check_grads(case.bound(np.asarray), [case.arguments(np.complex128)[0], case.arguments(np.float64)[1]], order=2)


@pytest.mark.parametrize("name", checked_in(np.float32))
def test_crop_derivatives(name):
    case = CASES[name]
    check_grads(case.bound(np.asarray), case.arguments(np.float32), order=3)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_cuda_has_the_bits_of_the_cpu(rng, name):
    case = CASES[name]
    arguments = hard_arguments(case, np.complex64 if "adjoints" in name else np.float32, rng)
    (_, wanted), (_, got) = (
        by_vjp(case, arguments, np.random.default_rng(0), put) for put in (np.asarray, segred.cuda.to_device)
    )
    for each, want in zip(got, wanted, strict=True):
        assert_same_bits(each, want)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["prod", "crop", "mean, weighted"])
def test_second_derivatives_on_cuda(name):
    case, put = CASES[name], segred.cuda.to_device
    check_grads(case.bound(put), list(map(put, case.arguments(np.float32))), order=2)


@pytest.mark.parametrize(
    ("dtype", "row", "groups"),
    [(np.float32, (100,), ()), (np.float32, (2, 33), (2,)), (np.complex64, (5,), ()), (np.float16, (8,), ())],
)
def test_bits_of_an_embedding_bags_gradients(device, rng, dtype, row, groups):
    ids, indices = ids_of_lengths([300, 0, 700]), rng.integers(0, 3, 1000)
    table, weights, cotangent = (
        wild(rng, (3, *row), dtype),
        wild(rng, (1000, *groups), dtype),
        wild(rng, (3, *row), dtype),
    )

    def f(table, weights):
        return segred.sparse_segment_sum(
            table, device.put(indices), device.put(ids), weights=weights, deterministic=True
        )

    for_table, for_weights = map(device.take, segred.vjp(f, device.put(table), device.put(weights))[1](cotangent))
    assert_same_bits(for_table, reduce("sum", cotangent[ids], indices, 3, weights))
    wide = np.promote_types(dtype, np.float32)
    assert_same_bits(
        for_weights, row_sum(times(table[indices].astype(wide), cotangent[ids].astype(wide))).astype(dtype)
    )


def test_the_dense_operands_gradient_is_the_adjoint_product(device, rng):
    values, rows, cols = wild(rng, 2000), rng.integers(0, 5, 2000), rng.integers(0, 3, 2000)
    a, cotangent = segred.COO((device.put(values), rows, cols), (5, 3)), wild(rng, (5, 64))
    _, pullback = segred.vjp(
        lambda b: segred.sparse_dense_matmul(a, b, deterministic=True), device.put(wild(rng, (3, 64)))
    )
    assert_same_bits(device.take(pullback(cotangent)[0]), reduce("sum", cotangent[rows], cols, 3, values))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_means_gradient_is_one_rounded_division(device, rng, dtype):
    ids, cotangent = ids_of_lengths([3, 0, 7], rng), wild(rng, (3, 8), dtype)
    want = (cotangent.astype(np.float32) / np.float32([[3], [1], [7]])).astype(dtype)[ids]
    assert_same_bits(gradient(device, "unsorted_segment_mean", np.ones((10, 8), dtype), ids, cotangent=cotangent), want)


@pytest.mark.parametrize(
    ("operation", "data", "want"),
    [
        ("max", [3, 1, 3], [0.5, 0, 0.5]),
        ("max", [0.0, -0.0], [0.5, 0.5]),
        ("max", [1, np.nan], [0, 0]),
        ("max", [-np.inf, -np.inf], [0.5, 0.5]),
        ("min", [np.inf], [1]),
        ("prod", [2, 0, 3], [0, 6, 0]),
        ("prod", [0, 2, 0], [0, 0, 0]),
        ("prod", [1e-30, 1e-30], [1e-30, 1e-30]),
        ("prod", [1e30, 1e30], [1e30, 1e30]),
        ("prod", [2.0**100, 2.0**100, 2.0**-100, 2.0**-100], [2.0**-100, 2.0**-100, 2.0**100, 2.0**100]),
        ("prod", [np.inf, 2], [2, np.inf]),
        ("prod", [np.nan, 2], [2, np.nan]),
    ],
)
@pytest.mark.parametrize("dropped", [np.nan, 0])
def test_ties_zeros_and_extremes(device, operation, data, want, dropped):
    ids = np.int32([0] * len(data) + [-1])
    got = gradient(device, f"unsorted_segment_{operation}", np.float32([*data, dropped]), ids)
    assert_same_bits(got, np.float32([*want, 0]))


@pytest.mark.parametrize("width", [1, 8])
def test_the_product_of_the_others_in_long_segments(device, rng, width):
    ids = ids_of_lengths([1000, 0, 256, 257, 3], rng)
    data = near_one(rng, (2, len(ids), width), np.float64)
    products = np.stack([data[:, ids == segment].prod(1) for segment in range(5)], 1)
    got = gradient(device, "unsorted_segment_prod", data, ids, axis=1)
    np.testing.assert_allclose(got, products[:, ids] / data, rtol=1e-12)
    alone = gradient(device, "segment_prod", data[:, ids == 3], np.zeros(257, np.int32), axis=1)
    assert_same_bits(alone, got[:, ids == 3])


def test_a_products_second_derivative_at_zeros():
    check_grads(lambda x: segred.segment_prod(x, [0, 0, 0, 1, 1, 1]), [np.array([0.0, 2, 3, 0, 0, 5])], order=2)
    with pytest.raises(NotImplementedError, match="up to the second"):
        check_grads(lambda x: segred.segment_prod(x, [0, 0]), [np.ones(2)], order=3)


@pytest.mark.parametrize("operation", ["sum", "mean", "sqrt_n", "prod", "min"])
def test_no_segments_and_no_rows(device, deterministic, operation):
    function, settings = f"unsorted_segment_{operation}", {"deterministic": deterministic}
    assert_same_bits(
        gradient(device, function, np.float32([1, np.inf]), np.int32([-1, -1]), 0, **settings), np.float32([0, 0])
    )
    assert gradient(device, function, np.ones((0, 2), np.float32), np.int32([]), 3, **settings).shape == (0, 2)


@pytest.mark.parametrize("operation", ["sum", "mean"])
def test_a_dropped_row_gets_zeros_whatever_it_holds(device, operation):
    def f(data, weights):
        return getattr(segred, f"unsorted_segment_{operation}")(data, [0, -1, 7], 1, weights=weights, validate=False)

    _, pullback = segred.vjp(f, device.put(np.float32([2, np.nan, 1])), device.put(np.float32([1, np.inf, -1])))
    for each in pullback([3]):
        assert_same_bits(device.take(each)[1:], np.float32([0, 0]))


def test_weights_that_sum_to_zero_give_zeros():
    _, pullback = segred.vjp(lambda x, w: segred.segment_mean(x, [0, 0], weights=w), [1.0, 2.0], [1.0, -1.0])
    assert [each.tolist() for each in pullback([1])] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crop_gradients_have_their_arguments_types(device, rng, method):
    image, boxes, cotangent = wild(rng, IMAGE, np.float16), BOXES.astype(np.float64), wild(rng, (2, 4, 5, 3))

    def f(image, boxes):
        return segred.crop_and_resize(image, boxes, IMAGES, (4, 5), method, deterministic=True)

    for_image, for_boxes = map(device.take, segred.vjp(f, device.put(image), device.put(boxes))[1](cotangent))
    assert_same_bits(for_image, crop_oracle.image_gradient(cotangent, BOXES, IMAGES, IMAGE, method).astype(np.float16))
    want = crop_oracle.box_gradient(cotangent, image, BOXES, IMAGES) if method == "bilinear" else np.zeros((2, 4))
    assert_same_bits(for_boxes, want.astype(np.float64))


def test_segments_from_offsets(device):
    segments = segred.Segments.from_offsets(device.put(np.int32([0, 1, 1, 3])))
    got = gradient(device, "segment_sqrt_n", np.ones(3), segments, cotangent=np.array([1.0, 5.0, 2.0]))
    assert got.tolist() == [1, 2 / math.sqrt(2), 2 / math.sqrt(2)]


@pytest.mark.cuda
def test_a_gradient_keeps_its_forward_calls_setting(rng):
    table, indices, cotangent = map(
        segred.cuda.to_device, (np.ones(2, np.float32), rng.integers(0, 2, 40_000), wild(rng, 40_000))
    )
    for forward in (True, False):
        with segred.deterministic_mode(forward):
            _, pullback = segred.vjp(lambda x: segred.gather(x, indices), table)
        with segred.deterministic_mode(not forward):
            assert (len({segred.to_numpy(pullback(cotangent)[0]).tobytes() for _ in range(8)}) == 1) == forward
