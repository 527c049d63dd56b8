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
from segred.cuda._merge_partials import IN_FLIGHT, Outputs, first_run, outputs_for, partial_merger
from segred.cuda._numba import cuda

_THREADS = 256
_STAGED_BYTES = 24 << 10
_MOST_WINDOWS = 15


def suits(fold: Fold, terms: Terms) -> bool:
    return terms.outer == 1 and terms.width < IN_FLIGHT and _windows(fold, int(terms.width)) > 0


def _windows(fold: Fold, width: int) -> int:
    """Return how many windows of `RUN` keys make a tile. Its last run may reach one window further."""
    return min(_STAGED_BYTES // (RUN * width * fold.accumulator.itemsize) - 1, _MOST_WINDOWS)


def fold_narrow(device: Launcher, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array) -> None:
    variant, width = variant_for(fold, terms, 1), int(terms.width)
    compiled = narrow_kernel(variant, width, grouping.offsets.dtype, grouping.order is not None)
    tiles = ceil_div(terms.count + grouping.segments, RUN * _windows(fold, width))
    to = outputs_for(device, variant, terms, grouping, epilogue, out)
    device.launch(compiled, tiles, terms, grouping, to)


def _padded(element: int) -> int:
    """Spread the starts of runs whose length is a power of two over all banks."""
    return element + (element >> 5) + (element >> 10)


@functools.cache
def narrow_kernel(variant: Variant, width: int, position: DType, permuted: bool) -> Kernel:
    ops, tree, accumulator = fold_arithmetic(GPU, variant), partial_merger(variant), variant.fold.accumulator
    windows = _windows(variant.fold, width)
    marks, staged_bytes = windows + 1, _padded((windows + 1) * RUN * width) * accumulator.itemsize
    declare_batch, padded = registers(VecType(accumulator, 1), IN_FLIGHT), GPU.function(_padded)

    @kernel(_THREADS, (variant, width, permuted), offsets=position, order=position, arrivals=INT32)
    def fold_narrow_rows(terms: Terms, grouping: Grouping, to: Outputs) -> None:
        staged, batch = pointer(cuda.shared.array(staged_bytes, uint8, alignment=16)), declare_batch()
        mark_segments, mark_starts = pointer(cuda.shared.array(marks, int64)), pointer(cuda.shared.array(marks, int64))
        offsets, thread = grouping.offsets, cuda.threadIdx.x
        if thread < marks:
            key = (cuda.blockIdx.x * windows + thread) * RUN
            mark_segments[thread], mark_starts[thread] = first_run(offsets, grouping.segments, key)
        cuda.syncthreads()

        first, stop = mark_starts[0], mark_starts[windows]
        elements, element = int32((stop - first) * width), int64(thread)
        while element < elements:
            for k in range(IN_FLIGHT):
                nth = uint32(min(element + k * _THREADS, elements - 1))
                row = int64(nth // uint32(width))
                item, column = grouping.order[first + row] if permuted else first + row, nth - row * width
                batch[k] = ops.term(terms, 0, item, column, ops.weight_group(terms, column))
            for k in range(IN_FLIGHT):
                if element + k * _THREADS < elements:
                    ops.store(staged, padded(element + k * _THREADS), batch[k])
            element += IN_FLIGHT * _THREADS
        cuda.syncthreads()

        # A run is a segment's first, or else the first in its window: the run before it took RUN keys.
        low = mark_segments[0] + (first > offsets[mark_segments[0]])
        high = mark_segments[windows] + (stop > offsets[mark_segments[windows]])
        job = int64(thread)
        while job < (windows + high - low) * width:
            run = int64(uint32(job) // uint32(width))
            column, job = job - run * width, job + _THREADS
            segment = mark_segments[run] if run < windows else low + run - windows
            origin = int64(offsets[segment])
            start = mark_starts[run] if run < windows else origin
            if run < windows and (start == origin or start == mark_starts[run + 1]):
                continue
            end, total = int64(offsets[segment + 1]), ops.identity()
            for row in range(int32(start - first), int32(min(start + RUN, end) - first)):
                total = ops.combine(total, ops.load_term(staged, padded(uint32(row * width + column))))
            tree.deliver(to, segment * width + column, column, segment, origin, end, start, total)
            if end - origin > RUN:
                tree.merge_partials(to, segment * width + column, column, segment, origin, end, start)

    return fold_narrow_rows
