"""The nondeterministic kernels, which combine terms into their totals with atomics, in whatever order they arrive."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype

from segred._codegen import rules
from segred._codegen.binding import VecType, namespace
from segred._codegen.fold import Variant, fold_arithmetic, variant_for
from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array
from segred._core.dtypes import FLOAT32, INT64, DType, component
from segred._core.records import UNSCALED, Epilogue, Fold, Ids, Pointer, Terms, kernel_rule
from segred._core.tracing import ceil_div
from segred.cuda._check import breaks_rule, claim_if_narrow
from segred.cuda._fold_wide import widest_vector
from segred.cuda._intrinsics import GPU, add_to, atomic_combine, quotient, registers, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda

_THREADS = 256
_BATCH = 4
_NARROW_STRIP, _WIDE_STRIP = 8, 32  # a short strip keeps the reads of narrow rows close together


class _Totals(NamedTuple):
    totals: Pointer  # (outer, segments, width)
    counts: Pointer
    counted: int  # whether the epilogue needs the counts
    vectors: int  # threads for each row
    flag: Pointer  # of the check


def _total_type(fold: Fold) -> DType:
    accumulator = fold.accumulator
    return accumulator if accumulator.itemsize >= 4 else np.dtype(f"{accumulator.kind}4")


def fold_atomically(device: Launcher, fold: Fold, terms: Terms, ids: Ids, epilogue: Epilogue) -> Array:
    shape, in_place = (terms.outer, ids.bound, terms.width), _total_type(fold) == fold.out
    totals = (device.zeros if fold.combine == "add" else device.empty)(shape, _total_type(fold))
    if fold.combine != "add":
        device.cover(reset_kernel(fold), totals.size, totals, totals.size)
    counted = epilogue.scaling != UNSCALED or fold.combine in ("min", "max")
    counts = device.zeros((ids.bound,), INT64) if counted else None

    # Since Hopper, one atomic adds four floats. Others coalesce best with one column for each thread.
    vectorised = (
        fold.combine == "add" and component(fold.accumulator) == FLOAT32 and device.hardware.capability >= (9, 0)
    )
    ascending = bool(ids.ascending)
    vector_width = min(widest_vector(fold, terms), 16 // fold.accumulator.itemsize, 4) if vectorised or ascending else 1
    check = claim_if_narrow(device, terms, kernel_rule(ids))
    to = _Totals(totals, counts, counted, terms.outer * terms.width // vector_width, check)
    types = variant_for(fold, terms, vector_width), ids.values.dtype, vectorised
    rows = (_WIDE_STRIP if to.vectors >= 8 else _NARROW_STRIP) if ascending else _BATCH
    parts = ceil_div(ids.count, rows)
    compiled = strips_kernel(*types) if ascending else scatter_kernel(*types)
    device.cover(compiled, parts * to.vectors, terms, ids, to, rows if ascending else parts)

    out = totals if in_place else device.empty(shape, fold.out)
    if counted or not in_place:
        to = to._replace(flag=None)
        device.cover(finish_kernel(fold), out.size, out, to, epilogue, out.size, ids.bound, terms.width)
    return out


@functools.cache
def _atomic_arithmetic(variant: Variant, id_type: DType, vectorised: bool) -> Any:
    fold, ops, vector_width = variant.fold, fold_arithmetic(GPU, variant), variant.vector_width

    @GPU.bind()
    def combine_into(target: Target, totals: Memory, at: Vec, term: Vec) -> None:
        atomic_combine(fold, totals, at, term.astype(_total_type(fold)), vectorised)

    @GPU.bind()
    def overwrite(target: Target, totals: Memory, at: Vec, total: Vec) -> None:
        totals.store(at, total.astype(_total_type(fold)))

    def locate(terms: Terms, to: _Totals) -> tuple[int, int, int, int]:
        """Return this thread's part of the rows, and its outer index, column and weight group."""
        part = quotient(cuda.grid(1), to.vectors) if to.vectors > 1 else cuda.grid(1)
        cell = (cuda.grid(1) - part * to.vectors) * vector_width
        outer_index = quotient(cell, terms.width) if terms.outer > 1 else 0
        return (
            part,
            outer_index,
            cell - outer_index * terms.width,
            ops.weight_group(terms, cell - outer_index * terms.width),
        )

    return namespace(
        combine_into,
        overwrite,
        locate=GPU.function(locate),
        declare_keys=registers(from_dtype(id_type), _BATCH),
        declare_terms=registers(VecType(fold.accumulator, vector_width), _BATCH),
    )


