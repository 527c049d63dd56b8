import crop_oracle
import numpy as np
import pytest
from crop_oracle import random_boxes
from layouts import LAYOUTS, placed
from oracle import assert_same_bits, bfloat16, wild

import segred

CROP, IMAGE, BOXES = "crop_and_resize", "crop_and_resize_grad_image", "crop_and_resize_grad_boxes"
WHOLE, FIRST = np.float32([[0, 0, 1, 1]]), np.int32([0])
SQUARE = np.float32([0, 4, 8, 12]).reshape(1, 2, 2, 1)


def assert_matches_oracle(device, image, grads, boxes, indices, method="bilinear", place=lambda array: array):
    size, shared = grads.shape[1:3], (place(boxes), place(indices))
    got = device.call(CROP, place(image), *shared, size, method, -2.5)
    assert_same_bits(got, crop_oracle.crops(image, boxes, indices, size, method, -2.5))
    got = device.call(IMAGE, place(grads), *shared, image.shape, method)
    assert_same_bits(got, crop_oracle.image_gradient(grads, boxes, indices, image.shape, method))
    if method == "bilinear":
        got = device.call(BOXES, place(grads), place(image), *shared)
        assert_same_bits(got, crop_oracle.box_gradient(grads, image, boxes, indices))


@pytest.mark.parametrize(
    ("depth", "method"),
    [(1, "bilinear"), (3, "bilinear"), (40, "bilinear"), (67, "bilinear"), (1, "nearest"), (40, "nearest")],
)
@pytest.mark.parametrize("size", [(1, 1), (1, 4), (5, 7), (17, 18)], ids=str)
def test_bits(device, rng, depth, size, method):
    image, grads = wild(rng, (2, 5, 4, depth)), wild(rng, (12, *size, depth))
    assert_matches_oracle(device, image, grads, *random_boxes(rng, 12, 2), method)


@pytest.mark.parametrize("columns", [8, 9, 128, 129, 300])
def test_long_rows_of_samples(device, rng, columns):
    image, grads = wild(rng, (2, 5, 200, 3)), wild(rng, (6, 2, columns, 3))
    assert_matches_oracle(device, image, grads, *random_boxes(rng, 6, 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, bfloat16, np.float64])
