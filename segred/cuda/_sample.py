"""Visits the samples of crops, each with a subwarp that shares its channels."""

import functools

from segred._codegen.row_dot import Sharing, subwarp_sharing
from segred._codegen.sampling import CropVariant, crop_arithmetic, crop_variant
from segred._core.arrays import Array
from segred._core.device import Check
from segred._core.dtypes import native
from segred._core.layout import with_readable_rows
from segred._core.records import Pointer
from segred._core.samples import TAPS, VALUES, Crops
from segred._core.tracing import common_power_of_two, minimum
from segred.cuda import _deferred, _grid, _image_grad, _regions
from segred.cuda._intrinsics import GPU, WARP, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

scatter_image_grad, handled = _image_grad.scatter_image_grad, native
visit_grids, visit_regions = _grid.visit_grids, _regions.visit_regions


def as_pixels(device: Launcher, image: Array, any_strides: bool) -> Array:
    """Return an array as the kernel reads it: aligned, native, and unless any strides will do in readable rows."""
    return image if any_strides and device.holds(image) and image.is_readable() else with_readable_rows(device, image)


def visit(device: Launcher, job: str, crops: Crops, nearest: bool, check: Check | None) -> None:
    """Write `VALUES`, `TAPS` or `BOX_TERMS`. A box that is not finite or has no image lies outside, and is a fault."""
    sharing = Sharing(1)
    if job != TAPS:
        aligned = min(each.aligned_width(4) for each in (crops.pixels, crops.grads, crops.out) if each is not None)
        strides = crops.image_stride, crops.row_stride, crops.pixel_stride, crops.grad_stride
        vector_width = common_power_of_two(aligned, crops.depth, *strides)
        # Every lane works out the sample's place, so none should have only that to do.
        subwarp = 1 << int(minimum(crops.depth // vector_width, WARP).bit_length() - 1)
        sharing = Sharing(vector_width, subwarp) if job == VALUES else subwarp_sharing(crops.depth, vector_width)
    compiled = sample_kernel(crop_variant(job, crops, nearest, sharing))
    device.cover(compiled, crops.samples * sharing.subwarp, crops, _deferred.flag_for(device, check))


@functools.cache
def sample_kernel(variant: CropVariant) -> Kernel:
    steps, subwarp = crop_arithmetic(GPU, variant), variant.sharing.subwarp

    @kernel(tuning.sample_threads, variant)
    def visit_samples(crops: Crops, flag: Pointer) -> None:
        number = quotient(cuda.grid(1), subwarp)
        rows = quotient(number, crops.crop_width)
        box = quotient(rows, crops.crop_height)
        if box < crops.count:
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            if image < 0:
                report_fault(flag)
            row, column = rows - box * crops.crop_height, number - rows * crops.crop_width
            steps.visit(crops, box, image, spacing, row, column, cuda.threadIdx.x & (subwarp - 1))

    return visit_samples
