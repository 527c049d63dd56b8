"""For each term, the product of the others in its segment: a prefix times a suffix, with no division.

The products are in double precision, so that those of narrower types seldom overflow on the way. A long segment takes
three steps: each run's product; the same scan over those; and the scan within each run, seeded with the result.
With tangents, every value is a dual number, and the result is the derivative in their direction.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from segred._codegen import runs
from segred._codegen.binding import Compiler, Function, VecType, quotient_of
from segred._codegen.vec import Memory, Target, Vec, joined
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT64, DType
from segred._core.records import RUN, Grouping, Pointer
from segred._core.tracing import ceil_div

RUN_PRODUCTS, ACROSS_RUNS, WITHIN_RUNS = range(3)


class Scan(NamedTuple):
    values: Pointer  # contiguous (outer, count, width), as are the next two
    tangents: Pointer
    out: Pointer
    prefixes: Pointer  # (outer, count, width) products
    run_products: Pointer  # (outer, slots, width), as are the next
    seeds: Pointer
    grouping: Grouping
    permuted: int
    count: int  # type: ignore[assignment]
    slots: int
    width: int
    tiles: int  # of RUN keys
    cells: int  # columns, over the outer axis too


class ScanVariant(NamedTuple):
    values: DType
    dual: bool
    position: DType
    vector_width: int

    @property
    def wide(self) -> DType:
        return np.promote_types(FLOAT64, self.values)


def plan_scan(
    device: Device, values: Array, tangents: Array | None, grouping: Grouping, vector_width: int
) -> tuple[ScanVariant, Scan, range]:
    """Allocate the result and the scratch, and return also the steps that are needed."""
    variant = ScanVariant(values.dtype, tangents is not None, grouping.offsets.dtype, vector_width)
    outer, count, width = values.shape
    slots, out = runs.slot_count(grouping.segments, count), device.zeros(values.shape, values.dtype)
    scratch = [device.empty((outer, rows, width << variant.dual), variant.wide) for rows in (count, slots, slots)]
    sizes = count, slots, width, ceil_div(count + grouping.segments, RUN), outer * width
    scan = Scan._make((values, tangents, out, *scratch, grouping, grouping.order is not None, *sizes))
    return variant, scan, range(RUN_PRODUCTS if slots else WITHIN_RUNS, WITHIN_RUNS + 1)


@functools.cache
def tile_scanner(compiler: Compiler, variant: ScanVariant) -> Function:
    vector_width, dual, wide = variant.vector_width, variant.dual, variant.wide
    product, quotient = VecType(wide, vector_width << dual), quotient_of(compiler)
    first_run, first_slot = compiler.function(runs.first_run), compiler.function(runs.first_slot)

    @compiler.bind(product)
    def one(target: Target) -> Vec:
        return joined(*(target.constant(part, wide, vector_width) for part in (1, 0)[: 1 + dual]))

    @compiler.bind(product)
    def times(target: Target, x: Vec, y: Vec) -> Vec:
        if not dual:
            return x * y
        (x, dx), (y, dy) = x.split(2), y.split(2)
        return joined(x * y, dx * y + x * dy)

    @compiler.bind(product)
    def term(target: Target, scan: Any, at: Vec) -> Vec:
        return joined(*(each.load(at, variant.values, vector_width).astype(wide) for each in scan[: 1 + dual]))

    @compiler.bind()
    def deliver(target: Target, scan: Any, at: Vec, product_of_others: Vec) -> None:
        scan.out.store(at, product_of_others.split(1 + dual)[-1].astype(variant.values))

    @compiler.bind(product)
    def load(target: Target, products: Memory, at: Vec) -> Vec:
        return products.load(at << int(dual), wide, vector_width << dual)

    @compiler.bind()
    def store(target: Target, products: Memory, at: Vec, value: Vec) -> None:
        products.store(at << int(dual), value)

    @compiler.function
    def place(scan: Scan, first: int, position: int) -> int:
        return first + (scan.grouping.order[position] if scan.permuted else position) * scan.width

    def scan_tile(step: int, scan: Scan, tile: int, cell: int) -> None:
        (offsets, _, segments), width, outer_index = scan.grouping, scan.width, quotient(cell, scan.width)
        first = cell + outer_index * (scan.count - 1) * width
        first_partial = cell + outer_index * (scan.slots - 1) * width
        segment, start = first_run(offsets, segments, tile * RUN)
        stop_segment, stop = first_run(offsets, segments, (tile + 1) * RUN)
        while segment < stop_segment or start < stop:
            origin, end = int64(offsets[segment]), int64(offsets[segment + 1])
            run_end, is_long, total = min(start + RUN, end), end - origin > RUN, one()
            slot = first_partial + (first_slot(segment, origin) + (start - origin) // RUN) * width
            if step == WITHIN_RUNS:
                total = load(scan.seeds, slot) if is_long else total
                for position in range(start, run_end):
                    at = place(scan, first, position)
                    store(scan.prefixes, at, total)
                    total = times(total, term(scan, at))
                total = one()
                for position in range(run_end - 1, start - 1, -1):
                    at = place(scan, first, position)
                    deliver(scan, at, times(load(scan.prefixes, at), total))
                    total = times(total, term(scan, at))
            elif is_long and step == RUN_PRODUCTS:
                for position in range(start, run_end):
                    total = times(total, term(scan, place(scan, first, position)))
                store(scan.run_products, slot, total)
            elif is_long and start == origin:
                last = (end - origin - 1) // RUN
                for run in range(last + 1):
                    store(scan.seeds, slot + run * width, total)
                    total = times(total, load(scan.run_products, slot + run * width))
                total = one()
                for run in range(last, -1, -1):
                    store(scan.seeds, slot + run * width, times(load(scan.seeds, slot + run * width), total))
                    total = times(total, load(scan.run_products, slot + run * width))
            segment, start = segment + (run_end == end), run_end

    scanner: Function = compiler.function(scan_tile)
    return scanner
