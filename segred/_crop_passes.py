"""Each crop operation as one pass over the samples and, for a gradient, a fold of what that pass wrote."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from segred._arguments import require_room
from segred._devices import backend_for
from segred._dtypes import FLOAT32, native, position_type
from segred._engine import (
    BOX_TERMS,
    CROPS,
    RUN,
    TAPS,
    Array,
    Backend,
    Crops,
    Ending,
    Fold,
    Grouping,
    Ids,
    Shape,
    terms_of,
)
from segred._validation import Checks

_TAP_SCRATCH, _BOX_SCRATCH = 100, 32  # the most bytes for each sample
_CROWDED_SLAB = 256  # channels
_COPIED_BYTES = 32  # of each sample


class Request(NamedTuple):
    """The arguments that the three operations share, with their shapes checked."""

    boxes: Array
    box_indices: Array
    crop_size: Shape
    image_shape: Shape
    nearest: bool
    deterministic: bool
    validate: bool

    @property
    def crops_shape(self) -> Shape:
        return self.boxes.shape[0], *self.crop_size, self.image_shape[3]


def resample(request: Request, image: Array, fill: int) -> Any:
    shape = request.crops_shape
    with _sampling(request, image=image) as (backend, crops):
        require_room(backend, f"crops of shape {shape}", shape, FLOAT32)
        out = backend.empty(shape, FLOAT32)
        if out.size:
            backend.sample(CROPS, _with_pixels(backend, crops, image)._replace(out=out, fill=fill), request.nearest)
        return backend.export(out, shape)


def image_gradient(request: Request, grads: Array) -> Any:
    shape, row_shift = request.image_shape, 0 if request.nearest else 2
    with _sampling(request, grads=grads) as (backend, crops):
        pixels, taps = math.prod(shape[:3]), crops.samples << row_shift
        scratch = 8 * pixels + _TAP_SCRATCH * crops.samples if crops.depth else 0
        require_room(backend, f"images of image_shape {shape}", shape, FLOAT32, scratch)
        if not crops.depth:
            return backend.export(backend.empty(shape, FLOAT32), shape)
        ids = backend.empty((taps,), position_type(pixels), keep=False)
        weights = None if request.nearest else backend.empty((1, taps, 1), FLOAT32, keep=False)
        backend.sample(TAPS, crops._replace(out=weights, ids=ids), request.nearest)
        if not pixels:
            return backend.export(backend.empty(shape, FLOAT32), shape)

        by = Ids(ids, taps, pixels, may_drop=True, ascending=False)

        def total(channels: Array, by: Ids | Grouping) -> Array:
            rows = backend.panels(channels, (1, crops.samples, channels.shape[3]))
            terms = terms_of(rows, None, taps, weights)._replace(row_shift=row_shift)
            return backend.fold(Fold("add", native(rows.dtype), FLOAT32, FLOAT32), terms, by, Ending())

        slab = _slab_width(grads, taps, pixels)
        if slab >= crops.depth:
            return backend.export(total(grads, by), shape)
        grouped, totals = backend.for_several_folds(by), []
        for start in range(0, crops.depth, slab):
            with backend.scope():
                totals.append(total(backend.columns(grads, start, start + slab), grouped))
        return backend.export(backend.join(totals), shape)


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


def box_gradient(request: Request, grads: Array, image: Array) -> Any:
    with _sampling(request, grads=grads, image=image) as (backend, crops):
        shape, samples = (crops.count, 4), crops.samples if crops.depth else 0
        require_room(backend, f"the {samples} samples of grads", shape, FLOAT32, _BOX_SCRATCH * samples)
        if not crops.count:
            return backend.export(backend.empty(shape, FLOAT32), shape)
        ids = backend.empty((samples,), position_type(crops.count), keep=False)
        shares = backend.empty((1, samples, 4), FLOAT32, keep=False)
        if samples:
            rows = backend.readable(backend.panels(grads, (1, samples, crops.depth)))
            crops = crops._replace(grads=rows, grad_stride=rows.strides[1] // rows.dtype.itemsize, out=shares, ids=ids)
            backend.sample(BOX_TERMS, _with_pixels(backend, crops, image), nearest=False)
        by = Ids(ids, samples, crops.count, may_drop=False, ascending=True)
        out = backend.fold(Fold("add", FLOAT32, FLOAT32, FLOAT32), terms_of(shares, None, samples), by, Ending())
        return backend.export(out, shape)


@contextlib.contextmanager
def _sampling(request: Request, **arrays: Array) -> Iterator[tuple[Backend, Crops]]:
    """Enter the backend of the first array. On leaving, raise the error for any bad box that `sample` saw."""
    operands = {**arrays, "boxes": request.boxes, "box_indices": request.box_indices}
    with backend_for(operands, request.deterministic) as backend:
        checks, boxes = (
            Checks(backend, request.validate),
            backend.contiguous(request.boxes, FLOAT32, request.boxes.shape),
        )
        indices = checks.add("box_indices", request.box_indices, request.image_shape[0])
        crops = Crops(boxes, indices.values, indices.count, *request.crop_size, *request.image_shape)
        yield backend, crops
        if not (request.validate and crops.count):
            return
        if not crops.depth:  # nothing was sampled
            ids = backend.empty((crops.count,), indices.values.dtype, keep=False)
            backend.sample(TAPS, crops._replace(crop_height=1, crop_width=1, ids=ids), nearest=True)
        if backend.saw_fault():
            checks.survey()
            box, side = np.argwhere(~np.isfinite(backend.download(boxes)))[0].tolist()
            value = backend.download(request.boxes)[box, side]
            raise ValueError(f"boxes[{box}, {side}] is {value}, which is not a finite float32")


def _with_pixels(backend: Backend, crops: Crops, image: Array) -> Crops:
    # A copy with adjacent channels is quicker to read, which pays only if most pixels are read several times.
    pixels = backend.readable(image, any_strides=crops.depth <= 4 or crops.samples < image.size // crops.depth)
    image_stride, row_stride, pixel_stride, channel_stride = (each // pixels.dtype.itemsize for each in pixels.strides)
    strides = {"image_stride": image_stride, "row_stride": row_stride, "pixel_stride": pixel_stride}
    return crops._replace(pixels=pixels, channel_stride=channel_stride if crops.depth > 1 else 1, **strides)
