"""Visits the samples of crops, whole rows of them to a thread."""

import functools
from typing import Any

from segred._codegen.row_dot import Sharing, lone_sharing
from segred._codegen.sampling import CropVariant, Position, crop_arithmetic, crop_variant, position, visit_at
from segred._codegen.vec import Target, Vec, lesser
from segred._core.arrays import Array
from segred._core.device import Check, Device
from segred._core.layout import with_readable_rows
from segred._core.samples import BOX_TERMS, TAPS, VALUES, Crops
from segred.cpu import _grid, _image_grad, _launch, _layout, _regions
from segred.cpu._crop_rows import over_samples
from segred.cpu._intrinsics import CACHE_LINE, CPU, over_share, prefetch, vector_width_for
from segred.cpu._jit import Kernel
from segred.cpu._routine import routine

_WIDEST_VECTOR = 16
_MOST_BYTES_AHEAD = 2048
_WORK_PER_SAMPLE, _WORK_PER_CHANNEL = 64, 16

scatter_image_grad, handled = _image_grad.scatter_image_grad, _layout.handled
visit_grids, visit_regions = _grid.visit_grids, _regions.visit_regions


def as_pixels(device: Device, image: Array, any_strides: bool) -> Array:
    """Return an array as the kernels read it: aligned, native, and unless any strides will do in readable rows."""
    is_ready = any_strides and image.is_readable() and image.dtype == handled(image.dtype)
    return image if is_ready else with_readable_rows(device, image, handled(image.dtype))


def visit(device: Device, job: str, crops: Crops, nearest: bool, check: Check | None) -> None:
    """Write `VALUES`, `TAPS` or `BOX_TERMS`. A box that is not finite or has no image lies outside, and is a fault."""
    sharing = Sharing(1)
    if job == VALUES:
        sharing = Sharing(vector_width_for(crops.depth, _WIDEST_VECTOR))
    elif job == BOX_TERMS:
        sharing = lone_sharing(crops.depth)
    work = crops.samples * (_WORK_PER_SAMPLE + (job != TAPS) * crops.depth * _WORK_PER_CHANNEL)
    compiled = _sample_kernel(crop_variant(job, crops, nearest, sharing), crops.depth == sharing.vector_width)
    _launch.spread(device, compiled, work, crops, check=check)


@functools.cache
def _sample_kernel(variant: CropVariant, one_block: bool) -> Kernel:
    steps = crop_arithmetic(CPU, variant)

    @routine((variant, one_block), crops=Crops)
    def visit_samples(target: Target, task: Vec, tasks: Vec, crops: Any) -> Vec:
        zero, faults = task.like(0), target.variable(task.like(0))
        crops = crops._replace(depth=task.like(variant.sharing.vector_width)) if one_block else crops

        def visit_rows(box: Vec, start: Vec, stop: Vec) -> None:
            image = steps.image_of.rule(target, crops, box)
            along_y, along_x = steps.spacing_of.rule(target, crops, box).split(2)
            faults.value |= image
            with target.counting(start, stop) as row:
                y, below = (position(along_y, each, crops.height) for each in (row, row + 1))

                def visit_sample(column: Vec, x: Position) -> None:
                    if variant.pixels is not None and not variant.strided:
                        _ask_for_corners(variant, crops, image, below, x)
                    visit_at(variant, crops, (box, row, column), image, y, x, zero)

                over_samples(crops, along_x, visit_sample)

        over_share(crops.count, crops.crop_height, task, tasks, visit_rows)
        return faults.value >> 63 & 1

    return visit_samples


def _ask_for_corners(variant: CropVariant, crops: Any, image: Vec, y: Position, x: Position) -> None:
    """Ask for the two pairs of pixels around a sample. The processor cannot guess at rows that lie far apart."""
    target, size = image.target, variant.pixels.itemsize
    first = image * crops.image_stride + x.low * crops.pixel_stride
    with target.counting(image.like(0), lesser(crops.depth * (2 * size), _MOST_BYTES_AHEAD), CACHE_LINE) as byte:
        for line in (y.low, y.high):
            prefetch.rule(target, crops.pixels, (first + line * crops.row_stride) * size + byte)
