"""Kernels that combine terms into their totals with atomics, in whatever order they arrive.

They serve `deterministic=False`, and the folds whose order changes no bit: integer sums, minima and maxima.
"""

import functools
import math
from typing import Any

from segred._codegen import rules
from segred._codegen.fold import Variant, fold_arithmetic, variant_for
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.dtypes import FLOAT32, INT64, UINT8, DType, component, is_integral
from segred._core.records import UNSCALED, Epilogue, Fold, Ids, Pointer, Terms
from segred._core.tracing import ceil_div
from segred.cuda._atomic_totals import Totals, atomic_arithmetic, total_type_of
from segred.cuda._atomics import add_to
from segred.cuda._check import breaks_rule, claim_if_narrow
from segred.cuda._fold_scatter import scatter_terms
from segred.cuda._fold_wide import widest_vector
from segred.cuda._intrinsics import GPU, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning


def suits(device: Launcher, fold: Fold, terms: Terms, ids: Ids) -> bool:
    cells = terms.outer * terms.width
    if fold.missing:
        return False
    if device.is_ordered:
        is_orderless = fold.combine in ("min", "max") or (fold.combine == "add" and is_integral(fold.accumulator))
        # Beside wider rows a sort costs little.
        is_narrow = is_orderless and cells * fold.accumulator.itemsize <= tuning.orderless_row_bytes
        if ids.ascending or not is_narrow:
            return False
    # Totals that are not the result are written and read once more.
    apart_bytes = 0 if total_type_of(fold) == fold.out else 2 * ids.bound * cells * total_type_of(fold).itemsize
    return fold.has_exact_identity and not (apart_bytes and apart_bytes > ids.count * tuning.sort_bytes_per_id)


def fold_atomically(device: Launcher, fold: Fold, terms: Terms, ids: Ids, epilogue: Epilogue) -> Array:
    shape, in_place = (terms.outer, ids.bound, terms.width), total_type_of(fold) == fold.out
    totals = (device.zeros if fold.combine == "add" else device.empty)(shape, total_type_of(fold))
    if fold.combine != "add":
        device.cover(reset_kernel(fold), totals.size, totals, totals.size)
    counted, is_extreme = epilogue.scaling != UNSCALED, fold.combine in ("min", "max")
    counts = device.zeros((ids.bound,), INT64) if counted else None
    has_identity = device.zeros((ids.bound,), UINT8) if is_extreme else None

    # Since Hopper, one atomic adds four floats. Others coalesce best with one column for each thread.
    vectorised = (
        fold.combine == "add" and component(fold.accumulator) == FLOAT32 and device.hardware.capability >= (9, 0)
    )
    ascending = bool(ids.ascending)
    vector_width = min(widest_vector(fold, terms), 16 // fold.accumulator.itemsize, 4) if vectorised or ascending else 1
    vectorised &= vector_width * fold.accumulator.itemsize > 4
    to = Totals(
        totals,
        counts,
        counted,
        has_identity,
        terms.outer * terms.width // vector_width,
        claim_if_narrow(device, terms, ids),
    )
    variant = variant_for(fold, terms, vector_width)
    if ascending:
        strip = tuning.atomic_wide_strip if to.vectors >= 8 else tuning.atomic_narrow_strip
        compiled = strips_kernel(variant, ids.values.dtype, vectorised)
        device.cover(compiled, ceil_div(ids.count, strip) * to.vectors, terms, ids, to, strip)
    else:
        scatter_terms(device, variant, vectorised, terms, ids, to)

    out = totals if in_place else device.empty(shape, fold.out)
    if counted or is_extreme or not in_place:
        to = to._replace(flag=None)
        device.cover(finish_kernel(fold), out.size, out, to, epilogue, out.size, ids.bound, terms.width)
    return out


@functools.cache
def strips_kernel(variant: Variant, id_type: DType, vectorised: bool) -> Kernel:
    each = tuning.atomic_batch
    ops, atomic = fold_arithmetic(GPU, variant), atomic_arithmetic(variant, id_type, vectorised, each)

    @kernel(tuning.atomic_threads, (variant, vectorised), values=id_type, counts=INT64)
    def fold_strips(terms: Terms, ids: Ids, to: Totals, strip: int) -> None:
        """Fold a strip of sorted rows. Only its first and last segments can be another thread's too."""
        part, outer_index, column, group = atomic.locate(terms, to)
        first, stop = part * strip, min((part + 1) * strip, ids.count)
        if first >= stop:
            return
        keys, batch = atomic.declare_keys(), atomic.declare_terms()
        base, counting = outer_index * ids.bound * terms.width + column, to.counted != 0 and outer_index + column == 0
        first_key = key = ids.values[first]
        faulty = breaks_rule(ids, key, ids.values[max(first - 1, 0)])
        total = first_total = ops.identity()
        at, start, first_count = first, first, 0
        while at < stop:
            for k in range(each):
                item = min(at + k, stop - 1)
                keys[k], batch[k] = ids.values[item], ops.term(terms, outer_index, item, column, group)
            for k in range(each):
                if keys[k] != key:
                    faulty |= breaks_rule(ids, keys[k], key)
                    if start == first:
                        first_total, first_count = total, at + k - start
                    elif 0 <= key < ids.bound:
                        atomic.note_identity(to, key, total)
                        atomic.overwrite(to.totals, base + key * terms.width, total)
                        if counting:
                            to.counts[key] = at + k - start
                    key, start, total = keys[k], at + k, ops.identity()
                if at + k < stop:
                    total = ops.combine(total, batch[k])
            at += each
        count = stop - start
        while count:
            if 0 <= key < ids.bound:
                atomic.note_identity(to, key, total)
                atomic.combine_into(to.totals, base + key * terms.width, total, not atomic.any_tiny(total, True))
                if counting:
                    add_to(to.counts, key, count)
            key, total, count, first_count = first_key, first_total, first_count, 0
        if faulty:
            report_fault(to.flag)

    return fold_strips


@functools.cache
def reset_kernel(fold: Fold) -> Kernel:
    @GPU.bind()
    def reset(target: Target, totals: Memory, at: Vec) -> None:
        totals.store(at, target.constant(rules.identity(fold), total_type_of(fold), 1))

    @kernel(tuning.atomic_threads, fold)
    def reset_totals(totals: Pointer, size: int) -> None:
        if cuda.grid(1) < size:
            reset(totals, cuda.grid(1))

    return reset_totals


@functools.cache
def finish_kernel(fold: Fold) -> Kernel:
    @GPU.bind()
    def finish(target: Target, out: Memory, to: Any, at: Vec, segment: Vec, epilogue: Any) -> None:
        total = to.totals.load(at, total_type_of(fold), 1).astype(fold.accumulator)
        if fold.combine in ("min", "max"):
            has_identity = to.has_identity.load(segment, UINT8, 1).astype(INT64)
            count = where(total.differs(rules.identity(fold)), at.like(1), has_identity)
            total = total if is_integral(total.dtype) else where(total.differs(total), total.like(math.nan), total)
        else:
            count = target.load_unless(to.counted.equals(0), to.counts, segment, INT64, 1)
        out.store(at, rules.finish(fold, total, count, epilogue))

    @kernel(tuning.atomic_threads, fold)
    def finish_totals(out: Pointer, to: Totals, epilogue: Epilogue, size: int, segments: int, width: int) -> None:
        at = cuda.grid(1)
        if at < size:
            row = quotient(at, width)
            finish(out, to, at, row - quotient(row, segments) * segments, epilogue)

    return finish_totals
