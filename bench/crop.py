"""Median time of the bilinear crop operations on float32, with deterministic=True and validation on."""

from collections.abc import Iterator

import tensorflow as tf

import segred
from bench.cases import CROPS, CropCase
from bench.race import Contestants, race


def operations(case: CropCase) -> dict[str, Contestants]:
    image, boxes, indices, grads = case.build()
    tf_image, tf_grads, size, shape = map(tf.constant, (image, grads, case.crop_size, image.shape))
    tf_boxes = {"boxes": tf.constant(boxes), "box_ind": tf.constant(indices)}
    return {
        "Crops": {
            "segred": lambda: segred.crop_and_resize(image, boxes, indices, case.crop_size, deterministic=True),
            "TensorFlow": lambda: tf.raw_ops.CropAndResize(image=tf_image, crop_size=size, **tf_boxes),
        },
        "Image gradient": {
            "segred": lambda: segred.crop_and_resize_grad_image(grads, boxes, indices, image.shape, deterministic=True),
            "TensorFlow": lambda: tf.raw_ops.CropAndResizeGradImage(
                grads=tf_grads, image_size=shape, T=tf.float32, **tf_boxes
            ),
        },
        "Box gradient": {
            "segred": lambda: segred.crop_and_resize_grad_boxes(grads, image, boxes, indices, deterministic=True),
            "TensorFlow": lambda: tf.raw_ops.CropAndResizeGradBoxes(grads=tf_grads, image=tf_image, **tf_boxes),
        },
    }


def measure() -> Iterator[dict[str, str]]:
    for case in CROPS:
        for name, calls in operations(case).items():
            # On several threads TensorFlow's image gradient loses updates.
            yield race(f"{name}, {case}", calls, outliers=0.01)
