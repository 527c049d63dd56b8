"""Shares out the tiles of the scan that gives each term the product of the others."""

import functools

from segred._codegen.scan import Scan, ScanVariant, plan_scan, tile_scanner
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.records import Grouping
from segred._core.tracing import common_power_of_two
from segred.cpu import _launch, _running_sum
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import Kernel, kernel

_WIDEST_VECTOR = 8
_WORK_PER_ELEMENT = 32

running_sums = _running_sum.running_sums


def exclusive_product(device: Device, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
    """For contiguous (outer, count, width) values, return the product of the others in each one's segment.

    With tangents, return its derivative in their direction. A dropped term gets 0.
    """
    vector_width = common_power_of_two(_WIDEST_VECTOR, values.shape[2])
    variant, scan, steps = plan_scan(device, values, tangents, grouping, vector_width)
    for step in steps:
        _launch.spread(device, _scan_kernel(variant), values.size * _WORK_PER_ELEMENT, step, scan)
    return scan.out


@functools.cache
def _scan_kernel(variant: ScanVariant) -> Kernel:
    scan_tile, vector_width = tile_scanner(CPU, variant), variant.vector_width

    @kernel(variant, offsets=variant.position, order=variant.position)
    def scan_tiles(task: int, tasks: int, step: int, scan: Scan) -> int:
        modes, vectors = keep_subnormals(), scan.cells // vector_width
        for job in range(share(scan.tiles * vectors, task, tasks), share(scan.tiles * vectors, task + 1, tasks)):
            scan_tile(step, scan, job // vectors, job % vectors * vector_width)
        restore_modes(modes)
        return 0

    return scan_tiles
