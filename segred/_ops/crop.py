"""Crop-and-resize and its two gradients. Each is one pass over the samples, and a gradient folds what that wrote."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from segred._core.arrays import Array, Shape
from segred._core.device import Check, Device, require_room
from segred._core.dtypes import FLOAT32, position_type
from segred._core.layout import contiguous, reshaped
from segred._core.records import Epilogue, Ids, summing, terms_of
from segred._core.samples import BOX_TERMS, TAPS, VALUES, Crops
from segred._ops.taps import BoxRule, Sampled, Taps, as_real, fold_channels_last, made_of
from segred._runtime.adapters import Operand, Spec
from segred._runtime.arguments import (
    DEFERRED,
    Validate,
    as_choice,
    as_shape,
    as_validate,
    fill_bits,
    require_counts,
    require_rank,
)
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.ids import PlainIds, Rule, checked_ids, explain_ids
from segred._runtime.operands import as_ids, require_together
from segred._runtime.primitive import Chain, Record, Setting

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
    validate: Validate = True,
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
    boxes, sampling, setting = _shared(
        "crop_and_resize", {"image": image}, boxes, box_indices, crop_size, image.shape, method, deterministic, validate
    )
    return apply(
        Crop(
            image,
            fill_bits(extrapolation_value, FLOAT32, "extrapolation_value"),
            boxes=boxes,
            sampling=sampling,
            deterministic=setting,
        )
    ).raw


@entry
def crop_and_resize_grad_image(
    grads: Any,
    boxes: Any,
    box_indices: Any,
    image_shape: Sequence[int],
    method: str = "bilinear",
    *,
    deterministic: bool | None = None,
    validate: Validate = True,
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
    boxes, sampling, setting = _shared(
        "crop_and_resize_grad_image",
        {"grads": grads},
        boxes,
        box_indices,
        grads.shape[1:3],
        image_shape,
        method,
        deterministic,
        validate,
    )
    return apply(ImageGradient(grads, boxes=boxes, sampling=sampling, deterministic=setting)).raw


@entry
def crop_and_resize_grad_boxes(
    grads: Any,
    image: Any,
    boxes: Any,
    box_indices: Any,
    *,
    deterministic: bool | None = None,
    validate: Validate = True,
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
    boxes, sampling, setting = _shared(
        "crop_and_resize_grad_boxes",
        arrays,
        boxes,
        box_indices,
        crop_size,
        image.shape,
        "bilinear",
        deterministic,
        validate,
    )
    return apply(BoxGradient(grads, image, boxes=boxes, sampling=sampling, deterministic=setting)).raw


def _as_pixels(value: Any, name: str, axes: str) -> Operand:
    array = as_real(value, name)
    require_rank(array, name, 4, axes)
    return array


def _require_sides(sides: Shape, fact: str) -> None:
    if not all(sides):
        raise ValueError(f"{fact}, but a height and a width must be at least 1")


def _shared(
    function: str,
    arrays: dict[str, Operand],
    boxes: Any,
    box_indices: Any,
    crop_size: Shape,
    image_shape: Shape,
    method: str,
    deterministic: bool | None,
    validate: Validate,
) -> tuple[Operand, Sampling, Setting]:
    """Check what the three operations have in common."""
    boxes, box_indices = as_real(boxes, "boxes"), as_ids(box_indices, "box_indices")
    if len(boxes.shape) == 1 and not boxes.size:
        boxes = boxes.reshape((0, 4))
    if boxes.shape[1:] != (4,):
        raise ValueError(f"boxes must have one row of [y1, x1, y2, x2] for each box, not the shape {boxes.shape}")
    if box_indices.shape != boxes.shape[:1]:
        raise ValueError(f"box_indices has shape {box_indices.shape}, but boxes has shape {boxes.shape}")
    _require_sides(image_shape[1:3], f"{'image has shape' if 'image' in arrays else 'image_shape is'} {image_shape}")
    method = as_choice(method, "method", ("bilinear", "nearest"))
    images = PlainIds(box_indices, image_shape[0], Rule("box_indices", function, as_validate(validate)))
    sampling, grads = Sampling(images, crop_size, image_shape, method == "nearest"), arrays.get("grads")
    if grads is not None:
        _require_sides(crop_size, f"grads has shape {grads.shape}")
        if grads.shape != sampling.crops_shape:
            raise ValueError(f"grads has shape {grads.shape}, but the boxes and the depth need {sampling.crops_shape}")
    operands = {**arrays, "boxes": boxes, "box_indices": box_indices}
    require_together(operands)
    return boxes, sampling, resolve_mode(deterministic, list(operands.values()))


class Sampling(Record, stored_as="sampling"):
    """What the three primitives share, apart from the arrays that have gradients."""

    images: PlainIds  # of the boxes
    crop_size: Shape
    image_shape: Shape
    nearest: bool

    sizes = "crop_size", "image_shape"

    @property
    def crops_shape(self) -> Shape:
        return self.images.size, *self.crop_size, self.image_shape[3]


class _Sampled(Sampled):
    boxes: Operand = field(kw_only=True)
    sampling: Sampling = field(kw_only=True)

    places_are = "boxes"

    def degree(self) -> int:
        return 0 if self.sampling.nearest else 2

    def derivative_in(self, operand: str, known: dict[str, Any]) -> Sampled:
        return made_of({"grads": Crop, "image": ImageGradient}.get(operand, BoxGradient), known)

    def _crops(self, device: Device) -> tuple[Crops, Check | None]:
        """Return also the check that a pass over the samples must make."""
        sampling, rule = self.sampling, self.sampling.images.rule
        require_counts(*sampling.crop_size, *sampling.image_shape)
        is_deferred = rule.validate == DEFERRED and device.gpu is not None
        indices = checked_ids(device, sampling.images if is_deferred else sampling.images.without_checks())[0].flat()
        boxes, first, second = (
            each and contiguous(device, each.array, FLOAT32) for each in (self.boxes, self.first, self.second)
        )
        crops = Crops(boxes, indices.values, indices.count, *sampling.crop_size, *sampling.image_shape)
        check = None
        if rule.validate and crops.count:
            explain = functools.partial(self._explain, device)
            deferred = BoxRule(rule.function, "a value that is not a finite float32") if is_deferred else None
            check = device.check(Check(None, explain, deferred))
        if check and not crops.depth:  # nothing will be sampled
            centres = crops._replace(
                crop_height=1, crop_width=1, ids=device.empty((crops.count,), indices.values.dtype)
            )
            device.sample.visit(device, TAPS, centres, True, check)
        return crops._replace(first_direction=first, second_direction=second), check

    def _explain(self, device: Device) -> None:
        explain_ids(device, self.sampling.images)
        boxes = device.download(self.boxes.array).value
        with np.errstate(all="ignore"):
            faults = np.argwhere(~np.isfinite(boxes.astype(FLOAT32))).tolist()
        for box, side in faults[:1]:
            raise ValueError(f"boxes[{box}, {side}] is {boxes[box, side]}, which is not a finite float32")


class Crop(_Sampled, stored_as="crop"):
    image: Operand
    fill: int = 0  # the bits of a sample outside the image

    sizes, operands, cotangent_is = ("fill",), ("image", "boxes", "first", "second"), "grads"

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.crops_shape, FLOAT32)]

    def plan(self, device: Device) -> list[Array]:
        (crops, check), shape = self._crops(device), self.sampling.crops_shape
        require_room(device, f"crops of shape {shape}", shape, FLOAT32)
        out = device.empty(shape, FLOAT32)
        if out.size:
            crops = _with_pixels(device, crops, self.image.array)._replace(out=out, fill=self.fill)
            device.sample.visit(device, VALUES, crops, self.sampling.nearest, check)
        return [out]

    def derivative(self, operand: str, result: Operand) -> Chain:
        return _Sampled.derivative(self.replace(fill=0), operand, result)


class ImageGradient(_Sampled, stored_as="image gradient"):
    grads: Operand

    operands, cotangent_is = ("grads", "boxes", "first", "second"), "image"

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.image_shape, FLOAT32)]

    def plan(self, device: Device) -> list[Array]:
        shape, nearest, grads = self.sampling.image_shape, self.sampling.nearest, self.grads.array
        crops, check = self._crops(device)
        pixels = math.prod(shape[:3])
        require_room(device, f"images of image_shape {shape}", shape, FLOAT32)
        if not crops.depth:
            return [device.empty(shape, FLOAT32)]

        def fold_taps(grads: Array, check: Check | None) -> Array:
            taps = Taps.allocate(device, crops.samples, 1 if nearest else 4, pixels, None if nearest else FLOAT32)
            device.sample.visit(device, TAPS, crops._replace(out=taps.weights, ids=taps.pixels.values), nearest, check)
            if not pixels:
                return device.empty(shape, FLOAT32)
            return fold_channels_last(device, summing(grads.dtype, FLOAT32), grads, taps)

        if self.first is not None:
            return [fold_taps(grads, check).reshape(shape)]
        return [device.sample.scatter_image_grad(device, crops, grads, nearest, check, fold_taps).reshape(shape)]


class BoxGradient(_Sampled, stored_as="box gradient"):
    grads: Operand
    image: Operand

    operands, cotangent_is = ("grads", "image", "boxes", "first"), "second"

    def specs(self) -> list[Spec]:
        return [Spec(self.boxes.shape, FLOAT32)]

    def plan(self, device: Device) -> list[Array]:
        crops, check = self._crops(device)
        shape, samples = self.boxes.shape, crops.samples if crops.depth else 0
        require_room(device, f"the {samples} samples of grads", shape, FLOAT32)
        if not samples:
            return [device.zeros(shape, FLOAT32)]
        ids, shares = device.empty((samples,), position_type(crops.count)), device.empty((1, samples, 4), FLOAT32)
        rows = device.sample.as_pixels(
            device, reshaped(device, self.grads.array, (samples, crops.depth)), any_strides=False
        )
        crops = crops._replace(grads=rows, grad_stride=rows.strides[0] // rows.dtype.itemsize, out=shares, ids=ids)
        device.sample.visit(device, BOX_TERMS, _with_pixels(device, crops, self.image.array), False, check)
        by, fold = Ids(ids, samples, crops.count, may_drop=False, ascending=True), summing(FLOAT32, FLOAT32)
        return [device.fold.reduce(device, fold, terms_of(shares, None, samples), by, Epilogue()).reshape(shape)]


def _with_pixels(device: Device, crops: Crops, image: Array) -> Crops:
    # A copy with adjacent channels is quicker to read, which pays only if most pixels are read several times.
    pixels = device.sample.as_pixels(
        device, image, any_strides=crops.depth <= 4 or crops.samples < math.prod(image.shape[:3])
    )
    image_stride, row_stride, pixel_stride, channel_stride = (each // pixels.dtype.itemsize for each in pixels.strides)
    strides = {"image_stride": image_stride, "row_stride": row_stride, "pixel_stride": pixel_stride}
    return crops._replace(pixels=pixels, channel_stride=channel_stride if crops.depth > 1 else 1, **strides)
