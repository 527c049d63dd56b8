"""Running sums: by tiles of grouped terms, or for narrow unsorted rows in one pass over them."""

import functools
from typing import Any

from segred._codegen.fold import Variant, fold_arithmetic, packed_variant, variant_for
from segred._codegen.running_sum import WRITE, RunningSums, plan_running_sums, tile_summer
from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, UINT32, DType
from segred._core.records import Fold, Grouping, Ids, Terms, kernel_rule
from segred._core.tracing import minimum
from segred.cpu import _group, _launch
from segred.cpu._intrinsics import CPU, clamp, keep_subnormals, restore_modes, share, vector_width_for
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import handled, readable
from segred.cpu._routine import routine
from segred.cpu._stream import LEVELS, MOST_ROWS, Carries, Rows, over_rows

_WORK_PER_ELEMENT = 32
_SUMMED_BYTES = 128  # of a row, as one vector
_STREAMED_BYTES = 32  # of a row that is summed sooner in input order than after a sort


def running_sums(device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, reverse: bool, out: Array) -> None:
    """Write each term's running sum to its row of `out`, which is contiguous. A dropped term's row is left as it is."""
    if handled(fold.out) != fold.out:
        wide = device.zeros(out.shape, handled(fold.out))
        running_sums(device, fold._replace(out=wide.dtype), terms, by, reverse, wide)
        return device.elementwise.assign(device, out, wide)
    terms = readable(device, terms)
    fold = fold._replace(data=terms.data.dtype)
    if isinstance(by, Ids) and not by.ascending:
        if grouping := _group.if_ascending(device, by):
            by = grouping
        elif terms.width * fold.total_bytes <= _STREAMED_BYTES and by.count <= MOST_ROWS:
            return _stream_sums(device, fold, terms, by, reverse, out)
    grouping = _group.by_id(device, by) if isinstance(by, Ids) else by
    variant = variant_for(fold, terms, vector_width_for(terms.width, _SUMMED_BYTES // max(fold.total_bytes, 4)))
    work, steps = plan_running_sums(device, variant, terms, grouping, reverse, out)
    compiled = _running_sum_kernel(variant, grouping.offsets.dtype, grouping.order is not None)
    for step in steps:
        size = out.size if step in (0, WRITE) else terms.outer * work.blocks * (work.tiles + grouping.segments)
        _launch.spread(device, compiled, size * _WORK_PER_ELEMENT, step, work)


def _stream_sums(device: Device, fold: Fold, terms: Terms, ids: Ids, reverse: bool, out: Array) -> None:
    row_bytes = int(terms.width) * fold.total_bytes
    threads = minimum(_launch.thread_count(device, out.size * _WORK_PER_ELEMENT), terms.outer)
    states, carries = (
        device.empty((threads, ids.bound, size), UINT8) for size in (_state_bytes(row_bytes), LEVELS * row_bytes)
    )
    compiled = _stream_kernel(packed_variant(fold, terms, terms.width), ids.values.dtype)
    _launch.run(
        device,
        compiled,
        threads,
        threads,
        terms,
        ids,
        reverse,
        out,
        states,
        carries,
        check=device.claim(kernel_rule(ids)),
    )


def _state_bytes(row_bytes: int) -> int:
    """A state is the total of the open run, and at its end a 32-bit count."""
    return 1 << (row_bytes + 3).bit_length()


@functools.cache
def _stream_kernel(variant: Variant, id_type: DType) -> Kernel:
    ops, width, fold = fold_arithmetic(CPU, variant), variant.vector_width, variant.fold
    row_bytes = width * fold.total_bytes
    state_bytes = _state_bytes(row_bytes)

    @routine((variant, id_type), terms=Terms, ids=Ids)
    def stream_sums(
        target: Target,
        task: Vec,
        tasks: Vec,
        terms: Any,
        ids: Any,
        reverse: Vec,
        out: Memory,
        states: Memory,
        carries: Memory,
    ) -> Vec:
        zero, nothing, faulty = task.like(0), ops.identity.rule(target), target.variable(task.like(0))
        states, carries = (
            each.shifted(task * ids.bound * size)
            for each, size in ((states, state_bytes), (carries, LEVELS * row_bytes))
        )

        def add(row: Vec, segment: Vec, term: Vec) -> None:
            state, counter = (states.shifted(segment * state_bytes + at) for at in (0, state_bytes - 4))
            earlier, above = counter.load(zero, UINT32, 1).astype(INT64), Carries(carries, segment, nothing)
            total = ops.load.rule(target, state, zero) + term
            counter.store(zero, (earlier + 1).astype(UINT32))
            out.store((outer_index * ids.count + row) * width, above.sum_with(earlier, total).astype(fold.out))
            above.close_if_full(earlier + 1, total, state)

        def read(row: Vec) -> Vec:
            return ops.term.rule(target, terms, outer_index, row, zero, zero)

        with target.counting(
            *(share.rule(target, terms.outer, each, tasks) for each in (task, task + 1))
        ) as outer_index:
            with target.counting(zero, ids.bound * state_bytes, state_bytes) as at:
                states.store(at, target.zeros(UINT8, state_bytes))
            rows = Rows(
                terms.data.shifted(outer_index * terms.outer_stride, fold.data),
                terms.row_stride * fold.data.itemsize,
                read,
            )
            faulty.value |= over_rows(ids, id_type, reverse, rows, Rows(states, zero + state_bytes), add)
        return faulty.value

    return stream_sums


@functools.cache
def _running_sum_kernel(variant: Variant, position: DType, permuted: bool) -> Kernel:
    sum_tile = tile_summer(CPU, variant, position, permuted, 1)

    @kernel((variant, permuted), offsets=position, order=position)
    def sum_tiles(task: int, tasks: int, step: int, work: RunningSums) -> int:
        modes, rows = keep_subnormals(), work.terms.outer * work.tiles
        low, high = share(rows * work.blocks, task, tasks), share(rows * work.blocks, task + 1, tasks)
        for row in range(low // work.blocks, (high + work.blocks - 1) // work.blocks):
            outer_index, tile = divmod(row, work.tiles)
            for block in range(
                clamp(low - row * work.blocks, 0, work.blocks), clamp(high - row * work.blocks, 0, work.blocks)
            ):
                sum_tile(step, work, tile, outer_index, block)
        restore_modes(modes)
        return 0

    return sum_tiles
