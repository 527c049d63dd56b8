"""Visits the points of grids, a vector of them at a time."""

import functools

from segred._codegen.grid import GridVariant, block_visitor, grid_variant
from segred._core.device import Device
from segred._core.samples import TAPS, Grids, Interpolation
from segred._core.tracing import common_power_of_two
from segred.cpu import _launch
from segred.cpu._intrinsics import CPU, clamp, keep_subnormals, register_bytes, restore_modes, share
from segred.cpu._jit import Kernel, kernel

_WIDEST_VECTOR = 8
_WORK_PER_TAP, _WORK_PER_CHANNEL = 16, 8


def visit_grids(device: Device, job: str, grids: Grids, interpolation: Interpolation) -> None:
    """Write `VALUES`, `TAPS` or `SLOPES`."""
    images, taps, size = grids.images, interpolation.tap_count, grids.grid.dtype.itemsize
    points = register_bytes() // (_WIDEST_VECTOR * size) // (1 if taps <= 4 else 2)
    is_adjacent = job != TAPS and images.channel_stride == 1
    vector_width = common_power_of_two(_WIDEST_VECTOR, images.channels) if is_adjacent else 1
    variant = grid_variant(job, grids, interpolation, points if grids.points >= points else 1, vector_width)
    work = images.batch * grids.points * taps * (_WORK_PER_TAP + (job != TAPS) * images.channels * _WORK_PER_CHANNEL)
    _launch.spread(device, _grid_kernel(variant), work, grids)


@functools.cache
def _grid_kernel(variant: GridVariant) -> Kernel:
    visit_block, size = block_visitor(CPU, variant), variant.points

    @kernel(variant)
    def visit_points(task: int, tasks: int, grids: Grids) -> int:
        modes, blocks = keep_subnormals(), (grids.points + size - 1) // size
        total = grids.images.batch * blocks
        for number in range(share(total, task, tasks), share(total, task + 1, tasks)):
            image = number // blocks
            # An image's last block overlaps the one before, so that none needs a mask.
            visit_block(grids, image, clamp((number - image * blocks) * size, 0, grids.points - size))
        restore_modes(modes)
        return 0

    return visit_points
