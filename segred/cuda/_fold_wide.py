"""Folds grouped rows that are wide enough for adjacent threads to read adjacent columns.

A subwarp of 8 to 32 threads takes a tile of run keys. It streams through the tile's rows in batches, regardless of
where segments end, and fetches each batch's row numbers while the one before is in flight. The subwarps of a warp
take each step together, since otherwise they would take turns to wait for memory.
"""

import functools
from typing import Any, NamedTuple

from numba import from_dtype, int32, int64, uint32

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
from segred._codegen.vec import Target, Vec
from segred._core.arrays import Array
from segred._core.dtypes import INT32, INT64, DType
from segred._core.records import RUN, Epilogue, Fold, Grouping, Pointer, Terms
from segred._core.tracing import ceil_div, common_power_of_two, maximum, minimum
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, from_lane, quotient, registers, shuffler
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._merge_partials import IN_FLIGHT, Outputs, first_run, outputs_for, partial_merger
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

_VECTOR_BYTES = 16


def _full_vector(fold: Fold) -> int:
    size, largest = fold.data.itemsize, max(fold.data.itemsize, fold.accumulator.itemsize, fold.out.itemsize)
    # Half types are read eight at a time, although their totals then take two accesses.
    return _VECTOR_BYTES // (size if largest <= 2 * size == 4 else largest)


def widest_vector(fold: Fold, terms: Terms) -> int:
    """Return how many columns a thread can move with one aligned access."""
    most = terms.data.aligned_width(_full_vector(fold))
    if terms.head is not None:
        most = terms.head.aligned_width(most)
    if weighting_of(terms) == PER_ELEMENT:
        most = terms.weights.aligned_width(most)
    return common_power_of_two(most, stretch_of(terms), terms.row_stride, terms.outer_stride * (terms.outer > 1))


