"""Runs the scan that gives each term the product of the others, with a thread for each column of each tile."""

import functools

from segred._codegen.others import Scan, ScanVariant, plan_scan, tile_scanner
from segred._engine.backend import Backend
from segred._engine.records import Array, Grouping
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 128


def others(backend: Backend, queue: Queue, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
    variant, scan, steps = plan_scan(backend, values, tangents, grouping, lanes=1)
    for step in steps:
        queue.cover(scan_kernel(variant), scan.tiles * scan.cells, step, scan)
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
