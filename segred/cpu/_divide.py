"""Divides totals by divisors that are folds themselves."""

import functools

from segred._codegen.binding import Function
from segred._codegen.toolkits import Division, Quotients, divide_step, plan_division
from segred._engine import Array
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import kernel

_WORK_PER_ELEMENT = 16


def divide(out: Array, totals: Array, estimates: Array | None, divisors: Array, scaling: int) -> None:
    division, arrays = plan_division(out, totals, estimates, divisors, scaling)
    _threads.spread(_divide_kernel(division), out.size * _WORK_PER_ELEMENT, arrays, out.size // arrays.group_width)


@functools.cache
def _divide_kernel(division: Division) -> Function:
    step = divide_step(CPU, division)

    @kernel(division)
    def divide(task: int, tasks: int, arrays: Quotients, groups: int) -> int:
        modes = keep_subnormals()
        for group in range(share(groups, task, tasks), share(groups, task + 1, tasks)):
            divisor = group % arrays.divisor_count
            for at in range(group * arrays.group_width, (group + 1) * arrays.group_width):
                step(arrays, at, divisor)
        restore_modes(modes)
        return 0

    return divide
