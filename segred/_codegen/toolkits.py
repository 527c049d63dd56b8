"""The steps that kernels are made of, specialised to one set of types and one vector length."""

import functools
from typing import Any, NamedTuple

from numba import types

from segred._codegen import rules
from segred._codegen.binding import Compiler, LanesType, toolkit
from segred._codegen.lanes import Lanes, Memory, Target, where
from segred._dtypes import FLOAT64, DType, native, unsigned
from segred._engine import Ending, Fold, Terms

# How many of a row's columns share a weight.
UNWEIGHTED, PER_ROW, PER_GROUP, PER_ELEMENT = range(4)


class Variant(NamedTuple):
    """All that a fold kernel is compiled for, apart from the types of its ids or grouping."""

    fold: Fold
    lanes: int  # adjacent columns that are handled as one value
    indices: DType | None
    weighting: int
    row_shift: int = 0

    @property
    def is_indirect(self) -> bool:
        return self.indices is not None or self.row_shift > 0


def variant_for(fold: Fold, terms: Terms, lanes: int) -> Variant:
    indices = None if terms.indices is None else terms.indices.dtype
    return Variant(fold, lanes, indices, weighting_of(terms), terms.row_shift)


def moving(dtype: DType) -> Fold:
    """Return the types with which a toolkit moves values as they are. All types of one size share them."""
    bits = unsigned(dtype) if dtype.itemsize <= 8 else native(dtype)
    return Fold("add", bits, bits, bits)


def weighting_of(terms: Terms) -> int:
    if terms.weights is None:
        return UNWEIGHTED
    if terms.weight_groups == 1:
        return PER_ROW
    return PER_ELEMENT if terms.weight_groups == terms.width else PER_GROUP


def stretch_of(terms: Terms) -> int:
    """Return the length of the stretches of a row that lanes must not straddle."""
    return terms.width // terms.weight_groups if weighting_of(terms) == PER_GROUP else terms.width


@functools.cache
def fold_toolkit(compiler: Compiler, variant: Variant) -> Any:
    fold, lanes = variant.fold, variant.lanes
    stored, accumulated = LanesType(fold.data, lanes), LanesType(fold.accumulator, lanes)
    weights_at_once = lanes if variant.weighting == PER_ELEMENT else 1

    @compiler.bind(accumulated)
    def identity(target: Target) -> Lanes:
        return target.constant(rules.identity(fold), fold.accumulator, lanes)

    @compiler.bind(accumulated)
    def combine(target: Target, total: Lanes, term: Lanes) -> Lanes:
        return rules.combine(fold, total, term)

    def unchecked_row(target: Target, terms: Any, item: Lanes) -> Lanes:
        if variant.indices is None:
            return item >> variant.row_shift
        return terms.indices.load(item, variant.indices, 1).astype(item.dtype)

    def is_out_of_range(terms: Any, row: Lanes) -> Lanes:
        return row.bits() >= terms.data_rows.bits()

    def find_row(target: Target, terms: Any, item: Lanes) -> Lanes:
        """Return the row of data behind a term, or -1 for an index out of range."""
        row = unchecked_row(target, terms, item)
        return row if variant.indices is None else where(is_out_of_range(terms, row), row.like(-1), row)

    def element(terms: Any, panel: Lanes, row: Lanes, column: Lanes) -> Lanes:
        return panel * terms.panel_stride + row * terms.row_stride + column

    def read_row_or_zero(target: Target, terms: Any, panel: Lanes, row: Lanes, column: Lanes) -> Lanes:
        return target.load_unless(row < 0, terms.data, element(terms, panel, row, column), fold.data, lanes)

    def read_term(target: Target, terms: Any, panel: Lanes, item: Lanes, column: Lanes) -> Lanes:
        row = unchecked_row(target, terms, item)
        at = element(terms, panel, row, column)
        if variant.indices is None:
            return terms.data.load(at, fold.data, lanes)
        return target.load_unless(is_out_of_range(terms, row), terms.data, at, fold.data, lanes)

    def no_weight(target: Target) -> Lanes:
        return target.constant(1, fold.accumulator, weights_at_once)

    def read_weight(target: Target, terms: Any, panel: Lanes, item: Lanes, group: Lanes) -> Lanes:
        if variant.weighting == UNWEIGHTED:
            return no_weight(target)
        at = item if variant.weighting == PER_ROW else item * terms.weight_groups + group
        return terms.weights.load(panel * terms.weight_panel_stride + at, fold.accumulator, weights_at_once)

    def weigh(target: Target, values: Lanes, weight: Lanes) -> Lanes:
        values = values.astype(fold.accumulator)
        return values if variant.weighting == UNWEIGHTED else values * weight.repeat(lanes // weights_at_once)

    @compiler.bind(types.int64)
    def weight_group(target: Target, terms: Any, column: Lanes) -> Lanes:
        return column / (terms.width / terms.weight_groups) if variant.weighting == PER_GROUP else column

    @compiler.bind(accumulated)
    def term(target: Target, terms: Any, panel: Lanes, item: Lanes, column: Lanes, group: Lanes) -> Lanes:
        values = read_term(target, terms, panel, item, column)
        return weigh(target, values, read_weight(target, terms, panel, item, group))

    @compiler.bind(accumulated)
    def load(target: Target, totals: Memory, at: Lanes) -> Lanes:
        return totals.load(at, fold.accumulator, lanes)

    @compiler.bind()
    def store(target: Target, totals: Memory, at: Lanes, total: Lanes) -> None:
        totals.store(at, total)

    @compiler.bind()
    def finish(target: Target, out: Memory, at: Lanes, total: Lanes, count: Lanes, ending: Ending) -> None:
        out.store(at, rules.finish(fold, total, count, *ending))  # type: ignore[arg-type]

    weight = LanesType(fold.accumulator, weights_at_once)
    return toolkit(
        *(identity, combine, weight_group, term, load, store, finish),
        # The parts of `term`, for kernels that spread them over threads or time.
        compiler.bind(types.int64)(unchecked_row),
        compiler.bind(types.int64)(find_row),
        compiler.bind(stored)(read_row_or_zero),
        compiler.bind(weight)(no_weight),
        compiler.bind(weight)(read_weight),
        compiler.bind(accumulated)(weigh),
        stored=stored,
        weight=weight,
    )


class Division(NamedTuple):
    """The types of a `Backend.divide`."""

    totals: DType
    estimated: bool
    divisors: DType
    out: DType


class Quotients(NamedTuple):
    """The arrays of a `Backend.divide`."""

    out: Any
    totals: Any
    estimates: Any
    divisors: Any
    scaling: int
    divisor_count: int  # they repeat if all panels share them
    group_width: int  # adjacent totals with one divisor


def plan_division(out: Any, totals: Any, estimates: Any, divisors: Any, scaling: int) -> tuple[Division, Quotients]:
    division = Division(totals.dtype, estimates is not None, divisors.dtype, out.dtype)
    group_width = totals.shape[2] // divisors.shape[2]
    return division, Quotients(out, totals, estimates, divisors, scaling, divisors.size, group_width)


@functools.cache
def divide_step(compiler: Compiler, division: Division) -> Any:
    @compiler.bind()
    def divide(target: Target, arrays: Any, at: Lanes, divisor_at: Lanes) -> None:
        total = arrays.totals.load(at, division.totals, 1)
        estimate = arrays.estimates.load(at, FLOAT64, 1) if division.estimated else None
        divisor = arrays.divisors.load(divisor_at, division.divisors, 1)
        arrays.out.store(at, rules.divide(total, estimate, divisor, arrays.scaling, division.out))

    return divide
