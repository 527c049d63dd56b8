"""The steps that kernels are made of, specialised to one set of types and one vector width."""

import functools
from typing import Any, NamedTuple

from numba import types

from segred._codegen import exact, rules
from segred._codegen.binding import Compiler, VecType, namespace
from segred._codegen.elementwise import between_term_and_segment
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.dtypes import FLOAT64, UINT8, DType, unsigned, widened
from segred._core.records import Fold, Terms

# How many of a row's columns share a weight.
UNWEIGHTED, PER_ROW, PER_GROUP, PER_ELEMENT = range(4)
_IN_HEAD = 1 << 62


class Variant(NamedTuple):
    """All that a fold kernel is compiled for, apart from the types of its ids or grouping."""

    fold: Fold
    vector_width: int  # adjacent columns that are handled as one value
    indices: DType | None
    weighting: int
    row_shift: int = 0
    packed: bool = False  # whether the data is adjacent rows with no outer axis, each a single value
    rule: str | None = None  # of a gather: an elementwise rule that takes the place of the multiplication
    pieces: int = 1  # of a vector that is not adjacent columns, in the data and in the result
    piece_stride: int = 0  # in columns
    has_head: bool = False

    @property
    def is_indirect(self) -> bool:
        return self.indices is not None or self.row_shift > 0


def variant_for(fold: Fold, terms: Terms, vector_width: int) -> Variant:
    indices = None if terms.indices is None else terms.indices.dtype
    return Variant(
        fold, int(vector_width), indices, weighting_of(terms), terms.row_shift, has_head=terms.head is not None
    )


def packed_variant(fold: Fold, terms: Terms, vector_width: int) -> Variant:
    """Like `variant_for`, for loops so short that the multiplication by a stride would count."""
    is_packed = terms.width == vector_width and terms.outer == 1 and terms.row_stride == terms.width
    return variant_for(fold, terms, vector_width)._replace(packed=is_packed and terms.head is None)


def gather_types(terms: Terms, out: DType) -> Fold:
    """Values that move as they are share their types with all others of their size."""
    data = terms.data.dtype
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
    """Return the length of the stretches of a row that a vector must not straddle."""
    return terms.width // terms.weight_groups if weighting_of(terms) == PER_GROUP else terms.width


