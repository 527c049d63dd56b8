"""Folds grouped rows that are wide enough for adjacent threads to read adjacent columns.

A subwarp of 8 to 32 threads takes a tile of run keys. It streams through the tile's rows in batches, regardless of
where segments end, and fetches each batch's row numbers while the one before is in flight.
"""

import functools

from numba import from_dtype, int32, int64

from segred._codegen.fold import (
    PER_ELEMENT,
    PER_GROUP,
    PER_ROW,
    UNWEIGHTED,
    Variant,
    fold_arithmetic,
    stretch_of,
    variant_for,
    weighting_of,
)
from segred._core.arrays import Array
from segred._core.dtypes import INT32, INT64, DType
from segred._core.records import RUN, Epilogue, Fold, Grouping, Terms
from segred._core.tracing import ceil_div, common_power_of_two, maximum, minimum
from segred.cuda._intrinsics import GPU, WARP, quotient, registers, shuffler
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._merge_partials import IN_FLIGHT, Outputs, first_run, outputs_for, partial_merger
from segred.cuda._numba import cuda

_THREADS = 128
_TILE = 128  # at most RUN, so that only a tile's first and last runs can belong to long segments
_VECTOR_BYTES = 16


def widest_vector(fold: Fold, terms: Terms) -> int:
    """Return how many columns a thread can move with one aligned access."""
    size, largest = fold.data.itemsize, max(fold.data.itemsize, fold.accumulator.itemsize, fold.out.itemsize)
    # Half types are read eight at a time, although their totals then take two accesses.
    most = terms.data.aligned_width(_VECTOR_BYTES // (size if largest <= 2 * size == 4 else largest))
    if weighting_of(terms) == PER_ELEMENT:
        most = terms.weights.aligned_width(most)
    return common_power_of_two(most, stretch_of(terms), terms.row_stride, terms.outer_stride * (terms.outer > 1))


def fold_wide(device: Launcher, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array) -> None:
    cells, vector_width = terms.outer * terms.width, widest_vector(fold, terms)
    while vector_width > 1 and cells // vector_width < IN_FLIGHT:  # a subwarp fetches a batch's row numbers in one step
        vector_width //= 2
    subwarp_bits = int((minimum(maximum(cells // vector_width, IN_FLIGHT), WARP) - 1).bit_length())
    subwarps_per_tile = ceil_div(cells, vector_width << subwarp_bits)
    tiles = ceil_div(terms.count + grouping.segments, _TILE)

    variant = variant_for(fold, terms, vector_width)
    if variant.weighting == PER_ROW and terms.weight_outer_stride:  # a subwarp may straddle outer indices
        variant = variant._replace(weighting=PER_GROUP)
    compiled = wide_kernel(variant, grouping.offsets.dtype, grouping.order is not None)
    to = outputs_for(device, variant, terms, grouping, epilogue, out)
    device.cover(
        compiled, tiles * subwarps_per_tile << subwarp_bits, terms, grouping, to, subwarp_bits, subwarps_per_tile
    )


@functools.cache
def wide_kernel(variant: Variant, position: DType, permuted: bool) -> Kernel:
    ops, tree, vector_width = fold_arithmetic(GPU, variant), partial_merger(variant), variant.vector_width
    indirect = permuted or variant.is_indirect
    row_weights, own_weights = variant.weighting == PER_ROW, variant.weighting not in (UNWEIGHTED, PER_ROW)
    item_type, row_type = from_dtype(position), from_dtype(INT64 if variant.indices == INT64 else position)
    declare_rows, declare_weights = registers(ops.stored, IN_FLIGHT), registers(ops.weight, IN_FLIGHT)
    shuffle_weight = shuffler(ops.weight)

    @GPU.function
    def fetch(terms: Terms, grouping: Grouping, at: int, wanted: bool) -> tuple[int, int, object]:
        """Return the term at a position, its row (-1 if it is not wanted), and its weight."""
        item, row = 0, -1
        if wanted:
            item = grouping.order[at] if permuted else at
            row = ops.find_row(terms, item)
        return item, row, ops.read_weight(terms, 0, item, 0) if row_weights and wanted else ops.no_weight()

    @kernel(_THREADS, (variant, permuted), offsets=position, order=position, arrivals=INT32)
    def fold_wide_rows(
        terms: Terms, grouping: Grouping, to: Outputs, subwarp_bits: int, subwarps_per_tile: int
    ) -> None:
        offsets, segments, size = grouping.offsets, grouping.segments, 1 << subwarp_bits
        subwarp, lane = cuda.grid(1) >> subwarp_bits, cuda.threadIdx.x & (size - 1)
        leader = cuda.threadIdx.x & (WARP - size)
        mask, tile = ((1 << size) - 1) << leader, quotient(subwarp, subwarps_per_tile)

        # Neighbouring lanes look for the two ends of the tile at once.
        found_segment, found = first_run(offsets, segments, (tile + (lane & 1)) * _TILE)
        first_segment, first = cuda.shfl_sync(mask, found_segment, leader), cuda.shfl_sync(mask, found, leader)
        stop_segment, stop = cuda.shfl_sync(mask, found_segment, leader + 1), cuda.shfl_sync(mask, found, leader + 1)
        if first_segment == stop_segment and first == stop:
            return

        cell = ((subwarp - tile * subwarps_per_tile) * size + lane) * vector_width
        active = cell < to.cells
        outer_index = quotient(cell, terms.width) if active else 0
        column = cell - outer_index * terms.width if active else 0
        group, out_at = ops.weight_group(terms, column), outer_index * segments * terms.width + column
        rows, weights = declare_rows(), declare_weights()

        segment, start, batch = first_segment, first, first
        origin, end = int64(offsets[segment]), int64(offsets[segment + 1])
        total, going = ops.identity(), True
        item, row, weight = fetch(terms, grouping, batch + lane, lane < min(IN_FLIGHT, stop - batch))
        while going:
            for k in range(IN_FLIGHT):
                if indirect:
                    kth_row = cuda.shfl_sync(mask, row_type(row), leader + k)
                else:
                    kth_row = batch + k if batch + k < stop else -1
                rows[k] = ops.read_row_or_zero(terms, outer_index, kth_row if active else -1, column)
            for k in range(IN_FLIGHT):
                if own_weights:
                    kth_item = cuda.shfl_sync(mask, item_type(item), leader + k)
                    weights[k] = ops.read_weight(terms, outer_index, kth_item, group) if batch + k < stop else weight
                else:
                    weights[k] = shuffle_weight(mask, weight, leader + k) if row_weights else weight
            ahead = batch + IN_FLIGHT
            item, row, weight = fetch(terms, grouping, ahead + lane, lane < min(IN_FLIGHT, stop - ahead))

            # Fold the batch into each run that it overlaps.
            while True:
                run_end = min(start + RUN, end)
                low, high = int32(start - batch), int32(run_end - batch)
                for k in range(IN_FLIGHT):
                    if (low <= k) & (k < high):
                        total = ops.combine(total, ops.weigh(rows[k], weights[k]))
                if high > IN_FLIGHT:
                    break
                if active:
                    tree.deliver(to, out_at + segment * terms.width, cell, segment, origin, end, start, total)
                if run_end == stop and segment + (run_end == end) == stop_segment:
                    going = False
                    break
                if run_end == end:
                    segment, origin, end = segment + 1, end, int64(offsets[segment + 2])
                total, start = ops.identity(), run_end
            batch = ahead

        # Merging is left until now, when the batch needs no registers: for the last run, and then the first.
        while active:
            if end - origin > RUN:
                tree.merge_partials(to, out_at + segment * terms.width, cell, segment, origin, end, start)
            if segment == first_segment:
                break
            segment, start = first_segment, first
            origin, end = int64(offsets[segment]), int64(offsets[segment + 1])

    return fold_wide_rows
