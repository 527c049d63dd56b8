"""Mends an exact fold's doubtful results, with a thread for each column of a tile or a segment."""

import functools

from segred._codegen.mending import Mending, mender, plan_mending
from segred._codegen.toolkits import Variant, variant_for
from segred._dtypes import DType
from segred._engine.backend import Backend
from segred._engine.records import Array, Ending, Fold, Grouping, Terms
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS, _MOST_BLOCKS = 128, 4096  # few, since they seldom have anything to do


def mend(
    backend: Backend, queue: Queue, fold: Fold, terms: Terms, grouping: Grouping, ending: Ending, out: Array
) -> None:
    work, steps = plan_mending(backend, fold, terms, grouping, ending, out)
    compiled = mending_kernel(variant_for(fold, terms, 1), grouping.offsets.dtype)
    for step, count in steps:
        jobs = count * terms.panels * terms.width
        queue.cover(compiled, min(jobs, _THREADS * _MOST_BLOCKS), work, step, jobs)
    queue.free(work.tiles)


@functools.cache
def mending_kernel(variant: Variant, position: DType) -> Kernel:
    mend_some = mender(GPU, variant, position)

    @kernel(_THREADS, variant, offsets=position)
    def mend_results(work: Mending, step: int, jobs: int) -> None:
        if not work.ending.doubts[0]:
            return
        for job in range(cuda.grid(1), jobs, cuda.gridsize(1)):
            row = quotient(job, work.terms.width)
            number, column = quotient(row, work.terms.panels), job - row * work.terms.width
            mend_some(work, step, number, row - number * work.terms.panels, column, column + 1)

    return mend_results
