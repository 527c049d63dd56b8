"""Crop-and-resize and its two gradients."""

from collections.abc import Sequence
from typing import Any

from segred._api.entry import entry
from segred._determinism import as_flag
from segred._dispatch import apply, settle
from segred._dtypes import FLOAT32
from segred._engine.records import Array, Shape
from segred._operands.arguments import as_ids, as_shape, fill_bits, require_rank
from segred._operands.arrays import as_array, exported, require_together
from segred._primitives.calls import Setting
from segred._primitives.crop import BoxGradient, Crop, ImageGradient, Sampling
from segred._primitives.index import Index

_IMAGE_AXES, _CROP_AXES = "batch, height, width, depth", "boxes, crop height, crop width, depth"


@entry
def crop_and_resize(
    image: Any,
    boxes: Any,
    box_indices: Any,
    crop_size: Sequence[int],
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    *,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Sample each box of a batch of images on a regular grid, as TensorFlow's function of this name does.

    Args:
        image: Real numbers of shape (batch, height, width, depth). The work runs where they live.
        boxes: Finite rows ``[y1, x1, y2, x2]``, where 0 is the first pixel and 1 the last. A box may reach outside
            the image, and with ``y1 > y2`` or ``x1 > x2`` its crop is flipped.
        box_indices: The image of each box. One outside the batch is an `IndexError`.
        crop_size: The number of samples along y and along x. A single sample lies at the box's centre.
        method: "bilinear" or "nearest".
        extrapolation_value: The value of a sample outside the image.
        deterministic: The setting of the gradients. Crops have the same bits on every device anyway.
        validate: If false, boxes and their indices go unchecked, and a bad one lies outside the image.

    Returns:
        A float32 array of shape ``(len(boxes), *crop_size, depth)``.

    >>> image = np.reshape([0, 4, 8, 12], (1, 2, 2, 1))
    >>> segred.crop_and_resize(image, [[0, 0, 1, 1.5]], [0], (2, 4), extrapolation_value=-1)[0, :, :, 0]
    array([[ 0.,  2.,  4., -1.],
           [ 8., 10., 12., -1.]], dtype=float32)
    """
    image, crop_size = _as_pixels(image, "image", _IMAGE_AXES), as_shape(crop_size, "crop_size", 2)
    _require_sides(crop_size, f"crop_size is {crop_size}")
    shared = _shared({"image": image}, boxes, box_indices, crop_size, image.shape, method, deterministic, validate)
    return exported(apply(Crop(image, *shared, fill_bits(extrapolation_value, FLOAT32, "extrapolation_value"))))


@entry
def crop_and_resize_grad_image(
    grads: Any,
    boxes: Any,
    box_indices: Any,
    image_shape: Sequence[int],
    method: str = "bilinear",
    *,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return the gradient of `crop_and_resize` for its image, as float32 of shape `image_shape`.

    `grads` is the gradient for the crops, and the work runs where it lives. Each sample inside the image adds its
    share to the pixels that it read. With `deterministic`, a pixel's shares are summed as a segment is, in the order
    of box, y and x. The other arguments are as in `crop_and_resize`.

    >>> segred.crop_and_resize_grad_image(np.ones((1, 1, 1, 1)), [[0, 0, 1, 0.5]], [0], (1, 2, 2, 1))[0, :, :, 0]
    array([[0.375, 0.125],
           [0.375, 0.125]], dtype=float32)
    """
    grads, image_shape = _as_pixels(grads, "grads", _CROP_AXES), as_shape(image_shape, "image_shape", 4)
    shared = _shared(
        {"grads": grads}, boxes, box_indices, grads.shape[1:3], image_shape, method, deterministic, validate
    )
    return exported(apply(ImageGradient(grads, *shared)))


@entry
def crop_and_resize_grad_boxes(
    grads: Any, image: Any, boxes: Any, box_indices: Any, *, deterministic: bool | None = None, validate: bool = True
) -> Any:
    """Return the gradient of a bilinear `crop_and_resize` for its boxes, as float32 of shape ``(len(boxes), 4)``.

    `grads` is the gradient for the crops, and the work runs where it lives. Along an axis on which a sample lies
    exactly on a pixel, its slope counts as 0. With `deterministic`, a box's samples are summed as a segment is, in the
    order of y and x. The other arguments are as in `crop_and_resize`. Nearest sampling has the gradient 0.

    >>> image = np.reshape([0, 4, 8, 12], (1, 2, 2, 1))
    >>> segred.crop_and_resize_grad_boxes(np.ones((1, 1, 1, 1)), image, [[0, 0, 1, 1]], [0])
    array([[4., 2., 4., 2.]], dtype=float32)
    """
    grads, image = _as_pixels(grads, "grads", _CROP_AXES), _as_pixels(image, "image", _IMAGE_AXES)
    arrays, crop_size = {"grads": grads, "image": image}, grads.shape[1:3]
    shared = _shared(arrays, boxes, box_indices, crop_size, image.shape, "bilinear", deterministic, validate)
    return exported(apply(BoxGradient(grads, image, *shared)))


def _as_real(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _as_pixels(value: Any, name: str, axes: str) -> Array:
    array = _as_real(value, name)
    require_rank(array, name, 4, axes)
    return array


def _require_sides(sides: Shape, fact: str) -> None:
    if not all(sides):
        raise ValueError(f"{fact}, but a height and a width must be at least 1")


def _shared(
    arrays: dict[str, Array],
    boxes: Any,
    box_indices: Any,
    crop_size: Shape,
    image_shape: Shape,
    method: str,
    deterministic: bool | None,
    validate: bool,
) -> tuple[Array, Sampling, Setting]:
    """Check what the three operations have in common."""
    boxes, box_indices = _as_real(boxes, "boxes"), as_ids(box_indices, "box_indices")
    if boxes.shape == (0,):
        boxes = boxes.reshape((0, 4))
    if boxes.shape[1:] != (4,):
        raise ValueError(f"boxes must have one row of [y1, x1, y2, x2] for each box, not the shape {boxes.shape}")
    if box_indices.shape != boxes.shape[:1]:
        raise ValueError(f"box_indices has shape {box_indices.shape}, but boxes has shape {boxes.shape}")
    _require_sides(image_shape[1:3], f"{'image has shape' if 'image' in arrays else 'image_shape is'} {image_shape}")
    if not isinstance(method, str) or method not in ("bilinear", "nearest"):
        raise ValueError(f"method must be 'bilinear' or 'nearest', not {method!r}")
    images = Index(
        "box_indices", box_indices.shape, image_shape[0], box_indices, validate=as_flag(validate, "validate")
    )
    sampling, grads = Sampling(images, crop_size, image_shape, method == "nearest"), arrays.get("grads")
    if grads is not None:
        _require_sides(crop_size, f"grads has shape {grads.shape}")
        if grads.shape != sampling.crops_shape:
            raise ValueError(f"grads has shape {grads.shape}, but the boxes and the depth need {sampling.crops_shape}")
    operands = {**arrays, "boxes": boxes, "box_indices": box_indices}
    require_together(operands)
    return boxes, sampling, settle(deterministic, list(operands.values()))
