"""Combines unsorted terms into their totals with atomics: in a block's own cache if they find room there."""

import functools
import itertools
from typing import Any, NamedTuple

from numba import int32, int64, uint8

from segred._codegen.fold import Variant, fold_arithmetic
from segred._core.dtypes import INT64, DType
from segred._core.records import Ids, Pointer, Terms
from segred._core.tracing import ceil_div, maximum, minimum
from segred.cuda._atomic_totals import Totals, atomic_arithmetic, total_type_of
from segred.cuda._atomics import add_to, add_to_count, claim_slot
from segred.cuda._check import breaks_rule
from segred.cuda._intrinsics import GPU, WARP, pointer, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

_CACHED_BYTES = 16 << 10  # of totals, in each block
_stamps = itertools.count(1 << 62)


class _Scatter(NamedTuple):
    parts: int  # of the rows, which go to them in turn
    slots: int  # of the cache, that are in use
    copy_bits: int  # a total has 2 ** copy_bits slots, for different lanes
    # The stamp is written there if vector atomics have left out any terms. So that word needs no clearing.
    left_out: Pointer = None
    stamp: int = 0
    only_tiny: int = False


def _cache_slots(variant: Variant) -> int:
    return min(
        tuning.atomic_cache_slots, _CACHED_BYTES // (variant.vector_width * total_type_of(variant.fold).itemsize)
    )


def scatter_terms(device: Launcher, variant: Variant, vectorised: bool, terms: Terms, ids: Ids, to: Totals) -> None:
    compiled, slots = scatter_kernel(variant, ids.values.dtype, vectorised), _cache_slots(variant)
    at_once = device.hardware.multiprocessors * tuning.atomic_blocks_per_sm * compiled.threads
    parts = minimum(ceil_div(ids.count, tuning.atomic_batch), maximum(at_once // to.vectors, 1))
    totals = ids.bound * to.vectors
    copy_bits = minimum(slots // (2 * totals + 1), WARP // 2).bit_length()
    scatter = _Scatter(parts, minimum(totals << copy_bits, slots), copy_bits)
    if vectorised:
        stamp: Any = device.trace.call(next, _stamps)
        scatter = scatter._replace(left_out=device.empty((1,), INT64), stamp=stamp)
    device.cover(compiled, parts * to.vectors, terms, ids, to, scatter)
    if vectorised:  # even adding a zero would flush a subnormal total, so those are made only afterwards
        again = to._replace(counted=False, flag=None), scatter._replace(only_tiny=True)
        device.cover(compiled, parts * to.vectors, terms, ids, *again)


@functools.cache
def scatter_kernel(variant: Variant, id_type: DType, vectorised: bool) -> Kernel:
    threads, each, slots, vector_width = (
        tuning.atomic_threads,
        tuning.atomic_batch,
        _cache_slots(variant),
        variant.vector_width,
    )
    ops, atomic = fold_arithmetic(GPU, variant), atomic_arithmetic(variant, id_type, vectorised, each)
    cached_bytes, slot_bits = slots * vector_width * total_type_of(variant.fold).itemsize, slots.bit_length() - 1

    @kernel(threads, (variant, vectorised), values=id_type, counts=INT64, left_out=INT64)
    def scatter_rows(terms: Terms, ids: Ids, to: Totals, scatter: _Scatter) -> None:
        """Each slot of a block's cache keeps the first total that asks for it. A crowded one is likely to."""
        if scatter.only_tiny and scatter.left_out[0] != scatter.stamp:
            return
        cached = pointer(cuda.shared.array(cached_bytes, uint8, alignment=16))
        tags, counts = pointer(cuda.shared.array(slots, int32)), pointer(cuda.shared.array(slots, int32))
        slot = int64(cuda.threadIdx.x)
        while slot < scatter.slots:
            tags[slot], counts[slot] = -1, 0
            atomic.overwrite(cached, slot * vector_width, ops.identity())
            slot += threads
        cuda.syncthreads()

        first, outer_index, column, group = atomic.locate(terms, to)
        keys, batch, copies = atomic.declare_keys(), atomic.declare_terms(), 1 << scatter.copy_bits
        base, counting = outer_index * ids.bound * terms.width + column, to.counted != 0 and outer_index + column == 0
        first, faulty, has_tiny = first if first < scatter.parts else ids.count, False, False
        while first < ids.count:
            for k in range(each):
                item = min(first + k * scatter.parts, ids.count - 1)
                keys[k], batch[k] = ids.values[item], ops.term(terms, outer_index, item, column, group)
            for k in range(each):
                faulty |= breaks_rule(ids, keys[k], keys[k])
                if 0 <= keys[k] < ids.bound and first + k * scatter.parts < ids.count:
                    atomic.note_identity(to, keys[k], batch[k])
                    has_tiny |= atomic.any_tiny(batch[k], False)
                    term, at = atomic.of_size(batch[k], scatter.only_tiny), base + keys[k] * terms.width
                    number = at // vector_width
                    slot = (number << scatter.copy_bits | cuda.threadIdx.x & (copies - 1)) & (slots - 1)
                    if claim_slot(tags, slot, -1, number >> slot_bits) == number >> slot_bits:
                        atomic.combine_into_shared(cached, slot * vector_width, term)
                        if counting:
                            add_to_count(counts, slot, 1)
                    else:
                        atomic.combine_into(to.totals, at, term, not scatter.only_tiny)
                        if counting:
                            add_to(to.counts, keys[k], 1)
            first += each * scatter.parts
        if faulty:
            report_fault(to.flag)
        if has_tiny and not scatter.only_tiny:
            scatter.left_out[0] = scatter.stamp
        cuda.syncthreads()

        slot = cuda.threadIdx.x * copies
        while slot < scatter.slots:
            total, tag, count = ops.identity(), -1, 0
            for copy in range(slot, slot + copies):
                total = ops.combine(total, atomic.read(cached, copy * vector_width))
                tag, count = max(tag, tags[copy]), count + counts[copy]
            if tag >= 0:
                at = (tag << slot_bits | slot >> scatter.copy_bits) * vector_width
                atomic.combine_into(to.totals, at, total, not scatter.only_tiny)
                if count:
                    add_to(to.counts, quotient(at, terms.width), count)
            slot += threads * copies

    return scatter_rows
