"""Copies selected rows, or dots pairs of them, asking for each row well before its turn."""

import functools
from typing import Any

from segred._codegen.fold import Variant, fold_arithmetic, gather_types, stretch_of, variant_for
from segred._codegen.row_dot import DotVariant, dot_step, dot_variant, lone_sharing
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import DType
from segred._core.layout import contiguous, reshaped
from segred._core.records import Pointer, Terms, index_rule
from segred.cpu import _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    clamp,
    keep_subnormals,
    over_columns,
    over_share,
    prefetch,
    restore_modes,
    share,
    vector_width_for,
)
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import handled, only_selected, readable
from segred.cpu._routine import routine

_ROWS_AHEAD, _MOST_BYTES_AHEAD = 16, 512
_WORK_PER_ROW, _WORK_PER_DOT = 16, 32


def as_table(device: Device, array: Array, axis: int, indices: Array, outer: int, width: int) -> tuple[Array, Array]:
    """Return an array as the (outer, rows, width) data of terms, and indices that select the same rows from that."""
    if array.try_reshape((outer, array.shape[axis], width)) is None:
        array, indices = only_selected(device, array, axis, indices)
    return reshaped(device, array, (outer, array.shape[axis], width)), indices


def rows(device: Device, terms: Terms, dtype: DType, rule: str | None = None) -> Array:
    """Return the (outer, count, width) terms themselves. One whose index is out of range is 0.

    An elementwise `rule` takes the place of the multiplication. There is then a weight of any type for each element,
    as the rule's first operand.
    """
    out, terms = device.empty((terms.outer, terms.count, terms.width), handled(dtype)), readable(device, terms)
    if out.size:
        vector_width = vector_width_for(stretch_of(terms), CACHE_LINE // out.dtype.itemsize)
        variant = variant_for(gather_types(terms, out.dtype), terms, vector_width)._replace(rule=rule)
        compiled = _gather_kernel(variant, terms.width == vector_width)
        work = 2 * out.nbytes + terms.outer * terms.count * _WORK_PER_ROW
        check = None if terms.indices is None else device.claim(index_rule(terms))
        _launch.spread(device, compiled, work, terms, out, stretch_of(terms), check=check)
    return contiguous(device, out, dtype)


@functools.cache
def _gather_kernel(variant: Variant, one_block: bool) -> Kernel:
    ops, vector_width, item_bytes = fold_arithmetic(CPU, variant), variant.vector_width, variant.fold.data.itemsize

    @routine((variant, one_block), terms=Terms)
    def gather_rows(target: Target, task: Vec, tasks: Vec, terms: Any, out: Memory, stretch: Vec) -> Vec:
        count, faults = terms.count, target.variable(task.like(0))
        width, stretch = (task.like(vector_width),) * 2 if one_block else (terms.width, stretch)

        def copy_rows(outer_index: Vec, start: Vec, stop: Vec) -> None:
            with target.counting(start, stop) as item:
                row, ahead = ops.find_row.rule(target, terms, item), item + _ROWS_AHEAD
                later = ops.unchecked_row.rule(target, terms, where(ahead < count, ahead, item))
                later_start = outer_index * terms.outer_stride + later * terms.row_stride
                faults.value |= row
                with over_columns(vector_width, width, stretch) as column:
                    prefetch.rule(target, terms.data, (later_start + column) * item_bytes)
                    values = ops.selected.rule(target, terms, outer_index, item, row, column)
                    out.store((outer_index * count + item) * width + column, values)
                if vector_width > 1:
                    prefetch.rule(target, terms.data, (later_start + width - 1) * item_bytes)

        over_share(terms.outer, count, task, tasks, copy_rows)
        return faults.value >> 63 & 1

    return gather_rows


def row_dots(device: Device, left: Terms, right: Terms, groups: int, dtype: DType, exact: int) -> Array:
    """Return the (outer, count, groups) dots of equal shares of two rows, computed in `dtype`."""
    out = device.empty((left.outer, left.count, groups), dtype)
    left = readable(device, left)
    right = readable(device, right)
    compiled = _dot_kernel(dot_variant(left, right, dtype, exact, lone_sharing(1 if exact else left.width // groups)))
    work = left.outer * left.count * (2 * left.width * dtype.itemsize + _WORK_PER_DOT)
    _launch.spread(device, compiled, work, left, right, out, groups)
    return out


@functools.cache
def _dot_kernel(variant: DotVariant) -> Kernel:
    step = dot_step(CPU, variant)
    left_ops = fold_arithmetic(CPU, variant.left)
    right_ops = fold_arithmetic(CPU, variant.right)
    left_bytes, right_bytes = variant.left.fold.data.itemsize, variant.right.fold.data.itemsize

    @CPU.function
    def ask_for(terms: Terms, outer_index: int, row: int, item_bytes: int) -> None:
        start = (outer_index * terms.outer_stride + row * terms.row_stride) * item_bytes
        size = clamp(terms.width * item_bytes, 0, _MOST_BYTES_AHEAD)
        for line in range(0, size, CACHE_LINE):
            prefetch(terms.data, start + line)
        prefetch(terms.data, start + size - 1)

    @kernel(variant)
    def dot_rows(task: int, tasks: int, left: Terms, right: Terms, out: Pointer, groups: int) -> int:
        modes, count, width = keep_subnormals(), left.count, left.width // groups
        low, high = share(left.outer * count, task, tasks), share(left.outer * count, task + 1, tasks)
        for outer_index in range(low // count, (high + count - 1) // count):
            for item in range(clamp(low - outer_index * count, 0, count), clamp(high - outer_index * count, 0, count)):
                later = clamp(item + _ROWS_AHEAD, 0, count - 1)
                ask_for(left, outer_index, left_ops.unchecked_row(left, later), left_bytes)
                ask_for(right, outer_index, right_ops.unchecked_row(right, later), right_bytes)
                for group in range(groups):
                    step(
                        left,
                        right,
                        out,
                        (outer_index * count + item) * groups + group,
                        outer_index,
                        item,
                        group * width,
                        width,
                        0,
                    )
        restore_modes(modes)
        return 0

    return dot_rows
