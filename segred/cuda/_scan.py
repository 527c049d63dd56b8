"""Runs the scans, with a thread for each column, or each aligned vector of them, in each tile."""

import functools

from segred._codegen.fold import Variant, variant_for
from segred._codegen.running_sum import RunningSums, plan_running_sums, tile_summer
from segred._codegen.scan import Scan, ScanVariant, plan_scan, tile_scanner
from segred._core.arrays import Array
from segred._core.dtypes import DType
from segred._core.layout import with_readable_rows
from segred._core.records import Fold, Grouping, Ids, Terms, with_data
from segred.cuda import _group
from segred.cuda._fold_wide import widest_vector
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._merge_partials import IN_FLIGHT
from segred.cuda._numba import cuda

_THREADS = 128


def running_sums(device: Launcher, fold: Fold, terms: Terms, by: Ids | Grouping, reverse: bool, out: Array) -> None:
    """Write each term's running sum to its row of `out`, as on the CPU."""
    terms = with_data(terms, with_readable_rows(device, terms.data))
    grouping = _group.by_id(device, by) if isinstance(by, Ids) else by
    variant = variant_for(fold, terms, widest_vector(fold, terms))
    work, steps = plan_running_sums(device, variant, terms, grouping, reverse, out)
    compiled = running_sum_kernel(variant, grouping.offsets.dtype, grouping.order is not None)
    for step in steps:
        device.cover(compiled, work.tiles * terms.outer * work.blocks, step, work)


@functools.cache
def running_sum_kernel(variant: Variant, position: DType, permuted: bool) -> Kernel:
    sum_tile = tile_summer(GPU, variant, position, permuted, IN_FLIGHT)

    @kernel(_THREADS, (variant, permuted), offsets=position, order=position)
    def sum_tiles(step: int, work: RunningSums) -> None:
        row = quotient(cuda.grid(1), work.blocks)
        outer_index = quotient(row, work.tiles)
        if outer_index < work.terms.outer:
            sum_tile(step, work, row - outer_index * work.tiles, outer_index, cuda.grid(1) - row * work.blocks)

    return sum_tiles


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
