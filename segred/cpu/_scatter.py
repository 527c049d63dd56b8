"""Numbers the cells of a scatter, and moves its rows."""

import functools

from segred._codegen.binding import Function
from segred._codegen.scatter import (
    CellVariant,
    MoveVariant,
    RowMove,
    cell_arithmetic,
    cell_variant,
    move_arithmetic,
    plan_move,
)
from segred._core.arrays import Array
from segred._core.device import Check, Device
from segred._core.records import Cells
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, clamp, share, vector_width_for
from segred.cpu._jit import kernel

_WORK_PER_INDEX, _WORK_PER_ROW = 8, 16


def number_cells(device: Device, cells: Cells, check: Check | None, insists: bool) -> None:
    """If it `insists`, an index out of range is an `IndexError` before any later step has run."""
    step = _launch.spread(
        device, _number_kernel(cell_variant(cells)), cells.count * _WORK_PER_INDEX, cells, check=check
    )
    if insists and device.read(step):
        raise IndexError("an index is out of range")


@functools.cache
def _number_kernel(variant: CellVariant) -> Function:
    steps, marks = cell_arithmetic(CPU, variant), variant.marks

    @kernel(variant, out=variant.out)
    def number_terms(task: int, tasks: int, cells: Cells) -> int:
        for cell in range(share(cells.head, task, tasks), share(cells.head, task + 1, tasks)):
            cells.out[cell] = cell
        low, high = share(cells.count, task, tasks), share(cells.count, task + 1, tasks)
        width, faulty = cells.lengths[0], False
        for row in range(low // width, (high + width - 1) // width):
            start = steps.row_start(cells, row)
            for column in range(clamp(low - row * width, 0, width), clamp(high - row * width, 0, width)):
                cell = steps.number(cells, row * width + column, start + column * cells.strides[0])
                faulty |= cell < -1
                # Threads that only read a mark can share its cache line.
                if marks and cell >= 0 and (tasks == 1 or not cells.named[cell]):
                    cells.named[cell] = 1
        return faulty

    return number_terms


def move_rows(device: Device, out: Array, source: Array, named: Array, wanted: bool, places: Array | None) -> None:
    """Copy each (outer, rows, width) row whose mark is as wanted to `out`, which may have any strides."""
    vector_width = vector_width_for(out.shape[2], CACHE_LINE // out.dtype.itemsize) if out.has_readable_rows() else 1
    variant, move = plan_move(out, source, named, wanted, places, vector_width)
    work = move.outer * move.count * _WORK_PER_ROW + 2 * source.nbytes * wanted
    _launch.spread(device, _move_kernel(variant), work, move)


@functools.cache
def _move_kernel(variant: MoveVariant) -> Function:
    steps, vector_width = move_arithmetic(CPU, variant), variant.vector_width

    @kernel(variant)
    def move_named_rows(task: int, tasks: int, move: RowMove) -> int:
        count = move.count
        low, high = share(move.outer * count, task, tasks), share(move.outer * count, task + 1, tasks)
        for outer_index in range(low // count, (high + count - 1) // count):
            for row in range(clamp(low - outer_index * count, 0, count), clamp(high - outer_index * count, 0, count)):
                place = steps.place_of(move, row)
                if place >= 0:
                    for column in range(0, move.width, vector_width):
                        steps.copy(move, outer_index, row, place, clamp(column, 0, move.width - vector_width))
        return 0

    return move_named_rows
