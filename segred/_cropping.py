"""Each crop operation as one pass over the samples and, for a gradient, a fold of what that pass wrote."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from segred._arguments import require_room
from segred._devices import backend_for
from segred._dtypes import FLOAT32, native, position_type
from segred._engine import BOX_TERMS, CROPS, RUN, TAPS, Array, Backend, Crops, Ending, Fold, Ids, Shape, terms_of
from segred._validation import Checks

_SCRATCH_PER_SAMPLE = 100  # bytes, at most
_SLAB = 256  # channels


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


def crops(request: Request, image: Array, fill: int) -> Any:
    shape = request.crops_shape
    with _sampling(request, image=image) as (backend, grid):
        require_room(backend, f"crops of shape {shape}", shape, FLOAT32)
        out = backend.empty(shape, FLOAT32)
        if out.size:
            backend.sample(CROPS, _with_pixels(backend, grid, image)._replace(out=out, fill=fill), request.nearest)
        return backend.export(out, shape)


def image_gradient(request: Request, grads: Array) -> Any:
    shape, row_shift = request.image_shape, 0 if request.nearest else 2
    with _sampling(request, grads=grads) as (backend, grid):
        pixels, taps = math.prod(shape[:3]), grid.samples << row_shift
        scratch = 8 * pixels + _SCRATCH_PER_SAMPLE * grid.samples if grid.depth else 0
        require_room(backend, f"images of image_shape {shape}", shape, FLOAT32, scratch)
        if not grid.depth:
            return backend.export(backend.empty(shape, FLOAT32), shape)
        ids = backend.empty((taps,), position_type(pixels), keep=False)
        weights = None if request.nearest else backend.empty((1, taps, 1), FLOAT32, keep=False)
        backend.sample(TAPS, grid._replace(out=weights, ids=ids), request.nearest)
        if not pixels:
            return backend.export(backend.empty(shape, FLOAT32), shape)

        rows, by = backend.panels(grads, (1, grid.samples, grid.depth)), Ids(ids, taps, pixels, True, False)

        def total(rows: Array, by: Any, keep: bool) -> Array:
            terms = terms_of(rows, None, taps, weights)._replace(row_shift=row_shift)
            return backend.fold(Fold("add", native(rows.dtype), FLOAT32, FLOAT32), terms, by, Ending(), keep)

        if grid.depth <= _SLAB or taps <= RUN * pixels:
            return backend.export(total(rows, by, keep=True), shape)
        # The results of so many runs would outgrow the image, so they are held for some channels at a time.
        grouped = backend.for_several_folds(by)
        slabs = (backend.columns(rows, start, start + _SLAB) for start in range(0, grid.depth, _SLAB))
        return backend.export(backend.join([total(slab, grouped, keep=False) for slab in slabs]), shape)


def box_gradient(request: Request, grads: Array, image: Array) -> Any:
    with _sampling(request, grads=grads, image=image) as (backend, grid):
        shape, samples = (grid.count, 4), grid.samples if grid.depth else 0
        require_room(backend, f"the {samples} samples of grads", shape, FLOAT32, _SCRATCH_PER_SAMPLE * samples)
        if not grid.count:
            return backend.export(backend.empty(shape, FLOAT32), shape)
        ids = backend.empty((samples,), position_type(grid.count), keep=False)
        shares = backend.empty((1, samples, 4), FLOAT32, keep=False)
        if samples:
            rows = backend.readable(backend.panels(grads, (1, samples, grid.depth)))
            grid = grid._replace(grads=rows, grad_stride=rows.strides[1] // rows.dtype.itemsize, out=shares, ids=ids)
            backend.sample(BOX_TERMS, _with_pixels(backend, grid, image), nearest=False)
        by = Ids(ids, samples, grid.count, may_drop=False, ascending=True)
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
        indices = checks.add("box_indices", request.box_indices, request.image_shape[0], False, False)
        grid = Crops(boxes, indices.values, indices.count, *request.crop_size, *request.image_shape)
        yield backend, grid
        if not (request.validate and grid.count):
            return
        if not grid.depth:  # nothing was sampled
            ids = backend.empty((grid.count,), indices.values.dtype, keep=False)
            backend.sample(TAPS, grid._replace(crop_height=1, crop_width=1, ids=ids), nearest=True)
        if backend.saw_fault():
            checks.survey()
            box, side = np.argwhere(~np.isfinite(backend.download(boxes)))[0].tolist()
            value = backend.download(request.boxes)[box, side]
            raise ValueError(f"boxes[{box}, {side}] is {value}, which is not a finite float32")


def _with_pixels(backend: Backend, grid: Crops, image: Array) -> Crops:
    pixels = backend.readable(image)
    image_stride, row_stride, pixel_stride = (stride // pixels.dtype.itemsize for stride in pixels.strides[:3])
    return grid._replace(pixels=pixels, image_stride=image_stride, row_stride=row_stride, pixel_stride=pixel_stride)
