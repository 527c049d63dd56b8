"""The steps around a scatter's fold: numbering the cells that indices name, and moving rows to and from those."""

import functools
from typing import Any, NamedTuple

from numba import types

from segred._codegen.binding import Compiler, namespace, quotient_of
from segred._codegen.vec import Target, Vec, where
from segred._core.arrays import Array
from segred._core.dtypes import INT64, UINT8, DType, unsigned
from segred._core.records import CELL_AXES, Cells, Pointer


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
        for axis in range(1, CELL_AXES):
            rest = quotient(row, cells.lengths[axis]) if row >= cells.lengths[axis] else 0
            start += (row - rest * cells.lengths[axis]) * cells.strides[axis]
            row = rest
        return start

    @compiler.bind(types.int64)
    def number(target: Target, cells: Any, item: Vec, start: Vec) -> Vec:
        """Store and return a term's cell, or -1 if it has none. Return -2 instead if its index is out of range."""
        index = cells.indices.load(item, variant.indices, 1).astype(INT64)
        if variant.has_earlier:
            start = cells.earlier.load(item, variant.out, 1).astype(INT64)
        wrapped = index + (cells.wrap & (index >> 63))
        is_inside = wrapped.bits() < cells.length.bits()
        cell = where(
            is_inside & wrapped.differs(cells.skipped) & (start >= 0), start + wrapped * cells.stride, -start.like(1)
        )
        cells.out.store(cells.head + item, cell.astype(variant.out))
        return where(is_inside, cell, cell.like(-2))

    return namespace(number, row_start=compiler.function(row_start))


class RowMove(NamedTuple):
    """``out[o, places[r]] = source[o, r]`` for each r whose mark is as wanted. Strides are in elements."""

    out: Pointer
    source: Pointer
    named: Pointer  # a byte for each r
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
    move = RowMove._make((out, source, named, places, wanted, *source.shape, *(each // size for each in out.strides)))
    return MoveVariant(
        unsigned(out.dtype) if size <= 8 else out.dtype, vector_width, None if places is None else places.dtype
    ), move


@functools.cache
def move_arithmetic(compiler: Compiler, variant: MoveVariant) -> Any:
    @compiler.bind(types.int64)
    def place_of(target: Target, move: Any, row: Vec) -> Vec:
        """Return where a row goes, or -1 if it stays."""
        place = row if variant.places is None else move.places.load(row, variant.places, 1).astype(INT64)
        return where(move.named.load(row, UINT8, 1).astype(INT64).equals(move.wanted), place, row.like(-1))

    @compiler.bind()
    def copy(target: Target, move: Any, outer_index: Vec, row: Vec, place: Vec, column: Vec) -> None:
        values = move.source.load(
            (outer_index * move.count + row) * move.width + column, variant.bits, variant.vector_width
        )
        at = outer_index * move.out_outer_stride + place * move.out_row_stride + column * move.out_column_stride
        move.out.store(at, values)

    return namespace(place_of, copy)
