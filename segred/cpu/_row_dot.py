"""Dots pairs of selected rows, asking for each well before its turn."""

import functools

from segred._codegen.binding import Function
from segred._codegen.row_dot import DotVariant, dot_step, dot_variant, lone_sharing
from segred._codegen.toolkits import fold_toolkit
from segred._engine.records import Array, Pointer, Terms
from segred.cpu import _threads
from segred.cpu._intrinsics import CACHE_LINE, CPU, clamp, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_ROWS_AHEAD, _MOST_BYTES_AHEAD = 16, 512
_WORK_PER_ROW = 32


def row_dot(left: Terms, right: Terms, out: Array, exact: int) -> None:
    groups = out.shape[2]
    compiled = _dot_kernel(
        dot_variant(left, right, out.dtype, exact, lone_sharing(1 if exact else left.width // groups))
    )
    work = left.panels * left.count * (2 * left.width * out.itemsize + _WORK_PER_ROW)
    _threads.spread(compiled, work, left, right, out, groups)


@functools.cache
def _dot_kernel(variant: DotVariant) -> Function:
    step, left_ops, right_ops = (
        dot_step(CPU, variant),
        fold_toolkit(CPU, variant.left),
        fold_toolkit(CPU, variant.right),
    )
    left_bytes, right_bytes = variant.left.fold.data.itemsize, variant.right.fold.data.itemsize

    @CPU.function
    def ask_for(terms: Terms, panel: int, row: int, item_bytes: int) -> None:
        start = (panel * terms.panel_stride + row * terms.row_stride) * item_bytes
        size = clamp(terms.width * item_bytes, 0, _MOST_BYTES_AHEAD)
        for line in range(0, size, CACHE_LINE):
            prefetch(terms.data, start + line)
        prefetch(terms.data, start + size - 1)

    @kernel(variant)
    def dot_rows(task: int, tasks: int, left: Terms, right: Terms, out: Pointer, groups: int) -> int:
        modes, count, width = keep_subnormals(), left.count, left.width // groups
        low, high = share(left.panels * count, task, tasks), share(left.panels * count, task + 1, tasks)
        for panel in range(low // count, (high + count - 1) // count):
            for item in range(clamp(low - panel * count, 0, count), clamp(high - panel * count, 0, count)):
                later = clamp(item + _ROWS_AHEAD, 0, count - 1)
                ask_for(left, panel, left_ops.unchecked_row(left, later), left_bytes)
                ask_for(right, panel, right_ops.unchecked_row(right, later), right_bytes)
                for group in range(groups):
                    step(
                        left, right, out, (panel * count + item) * groups + group, panel, item, group * width, width, 0
                    )
        restore_modes(modes)
        return 0

    return dot_rows
