"""The totals that the atomic kernels share, and their steps on them."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import boolean, from_dtype

from segred._codegen import rules
from segred._codegen.binding import VecType, namespace
from segred._codegen.fold import Variant, fold_arithmetic
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.dtypes import FLOAT32, UINT8, DType
from segred._core.records import Fold, Pointer, Terms
from segred.cuda._atomics import atomic_combine, is_tiny, vector_atomic_add
from segred.cuda._intrinsics import GPU, quotient, registers
from segred.cuda._numba import cuda


class Totals(NamedTuple):
    totals: Pointer  # (outer, segments, width)
    counts: Pointer  # of each segment's terms
    counted: int  # whether the epilogue needs them
    # For a min or a max: a byte for each segment that has the identity as a term. Other terms show in the total.
    has_identity: Pointer
    vectors: int  # threads for each row
    flag: Pointer  # of the check


def total_type_of(fold: Fold) -> DType:
    accumulator = fold.accumulator
    return accumulator if accumulator.itemsize >= 4 else np.dtype(f"{accumulator.kind}4")


@functools.cache
def atomic_arithmetic(variant: Variant, id_type: DType, vectorised: bool, batch: int) -> Any:
    fold, ops, vector_width = variant.fold, fold_arithmetic(GPU, variant), variant.vector_width
    total_type, accumulated = total_type_of(fold), VecType(fold.accumulator, vector_width)

    @GPU.bind()
    def combine_into(target: Target, totals: Memory, at: Vec, term: Vec, may_flush: Vec) -> None:
        if not vectorised:
            return atomic_combine(fold, totals, at, term.astype(total_type))
        with target.either(may_flush.differs(0)) as (together, one_by_one):
            with together:
                vector_atomic_add(fold, totals, at, term)
            with one_by_one:
                atomic_combine(fold, totals, at, term)

    @GPU.bind()
    def combine_into_shared(target: Target, totals: Memory, at: Vec, term: Vec) -> None:
        atomic_combine(fold, totals, at, term.astype(total_type), is_shared=True)

    @GPU.bind()
    def overwrite(target: Target, totals: Memory, at: Vec, total: Vec) -> None:
        totals.store(at, total.astype(total_type))

    @GPU.bind(accumulated)
    def read(target: Target, totals: Memory, at: Vec) -> Vec:
        return totals.load(at, total_type, vector_width).astype(fold.accumulator)

    @GPU.bind(boolean)
    def any_tiny(target: Target, term: Vec, with_zeros: Vec) -> Vec:
        if not vectorised:
            return with_zeros.differs(with_zeros)
        parts = term.view(FLOAT32).split()
        return functools.reduce(Vec.__or__, (is_tiny(x) & (x.differs(0) | with_zeros.differs(0)) for x in parts))

    @GPU.bind(accumulated)
    def of_size(target: Target, term: Vec, tiny: Vec) -> Vec:
        """Keep only the tiny elements, or only the others."""
        if not vectorised:
            return term
        parts = term.view(FLOAT32)
        return where(is_tiny(parts) ^ tiny.equals(0).repeat(len(parts)), parts, parts.like(0)).view(term.dtype)

    def locate(terms: Terms, to: Totals) -> tuple[int, int, int, int]:
        """Return this thread's part of the rows, and its outer index, column and weight group."""
        part = quotient(cuda.grid(1), to.vectors) if to.vectors > 1 else cuda.grid(1)
        cell = (cuda.grid(1) - part * to.vectors) * vector_width
        outer_index = quotient(cell, terms.width) if terms.outer > 1 else 0
        column = cell - outer_index * terms.width
        return part, outer_index, column, ops.weight_group(terms, column)

    @GPU.bind()
    def note_identity(target: Target, to: Any, key: Vec, term: Vec) -> None:
        if fold.combine in ("min", "max"):
            with target.when(functools.reduce(Vec.__or__, term.equals(rules.identity(fold)).split()), likely=False):
                to.has_identity.store(key, target.constant(1, UINT8, 1))

    return namespace(
        *(combine_into, combine_into_shared, overwrite, read, any_tiny, of_size, note_identity),
        locate=GPU.function(locate),
        declare_keys=registers(from_dtype(id_type), batch),
        declare_terms=registers(accumulated, batch),
    )
