"""Exact sums as arrays of limbs, which can be kept and merged before they are rounded."""

import functools

from segred._codegen.limbs import Limbs, words_of
from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64
from segred._core.layout import contiguous, copy
from segred._core.records import Fold, Grouping, Pointer
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, clamp, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import Kernel, kernel

_ROWS_PER_CARRY = 1 << 20
_ROWS_AHEAD = 8
_WORK_PER_TERM = 32


def sums(device: Device, fold: Fold, values: Array, offsets: Array, order: Array) -> Array:
    """For (outer, rows, width) values and an int64 grouping, return (outer, segments, width * words) limbs."""
    (outer, _, width), grouping = values.shape, Grouping(offsets, order, offsets.size - 1)
    limbs = device.zeros((outer, grouping.segments, width * words_of(fold.accumulator)), INT64)
    if limbs.size:
        values, work = contiguous(device, values, fold.accumulator), outer * order.size * width * _WORK_PER_TERM
        _launch.spread(device, _adding_kernel(fold), work, values, values.shape, grouping, limbs)
    return limbs


def rounded(device: Device, fold: Fold, limbs: Array) -> Array:
    out = device.empty((*limbs.shape[:2], limbs.shape[2] // words_of(fold.accumulator)), fold.accumulator)
    if out.size:
        _launch.spread(device, _rounding_kernel(fold), 4 * limbs.nbytes, copy(device, limbs, INT64), out, out.size)
    return out


@functools.cache
def _adding_kernel(fold: Fold) -> Kernel:
    dtype, words = fold.accumulator, words_of(fold.accumulator)
    item_bytes = dtype.itemsize

    @CPU.bind()
    def add(target: Target, limbs: Memory, cell: Vec, values: Memory, at: Vec) -> None:
        Limbs(limbs, cell * words, dtype).add(values.load(at, dtype, 1))

    @CPU.bind()
    def carry(target: Target, limbs: Memory, cell: Vec) -> None:
        Limbs(limbs, cell * words, dtype).carry()

    @kernel(fold, offsets=INT64, order=INT64)
    def add_rows(
        task: int, tasks: int, values: Pointer, shape: tuple[int, int, int], grouping: Grouping, limbs: Pointer
    ) -> int:
        modes, (outer, rows, width), (offsets, order, segments) = keep_subnormals(), shape, grouping
        for job in range(share(outer * segments, task, tasks), share(outer * segments, task + 1, tasks)):
            first_row, stop = job // segments * rows, offsets[job % segments + 1]
            for i in range(offsets[job % segments], stop):
                later = first_row + order[clamp(i + _ROWS_AHEAD, 0, offsets[segments] - 1)]
                for line in range(0, width * item_bytes, CACHE_LINE):
                    prefetch(values, later * width * item_bytes + line)
                start = (first_row + order[i]) * width
                for column in range(width):
                    add(limbs, job * width + column, values, start + column)
                if (stop - 1 - i) % _ROWS_PER_CARRY == 0:
                    for column in range(width):
                        carry(limbs, job * width + column)
        restore_modes(modes)
        return 0

    return add_rows


@functools.cache
def _rounding_kernel(fold: Fold) -> Kernel:
    @CPU.bind()
    def round_one(target: Target, limbs: Memory, out: Memory, cell: Vec) -> None:
        out.store(cell, Limbs(limbs, cell * words_of(fold.accumulator), fold.accumulator).rounded(fold))

    @kernel(fold)
    def round_sums(task: int, tasks: int, limbs: Pointer, out: Pointer, count: int) -> int:
        modes = keep_subnormals()
        for cell in range(share(count, task, tasks), share(count, task + 1, tasks)):
            round_one(limbs, out, cell)
        restore_modes(modes)
        return 0

    return round_sums
