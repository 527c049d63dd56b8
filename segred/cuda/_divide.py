"""Divides totals by divisors that are folds themselves."""

import functools

from segred._codegen.toolkits import Division, Quotients, divide_step, plan_division
from segred._engine import Array
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 256


def divide(queue: Queue, out: Array, totals: Array, estimates: Array | None, divisors: Array, scaling: int) -> None:
    division, arrays = plan_division(out, totals, estimates, divisors, scaling)
    queue.cover(divide_kernel(division), out.size, arrays, out.size)


@functools.cache
def divide_kernel(division: Division) -> Kernel:
    step = divide_step(GPU, division)

    @kernel(_THREADS, division)
    def divide_totals(arrays: Quotients, size: int) -> None:
        at = cuda.grid(1)
        if at < size:
            group = quotient(at, arrays.group_width)
            step(arrays, at, group - quotient(group, arrays.divisor_count) * arrays.divisor_count)

    return divide_totals
