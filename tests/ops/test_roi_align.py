"""roi_align has the values of its taps, the fold order in its gradient, and no trouble with any box."""

import numpy as np
import pytest
import sampling_oracle
from layouts import LAYOUTS, channels_last, placed
from oracle import assert_same_bits, wild

import segred

SIZE = 2, 3


def with_gradient(input, boxes, grads, *options, put=lambda array: array, **keywords):
    out, pullback = segred.vjp(
        lambda x: segred.roi_align(x, put(boxes), grads.shape[2:], *options, **keywords), put(input)
    )
    return [segred.to_numpy(each) for each in (out, *pullback(put(grads)))]


def draw(rng, count=9, channels=8, dtype=np.float32):
    corners = np.sort(rng.uniform(-5, 16, (count, 2, 2)), 1).reshape(count, 4)
    boxes = np.column_stack([rng.integers(0, 2, count), corners]).astype(np.float32)
    return wild(rng, (2, channels, 9, 11), dtype), boxes, wild(rng, (count, channels, *SIZE), dtype)


@pytest.mark.parametrize(("ratio", "channels"), [(0, 8), (3, 1), (2, 70)])
def test_a_pixel_folds_its_taps_in_the_order_of_the_samples(device, rng, ratio, channels):
    input, boxes, grads = draw(rng, 220, channels)
    boxes[20:] = [1, 3, 3, 3.5, 3.5] + rng.random((200, 5)) * [0, 0.1, 0.1, 0.1, 0.1]  # thousands meet in a pixel
    out, gradient = with_gradient(input, boxes, grads, 1, ratio, True, put=device.put)
    taps = list(sampling_oracle.region_taps(boxes, input.shape[2:], SIZE, ratio))
    np.testing.assert_allclose(out, sampling_oracle.pooled(taps, input, grads.shape), 1e-4, 1e-4)
    assert_same_bits(out, segred.roi_align(input, boxes, SIZE, 1, ratio, True))
    assert_same_bits(gradient, sampling_oracle.gradient(taps, grads, input.shape))
    assert (gradient != sampling_oracle.gradient(taps[::-1], grads, input.shape)).any()


@pytest.mark.parametrize("layout", [channels_last, *LAYOUTS.values()], ids=["channels last", *LAYOUTS])
@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.sampled(3)
def test_a_layout_changes_no_bit(device, rng, layout, count):
    arrays = draw(rng, count)
    got = with_gradient(*arrays, put=lambda array: placed(device, layout(array)))
    for mine, want in zip(got, with_gradient(*arrays), strict=True):
        assert_same_bits(mine, want)


def test_boxes_get_no_gradient(rng):
    input, boxes, grads = draw(rng)
    _, pullback = segred.vjp(lambda boxes, x: segred.roi_align(x, boxes, SIZE), boxes, input)
    for got, want in zip(pullback(grads), (np.zeros_like(boxes), with_gradient(input, boxes, grads)[1]), strict=True):
        assert_same_bits(got, want)


def test_a_half_type_has_float32_coordinates(device, rng):
    input, boxes = wild(rng, (1, 1, 2, 5000), np.float16), np.float32([[0, 4000.3, 0, 4007.1, 1]])
    assert_same_bits(
        device.call("roi_align", input, boxes, 3), np.float16(segred.roi_align(np.float32(input), boxes, 3))
    )


def test_a_list_has_the_boxes_of_each_image(device, rng):
    input, boxes, _ = draw(rng)
    input, boxes[:, 0] = np.concatenate([input, input]), [0] * 4 + [2] * 5
    listed = [device.put(boxes[:4, 1:].copy()), [], boxes[4:, 1:].tolist()]
    assert_same_bits(device.call("roi_align", input, listed, 2, 0.5), segred.roi_align(input, boxes, (2, 2), 0.5))


@pytest.mark.parametrize("side", [1e5, 1e9, 1e18, 3e38])
def test_a_huge_box_costs_only_its_samples_in_the_image(device, side):
    boxes = np.float32([[0, 0, 0, side, side], [0, -side, -side, side, side], [0, side / 2, 0, side, side]])
    out, gradient = with_gradient(
        np.ones((1, 1, 8, 8), np.float32), boxes, np.ones((3, 1, 1, 1), np.float32), put=device.put
    )
    assert out[0].item() == pytest.approx(64 / side**2, rel=1e-3, abs=1e-44)
    assert 0 <= out[1].item() <= 1000 / side**2 + 1e-44
    assert out[2].item() == 0
    assert gradient.sum() == pytest.approx(out.sum(), rel=1e-3, abs=1e-42)


