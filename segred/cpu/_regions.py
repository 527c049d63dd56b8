"""Visits the bins of regions. A thread takes one block of a box's channels through all its bins, which share pixels."""

import functools

from segred._codegen.regions import RegionVariant, bin_visitor, region_variant
from segred._core.device import Check, Device
from segred._core.samples import VALUES, Regions
from segred._core.tracing import ceil_div, maximum
from segred.cpu import _launch
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share, vector_width_for
from segred.cpu._jit import Kernel, kernel

_WIDEST_VECTOR, _WIDEST_STRIDED = 64, 8
_WORK_PER_SAMPLE, _WORK_PER_CHANNEL = 128, 16


def visit_regions(device: Device, job: str, regions: Regions, check: Check | None) -> None:
    """Write `VALUES`, `COUNTS` or `TAPS`. A box that is not finite or has no image lies outside, and is a fault."""
    variant, images, parts = region_variant(job, regions), regions.images, 1
    work = maximum(regions.listed, regions.bins * maximum(regions.ratio, 2) * maximum(regions.ratio, 2))
    if job == VALUES:
        is_strided = images.channel_stride != 1
        vector_width = vector_width_for(images.channels, _WIDEST_STRIDED if is_strided else _WIDEST_VECTOR)
        variant, parts = region_variant(job, regions, vector_width, is_strided), ceil_div(images.channels, vector_width)
    work *= _WORK_PER_SAMPLE + (job == VALUES) * images.channels * _WORK_PER_CHANNEL
    _launch.spread(device, _region_kernel(variant), work, regions, parts, check=check)


@functools.cache
def _region_kernel(variant: RegionVariant) -> Kernel:
    visit_bin = bin_visitor(CPU, variant)

    @kernel(variant)
    def visit_bins(task: int, tasks: int, regions: Regions, parts: int) -> int:
        modes, rows, faulty = keep_subnormals(), regions.count * parts * regions.bins_down, False
        for number in range(share(rows, task, tasks), share(rows, task + 1, tasks)):
            sweep, row = divmod(number, regions.bins_down)
            box, part = divmod(sweep, parts)
            for column in range(regions.bins_across):
                faulty |= not visit_bin(regions, box, row, column, part, parts)
        restore_modes(modes)
        return faulty

    return visit_bins
