"""Folds that can be taken up again: each segment keeps the total of its open run at every level of the tree."""

import functools
from typing import Any

from numba import int64

from segred._codegen.fold import Variant, fold_arithmetic, stretch_of, variant_for
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64
from segred._core.layout import contiguous, copy
from segred._core.records import RUN, Fold, Grouping, Pointer, Terms
from segred._core.tracing import common_power_of_two
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, clamp, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import readable

_WIDEST_VECTOR, _ROWS_AHEAD, _MOST_BYTES_AHEAD = 16, 8, 512


def advanced(
    device: Device, fold: Fold, terms: Terms, grouping: Grouping, segments: Array, totals: Array, counts: Array
) -> Array:
    """Return the (outer, all segments, levels, width) totals after more terms, in an int64 grouping of `segments`.

    `counts` says how many terms each segment had before. A full run goes up a level only when the next one begins.
    """
    terms, out = readable(device, terms), copy(device, totals, fold.accumulator)
    vector_width = common_power_of_two(_WIDEST_VECTOR, stretch_of(terms))
    compiled = _advance_kernel(variant_for(fold._replace(data=terms.data.dtype), terms, vector_width))
    work = terms.outer * terms.count * terms.width * fold.data.itemsize
    _launch.spread(device, compiled, work, terms, grouping, segments, out, out.shape, contiguous(device, counts))
    return out


def closed(device: Device, fold: Fold, totals: Array, counts: Array) -> Array:
    """Return the (outer, segments, width) results. That of an empty segment is unspecified."""
    (outer, segments, _, width), work = totals.shape, copy(device, totals, fold.accumulator)
    out = device.empty((outer, segments, width), fold.accumulator)
    compiled = _close_kernel(Variant(fold._replace(data=fold.accumulator), 1, None, 0))
    _launch.spread(device, compiled, work.nbytes, work, work.shape, contiguous(device, counts), out)
    return out


@functools.cache
def pusher(variant: Variant) -> Any:
    ops = fold_arithmetic(CPU, variant)

    @CPU.bind()
    def push(target: Target, totals: Memory, at: Vec, level_stride: Vec, index: Vec, value: Vec) -> None:
        """Add term number `index` of a level. If that begins a new run, the old one goes up a level."""
        place, number, term = (target.variable(each) for each in (at, index, value))
        with target.as_long_as(lambda: number.value >= 0):
            total, begins = ops.load.rule(target, totals, place.value), (number.value & (RUN - 1)).equals(0)
            earlier = target.choose(begins, lambda: ops.identity.rule(target), lambda: total)
            ops.store.rule(target, totals, place.value, ops.combine.rule(target, earlier, term.value))
            number.value = where(begins, number.value / RUN - 1, index.like(-1))
            place.value, term.value = place.value + level_stride, total

    return push


@functools.cache
def _advance_kernel(variant: Variant) -> Kernel:
    ops, push, vector_width = fold_arithmetic(CPU, variant), pusher(variant), variant.vector_width
    item_bytes = variant.fold.data.itemsize

    @kernel(variant, offsets=INT64, order=INT64, segments=INT64, counts=INT64)
    def advance_runs(
        task: int,
        tasks: int,
        terms: Terms,
        grouping: Grouping,
        segments: Pointer,
        totals: Pointer,
        shape: tuple[int, int, int, int],
        counts: Pointer,
    ) -> int:
        modes, (offsets, order, present), (outer, bound, levels, width) = keep_subnormals(), grouping, shape
        for job in range(share(outer * present, task, tasks), share(outer * present, task + 1, tasks)):
            outer_index, number = divmod(job, present)
            at, earlier = (outer_index * bound + segments[number]) * levels * width, counts[segments[number]]
            for i in range(offsets[number], offsets[number + 1]):
                later = ops.element(terms, outer_index, order[clamp(i + _ROWS_AHEAD, 0, offsets[present] - 1)], 0)
                for byte in range(0, clamp(width * item_bytes, 0, _MOST_BYTES_AHEAD), CACHE_LINE):
                    prefetch(terms.data, later * item_bytes + byte)
                for column in range(0, width, vector_width):
                    term = ops.term(terms, outer_index, order[i], column, ops.weight_group(terms, column))
                    push(totals, at + column, width, earlier + i - offsets[number], term)
        restore_modes(modes)
        return 0

    return advance_runs


@functools.cache
def _close_kernel(variant: Variant) -> Kernel:
    ops, push = fold_arithmetic(CPU, variant), pusher(variant)

    @kernel(variant, counts=INT64)
    def close_runs(
        task: int, tasks: int, totals: Pointer, shape: tuple[int, int, int, int], counts: Pointer, out: Pointer
    ) -> int:
        modes, (outer, bound, levels, width) = keep_subnormals(), shape
        for cell in range(share(outer * bound * width, task, tasks), share(outer * bound * width, task + 1, tasks)):
            row, column = divmod(cell, width)
            at, length = row * levels * width + column, int64(counts[row % bound])
            while length > RUN:
                length = (length + RUN - 1) // RUN
                push(totals, at + width, width, length - 1, ops.load(totals, at))
                at += width
            ops.store(out, cell, ops.load(totals, at))
        restore_modes(modes)
        return 0

    return close_runs
