"""Numbers the cells of a scatter with a thread for each index, and moves its rows with one for each vector."""

import functools

from segred._codegen.scatter import (
    CellVariant,
    MoveVariant,
    RowMove,
    cell_arithmetic,
    cell_variant,
    move_arithmetic,
    plan_move,
)
from segred._core.arrays import ALIGNMENT, Array
from segred._core.device import Check
from segred._core.dtypes import UINT8
from segred._core.records import Cells, Pointer
from segred._core.tracing import common_power_of_two, maximum
from segred.cuda._intrinsics import GPU, failed_assertion, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning


def new_marks(device: Launcher, cells: int, count: int) -> Array:
    return device.zeros((1, cells + 1), UINT8)


def number_cells(device: Launcher, cells: Cells, check: Check | None, insists: bool) -> None:
    """If it `insists`, an index out of range is a device-side assertion, for which the host does not wait."""
    device.cover(number_kernel(cell_variant(cells), insists), maximum(cells.count, cells.head), cells, check)


@functools.cache
def number_kernel(variant: CellVariant, insists: bool) -> Kernel:
    steps = cell_arithmetic(GPU, variant)
    fail = failed_assertion("index out of bounds")

    @kernel(tuning.map_threads, (variant, insists), out=variant.out)
    def number_terms(cells: Cells, flag: Pointer) -> None:
        item, width = cuda.grid(1), cells.width
        if item < cells.head:
            cells.out[item] = item
        if item < cells.count:
            row = quotient(item, width) if item >= width else 0
            start = steps.row_start(cells, row) if row else 0
            if steps.number(cells, cells.named, item, start + (item - row * width) * cells.step):
                report_fault(flag)
                if insists:
                    fail()

    return number_terms


def move_rows(device: Launcher, out: Array, source: Array, named: Array, wanted: bool, places: Array | None) -> None:
    """Copy each (outer, rows, width) row whose mark is as wanted to `out`, which may have any strides."""
    size, vector_width = out.dtype.itemsize, 1
    if out.has_readable_rows():
        aligned = source.aligned_width(out.aligned_width(min(ALIGNMENT // size, 8)))
        (outer, _, width), (outer_stride, row_stride, _) = out.shape, out.strides
        vector_width = common_power_of_two(aligned, width, row_stride // size, outer_stride // size * (outer > 1))
    variant, move = plan_move(out, source, named, wanted, places, vector_width)
    device.cover(move_kernel(variant), source.size // vector_width, move)


@functools.cache
def move_kernel(variant: MoveVariant) -> Kernel:
    steps, vector_width = move_arithmetic(GPU, variant), variant.vector_width

    @kernel(tuning.map_threads, variant)
    def move_named_rows(move: RowMove) -> None:
        at = cuda.grid(1) * vector_width
        line = quotient(at, move.width) if move.width > 1 else at
        outer_index = quotient(line, move.count) if line >= move.count else 0
        if outer_index < move.outer:
            row = line - outer_index * move.count
            place = steps.place_of(move, row)
            if place >= 0:
                steps.copy(move, outer_index, row, place, at - line * move.width)

    return move_named_rows
