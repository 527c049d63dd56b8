"""Visits the samples of crops, whole rows of them to a thread."""

import functools

from segred._codegen.row_dot import Sharing, lone_sharing
from segred._codegen.sampling import CropVariant, crop_arithmetic, crop_variant
from segred._core.arrays import Array
from segred._core.device import Check, Device
from segred._core.layout import with_readable_rows
from segred._core.samples import BOX_TERMS, TAPS, VALUES, Crops
from segred.cpu import _grid, _image_grad, _launch, _layout, _regions
from segred.cpu._intrinsics import (
    CPU,
    keep_subnormals,
    restore_modes,
    share,
    vector_width_for,
)
from segred.cpu._jit import Kernel, kernel

_WIDEST_VECTOR = 16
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
    _launch.spread(device, _sample_kernel(crop_variant(job, crops, nearest, sharing)), work, crops, check=check)


@functools.cache
def _sample_kernel(variant: CropVariant) -> Kernel:
    steps = crop_arithmetic(CPU, variant)

    @kernel(variant)
    def visit_samples(task: int, tasks: int, crops: Crops) -> int:
        modes, rows, faulty = keep_subnormals(), crops.count * crops.crop_height, False
        for number in range(share(rows, task, tasks), share(rows, task + 1, tasks)):
            box = number // crops.crop_height
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            faulty |= image < 0
            for column in range(crops.crop_width):
                steps.visit(crops, box, image, spacing, number - box * crops.crop_height, column, 0)
        restore_modes(modes)
        return faulty

    return visit_samples