def test_pixels_of_other_types_are_cast_to_float32(device, rng, dtype):
    image, grads = (abs(wild(rng, shape, np.float64)).astype(dtype) for shape in ((2, 5, 4, 4), (6, 3, 3, 4)))
    assert_matches_oracle(device, image, grads, *random_boxes(rng, 6, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("height", [4, 9], ids=["copied", "read in place"])
def test_any_layout(device, rng, layout, height):
    image, grads = wild(rng, (2, height, 4, 40)), wild(rng, (6, 3, 2, 40))
    assert_matches_oracle(
        device, image, grads, *random_boxes(rng, 6, 2), place=lambda a: placed(device, LAYOUTS[layout](a))
    )


@pytest.mark.parametrize(("depth", "size"), [(40, (4, 5)), (552, (1, 2))])
def test_a_thousand_equal_boxes_lose_no_update(device, deterministic, rng, monkeypatch, depth, size):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "5")
    boxes, indices = np.tile(np.float32([0.1, 0.2, 0.9, 0.7]), (1000, 1)), np.zeros(1000, np.int32)
    grads, shape = abs(wild(rng, (1000, *size, depth))) + 1, (1, 2, 2, depth)
    got = device.call(IMAGE, grads, boxes, indices, shape, deterministic=deterministic)
    np.testing.assert_allclose(got.sum((0, 1, 2)), grads.sum((0, 1, 2), np.float64), rtol=1e-5)
    if deterministic:
        assert_same_bits(got, crop_oracle.image_gradient(grads, boxes, indices, shape))
        assert (got != crop_oracle.image_gradient(grads[::-1], boxes, indices, shape)).any(), "the data is too tame"


@pytest.mark.parametrize(("depth", "side", "count"), [(3, 2, 9000), (200, 32, 4200), (64, 32, 13000)])
def test_crowded_pixels_that_are_added_to_in_place(rng, monkeypatch, depth, side, count):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    boxes, indices = random_boxes(rng, count, 1)
    grads, shape = np.resize(wild(rng, 9973), (count, 4, 4, depth)), (1, side, side, depth)
    some = np.s_[..., :: depth // 3 - 1 or 1]
    want = crop_oracle.image_gradient(grads[some], boxes, indices, (1, side, side, grads[some].shape[3]))
    assert_same_bits(segred.crop_and_resize_grad_image(grads, boxes, indices, shape)[some], want)


def test_the_atomic_box_gradient(device, rng):
    image, grads, boxes = wild(rng, (2, 5, 4, 3)), wild(rng, (6, 9, 9, 3)), random_boxes(rng, 6, 2)
    want = crop_oracle.box_gradient(grads, image, *boxes)
    got = device.call(BOXES, grads, image, *boxes, deterministic=False)
    np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())


def test_the_box_gradient_is_the_slope(rng):
    # An image that is linear in y and x has no kinks for a finite difference to cross.
    image = (3 * np.arange(6)[:, None] - 2 * np.arange(9)).reshape(1, 6, 9, 1)
    box, grads = np.float32([[0.13, 0.81, 0.77, 0.22]]), wild(rng, (1, 3, 4, 1))

    def loss(boxes):
        return (segred.crop_and_resize(image, boxes, [0], (3, 4)) * grads).sum()

    want = [(loss(box + step) - loss(box - step)) / 0.2 for step in 0.1 * np.eye(4)]
    np.testing.assert_allclose(segred.crop_and_resize_grad_boxes(grads, image, box, [0])[0], want, rtol=1e-4)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("box", [[0, 0, 1, 1], [1, 1, 0, 0]], ids=str)
@pytest.mark.parametrize(("side", "samples", "depth"), [(448, 224, 1), (8, 14, 40)])
def test_rounding_takes_no_sample_out_of_the_image(device, deterministic, method, box, side, samples, depth):
    image, grads = (np.ones((1, each, each, depth), np.float32) for each in (side, samples))
    assert_same_bits(device.call(CROP, image, [box], FIRST, (samples, samples), method), grads)
    gradient = device.call(IMAGE, grads, [box], FIRST, image.shape, method, deterministic=deterministic)
    assert gradient.sum(dtype=float) == pytest.approx(grads.size, rel=1e-6)


def test_a_box_that_crosses_the_edge_leaves_the_image(device):
    image, beyond = np.ones((1, 8, 1, 1), np.float32), np.nextafter(np.float32(1), 2)
    crops = device.call(CROP, image, [[0, 0, beyond, 1], [-1e-9, 0, 1, 1]], [0, 0], (2, 1))
    assert crops.ravel().tolist() == [1, 0, 0, 1]


def test_halves_round_up(device):
    column = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    assert device.call(CROP, column, WHOLE, FIRST, (7, 1), "nearest").ravel().tolist() == [0, 1, 1, 2, 2, 3, 3]


def test_the_box_gradient_uses_the_forward_coordinates(device):
    # Sample 1 lies exactly on pixel 1. With step = (y2 - y1) * ((H - 1) / (h - 1)) it would not.
    last = np.float32(5 / 17)
    assert last * np.float32(17) / np.float32(5) == 1 != last * (np.float32(17) / np.float32(5))
    image, grads = (
        np.arange(18, dtype=np.float32).reshape(1, 18, 1, 1),
        np.eye(6, dtype=np.float32)[1].reshape(1, 6, 1, 1),
    )
    assert not device.call(BOXES, grads, image, np.float32([[0, 0, last, 0]]), FIRST).any()


def test_a_sample_on_an_infinite_pixel_is_that_pixel(device):
    image = np.float32([np.inf, 1, 2, -np.inf]).reshape(SQUARE.shape)
    assert_same_bits(device.call(CROP, image, WHOLE, FIRST, (2, 2)), image)
    assert_same_bits(device.call(IMAGE, image, WHOLE, FIRST, image.shape), image)
    assert not device.call(BOXES, SQUARE, image, WHOLE, FIRST).any()


def test_subnormals_are_kept(device):
    tiny = SQUARE * np.float32(2**-149)
    assert device.call(CROP, tiny, WHOLE, FIRST, (1, 1)).item() == 6 * 2**-149
    assert (device.call(IMAGE, tiny[:, 1:, 1:], WHOLE, FIRST, tiny.shape) == 3 * 2**-149).all()


@pytest.mark.parametrize("box", [[-3e38, -3e38, 3e38, 3e38], [3e38, 0, 3e38, 1], [1e10, 1e19, 2e10, 2e19]])
def test_huge_boxes_fall_outside(device, deterministic, box):
    boxes = np.float32([box]), FIRST
    assert (device.call(CROP, SQUARE, *boxes, (2, 2), "bilinear", 7) == 7).all()
    assert not device.call(IMAGE, SQUARE, *boxes, SQUARE.shape, deterministic=deterministic).any()
    assert not device.call(BOXES, SQUARE, SQUARE, *boxes, deterministic=deterministic).any()


def test_an_image_taller_than_float32_can_count():
    image = np.arange(2**24 + 4, dtype=np.uint32).astype(np.uint8).reshape(1, -1, 1, 1)
    assert segred.crop_and_resize(image, WHOLE, FIRST, (2, 1)).ravel().tolist() == [0, 3]


def three_calls(device, image, boxes, indices, **settings):
    grads = np.ones((len(indices), 2, 2, image.shape[3]), np.float32)
    return [
        lambda: device.call(CROP, image, boxes, indices, (2, 2), **settings),
        lambda: device.call(IMAGE, grads, boxes, indices, image.shape, **settings),
        lambda: device.call(BOXES, grads, image, boxes, indices, **settings),
    ]


@pytest.mark.parametrize("depth", [1, 0])
@pytest.mark.parametrize(
    ("edge", "index", "error", "message"),
    [
        (np.nan, 0, ValueError, r"boxes\[1, 2\] is nan"),
        (-np.inf, 0, ValueError, r"boxes\[1, 2\] is -inf"),
        (1e300, 0, ValueError, r"boxes\[1, 2\] is 1e\+300, which is not a finite float32"),
        (1, 1, IndexError, r"box_indices\[1\] is 1.* less than 1"),
        (1, -1, IndexError, r"box_indices\[1\] is -1"),
    ],
)
def test_a_bad_box_is_an_error_or_unchecked_lies_outside(device, deterministic, depth, edge, index, error, message):
    arguments = SQUARE[..., :depth], np.array([[2, 2, 3, 3], [0, 0, edge, 1]], float), np.int32([0, index])
    for call in three_calls(device, *arguments, deterministic=deterministic):
        with pytest.raises(error, match=message):
            call()
    for call in three_calls(device, *arguments, deterministic=deterministic, validate=False):
        assert not call().any()


def test_nothing_to_sample(device, deterministic):
    results = [call() for call in three_calls(device, SQUARE, [], [], deterministic=deterministic)]
    assert [each.shape for each in results] == [(0, 2, 2, 1), SQUARE.shape, (0, 4)]
    assert not results[1].any()
    for call in three_calls(device, SQUARE[:0], WHOLE, FIRST, deterministic=deterministic):
        with pytest.raises(IndexError, match=r"box_indices\[0\] is 0"):
            call()


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (CROP, (SQUARE[0], WHOLE, FIRST, (2, 2)), ValueError, "image must be 4-D"),
        (CROP, (SQUARE * 1j, WHOLE, FIRST, (2, 2)), TypeError, "image must hold real numbers"),
        (CROP, (SQUARE[:, :0], WHOLE, FIRST, (2, 2)), ValueError, "image .* at least 1"),
        (CROP, (SQUARE, WHOLE[0], FIRST, (2, 2)), ValueError, "boxes must have one row"),
        (CROP, (SQUARE, WHOLE, [0, 0], (2, 2)), ValueError, r"box_indices has shape \(2,\)"),
        (CROP, (SQUARE, WHOLE, [0.0], (2, 2)), TypeError, "box_indices must be integers"),
        (CROP, (SQUARE, WHOLE, FIRST, 2), TypeError, "crop_size must be a sequence of 2"),
        (CROP, (SQUARE, WHOLE, FIRST, (2, 0)), ValueError, "crop_size .* at least 1"),
        (CROP, (SQUARE, WHOLE, FIRST, (2, 2.0)), TypeError, r"crop_size\[1\] must be an integer"),
        (CROP, (SQUARE, WHOLE, FIRST, (2**25, 2**25)), MemoryError, f"{2**52:,} bytes"),
        (CROP, (SQUARE, WHOLE, FIRST, (2, 2), "cubic"), ValueError, "method must be"),
        (CROP, (SQUARE, WHOLE, FIRST, (2, 2), "nearest", [1, 2]), TypeError, "extrapolation_value must be one real"),
        (IMAGE, (SQUARE, WHOLE, FIRST, (2, 2, 1)), ValueError, "image_shape must have 4 entries"),
        (IMAGE, (SQUARE, WHOLE, FIRST, (1, 2, 2, 3)), ValueError, r"grads has shape .* need \(1, 2, 2, 3\)"),
        (IMAGE, (SQUARE, WHOLE, FIRST, (1, 2**25, 2**25, 1)), MemoryError, "image_shape"),
        (BOXES, (SQUARE[:, :0], SQUARE, WHOLE, FIRST), ValueError, "grads .* at least 1"),
    ],
)
def test_bad_arguments(device, function, arguments, error, message):
    with pytest.raises(error, match=message):
        device.call(function, *arguments)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("crowd", [0, 300], ids=["scattered", "one crowded pixel"])
def test_the_image_gradient_of_a_photograph(rng, monkeypatch, method, crowd):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    (boxes, indices), shape = random_boxes(rng, 400, 3), (3, 60, 50, 3)
    boxes[1 : 1 + crowd], grads = 0.5, wild(rng, (400, 12, 12, 3))
    got = segred.crop_and_resize_grad_image(grads, boxes, indices, shape, method)
    assert_same_bits(got, crop_oracle.image_gradient(grads, boxes, indices, shape, method))


@pytest.mark.parametrize("depth", [1, 70])
def test_the_image_gradient_on_any_number_of_threads(rng, monkeypatch, depth):
    shape, (boxes, images) = (2, 30, 9, depth), crop_oracle.random_boxes(rng, 700 // depth * 9, 2)
    grads = wild(rng, (len(boxes), 5, 6, depth))
    want = crop_oracle.image_gradient(grads, boxes, images, shape)
    for threads in ("1", "3", "64"):
        monkeypatch.setenv("SEGRED_NUM_THREADS", threads)
        assert_same_bits(segred.crop_and_resize_grad_image(grads, boxes, images, shape), want)
