"""Deals narrow rows out, stably, to ranges of segments, so that each range can be folded by a thread of its own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64
from numpy.typing import NDArray

from segred._codegen.fold import UNWEIGHTED, Variant, fold_arithmetic, packed_variant
from segred._codegen.vec import Memory, Target, Vec
from segred._core.device import Device
from segred._core.dtypes import INT64, DType
from segred._core.records import Fold, Ids, Pointer, Terms, kernel_rule, terms_of
from segred._core.tracing import maximum, minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, advance, in_batches, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import Kernel, kernel

_KEY_TYPE = np.dtype(np.uint16)
_FEWEST_THREADS, _RANGES_PER_THREAD = 8, 2
_CACHED_BYTES = 1 << 18  # of a range's totals
_WORK_PER_ROW, _BYTES_AHEAD = 16, 1024
_SAMPLE = 512
_COUNT, _PLACE = range(2)


class Ranges(NamedTuple):
    """Range r has the segments from ``r << bits`` on, and the rows from ``starts[r]`` on. Its ids count from 0."""

    count: int = 0  # type: ignore[assignment]
    bits: int = 0
    starts: Pointer = None


def if_quicker(device: Device, fold: Fold, terms: Terms, ids: Ids) -> tuple[Terms, Ids, Ranges]:
    """Return the terms and ids by range; or as they are, with no ranges."""
    threads = _launch.thread_count(device, ids.count * _WORK_PER_ROW)
    if threads < _FEWEST_THREADS or terms.outer > 1 or ids.bound < _FEWEST_THREADS:
        return terms, ids, Ranges()
    most = minimum(_CACHED_BYTES // (terms.width * fold.total_bytes), ids.bound // (threads * _RANGES_PER_THREAD))
    bits = minimum(maximum(most, 1).bit_length() - 1, 8 * _KEY_TYPE.itemsize)
    if device.read(_launch.numpy(device, _is_lopsided, ids.values, bits)):
        return terms, ids, Ranges()
    count = ((ids.bound - 1) >> bits) + 1
    ranges, stride = Ranges(count, bits, device.empty((count + 1,), INT64)), count + CACHE_LINE // 4
    moved = device.empty((1, ids.count, terms.width), fold.data if terms.weights is None else fold.accumulator)
    table, keys = device.zeros((threads, stride), INT64), device.empty((ids.count,), _KEY_TYPE)
    compiled = _partition_kernel(packed_variant(fold, terms, terms.width), ids.values.dtype)

    check = device.claim(kernel_rule(ids))
    _launch.run(device, compiled, threads, threads, _COUNT, terms, ids, bits, table, stride, None, None, check=check)
    _launch.numpy(device, _to_places, table, ranges.starts)
    _launch.run(device, compiled, threads, threads, _PLACE, terms, ids, bits, table, stride, moved, keys)
    return terms_of(moved, None, ids.count), ids._replace(values=keys), ranges


def _is_lopsided(ids: NDArray[Any], bits: int) -> bool:
    """Guess from a sample whether one thread would be left with most of the rows, after they had all been moved."""
    sample = ids[:: len(ids) // _SAMPLE | 1] >> bits
    return 2 * np.unique_counts(sample).counts.max() > len(sample)


def _to_places(table: NDArray[Any], starts: NDArray[Any]) -> None:
    """Turn each chunk's counts into places."""
    counts = table[:, : len(starts) - 1]
    starts[0], starts[1:] = 0, counts.sum(0).cumsum()
    counts[...] = counts.cumsum(0) - counts + starts[:-1]


@functools.cache
def _partition_kernel(variant: Variant, id_type: DType) -> Kernel:
    ops, width, is_weighted = fold_arithmetic(CPU, variant), variant.vector_width, variant.weighting != UNWEIGHTED
    row_bytes = width * (variant.fold.accumulator if is_weighted else variant.fold.data).itemsize

    def for_each_key(ids: Any, start: Vec, stop: Vec, step: Callable[[Vec, Vec], None]) -> Vec:
        """Take a step for each id in range, and return a negative number if any was too large."""
        target, faults = start.target, start.target.variable(start.like(0))

        def take_batch(first: Vec, size: int) -> None:
            prefetch.rule(target, ids.values, first * id_type.itemsize + _BYTES_AHEAD)
            for k, key in enumerate([ids.values.load(first + k, id_type, 1).astype(INT64) for k in range(size)]):
                with target.either(key.bits() < ids.bound.bits(), likely=True) as (in_range, out_of_range):
                    with in_range:
                        step(first + k, key)
                    with out_of_range:
                        faults.value |= ~key

        in_batches(start, stop, take_batch)
        return faults.value

    @CPU.bind(int64)
    def count(target: Target, ids: Any, bits: Vec, counts: Memory, start: Vec, stop: Vec) -> Vec:
        return for_each_key(
            ids, start, stop, lambda i, key: counts.store(key >> bits, counts.load(key >> bits, INT64, 1) + 1)
        )

    @CPU.bind()
    def place(
        target: Target,
        terms: Any,
        ids: Any,
        bits: Vec,
        places: Memory,
        start: Vec,
        stop: Vec,
        moved: Memory,
        keys: Memory,
    ) -> None:
        zero, mask = start.like(0), (start.like(1) << bits) - 1

        def move(i: Vec, key: Vec) -> None:
            if is_weighted:
                row = ops.term.rule(target, terms, zero, i, zero, zero)
            else:
                row = ops.read_term.rule(target, terms, zero, i, zero)
            at = places.load(key >> bits, INT64, 1)
            with target.when(at < ids.count, likely=True):  # always, unless another thread is changing the ids
                places.store(key >> bits, at + 1)
                keys.store(at, (key & mask).astype(_KEY_TYPE))
                moved.store(at * width, row)
                prefetch.rule(target, moved, at * row_bytes + 2 * CACHE_LINE)
                prefetch.rule(target, keys, at * _KEY_TYPE.itemsize + CACHE_LINE)

        for_each_key(ids, start, stop, move)

    @kernel(variant, table=INT64)
    def partition_rows(
        chunk: int,
        chunks: int,
        step: int,
        terms: Terms,
        ids: Ids,
        bits: int,
        table: Pointer,
        stride: int,
        moved: Pointer,
        keys: Pointer,
    ) -> int:
        mine, first, stop = (
            advance(table, chunk * stride),
            share(ids.count, chunk, chunks),
            share(ids.count, chunk + 1, chunks),
        )
        if step == _COUNT:
            return count(ids, bits, mine, first, stop) < 0
        modes = keep_subnormals()
        place(terms, ids, bits, mine, first, stop, moved, keys)
        restore_modes(modes)
        return 0

    return partition_rows
