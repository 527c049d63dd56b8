"""Copies selected rows, in the widest pieces that their alignment allows."""

import functools

from segred._codegen.toolkits import Variant, fold_toolkit, gathering, variant_for
from segred._dtypes import INT64
from segred._engine.records import Pointer, Terms
from segred.cuda._arrays import DeviceArray
from segred.cuda._fold_wide import widest_lanes
from segred.cuda._intrinsics import GPU, quotient, registers
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._survey import FAULT

_THREADS = 256
_BATCH = 4


def gather(queue: Queue, terms: Terms, out: DeviceArray, rule: str | None, report: DeviceArray) -> None:
    fold = gathering(terms, out.dtype, rule)
    lanes = widest_lanes(fold, terms)
    pieces = out.size // lanes
    blocks = -(-pieces // (_THREADS * _BATCH))
    queue.launch(gather_kernel(variant_for(fold, terms, lanes)), blocks, terms, out, pieces, report)


@functools.cache
def gather_kernel(variant: Variant) -> Kernel:
    ops, lanes = fold_toolkit(GPU, variant), variant.lanes
    reports = variant.fold.combine == "add"
    declare_batch = registers(ops.results, _BATCH)

    @kernel(_THREADS, variant, report=INT64)
    def gather_rows(terms: Terms, out: Pointer, pieces: int, report: Pointer) -> None:
        first, batch, faulty = cuda.blockIdx.x * (_THREADS * _BATCH) + cuda.threadIdx.x, declare_batch(), False
        for k in range(_BATCH):
            at = min(first + k * _THREADS, pieces - 1) * lanes
            out_row = quotient(at, terms.width) if terms.width > 1 else at
            panel = quotient(out_row, terms.count) if terms.panels > 1 else 0
            item = out_row - panel * terms.count
            row = ops.find_row(terms, item)
            faulty |= row < 0
            batch[k] = ops.selected(terms, panel, item, row, at - out_row * terms.width)
        for k in range(_BATCH):
            if first + k * _THREADS < pieces:
                ops.store(out, (first + k * _THREADS) * lanes, batch[k])
        if faulty and reports:
            report[FAULT] = 1

    return gather_rows
