"""Chooses how to fold on a GPU, and works out again the results that an exact fold left in doubt."""

import functools

from segred._codegen.exact_fallback import Fallback, exact_fallback_step, plan_exact_fallback
from segred._codegen.fold import Variant, variant_for
from segred._core.arrays import Array
from segred._core.dtypes import UINT8, DType
from segred._core.layout import with_readable_rows
from segred._core.records import Epilogue, Fold, Grouping, Ids, Terms, with_data
from segred._core.tracing import minimum
from segred.cuda import _fold_atomic, _fold_narrow, _fold_wide, _group
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda

_THREADS, _MOST_BLOCKS = 128, 4096  # few, since they seldom have anything to do


def prefers_ids(device: Launcher, count: int, row_bytes: int) -> bool:
    return False


def reduce(device: Launcher, fold: Fold, terms: Terms, by: Ids | Grouping, epilogue: Epilogue) -> Array:
    """Return the (outer, segments, width) results."""
    terms = with_data(terms, with_readable_rows(device, terms.data))
    if isinstance(by, Ids):
        if _fold_atomic.suits(device, fold, terms, by):
            return _fold_atomic.fold_atomically(device, fold, terms, by, epilogue)
        if not by.ascending and _is_scalars(terms):
            # Sorting the values themselves spares a sector's worth of traffic for each.
            by = _group.by_id(device, by, terms.data)
            terms, by = terms._replace(data=by.order), by._replace(order=None)
        else:
            by = _group.by_id(device, by)
    out = device.empty((terms.outer, by.segments, terms.width), fold.out)
    launch = _fold_narrow.fold_narrow if _fold_narrow.suits(fold, terms) else _fold_wide.fold_wide
    epilogue = epilogue._replace(needs_fallback=device.zeros((1,), UINT8)) if fold.exact else epilogue
    launch(device, fold, terms, by, epilogue, out)
    if fold.exact:  # these launches return at once unless a result needs them, so the host never waits
        work, steps = plan_exact_fallback(device, fold, terms, by, epilogue, out)
        compiled = exact_fallback_kernel(variant_for(fold, terms, 1), by.offsets.dtype)
        for step, count in steps:
            jobs = count * terms.outer * terms.width
            device.cover(compiled, minimum(jobs, _THREADS * _MOST_BLOCKS), work, step, jobs)
    return out


def _is_scalars(terms: Terms) -> bool:
    plain = not terms.is_indirect and terms.weights is None and terms.head is None
    return plain and (terms.width, terms.outer, terms.row_stride) == (1, 1, 1) and terms.data.dtype.itemsize <= 8


@functools.cache
def exact_fallback_kernel(variant: Variant, position: DType) -> Kernel:
    recompute = exact_fallback_step(GPU, variant, position)

    @kernel(_THREADS, variant, offsets=position)
    def exact_fallback(work: Fallback, step: int, jobs: int) -> None:
        if not work.epilogue.needs_fallback[0]:
            return
        for job in range(cuda.grid(1), jobs, cuda.gridsize(1)):
            row = quotient(job, work.terms.width)
            number, column = quotient(row, work.terms.outer), job - row * work.terms.width
            recompute(work, step, number, row - number * work.terms.outer, column, column + 1)

    return exact_fallback
