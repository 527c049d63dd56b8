"""The steps around a scatter's fold: numbering the cells that indices name, and moving rows to and from those."""

import functools
from typing import Any, NamedTuple

from numba import types

from segred._codegen.binding import Compiler, Function, namespace, quotient_of
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.arrays import Array
from segred._core.dtypes import INT64, UINT8, DType, unsigned
from segred._core.records import CELL_AXES, Cells, Pointer

BATCH = 8


class CellVariant(NamedTuple):
    indices: DType
    out: DType
    has_earlier: bool
    marks: bool


def cell_variant(cells: Cells) -> CellVariant:
    return CellVariant(cells.indices.dtype, cells.out.dtype, cells.earlier is not None, cells.named is not None)


@functools.cache
def cell_arithmetic(compiler: Compiler, variant: CellVariant) -> Any:
    quotient = quotient_of(compiler)

    def row_start(cells: Cells, row: int) -> int:
        start = 0
        for axis in range(CELL_AXES - 1):
            rest = quotient(row, cells.lengths[axis]) if row >= cells.lengths[axis] else 0
            start += (row - rest * cells.lengths[axis]) * cells.strides[axis]
            row = rest
        return start

    def number_some(cells: Any, marks: Memory, item: Vec, start: Vec, count: int) -> Vec:
        """Store the cells of some terms of a row, or -1 for each that has none. Tell whether any is out of range."""
        target, index = item.target, cells.indices.load(item, variant.indices, count).astype(INT64)
        if variant.has_earlier:
            starts = cells.earlier.load(item, variant.out, count).astype(INT64)
        else:
            starts = joined(*(start + cells.step * k for k in range(count)))
        wrapped = index + (cells.wrap.repeat(count) & (index >> 63))
        is_outside = wrapped.bits() >= cells.length.repeat(count).bits()
        is_dropped = is_outside | wrapped.equals(cells.skipped.repeat(count)) | (starts < 0)
        found = where(is_dropped, index.like(-1), starts + wrapped * cells.stride.repeat(count))
        cells.out.store(cells.head + item, found.astype(variant.out))
        for cell in found.split() * variant.marks:
            marks.store(cell + 1, target.constant(1, UINT8, 1))
        return functools.reduce(Vec.__or__, is_outside.split())

    def numberer(count: int) -> Function:
        @compiler.bind(types.boolean)
        def number(target: Target, cells: Any, marks: Memory, item: Vec, start: Vec) -> Vec:
            return number_some(cells, marks, item, start, count)

        bound: Function = number
        return bound

    return namespace(number=numberer(1), number_batch=numberer(BATCH), row_start=compiler.function(row_start))


class RowMove(NamedTuple):
    """``out[o, places[r]] = source[o, r]`` for each r whose mark is as wanted. Strides are in elements."""

    out: Pointer
    source: Pointer
    named: Pointer  # as in `Cells`
    copies: int
    named_stride: int
    places: Pointer  # without them, r itself
    wanted: int
    outer: int
    count: int  # type: ignore[assignment]
    width: int
    out_outer_stride: int
    out_row_stride: int
    out_column_stride: int


class MoveVariant(NamedTuple):
    bits: DType
    vector_width: int
    places: DType | None


def plan_move(
    out: Array, source: Array, named: Array, wanted: bool, places: Array | None, vector_width: int
) -> tuple[MoveVariant, RowMove]:
    """The source is contiguous."""
    size = out.dtype.itemsize
    move = RowMove._make(
        (out, source, named, *named.shape, places, wanted, *source.shape, *(each // size for each in out.strides))
    )
    return MoveVariant(
        unsigned(out.dtype) if size <= 8 else out.dtype, vector_width, None if places is None else places.dtype
    ), move


@functools.cache
def move_arithmetic(compiler: Compiler, variant: MoveVariant) -> Any:
    @compiler.bind(types.int64)
    def place_of(target: Target, move: Any, row: Vec) -> Vec:
        """Return where a row goes, or -1 if it stays."""
        place = row if variant.places is None else move.places.load(row, variant.places, 1).astype(INT64)

        def with_copy(copy: Vec, mark: Vec) -> list[Vec]:
            return [mark | move.named.load(copy * move.named_stride + row + 1, UINT8, 1)]

        (mark,) = target.loop(row.like(0), move.copies, 1, with_copy, target.zeros(UINT8, 1))
        return where(mark.astype(INT64).equals(move.wanted), place, row.like(-1))

    @compiler.bind()
    def copy(target: Target, move: Any, outer_index: Vec, row: Vec, place: Vec, column: Vec) -> None:
        values = move.source.load(
            (outer_index * move.count + row) * move.width + column, variant.bits, variant.vector_width
        )
        at = outer_index * move.out_outer_stride + place * move.out_row_stride + column * move.out_column_stride
        move.out.store(at, values)

    return namespace(place_of, copy)
