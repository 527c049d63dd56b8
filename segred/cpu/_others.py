"""Shares out the tiles of the scan that gives each term the product of the others."""

import functools
import math

from segred._codegen.binding import Function
from segred._codegen.others import Scan, ScanVariant, plan_scan, tile_scanner
from segred._engine.backend import Backend
from segred._engine.records import Array, Grouping
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import kernel

_MOST_LANES = 8
_WORK_PER_ELEMENT = 32


def others(backend: Backend, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
    variant, scan, steps = plan_scan(backend, values, tangents, grouping, math.gcd(values.shape[2], _MOST_LANES))
    for step in steps:
        _threads.spread(_scan_kernel(variant), values.size * _WORK_PER_ELEMENT, step, scan)
    return scan.out


@functools.cache
def _scan_kernel(variant: ScanVariant) -> Function:
    scan_tile, lanes = tile_scanner(CPU, variant), variant.lanes

    @kernel(variant, offsets=variant.position, order=variant.position)
    def scan_tiles(task: int, tasks: int, step: int, scan: Scan) -> int:
        modes, vectors = keep_subnormals(), scan.cells // lanes
        for job in range(share(scan.tiles * vectors, task, tasks), share(scan.tiles * vectors, task + 1, tasks)):
            scan_tile(step, scan, job // vectors, job % vectors * lanes)
        restore_modes(modes)
        return 0

    return scan_tiles