@functools.cache
def scatter_kernel(variant: Variant, id_type: DType, vectorised: bool) -> Kernel:
    ops, atomic = fold_arithmetic(GPU, variant), _atomic_arithmetic(variant, id_type, vectorised)

    @kernel(_THREADS, (variant, vectorised), values=id_type)
    def scatter_rows(terms: Terms, ids: Ids, to: _Totals, parts: int) -> None:
        part, outer_index, column, group = atomic.locate(terms, to)
        if part >= parts:
            return
        keys, batch = atomic.declare_keys(), atomic.declare_terms()
        for k in range(_BATCH):
            item = min(part + k * parts, ids.count - 1)
            keys[k], batch[k] = ids.values[item], ops.term(terms, outer_index, item, column, group)
        for k in range(_BATCH):
            if keys[k] >= ids.bound:
                report_fault(to.flag)
            elif keys[k] >= 0 and part + k * parts < ids.count:
                atomic.combine_into(to.totals, (outer_index * ids.bound + keys[k]) * terms.width + column, batch[k])
                if to.counted and outer_index + column == 0:
                    add_to(to.counts, keys[k], 1)

    return scatter_rows


@functools.cache
def strips_kernel(variant: Variant, id_type: DType, vectorised: bool) -> Kernel:
    ops, atomic = fold_arithmetic(GPU, variant), _atomic_arithmetic(variant, id_type, vectorised)

    @kernel(_THREADS, (variant, vectorised), values=id_type, counts=INT64)
    def fold_strips(terms: Terms, ids: Ids, to: _Totals, strip: int) -> None:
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
            for k in range(_BATCH):
                item = min(at + k, stop - 1)
                keys[k], batch[k] = ids.values[item], ops.term(terms, outer_index, item, column, group)
            for k in range(_BATCH):
                if keys[k] != key:
                    faulty |= breaks_rule(ids, keys[k], key)
                    if start == first:
                        first_total, first_count = total, at + k - start
                    elif 0 <= key < ids.bound:
                        atomic.overwrite(to.totals, base + key * terms.width, total)
                        if counting:
                            to.counts[key] = at + k - start
                    key, start, total = keys[k], at + k, ops.identity()
                if at + k < stop:
                    total = ops.combine(total, batch[k])
            at += _BATCH
        count = stop - start
        while count:
            if 0 <= key < ids.bound:
                atomic.combine_into(to.totals, base + key * terms.width, total)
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
        totals.store(at, target.constant(rules.identity(fold), _total_type(fold), 1))

    @kernel(_THREADS, fold)
    def reset_totals(totals: Pointer, size: int) -> None:
        if cuda.grid(1) < size:
            reset(totals, cuda.grid(1))

    return reset_totals


@functools.cache
def finish_kernel(fold: Fold) -> Kernel:
    @GPU.bind()
    def finish(target: Target, out: Memory, totals: Memory, at: Vec, count: Vec, epilogue: Any) -> None:
        total = totals.load(at, _total_type(fold), 1).astype(fold.accumulator)
        out.store(at, rules.finish(fold, total, count, epilogue))

    @kernel(_THREADS, fold, counts=INT64)
    def finish_totals(out: Pointer, to: _Totals, epilogue: Epilogue, size: int, segments: int, width: int) -> None:
        at = cuda.grid(1)
        if at < size:
            row = quotient(at, width)
            count = to.counts[row - quotient(row, segments) * segments] if to.counted else 0
            finish(out, to.totals, at, count, epilogue)

    return finish_totals
