"""Copies selected rows, asking for each well before its turn."""

import functools

from segred._codegen.binding import Function
from segred._codegen.toolkits import Variant, fold_toolkit, gathering, stretch_of, variant_for
from segred._engine.records import Array, Pointer, Terms
from segred.cpu import _threads
from segred.cpu._intrinsics import CACHE_LINE, CPU, clamp, keep_subnormals, lanes_within, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_ROWS_AHEAD = 16
_WORK_PER_ROW = 16


def gather(terms: Terms, out: Array, rule: str | None) -> bool:
    """Fill `out`, and tell whether any index was out of range."""
    lanes = lanes_within(min(stretch_of(terms), CACHE_LINE // out.itemsize))
    compiled = _gather_kernel(variant_for(gathering(terms, out.dtype, rule), terms, lanes), lanes == terms.width)
    return bool(out.size) and _threads.spread(
        compiled, 2 * out.nbytes + terms.panels * terms.count * _WORK_PER_ROW, terms, out, stretch_of(terms)
    )


@functools.cache
def _gather_kernel(variant: Variant, one_block: bool) -> Function:
    ops, lanes, item_bytes = fold_toolkit(CPU, variant), variant.lanes, variant.fold.data.itemsize

    @kernel((variant, one_block))
    def gather_rows(task: int, tasks: int, terms: Terms, out: Pointer, stretch: int) -> int:
        modes, count, faulty = keep_subnormals(), terms.count, False
        width, stretch = (lanes, lanes) if one_block else (terms.width, stretch)
        low, high = share(terms.panels * count, task, tasks), share(terms.panels * count, task + 1, tasks)
        for panel in range(low // count, (high + count - 1) // count):
            for item in range(clamp(low - panel * count, 0, count), clamp(high - panel * count, 0, count)):
                row = ops.find_row(terms, item)
                later = ops.unchecked_row(terms, item + _ROWS_AHEAD if item + _ROWS_AHEAD < count else item)
                later_start = panel * terms.panel_stride + later * terms.row_stride
                faulty |= row < 0
                start, stretch_end = 0, stretch
                while start < width:
                    # A stretch's last block overlaps the one before, so that none needs a mask.
                    column = start if start + lanes < stretch_end else stretch_end - lanes
                    prefetch(terms.data, (later_start + start) * item_bytes)
                    values = ops.selected(terms, panel, item, row, column)
                    ops.store(out, (panel * count + item) * width + column, values)
                    start = column + lanes
                    stretch_end += stretch if start == stretch_end else 0
                if lanes > 1:
                    prefetch(terms.data, (later_start + width - 1) * item_bytes)
        restore_modes(modes)
        return faulty

    return gather_rows
