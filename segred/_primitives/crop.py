"""Each crop operation as one pass over the samples and, for a gradient, a fold of what that pass wrote."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segred._dtypes import FLOAT32, native, position_type
from segred._engine.backend import Backend
from segred._engine.crops import BOX_TERMS, CROPS, TAPS, Crops
from segred._engine.records import RUN, Array, Ending, Fold, Grouping, Ids, Shape, terms_of
from segred._operands.arguments import require_room
from segred._primitives.calls import Operand, Setting, Spec, record
from segred._primitives.checks import Checks
from segred._primitives.index import Index

_TAP_SCRATCH, _BOX_SCRATCH = 100, 32  # the most bytes for each sample
_CROWDED_SLAB = 256  # channels
_COPIED_BYTES = 32  # of each sample


@record
class Sampling(NamedTuple):
    """What the three primitives share, apart from the arrays that have gradients."""

    images: Index  # of the boxes
    crop_size: Shape
    image_shape: Shape
    nearest: bool

    @property
    def crops_shape(self) -> Shape:
        return self.images.size, *self.crop_size, self.image_shape[3]


@record
class Crop(NamedTuple):
    image: Operand
    boxes: Operand
    sampling: Sampling
    deterministic: Setting
    fill: int = 0  # the bits of a sample outside the image
    # Each direction in which the boxes move turns a primitive into its derivative that way.
    first: Operand = None
    second: Operand = None

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.crops_shape, FLOAT32)]

    def run(self, backend: Backend) -> list[Array]:
        shape = self.sampling.crops_shape
        require_room(backend, f"crops of shape {shape}", shape, FLOAT32)
        with _sampling(backend, self) as crops:
            out = backend.empty(shape, FLOAT32)
            if out.size:
                crops = _with_pixels(backend, crops, self.image)._replace(out=out, fill=self.fill)
                backend.sample(CROPS, crops, self.sampling.nearest)
            return [out]


@record
class ImageGradient(NamedTuple):
    grads: Operand
    boxes: Operand
    sampling: Sampling
    deterministic: Setting
    first: Operand = None
    second: Operand = None

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.image_shape, FLOAT32)]

    def run(self, backend: Backend) -> list[Array]:
        shape, nearest = self.sampling.image_shape, self.sampling.nearest
        with _sampling(backend, self) as crops:
            pixels, taps = math.prod(shape[:3]), crops.samples * (1 if nearest else 4)
            scratch = 8 * pixels + _TAP_SCRATCH * crops.samples if crops.depth else 0
            require_room(backend, f"images of image_shape {shape}", shape, FLOAT32, scratch)
            if not crops.depth:
                return [backend.empty(shape, FLOAT32)]
            if self.first is None and (out := backend.splat(crops, self.grads, nearest)) is not None:
                return [out]
            ids = backend.empty((taps,), position_type(pixels), keep=False)
            weights = None if nearest else backend.empty((1, taps, 1), FLOAT32, keep=False)
            backend.sample(TAPS, crops._replace(out=weights, ids=ids), nearest)
            if not pixels:
                return [backend.empty(shape, FLOAT32)]
            by = Ids(ids, taps, pixels, may_drop=True, ascending=False)
            return [_sum_taps(backend, self.grads, weights, by).reshape(shape)]


@record
class BoxGradient(NamedTuple):
    grads: Operand
    image: Operand
    boxes: Operand
    sampling: Sampling
    deterministic: Setting
    first: Operand = None

    def specs(self) -> list[Spec]:
        return [Spec(self.boxes.shape, FLOAT32)]

    def run(self, backend: Backend) -> list[Array]:
        with _sampling(backend, self) as crops:
            shape, samples = self.boxes.shape, crops.samples if crops.depth else 0
            require_room(backend, f"the {samples} samples of grads", shape, FLOAT32, _BOX_SCRATCH * samples)
            if not samples:
                return [backend.zeros(shape, FLOAT32)]
            ids = backend.empty((samples,), position_type(crops.count), keep=False)
            shares = backend.empty((1, samples, 4), FLOAT32, keep=False)
            rows = backend.readable(backend.panels(self.grads, (1, samples, crops.depth)))
            crops = crops._replace(grads=rows, grad_stride=rows.strides[1] // rows.dtype.itemsize, out=shares, ids=ids)
            backend.sample(BOX_TERMS, _with_pixels(backend, crops, self.image), nearest=False)
            by = Ids(ids, samples, crops.count, may_drop=False, ascending=True)
            out = backend.fold(Fold("add", FLOAT32, FLOAT32, FLOAT32), terms_of(shares, None, samples), by, Ending())
            return [out.reshape(shape)]


def _sum_taps(backend: Backend, grads: Array, weights: Array | None, taps: Ids) -> Array:
    def total(channels: Array, by: Ids | Grouping) -> Array:
        rows = backend.panels(channels, (1, math.prod(channels.shape[:3]), channels.shape[3]))
        terms = terms_of(rows, None, taps.count, weights)._replace(row_shift=0 if weights is None else 2)
        return backend.fold(Fold("add", native(rows.dtype), FLOAT32, FLOAT32), terms, by, Ending())

    depth, slab = grads.shape[3], _slab_width(grads, taps.count, taps.bound)
    if slab >= depth:
        return total(grads, taps)
    grouped, totals = backend.for_several_folds(taps), []
    for start in range(0, depth, slab):
        with backend.scope():
            totals.append(total(backend.columns(grads, start, start + slab), grouped))
    return backend.join(totals)


def _slab_width(grads: Array, taps: int, pixels: int) -> int:
    """Return how many channels to fold at a time, so that the scratch for each sample stays bounded."""
    (*lengths, depth), (*strides, channel_stride), size = grads.shape, grads.strides, grads.dtype.itemsize
    axes = [(length, stride) for length, stride in zip(lengths, strides, strict=True) if length > 1]
    in_rows = all(outer == length * stride for (_, outer), (length, stride) in itertools.pairwise(axes))
    plain = grads.dtype.isnative and channel_stride == size and math.gcd(*strides) % size == 0
    if any(strides) and not (in_rows and plain):
        return _COPIED_BYTES // size
    # The results of very many runs would outgrow the image.
    return _CROWDED_SLAB if taps > RUN * pixels else depth


@contextlib.contextmanager
def _sampling(backend: Backend, call: Crop | ImageGradient | BoxGradient) -> Iterator[Crops]:
    """On leaving, raise the error for any bad box that `sample` saw."""
    sampling, checks = call.sampling, Checks(backend, call.sampling.images)
    boxes, first, second = (
        None if each is None else backend.contiguous(each, FLOAT32, each.shape)
        for each in (call.boxes, call.first, getattr(call, "second", None))
    )
    indices, sizes = checks.resolved[0].ids, (*sampling.crop_size, *sampling.image_shape)
    crops = Crops(boxes, indices.values, indices.count, *sizes)._replace(first_direction=first, second_direction=second)
    yield crops
    if not (sampling.images.validate and crops.count):
        return
    if not crops.depth:  # nothing was sampled
        ids = backend.empty((crops.count,), indices.values.dtype, keep=False)
        centres = crops._replace(crop_height=1, crop_width=1, ids=ids, first_direction=None, second_direction=None)
        backend.sample(TAPS, centres, nearest=True)
    if backend.saw_fault():
        checks.survey()
        box, side = np.argwhere(~np.isfinite(backend.download(boxes)))[0].tolist()
        value = backend.download(call.boxes)[box, side]
        raise ValueError(f"boxes[{box}, {side}] is {value}, which is not a finite float32")


def _with_pixels(backend: Backend, crops: Crops, image: Array) -> Crops:
    # A copy with adjacent channels is quicker to read, which pays only if most pixels are read several times.
    pixels = backend.readable(image, any_strides=crops.depth <= 4 or crops.samples < image.size // crops.depth)
    image_stride, row_stride, pixel_stride, channel_stride = (each // pixels.dtype.itemsize for each in pixels.strides)
    strides = {"image_stride": image_stride, "row_stride": row_stride, "pixel_stride": pixel_stride}
    return crops._replace(pixels=pixels, channel_stride=channel_stride if crops.depth > 1 else 1, **strides)
