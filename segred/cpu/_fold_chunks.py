"""Folds narrow unsorted rows into few segments, a chunk of the rows to each thread."""

import functools
from typing import Any, NamedTuple

from segred._codegen import rules
from segred._codegen.fold import Variant, fold_arithmetic, packed_variant
from segred._codegen.vec import Target, Vec
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, UINT32, DType
from segred._core.records import Epilogue, Fold, Ids, Pointer, Terms, kernel_rule
from segred.cpu import _chunks, _launch
from segred.cpu._chunks import HALVES, Chunks, Logs, rows_of, tally_of
from segred.cpu._intrinsics import CPU
from segred.cpu._jit import Kernel
from segred.cpu._mirror import as_minimum, mirrored
from segred.cpu._routine import routine
from segred.cpu._stream import LEVELS, Carries, Rows, over_rows

_WORK_PER_ROW = 16


class _Sums(NamedTuple):
    """What the replay keeps for each segment."""

    counts: Pointer
    totals: Pointer
    carries: Pointer


def chunk_count(device: Device, terms: Terms, ids: Ids) -> int:
    if terms.outer > 1 or terms.head is not None:
        return 1
    return _chunks.chunk_count(device, ids, _launch.thread_count(device, ids.count * _WORK_PER_ROW))


def fold_chunks(device: Device, fold: Fold, terms: Terms, ids: Ids, count: int, epilogue: Epilogue, out: Array) -> None:
    fold, mirror = as_minimum(fold._replace(data=terms.data.dtype))
    variant, id_type = packed_variant(fold, terms, terms.width), ids.values.dtype
    row_bytes = variant.vector_width * fold.total_bytes
    chunks = _chunks.allocate(device, ids, count, UINT32.itemsize, row_bytes)
    _launch.run(device, _counting_kernel(id_type), (count - 1) * HALVES, count, ids, chunks)
    check = device.claim(kernel_rule(ids))
    _launch.run(device, _adding_kernel(variant, id_type), count, count, terms, ids, chunks, mirror, check=check)
    totals, carries = (device.empty((ids.bound, size), UINT8) for size in (row_bytes, LEVELS * row_bytes))
    sums = _Sums(device.zeros((ids.bound,), INT64), totals, carries)
    replay = _replay_kernel(Variant(fold._replace(data=fold.accumulator), variant.vector_width, None, 0))
    _launch.call(device, replay, ids, chunks, sums, mirror, epilogue, out)


@functools.cache
def _counting_kernel(id_type: DType) -> Kernel:
    @routine(id_type, ids=Ids, chunks=Chunks)
    def count_half(target: Target, half: Vec, halves: Vec, ids: Any, chunks: Any) -> None:
        counts = tally_of(chunks, half, zero := half.like(0))

        def count(row: Vec, segment: Vec, _: Vec) -> None:
            counts.store(segment, counts.load(segment, UINT32, 1) + 1)

        over_rows(ids, id_type, zero, None, None, count, rows_of(ids, half, chunks.count * HALVES))

    return count_half


@functools.cache
def _adding_kernel(variant: Variant, id_type: DType) -> Kernel:
    ops, fold = fold_arithmetic(CPU, variant), variant.fold

    @routine((variant, id_type), terms=Terms, ids=Ids, chunks=Chunks)
    def add_chunk(target: Target, chunk: Vec, count: Vec, terms: Any, ids: Any, chunks: Any, mirror: Vec) -> Vec:
        zero = chunk.like(0)
        stride = zero + variant.vector_width if variant.packed else terms.row_stride
        rows = Rows(
            terms.data,
            stride * fold.data.itemsize,
            lambda row: ops.term.rule(target, terms, zero, row, zero, zero),
            variant.vector_width * fold.data.itemsize,
        )
        return Logs(chunks, ids, ops.identity.rule(target)).write(
            chunk, id_type, rows, lambda total, _, term: rules.combine(fold, total, mirrored(fold, term, mirror))
        )

    return add_chunk


@functools.cache
def _replay_kernel(variant: Variant) -> Kernel:
    ops, fold, width = fold_arithmetic(CPU, variant), variant.fold, variant.vector_width

    @routine(variant, ids=Ids, chunks=Chunks, sums=_Sums, epilogue=Epilogue)
    def replay(target: Target, ids: Any, chunks: Any, sums: Any, mirror: Vec, epilogue: Any, out: Pointer) -> None:
        nothing, zero, combine = ops.identity.rule(target), mirror.like(0), functools.partial(rules.combine, fold)

        def add(segment: Vec, rows: Vec, total: Vec) -> None:
            place = sums.totals.shifted(segment * (width * fold.total_bytes))
            count = sums.counts.load(segment, INT64, 1)
            sums.counts.store(segment, count + rows)
            total = combine(ops.load.rule(target, place, zero), total)
            Carries(sums.carries, segment, nothing, combine).close_if_full(count + rows, total, place)

        with target.counting(zero, ids.bound) as segment:
            ops.store.rule(target, sums.totals, segment * width, nothing)
        Logs(chunks, ids, nothing).replay(add)
        with target.counting(zero, ids.bound) as segment:
            count, total = sums.counts.load(segment, INT64, 1), ops.load.rule(target, sums.totals, segment * width)
            total = Carries(sums.carries, segment, nothing, combine).sum_with(count, total)
            ops.finish.rule(target, out, segment * width, mirrored(fold, total, mirror), count, epilogue)

    return replay
