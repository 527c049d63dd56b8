"""Numbers the cells of a scatter, and moves its rows."""

import functools

from segred._codegen.scatter import (
    BATCH,
    CellVariant,
    MoveVariant,
    RowMove,
    cell_arithmetic,
    cell_variant,
    move_arithmetic,
    plan_move,
)
from segred._core.arrays import Array
from segred._core.device import Check, Device, IndexOutOfRange
from segred._core.dtypes import UINT8
from segred._core.records import Cells
from segred._core.tracing import maximum, minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, advance, clamp, share, vector_width_for
from segred.cpu._jit import Kernel, kernel

_WORK_PER_INDEX, _WORK_PER_ROW = 8, 16
_MARKS_PER_INDEX = 2


def new_marks(device: Device, cells: int, count: int) -> Array:
    """Each thread has a copy, since they would take a shared one's cache lines from each other."""
    threads = _launch.thread_count(device, count * _WORK_PER_INDEX)
    copies = 1 if threads == 1 else minimum(threads, maximum(_MARKS_PER_INDEX * count // cells, 1))
    return device.zeros((copies, cells + CACHE_LINE), UINT8)


def number_cells(device: Device, cells: Cells, check: Check | None, insists: bool) -> None:
    """If it `insists`, an index out of range is an error before any later step has run."""
    threads = cells.named.shape[0] if cells.named else _launch.thread_count(device, cells.count * _WORK_PER_INDEX)
    step = _launch.run(device, _number_kernel(cell_variant(cells)), threads, threads, cells, check=check)
    if insists and device.read(step):
        raise IndexOutOfRange


@functools.cache
def _number_kernel(variant: CellVariant) -> Kernel:
    steps = cell_arithmetic(CPU, variant)

    @kernel(variant, out=variant.out)
    def number_terms(task: int, tasks: int, cells: Cells) -> int:
        for cell in range(share(cells.head, task, tasks), share(cells.head, task + 1, tasks)):
            cells.out[cell] = cell
        item, high = share(cells.count, task, tasks), share(cells.count, task + 1, tasks)
        marks, row, faulty = advance(cells.named, task * cells.named_stride), item // cells.width, False
        while item < high:
            origin, stop = (
                steps.row_start(cells, row) - row * cells.width * cells.step,
                clamp((row + 1) * cells.width, 0, high),
            )
            while item + BATCH <= stop:
                faulty |= steps.number_batch(cells, marks, item, origin + item * cells.step)
                item += BATCH
            while item < stop:
                faulty |= steps.number(cells, marks, item, origin + item * cells.step)
                item += 1
            row += 1
        return faulty

    return number_terms


def move_rows(device: Device, out: Array, source: Array, named: Array, wanted: bool, places: Array | None) -> None:
    """Copy each (outer, rows, width) row whose mark is as wanted to `out`, which may have any strides."""
    vector_width = vector_width_for(out.shape[2], CACHE_LINE // out.dtype.itemsize) if out.has_readable_rows() else 1
    variant, move = plan_move(out, source, named, wanted, places, vector_width)
    work = move.outer * move.count * _WORK_PER_ROW + 2 * source.nbytes * wanted
    _launch.spread(device, _move_kernel(variant), work, move)


@functools.cache
def _move_kernel(variant: MoveVariant) -> Kernel:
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
