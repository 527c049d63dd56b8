"""Deals narrow rows out, stably, to ranges of segments, so that each range can be folded by a thread of its own."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from segred._codegen.binding import Function
from segred._codegen.fold import UNWEIGHTED, Variant, fold_arithmetic, packed_variant
from segred._core.device import Device
from segred._core.dtypes import INT64, DType
from segred._core.records import Fold, Ids, Pointer, Terms, kernel_rule, terms_of
from segred._core.tracing import maximum, minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, CPU, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_KEY_TYPE = np.dtype(np.uint16)
_FEWEST_THREADS, _RANGES_PER_THREAD = 8, 4
_CACHED_BYTES = 1 << 18  # of a range's totals
_WORK_PER_ROW = 16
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
    count = ((ids.bound - 1) >> bits) + 1
    ranges, stride = Ranges(count, bits, device.empty((count + 1,), INT64)), count + CACHE_LINE // 4
    moved = device.empty((1, ids.count, terms.width), fold.data if terms.weights is None else fold.accumulator)
    table, keys = device.zeros((threads, stride), INT64), device.empty((ids.count,), _KEY_TYPE)
    compiled = _partition_kernel(packed_variant(fold, terms, terms.width), ids.values.dtype)

    check = device.claim(kernel_rule(ids))
    _launch.run(device, compiled, threads, threads, _COUNT, terms, ids, bits, table, stride, None, None, check=check)
    # One thread would be left with most of the rows, after they had all been moved.
    if 2 * device.read(_launch.numpy(device, _to_places, table, ranges.starts)) > ids.count:
        return terms, ids, Ranges()
    _launch.run(device, compiled, threads, threads, _PLACE, terms, ids, bits, table, stride, moved, keys)
    return terms_of(moved, None, ids.count), ids._replace(values=keys), ranges


def _to_places(table: NDArray[Any], starts: NDArray[Any]) -> int:
    """Turn each chunk's counts into places, and return the largest range's count."""
    counts = table[:, : len(starts) - 1]
    sizes = counts.sum(0)
    starts[0], starts[1:] = 0, sizes.cumsum()
    counts[...] = counts.cumsum(0) - counts + starts[:-1]
    return int(sizes.max())


@functools.cache
def _partition_kernel(variant: Variant, id_type: DType) -> Function:
    ops, width, is_weighted = fold_arithmetic(CPU, variant), variant.vector_width, variant.weighting != UNWEIGHTED
    row_bytes = width * (variant.fold.accumulator if is_weighted else variant.fold.data).itemsize

    @kernel(variant, values=id_type, table=INT64, keys=_KEY_TYPE)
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
        modes, mine, faulty = keep_subnormals(), chunk * stride, False
        first, stop = share(ids.count, chunk, chunks), share(ids.count, chunk + 1, chunks)
        if step == _COUNT:
            for i in range(first, stop):
                key = int64(ids.values[i])
                if uint64(key) < uint64(ids.bound):
                    table[mine + (key >> bits)] += 1
                else:
                    faulty |= key >= 0
        else:
            for i in range(first, stop):
                key = int64(ids.values[i])
                if uint64(key) < uint64(ids.bound):
                    place = table[mine + (key >> bits)]
                    if place < ids.count:  # always, unless another thread is changing the ids
                        table[mine + (key >> bits)], keys[place] = place + 1, key & ((1 << bits) - 1)
                        prefetch(moved, place * row_bytes + 2 * CACHE_LINE)
                        if is_weighted:
                            ops.store(moved, place * width, ops.term(terms, 0, i, 0, 0))
                        else:
                            ops.store(moved, place * width, ops.read_row_or_zero(terms, 0, ops.find_row(terms, i), 0))
        restore_modes(modes)
        return faulty

    return partition_rows
