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
from segred._codegen.binding import Compiler, Function, LanesType, quotient_of
from segred._codegen.lanes import Lanes, Memory, Target, joined
from segred._dtypes import FLOAT64, DType
from segred._engine.backend import Backend
from segred._engine.records import RUN, Array, Grouping, Pointer

RUN_PRODUCTS, ACROSS_RUNS, WITHIN_RUNS = range(3)


class Scan(NamedTuple):
    values: Pointer  # contiguous (panels, count, width), as are the next two
    tangents: Pointer
    out: Pointer
    prefixes: Pointer  # (panels, count, width) products
    run_products: Pointer  # (panels, slots, width), as are the next
    seeds: Pointer
    grouping: Grouping
    permuted: int
    count: int  # type: ignore[assignment]
    slots: int
    width: int
    tiles: int  # of RUN keys
    cells: int  # columns, over all panels


class ScanVariant(NamedTuple):
    values: DType
    dual: bool
    position: DType
    lanes: int

    @property
    def wide(self) -> DType:
        return np.promote_types(FLOAT64, self.values)


def plan_scan(
    backend: Backend, values: Array, tangents: Array | None, grouping: Grouping, lanes: int
) -> tuple[ScanVariant, Scan, range]:
    """Allocate the result and the scratch, and return also the steps that are needed."""
    variant, (panels, count, width) = (
        ScanVariant(values.dtype, tangents is not None, grouping.offsets.dtype, lanes),
        values.shape,
    )
    slots, out = runs.slot_count(grouping.segments, count), backend.zeros(values.shape, values.dtype)
    scratch = [
        backend.empty((panels, rows, width << variant.dual), variant.wide, keep=False) for rows in (count, slots, slots)
    ]
    sizes = count, slots, width, -(-(count + grouping.segments) // RUN), panels * width
    scan = Scan._make((values, tangents, out, *scratch, grouping, grouping.order is not None, *sizes))
    return variant, scan, range(RUN_PRODUCTS if slots else WITHIN_RUNS, WITHIN_RUNS + 1)


@functools.cache
def tile_scanner(compiler: Compiler, variant: ScanVariant) -> Function:
    lanes, dual, wide = variant.lanes, variant.dual, variant.wide
    product, quotient = LanesType(wide, lanes << dual), quotient_of(compiler)
    first_run, first_slot = compiler.function(runs.first_run), compiler.function(runs.first_slot)

    @compiler.bind(product)
    def one(target: Target) -> Lanes:
        return joined(*(target.constant(part, wide, lanes) for part in (1, 0)[: 1 + dual]))

    @compiler.bind(product)
    def times(target: Target, x: Lanes, y: Lanes) -> Lanes:
        if not dual:
            return x * y
        (x, dx), (y, dy) = x.split(2), y.split(2)
        return joined(x * y, dx * y + x * dy)

    @compiler.bind(product)
    def term(target: Target, scan: Any, at: Lanes) -> Lanes:
        return joined(*(each.load(at, variant.values, lanes).astype(wide) for each in scan[: 1 + dual]))

    @compiler.bind()
    def deliver(target: Target, scan: Any, at: Lanes, others: Lanes) -> None:
        scan.out.store(at, others.split(1 + dual)[-1].astype(variant.values))

    @compiler.bind(product)
    def load(target: Target, products: Memory, at: Lanes) -> Lanes:
        return products.load(at << int(dual), wide, lanes << dual)

    @compiler.bind()
    def store(target: Target, products: Memory, at: Lanes, value: Lanes) -> None:
        products.store(at << int(dual), value)

    @compiler.function
    def place(scan: Scan, first: int, position: int) -> int:
        return first + (scan.grouping.order[position] if scan.permuted else position) * scan.width

    def scan_tile(step: int, scan: Scan, tile: int, cell: int) -> None:
        (offsets, _, segments), width, panel = scan.grouping, scan.width, quotient(cell, scan.width)
        first, first_partial = cell + panel * (scan.count - 1) * width, cell + panel * (scan.slots - 1) * width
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
