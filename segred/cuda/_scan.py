"""Runs the scan that gives each term the product of the others, with a thread for each column of each tile."""

import functools

from segred._codegen.scan import Scan, ScanVariant, plan_scan, tile_scanner
from segred._core.arrays import Array
from segred._core.records import Grouping
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda

_THREADS = 128


def exclusive_product(device: Launcher, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
    """Return the product of the others in each term's segment, or its derivative, as on the CPU."""
    variant, scan, steps = plan_scan(device, values, tangents, grouping, vector_width=1)
    for step in steps:
        device.cover(scan_kernel(variant), scan.tiles * scan.cells, step, scan)
    return scan.out


@functools.cache
def scan_kernel(variant: ScanVariant) -> Kernel:
    scan_tile = tile_scanner(GPU, variant)

    @kernel(_THREADS, variant, offsets=variant.position, order=variant.position)
    def scan_tiles(step: int, scan: Scan) -> None:
        tile = quotient(cuda.grid(1), scan.cells)
        if tile < scan.tiles:
            scan_tile(step, scan, tile, cuda.grid(1) - tile * scan.cells)

    return scan_tiles