def test_a_large_bin_keeps_its_digits():
    assert segred.roi_align(
        np.full((1, 1, 3000, 3000), 0.1, np.float32), [[0, 0, 0, 2999, 2999]], 1
    ).item() == pytest.approx(0.1, rel=1e-4)


BAD_BOXES = [
    ((1, 0), 2, IndexError, r"boxes\[1, 0\] is 2.0, which is out of range.*less than 2"),
    ((1, 0), -1, IndexError, r"boxes\[1, 0\] is -1.0"),
    ((1, 0), 1e30, IndexError, r"boxes\[1, 0\] is 1"),
    ((1, 0), np.nan, ValueError, r"boxes\[1, 0\] is nan, which is not a finite float32"),
    ((1, 3), np.inf, ValueError, r"boxes\[1, 3\] is inf"),
]


@pytest.mark.parametrize(("place", "value", "error", "message"), BAD_BOXES)
@pytest.mark.parametrize("ratio", [-1, 2])
def test_a_bad_box_is_an_error_or_gives_zeros(device, rng, ratio, place, value, error, message):
    input, boxes, grads = draw(rng)
    grads[1] = 0
    wanted = with_gradient(input, boxes, grads, 1.0, ratio)
    boxes[place], wanted[0][1], grads[1] = value, 0, 1
    for channels in (8, 0):
        with pytest.raises(error, match=message):
            device.call("roi_align", input[:, :channels], boxes, SIZE, 1.0, ratio)
    for got, want in zip(
        with_gradient(input, boxes, grads, 1.0, ratio, put=device.put, validate=False), wanted, strict=True
    ):
        assert_same_bits(got, want)


@pytest.mark.cuda
def test_a_deferred_check_raises_later(gpu, rng):
    input, boxes, _ = draw(rng)
    boxes[3, 0] = 5
    segred.roi_align(gpu.put(input), gpu.put(boxes), 2, validate="deferred")
    with pytest.raises(ValueError, match=r"earlier call of segred\.roi_align"):
        segred.cuda.synchronize()


@pytest.mark.parametrize("boxes", [np.zeros((0, 5)), [], [[], []]])
def test_no_boxes(device, boxes):
    out, gradient = with_gradient(np.ones((2, 3, 4, 4)), boxes, np.ones((0, 3, 2, 2)), put=device.put)
    assert_same_bits(out, np.zeros((0, 3, 2, 2)))
    assert_same_bits(gradient, np.zeros((2, 3, 4, 4)))


IMAGES, BOX = np.ones((2, 1, 3, 3)), [[0, 0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((IMAGES[0], BOX, 2), ValueError, "input must be 4-D"),
        ((IMAGES[..., :0], BOX, 2), ValueError, "a height and a width must be at least 1"),
        ((IMAGES, np.ones((3, 4)), 2), ValueError, r"boxes must have one row of \[image, x1, y1, x2, y2\]"),
        ((IMAGES, [np.ones((3, 4)), np.ones((3, 5))], 2), ValueError, r"boxes\[1\] must have one row of \[x1,"),
        ((IMAGES, [np.ones((3, 4))] * 3, 2), IndexError, "boxes is a list for 3 images"),
        ((IMAGES, [np.ones((3, 4)), np.full((1, 4), np.nan)], 2), ValueError, r"boxes\[1\]\[0, 0\] is nan"),
        ((IMAGES, BOX, 0), ValueError, r"output_size is \(0, 0\)"),
        ((IMAGES, BOX, (2, 2, 2)), ValueError, "output_size must have 2 entries"),
        ((IMAGES, BOX, 2.0), TypeError, "output_size must be an integer"),
        ((IMAGES, BOX, 2, np.inf), ValueError, "spatial_scale must be finite"),
        ((IMAGES, BOX, 2, 1.0, 1025), ValueError, "sampling_ratio must be at most 1024"),
        ((IMAGES, BOX, 10**6), MemoryError, "pooled regions of shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        segred.roi_align(*arguments)
