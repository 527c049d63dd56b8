"""Visits the bins of regions. A thread pools a few channels of one bin, or lists some of its samples."""

import functools

from segred._codegen.regions import RegionVariant, bin_visitor, region_variant
from segred._core.device import Check
from segred._core.records import Pointer
from segred._core.samples import TAPS, VALUES, Regions
from segred._core.tracing import ceil_div, maximum
from segred.cuda import _deferred
from segred.cuda._grid import adjacent_channels
from segred.cuda._intrinsics import GPU, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

_WIDEST_VECTOR, _STRIDED_VECTOR = 8, 4


def visit_regions(device: Launcher, job: str, regions: Regions, check: Check | None) -> None:
    """Write `VALUES`, `COUNTS` or `TAPS`. A box that is not finite or has no image lies outside, and is a fault."""
    variant, channels = region_variant(job, regions), regions.images.channels
    parts = maximum(ceil_div(regions.listed, regions.bins), 1) if job == TAPS else 1
    if job == VALUES:
        vector_width = adjacent_channels(regions.images, _WIDEST_VECTOR)
        is_strided = vector_width < _STRIDED_VECTOR <= channels
        variant = region_variant(job, regions, _STRIDED_VECTOR if is_strided else vector_width, is_strided)
        parts = ceil_div(channels, variant.vector_width)
    device.cover(region_kernel(variant), regions.bins * parts, regions, parts, _deferred.flag_for(device, check))


@functools.cache
def region_kernel(variant: RegionVariant) -> Kernel:
    visit_bin, pools = bin_visitor(GPU, variant), variant.job == VALUES

    @kernel(tuning.sample_threads, variant)
    def visit_bins(regions: Regions, parts: int, flag: Pointer) -> None:
        bins = regions.bins_down * regions.bins_across
        box = quotient(cuda.grid(1), bins * parts)
        if box < regions.count:
            # Adjacent threads write adjacent values: a channel's bins, or a bin's samples.
            within, inner = cuda.grid(1) - box * bins * parts, bins if pools else parts
            slow = quotient(within, inner)
            part, number = (slow, within - slow * inner) if pools else (within - slow * inner, slow)
            row = quotient(number, regions.bins_across)
            if not visit_bin(regions, box, row, number - row * regions.bins_across, part, parts):
                report_fault(flag)

    return visit_bins