def _share_row(fold: Fold, terms: Terms) -> tuple[Variant, int]:
    """Return how a thread takes its columns, and the size of a subwarp."""
    cells, piece = terms.outer * terms.width, widest_vector(fold, terms)
    pieces = min(_full_vector(fold) // piece, tuning.wide_most_pieces) if weighting_of(terms) <= PER_ROW else 1
    if pieces > 1 and terms.width >= 2 * IN_FLIGHT * pieces * piece:
        # Several short loads share a row's bookkeeping. A row's last two subwarps overlap, so each should be short.
        size = next(size for size in (WARP, WARP // 2, IN_FLIGHT) if terms.width >= 2 * size * pieces * piece)
        return variant_for(fold, terms, pieces * piece)._replace(pieces=pieces, piece_stride=size * piece), size
    while piece > 1 and cells // piece < IN_FLIGHT:  # a subwarp fetches a batch's row numbers in one step
        piece //= 2
    size = 1 << int((minimum(maximum(cells // piece, IN_FLIGHT), WARP) - 1).bit_length())
    return variant_for(fold, terms, piece), size


def fold_wide(device: Launcher, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array) -> None:
    if terms.indices is not None and not terms.data_rows:  # the kernel reads row 0 in place of one that is missing
        zeros = device.zeros((terms.width,), fold.data)
        terms = terms._replace(data=zeros, outer_stride=0, row_stride=0)
    variant, size = _share_row(fold, terms)
    if variant.weighting == PER_ROW and terms.weight_outer_stride:  # a subwarp may straddle outer indices
        variant = variant._replace(weighting=PER_GROUP)
    columns = size * variant.vector_width
    row_cells = terms.width if variant.pieces == 1 else ceil_div(terms.width, columns) * columns
    keys, subwarps = terms.count + grouping.segments, ceil_div(terms.outer * row_cells, columns)
    # A tile of empty segments has no loads to wait for, so it may be longer.
    weighted_keys = keys + 2 * maximum(grouping.segments - terms.count, 0)
    filling = weighted_keys * subwarps * size // (device.hardware.multiprocessors * tuning.wide_threads_per_sm)
    tile = maximum(minimum(filling, tuning.wide_most_tile), tuning.wide_least_tile)

    compiled = wide_kernel(variant, grouping.offsets.dtype, grouping.order is not None)
    to = outputs_for(device, variant, terms.count, terms.outer * row_cells, grouping, epilogue, out)
    sharing = _Sharing(tile, subwarps, size.bit_length() - 1, row_cells)
    device.cover(compiled, ceil_div(keys, tile) * subwarps * size, terms, grouping, to, sharing)


class _Sharing(NamedTuple):
    tile: int  # run keys
    subwarps: int  # for each tile
    subwarp_bits: int
    row_cells: int  # the width, with the columns that two subwarps share counted twice


@GPU.function
def _first_filled(offsets: Pointer, segment: int, stop: int, position: int, size: int) -> int:
    """Return the first of some segments that ends past a position, or `stop`. A subwarp looks at `size` at once."""
    lane, leader, first = cuda.laneid & (size - 1), cuda.laneid & (WARP - size), segment
    mask = ((1 << size) - 1) << leader
    while True:
        is_filled = first + lane >= stop or offsets[first + lane + 1] > position
        filled = cuda.ballot_sync(mask, is_filled) & mask
        if filled:
            return first + cuda.ffs(uint32(filled)) - 1 - leader
        first += size


@functools.cache
def wide_kernel(variant: Variant, position: DType, permuted: bool) -> Kernel:
    ops, tree, vector_width = fold_arithmetic(GPU, variant), partial_merger(variant), variant.vector_width
    indirect, may_miss, pieces = permuted or variant.is_indirect, variant.indices is not None, variant.pieces
    row_weights, own_weights = variant.weighting == PER_ROW, variant.weighting not in (UNWEIGHTED, PER_ROW)
    has_head = variant.has_head
    item_type, row_type = from_dtype(position), from_dtype(INT64 if variant.indices == INT64 else position)
    declare_rows, declare_weights = registers(ops.stored, IN_FLIGHT), registers(ops.weight, IN_FLIGHT)
    shuffle_weight, declare_numbers = shuffler(ops.weight), registers(row_type, IN_FLIGHT)

    @GPU.function
    def fetch(terms: Terms, grouping: Grouping, at: int, wanted: bool) -> tuple[int, int, object]:
        """Return the term at a position, its row (-1 for an index out of range), and its weight."""
        item = row = 0
        if wanted:
            item = grouping.order[at] if permuted else at
            row = ops.find_row(terms, item)
        return item, row, ops.read_weight(terms, 0, item, 0) if row_weights and wanted else ops.no_weight()

    @GPU.bind()
    def fill_empty(target: Target, to: Any, first: Vec, width: Vec, count: Vec) -> None:
        results = ops.finished.rule(target, ops.identity.rule(target), count.like(0), to.epilogue)

        def write(_: Vec, at: Vec) -> list[Vec]:
            ops.write.rule(target, to.out, at, results)
            return [at + width]

        target.loop(count.like(0).astype(INT32), count.astype(INT32), 1, write, first)

    @kernel(tuning.wide_threads, (variant, permuted), offsets=position, order=position, arrivals=INT32)
    def fold_wide_rows(terms: Terms, grouping: Grouping, to: Outputs, sharing: _Sharing) -> None:
        offsets, segments, size = grouping.offsets, grouping.segments, 1 << sharing.subwarp_bits
        subwarp, lane = cuda.grid(1) >> sharing.subwarp_bits, cuda.threadIdx.x & (size - 1)
        leader, tile = cuda.threadIdx.x & (WARP - size), quotient(subwarp, sharing.subwarps)

        # Neighbouring lanes look for the two ends of the tile at once.
        found_segment, found = first_run(offsets, segments, (tile + (lane & 1)) * sharing.tile)
        first_segment, first = from_lane(found_segment, leader), from_lane(found, leader)
        stop_segment, stop = from_lane(found_segment, leader + 1), from_lane(found, leader + 1)
        going = first_segment != stop_segment or first != stop

        cell = ((subwarp - tile * sharing.subwarps) * size + lane) * vector_width
        active = going and cell < to.cells
        outer_index = quotient(cell, sharing.row_cells) if active and terms.outer > 1 else 0
        column = cell - outer_index * sharing.row_cells if active else 0
        if pieces > 1 and active:
            column = min(column - lane * vector_width, terms.width - size * vector_width)
            column += lane * (vector_width // pieces)
        group, out_at = ops.weight_group(terms, column), outer_index * segments * terms.width + column
        rows, weights, base = declare_rows(), declare_weights(), ops.element(terms, outer_index, 0, column)

        numbers = declare_numbers()
        segment, start, batch = first_segment, first, first
        origin, end, total = int64(offsets[segment]), int64(offsets[min(segment + 1, segments)]), ops.identity()
        item, row, weight = fetch(terms, grouping, batch + lane, lane < min(IN_FLIGHT, stop - batch))
        while cuda.any_sync(WHOLE_WARP, going):
            # No load has a test of its own, or ptxas would wait for some before it issues the rest.
            if cuda.any_sync(WHOLE_WARP, batch < stop):
                for k in range(IN_FLIGHT):
                    if indirect:
                        numbers[k] = from_lane(row_type(max(row, 0)), leader + k)
                    else:
                        numbers[k] = max(min(batch + k, stop - 1), 0)
                for k in range(IN_FLIGHT):
                    at = (
                        ops.element(terms, outer_index, numbers[k], column)
                        if has_head
                        else base + numbers[k] * terms.row_stride
                    )
                    rows[k] = ops.read_vector(terms, at)
                for k in range(IN_FLIGHT):
                    if own_weights:
                        weights[k] = ops.read_weight(terms, outer_index, from_lane(item_type(item), leader + k), group)
                    else:
                        weights[k] = shuffle_weight(WHOLE_WARP, weight, leader + k) if row_weights else weight
            else:
                for k in range(IN_FLIGHT):
                    rows[k], weights[k] = ops.no_row(), weight
            missing = cuda.ballot_sync(WHOLE_WARP, row < 0) >> leader if may_miss else 0
            ahead = batch + IN_FLIGHT
            item, row, weight = fetch(terms, grouping, ahead + lane, lane < min(IN_FLIGHT, stop - ahead))
            if missing:
                for k in range(IN_FLIGHT):
                    if missing >> k & 1:
                        rows[k] = ops.no_row()

            # Fold the batch into each run that it overlaps.
            while going:
                run_end = min(start + RUN, end)
                low, high = int32(start - batch), int32(run_end - batch)
                for k in range(IN_FLIGHT):
                    if (low <= k) & (k < high):
                        total = ops.combine(total, ops.weigh(rows[k], weights[k]))
                if high > IN_FLIGHT:
                    break
                if active:
                    tree.deliver(to, out_at + segment * terms.width, cell, segment, origin, end, start, total)
                following = segment + (run_end == end)
                next_end = int64(offsets[min(following + 1, segments)])
                if next_end == run_end and following < stop_segment:
                    filled = _first_filled(offsets, following, stop_segment, run_end, size)
                    if active:
                        fill_empty(to, out_at + following * terms.width, terms.width, filled - following)
                    following, next_end = filled, int64(offsets[min(filled + 1, segments)])
                going = run_end != stop or following != stop_segment
                if going:
                    origin = origin if following == segment else end
                    segment, end, total, start = following, next_end, ops.identity(), run_end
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
