"""Folds grouped rows of a few columns, which one thread per column could not read in whole sectors.

A block takes a tile of run keys. It copies the tile's terms to shared memory with coalesced loads, and then each
thread folds one column of one run.
"""

import functools

from numba import int32, int64, uint8, uint32

from segred._codegen.binding import VecType
from segred._codegen.fold import Variant, fold_arithmetic, variant_for
from segred._core.arrays import Array
from segred._core.dtypes import INT32, DType
from segred._core.records import RUN, Epilogue, Fold, Grouping, Terms
from segred._core.tracing import ceil_div
from segred.cuda._intrinsics import GPU, pointer, registers
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._merge_partials import IN_FLIGHT, Outputs, outputs_for, partial_merger
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning
from segred.cuda._windows import padded, staged_elements, tiling, windows_in


def suits(fold: Fold, terms: Terms) -> bool:
    return terms.outer == 1 and terms.width < IN_FLIGHT and _windows(fold, int(terms.width)) > 0


def _windows(fold: Fold, width: int) -> int:
    return windows_in(tuning.narrow_staged_bytes, width * fold.accumulator.itemsize)


def fold_narrow(device: Launcher, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array) -> None:
    variant, width = variant_for(fold, terms, 1), int(terms.width)
    compiled = narrow_kernel(variant, width, grouping.offsets.dtype, grouping.order is not None)
    tiles = ceil_div(terms.count + grouping.segments, RUN * _windows(fold, width))
    to = outputs_for(device, variant, terms.count, width, grouping, epilogue, out)
    device.launch(compiled, tiles, terms, grouping, to)


@functools.cache
def narrow_kernel(variant: Variant, width: int, position: DType, permuted: bool) -> Kernel:
    ops, tree, accumulator = fold_arithmetic(GPU, variant), partial_merger(variant), variant.fold.accumulator
    threads, windows = tuning.narrow_threads, _windows(variant.fold, width)
    tiles, staged_bytes = tiling(windows), staged_elements(windows, width) * accumulator.itemsize
    declare_batch = registers(VecType(accumulator, 1), IN_FLIGHT)

    @kernel(threads, (variant, width, permuted), offsets=position, order=position, arrivals=INT32)
    def fold_narrow_rows(terms: Terms, grouping: Grouping, to: Outputs) -> None:
        staged, batch = pointer(cuda.shared.array(staged_bytes, uint8, alignment=16)), declare_batch()
        tile, thread = tiles.find_tile(grouping, cuda.blockIdx.x), cuda.threadIdx.x
        first, elements, element = tile.first, int32((tile.stop - tile.first) * width), int64(thread)
        element -= 0 if permuted else first * width & 7  # so that a warp reads whole sectors
        while max(element, 0) < elements:
            for k in range(IN_FLIGHT):
                nth = uint32(min(element + k * threads if k else max(element, 0), elements - 1))
                row = int64(nth // uint32(width))
                item, column = grouping.order[first + row] if permuted else first + row, nth - row * width
                batch[k] = ops.term(terms, 0, item, column, ops.weight_group(terms, column))
            for k in range(IN_FLIGHT):
                if element + k * threads < elements and (k or element >= 0):
                    ops.store(staged, padded(element + k * threads), batch[k])
            element += IN_FLIGHT * threads
        cuda.syncthreads()

        job = int64(thread)
        while job < tile.runs * width:
            run = int64(uint32(job) // uint32(width))
            column, job = job - run * width, job + threads
            segment, origin, start = tiles.find_run(grouping, tile, run)
            if start < 0:
                continue
            end, total = int64(grouping.offsets[segment + 1]), ops.identity()
            for row in range(int32(start - first), int32(min(start + RUN, end) - first)):
                total = ops.combine(total, ops.load_term(staged, padded(uint32(row * width + column))))
            tree.deliver(to, segment * width + column, column, segment, origin, end, start, total)
            if end - origin > RUN:
                tree.merge_partials(to, segment * width + column, column, segment, origin, end, start)

    return fold_narrow_rows
