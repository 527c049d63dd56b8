"""The steps that kernels are made of, specialised to one set of types and one vector length."""

import functools
from typing import Any, NamedTuple

from numba import types

from segred._codegen import exact, rules
from segred._codegen.binding import Compiler, LanesType, toolkit
from segred._codegen.element_rules import between_term_and_segment
from segred._codegen.lanes import Lanes, Memory, Target, where
from segred._dtypes import FLOAT64, UINT8, DType, unsigned, widened
from segred._engine.records import Fold, Terms

# How many of a row's columns share a weight.
UNWEIGHTED, PER_ROW, PER_GROUP, PER_ELEMENT = range(4)


class Variant(NamedTuple):
    """All that a fold kernel is compiled for, apart from the types of its ids or grouping."""

    fold: Fold
    lanes: int  # adjacent columns that are handled as one value
    indices: DType | None
    weighting: int
    row_shift: int = 0
    packed: bool = False  # whether the data is one panel of adjacent rows, each a single value

    @property
    def is_indirect(self) -> bool:
        return self.indices is not None or self.row_shift > 0


def variant_for(fold: Fold, terms: Terms, lanes: int) -> Variant:
    indices = None if terms.indices is None else terms.indices.dtype
    return Variant(fold, lanes, indices, weighting_of(terms), terms.row_shift)


def packed_variant(fold: Fold, terms: Terms, lanes: int) -> Variant:
    """Like `variant_for`, for loops so short that the multiplication by a stride would count."""
    return variant_for(fold, terms, lanes)._replace(
        packed=terms.panels == 1 and terms.row_stride == terms.width == lanes
    )


def gathering(terms: Terms, out: DType, rule: str | None) -> Fold:
    """Return the types of a gather, with any rule in place of the fold's. Values that move as they are share them."""
    data = terms.data.dtype
    if rule:
        return Fold(rule, data, terms.weights.dtype, out)
    if terms.weights is not None or data != out:
        return Fold("add", data, widened(data) if terms.weights is None else terms.weights.dtype, out)
    bits = unsigned(data) if data.itemsize <= 8 else data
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
    stored, accumulated, results = (LanesType(dtype, lanes) for dtype in (fold.data, fold.accumulator, fold.out))
    total_type, per_column = (FLOAT64, fold.total_bytes // 8) if fold.exact else (fold.accumulator, 1)
    totalled = LanesType(total_type, lanes * per_column)
    weights_at_once = lanes if variant.weighting == PER_ELEMENT else 1

    @compiler.bind(totalled)
    def identity(target: Target) -> Lanes:
        return target.constant(rules.identity(fold), total_type, lanes * per_column)

    @compiler.bind(totalled)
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

    def element(target: Target, terms: Any, panel: Lanes, row: Lanes, column: Lanes) -> Lanes:
        return row * lanes if variant.packed else panel * terms.panel_stride + row * terms.row_stride + column

    def read_row_or_zero(target: Target, terms: Any, panel: Lanes, row: Lanes, column: Lanes) -> Lanes:
        return target.load_unless(row < 0, terms.data, element(target, terms, panel, row, column), fold.data, lanes)

    def read_term(target: Target, terms: Any, panel: Lanes, item: Lanes, column: Lanes) -> Lanes:
        row = unchecked_row(target, terms, item)
        at = element(target, terms, panel, row, column)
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

    def weight_group(target: Target, terms: Any, column: Lanes) -> Lanes:
        return column / (terms.width / terms.weight_groups) if variant.weighting == PER_GROUP else column

    @compiler.bind(accumulated)
    def term(target: Target, terms: Any, panel: Lanes, item: Lanes, column: Lanes, group: Lanes) -> Lanes:
        values = read_term(target, terms, panel, item, column)
        return weigh(target, values, read_weight(target, terms, panel, item, group))

    @compiler.bind(results)
    def selected(target: Target, terms: Any, panel: Lanes, item: Lanes, row: Lanes, column: Lanes) -> Lanes:
        """Return a term as a result. For no row that is 0, whatever the weight."""
        values = read_row_or_zero(target, terms, panel, row, column)
        if variant.weighting == UNWEIGHTED:
            return values.astype(fold.out)
        weight = read_weight(target, terms, panel, item, weight_group(target, terms, column))
        if fold.combine != "add":
            return between_term_and_segment(fold.combine, fold.out, weight, values, item, row < 0)
        return weigh(target, values, target.choose(row < 0, lambda: weight.like(0), lambda: weight)).astype(fold.out)

    @compiler.bind(totalled)
    def load(target: Target, totals: Memory, at: Lanes) -> Lanes:
        return totals.load(at * per_column, total_type, lanes * per_column)

    @compiler.bind(accumulated)
    def load_term(target: Target, terms: Memory, at: Lanes) -> Lanes:
        return terms.load(at, fold.accumulator, lanes)

    @compiler.bind()
    def store(target: Target, memory: Memory, at: Lanes, value: Lanes) -> None:
        """Store a total, a term or a result."""
        memory.store(at * (len(value) // lanes), value)

    @compiler.bind()
    def finish(target: Target, out: Memory, at: Lanes, total: Lanes, count: Lanes, ending: Any) -> None:
        if fold.exact:
            total, is_in_doubt = exact.rounded(fold, total)
            with target.when(is_in_doubt, likely=False):
                ending.doubts.store(at.like(0), target.constant(1, UINT8, 1))
        out.store(at, rules.finish(fold, total, count, ending))

    weight = LanesType(fold.accumulator, weights_at_once)
    return toolkit(
        *(identity, combine, term, selected, load, load_term, store, finish),
        compiler.bind(types.int64)(weight_group),
        # The parts of `term`, for kernels that spread them over threads or time.
        compiler.bind(types.int64)(unchecked_row),
        compiler.bind(types.int64)(find_row),
        compiler.bind(types.int64)(element),
        compiler.bind(stored)(read_row_or_zero),
        compiler.bind(weight)(no_weight),
        compiler.bind(weight)(read_weight),
        compiler.bind(accumulated)(weigh),
        stored=stored,
        totalled=totalled,
        per_column=per_column,
        results=results,
        weight=weight,
    )
