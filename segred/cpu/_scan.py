"""Shares out the tiles of the scans."""

import functools

from segred._codegen.fold import Variant, variant_for
from segred._codegen.running_sum import WRITE, RunningSums, plan_running_sums, tile_summer
from segred._codegen.scan import Scan, ScanVariant, plan_scan, tile_scanner
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import DType
from segred._core.records import Fold, Grouping, Ids, Terms
from segred._core.tracing import common_power_of_two
from segred.cpu import _group, _launch
from segred.cpu._intrinsics import CPU, clamp, keep_subnormals, restore_modes, share, vector_width_for
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import handled, readable

_WIDEST_VECTOR = 8
_WORK_PER_ELEMENT = 32
_SUMMED_BYTES = 128  # of a row, as one vector


def running_sums(device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, reverse: bool, out: Array) -> None:
    """Write each term's running sum to its row of `out`, which is contiguous. A dropped term's row is left as it is."""
    if handled(fold.out) != fold.out:
        wide = device.zeros(out.shape, handled(fold.out))
        running_sums(device, fold._replace(out=wide.dtype), terms, by, reverse, wide)
        return device.elementwise.assign(device, out, wide)
    terms = readable(device, terms)
    fold = fold._replace(data=terms.data.dtype)
    grouping = _group.by_id(device, by) if isinstance(by, Ids) else by
    variant = variant_for(fold, terms, vector_width_for(terms.width, _SUMMED_BYTES // max(fold.total_bytes, 4)))
    work, steps = plan_running_sums(device, variant, terms, grouping, reverse, out)
    compiled = _running_sum_kernel(variant, grouping.offsets.dtype, grouping.order is not None)
    for step in steps:
        size = out.size if step in (0, WRITE) else terms.outer * work.blocks * (work.tiles + grouping.segments)
        _launch.spread(device, compiled, size * _WORK_PER_ELEMENT, step, work)


@functools.cache
def _running_sum_kernel(variant: Variant, position: DType, permuted: bool) -> Kernel:
    sum_tile = tile_summer(CPU, variant, position, permuted, 1)

    @kernel((variant, permuted), offsets=position, order=position)
    def sum_tiles(task: int, tasks: int, step: int, work: RunningSums) -> int:
        modes, rows = keep_subnormals(), work.terms.outer * work.tiles
        low, high = share(rows * work.blocks, task, tasks), share(rows * work.blocks, task + 1, tasks)
        for row in range(low // work.blocks, (high + work.blocks - 1) // work.blocks):
            outer_index, tile = divmod(row, work.tiles)
            for block in range(
                clamp(low - row * work.blocks, 0, work.blocks), clamp(high - row * work.blocks, 0, work.blocks)
            ):
                sum_tile(step, work, tile, outer_index, block)
        restore_modes(modes)
        return 0

    return sum_tiles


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
