"""The image gradient of a few channels, whose pixels find their own taps unless they are crowded."""

import crop_oracle
import numpy as np
import pytest
from oracle import assert_same_bits, wild

import segred
from segred.cuda._tuning import tuning

pytestmark = pytest.mark.cuda


def check(gpu, rng, boxes, images, size, shape, method="bilinear"):
    grads, boxes, images = wild(rng, (len(boxes), *size, shape[3])), np.float32(boxes), np.int32(images)
    got = gpu.call("crop_and_resize_grad_image", grads, boxes, images, shape, method)
    assert_same_bits(got, crop_oracle.image_gradient(grads, boxes, images, shape, method))


@pytest.mark.parametrize(("depth", "method"), [(1, "nearest"), (3, "bilinear"), (4, "bilinear"), (5, "bilinear")])
@pytest.mark.parametrize("size", [(1, 1), (5, 9), (12, 40)])
def test_boxes_across_tiles(gpu, rng, kernels, depth, method, size):
    check(gpu, rng, *crop_oracle.random_boxes(rng, 40, 4), size, (4, 11, 70, depth), method)
    assert ("walk_boxes" in kernels) == (depth <= tuning.walk_most_depth and size != (1, 1))


@pytest.mark.parametrize("samples", [255, 256, 257, 258, 700])
def test_samples_that_meet_in_a_pixel(gpu, rng, samples):
    check(gpu, rng, [[0.3, 0.3, 0.3, 0.3]], [0], (1, samples), (1, 6, 6, 3))
    check(gpu, rng, [[0.3, 0.3, 0.3, 0.3]] * samples, [0] * samples, (1, 1), (1, 6, 6, 3))


@pytest.mark.parametrize("more", [0, 1])
def test_too_many_boxes_for_each_warp_to_look_at(gpu, rng, kernels, more):
    check(gpu, rng, *crop_oracle.random_boxes(rng, tuning.walk_most_boxes + more, 2), (1, 2), (2, 8, 60, 3))
    assert ("walk_boxes" in kernels) != more


def test_huge_and_faulty_boxes(gpu, rng):
    edges = np.float32([0, 1, 0.4, -3e38, 3e38, -3e37, 3e37, 1e9, np.nan, np.inf])
    boxes, images = (
        rng.choice(edges, (90, 4), p=[0.2] * 3 + [0.06] * 5 + [0.05] * 2),
        rng.integers(-1, 13, 90, np.int32),
    )
    arguments = wild(rng, (90, 4, 5, 3)), boxes, images, (12, 5, 7, 3)
    want = segred.crop_and_resize_grad_image(*arguments, validate=False)
    assert want.any()
    assert_same_bits(gpu.call("crop_and_resize_grad_image", *arguments, validate=False), want)
