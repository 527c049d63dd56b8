"""Shares out the tiles and the segments of an exact fold's doubtful results."""

import functools

from segred._codegen.binding import Function
from segred._codegen.mending import Mending, mender, plan_mending
from segred._codegen.toolkits import Variant, variant_for
from segred._dtypes import DType
from segred._engine.backend import Backend
from segred._engine.records import Array, Ending, Fold, Grouping, Terms
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import kernel

_WORK_PER_ELEMENT = 32


def mend(backend: Backend, fold: Fold, terms: Terms, grouping: Grouping, ending: Ending, out: Array) -> None:
    work, steps = plan_mending(backend, fold, terms, grouping, ending, out)
    compiled = _mending_kernel(variant_for(fold, terms, 1), grouping.offsets.dtype)
    for step in steps:
        _threads.spread(compiled, terms.panels * terms.count * terms.width * _WORK_PER_ELEMENT, work, *step)


@functools.cache
def _mending_kernel(variant: Variant, position: DType) -> Function:
    mend_some = mender(CPU, variant, position)

    @kernel(variant, offsets=position)
    def mend_results(task: int, tasks: int, work: Mending, step: int, count: int) -> int:
        modes = keep_subnormals()
        for panel in range(work.terms.panels):
            for number in range(share(count, task, tasks), share(count, task + 1, tasks)):
                mend_some(work, step, number, panel, 0, work.terms.width)
        restore_modes(modes)
        return 0

    return mend_results