@functools.cache
def fold_arithmetic(compiler: Compiler, variant: Variant) -> Any:
    fold, vector_width = variant.fold, variant.vector_width
    stored, accumulated, results = (VecType(dtype, vector_width) for dtype in (fold.data, fold.accumulator, fold.out))
    total_type, per_column = (
        (FLOAT64, fold.total_bytes // 8)
        if fold.exact
        else (fold.accumulator, fold.total_bytes // fold.accumulator.itemsize)
    )
    totalled = VecType(total_type, vector_width * per_column)
    weights_at_once = vector_width if variant.weighting == PER_ELEMENT else 1

    @compiler.bind(totalled)
    def identity(target: Target) -> Vec:
        return target.constant(rules.identity(fold), total_type, vector_width * per_column)

    @compiler.bind(totalled)
    def combine(target: Target, total: Vec, term: Vec) -> Vec:
        return rules.combine(fold, total, term)

    def unchecked_row(target: Target, terms: Any, item: Vec) -> Vec:
        item >>= variant.row_shift
        return item if variant.indices is None else terms.indices.load(item, variant.indices, 1).astype(item.dtype)

    def is_out_of_range(terms: Any, row: Vec) -> Vec:
        return row.bits() >= terms.data_rows.bits()

    def find_row(target: Target, terms: Any, item: Vec) -> Vec:
        """Return the row of data behind a term, or -1 for an index out of range."""
        row = unchecked_row(target, terms, item)
        return row if variant.indices is None else where(is_out_of_range(terms, row), row.like(-1), row)

    def element(target: Target, terms: Any, outer_index: Vec, row: Vec, column: Vec) -> Vec:
        """Return where an element lies in the data, or `_IN_HEAD` more than where it lies in the head."""
        if variant.packed:
            return row * vector_width
        if not variant.has_head:
            return outer_index * terms.outer_stride + row * terms.row_stride + column
        in_data = outer_index * terms.outer_stride + (row - terms.head_rows) * terms.row_stride + column
        in_head = (outer_index * terms.head_rows + row) * terms.width + column
        return where(row < terms.head_rows, in_head + _IN_HEAD, in_data)

    def locate(terms: Any, at: Vec) -> tuple[Memory, Vec]:
        if not variant.has_head:
            return terms.data, at
        return terms.head.if_else(at >= _IN_HEAD, terms.data), where(at >= _IN_HEAD, at - _IN_HEAD, at)

    def read_row_or_zero(target: Target, terms: Any, outer_index: Vec, row: Vec, column: Vec) -> Vec:
        return target.load_unless(
            row < 0, terms.data, element(target, terms, outer_index, row, column), fold.data, vector_width
        )

    def piece_starts(at: Vec) -> list[Vec]:
        return [at + i * variant.piece_stride for i in range(variant.pieces)]

    def read_vector(target: Target, terms: Any, at: Vec) -> Vec:
        memory, at = locate(terms, at)
        return joined(*(memory.load(each, fold.data, vector_width // variant.pieces) for each in piece_starts(at)))

    def no_row(target: Target) -> Vec:
        return target.zeros(fold.data, vector_width)

    def read_term(target: Target, terms: Any, outer_index: Vec, item: Vec, column: Vec) -> Vec:
        row = unchecked_row(target, terms, item)
        memory, at = locate(terms, element(target, terms, outer_index, row, column))
        if variant.indices is None:
            return memory.load(at, fold.data, vector_width)
        return target.load_unless(is_out_of_range(terms, row), memory, at, fold.data, vector_width)

    def no_weight(target: Target) -> Vec:
        return target.constant(1, fold.accumulator, weights_at_once)

    def read_weight(target: Target, terms: Any, outer_index: Vec, item: Vec, group: Vec) -> Vec:
        if variant.weighting == UNWEIGHTED:
            return no_weight(target)
        at = item if variant.weighting == PER_ROW else item * terms.weight_groups + group
        return terms.weights.load(outer_index * terms.weight_outer_stride + at, fold.accumulator, weights_at_once)

    def weigh(target: Target, values: Vec, weight: Vec) -> Vec:
        is_weighted = variant.weighting != UNWEIGHTED
        return rules.term(fold, values, weight.repeat(vector_width // weights_at_once) if is_weighted else None)

    def weight_group(target: Target, terms: Any, column: Vec) -> Vec:
        return column / (terms.width / terms.weight_groups) if variant.weighting == PER_GROUP else column

    @compiler.bind(accumulated)
    def term(target: Target, terms: Any, outer_index: Vec, item: Vec, column: Vec, group: Vec) -> Vec:
        values = read_term(target, terms, outer_index, item, column)
        return weigh(target, values, read_weight(target, terms, outer_index, item, group))

    @compiler.bind(results)
    def selected(target: Target, terms: Any, outer_index: Vec, item: Vec, row: Vec, column: Vec) -> Vec:
        """Return a term as a result. For no row that is 0, whatever the weight."""
        values = read_row_or_zero(target, terms, outer_index, row, column)
        if variant.weighting == UNWEIGHTED:
            return values.astype(fold.out)
        weight = read_weight(target, terms, outer_index, item, weight_group(target, terms, column))
        if variant.rule:
            return between_term_and_segment(variant.rule, fold.out, weight, values, item, row < 0)
        return weigh(target, values, target.choose(row < 0, lambda: weight.like(0), lambda: weight)).astype(fold.out)

    @compiler.bind(totalled)
    def load(target: Target, totals: Memory, at: Vec) -> Vec:
        return totals.load(at * per_column, total_type, vector_width * per_column)

    @compiler.bind(accumulated)
    def load_term(target: Target, terms: Memory, at: Vec) -> Vec:
        return terms.load(at, fold.accumulator, vector_width)

    @compiler.bind()
    def store(target: Target, memory: Memory, at: Vec, value: Vec) -> None:
        """Store a total, a term or a result."""
        memory.store(at * (len(value) // vector_width), value)

    @compiler.bind(results)
    def finished(target: Target, total: Vec, count: Vec, epilogue: Any) -> Vec:
        if fold.exact:
            total, needs_fallback = exact.rounded(fold, total)
            with target.when(needs_fallback, likely=False):
                epilogue.needs_fallback.store(count.like(0), target.constant(1, UINT8, 1))
        return rules.finish(fold, total, count, epilogue)

    @compiler.bind()
    def write(target: Target, out: Memory, at: Vec, result: Vec) -> None:
        for start, piece in zip(piece_starts(at), result.split(variant.pieces), strict=True):
            out.store(start, piece)

    @compiler.bind()
    def finish(target: Target, out: Memory, at: Vec, total: Vec, count: Vec, epilogue: Any) -> None:
        write.rule(target, out, at, finished.rule(target, total, count, epilogue))

    weight = VecType(fold.accumulator, weights_at_once)
    return namespace(
        *(identity, combine, term, selected, load, load_term, store, finished, write, finish),
        compiler.bind(types.int64)(weight_group),
        # The parts of `term`, for kernels that spread them over threads or time.
        compiler.bind(types.int64)(unchecked_row),
        compiler.bind(types.int64)(find_row),
        compiler.bind(types.int64)(element),
        compiler.bind(stored)(read_row_or_zero),
        compiler.bind(stored)(read_term),
        compiler.bind(stored)(read_vector),
        compiler.bind(stored)(no_row),
        compiler.bind(weight)(no_weight),
        compiler.bind(weight)(read_weight),
        compiler.bind(accumulated)(weigh),
        locate=locate,
        stored=stored,
        totalled=totalled,
        per_column=per_column,
        results=results,
        weight=weight,
    )
