"""Visits the points of grids, with a thread for each. Adjacent threads write adjacent values of a channel."""

import functools

from segred._codegen.grid import GridVariant, block_visitor, grid_variant
from segred._core.samples import TAPS, Grids, Images, Interpolation
from segred._core.tracing import common_power_of_two
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning


def adjacent_channels(images: Images, most: int) -> int:
    """Return how many channels of a pixel aligned accesses can read as one vector."""
    if images.channel_stride != 1:
        return 1
    strides = images.image_stride, images.depth_stride, images.row_stride, images.pixel_stride
    return common_power_of_two(images.pixels.aligned_width(most), images.channels, *strides)


def visit_grids(device: Launcher, job: str, grids: Grids, interpolation: Interpolation) -> None:
    """Write `VALUES`, `TAPS` or `SLOPES`."""
    most = 8 if interpolation.tap_count <= 4 else 4
    variant = grid_variant(job, grids, interpolation, 1, 1 if job == TAPS else adjacent_channels(grids.images, most))
    device.cover(grid_kernel(variant), grids.images.batch * grids.points, grids)


@functools.cache
def grid_kernel(variant: GridVariant) -> Kernel:
    visit_block = block_visitor(GPU, variant)

    @kernel(tuning.sample_threads, variant)
    def visit_points(grids: Grids) -> None:
        image = quotient(cuda.grid(1), grids.points)
        if image < grids.images.batch:
            visit_block(grids, image, cuda.grid(1) - image * grids.points)

    return visit_points
