"""Chooses how to fold on the CPU, where every path keeps the fixed order."""

import functools

import numpy as np

from segred._codegen.exact_fallback import Fallback, exact_fallback_step, plan_exact_fallback
from segred._codegen.fold import Variant, variant_for
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT16, FLOAT32, UINT8, DType
from segred._core.layout import contiguous
from segred._core.records import KEPT, Epilogue, Fold, Grouping, Ids, Terms, segment_count, with_data
from segred._core.tracing import ceil_div, minimum
from segred.cpu import _fold_chunks, _fold_grouped, _fold_scatter, _group, _launch, _partition
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import handled, readable, swapped

_WORK_PER_ELEMENT = 32
_SLABS, _LEAST_FOR_SLABS, _SLAB_COLUMNS = 8, 4 << 20, 16


def prefers_ids(device: Device, count: int, row_bytes: int) -> bool:
    """Tell whether to fold rows of this size by their ids, even though a grouping with an order is at hand."""
    return _fold_scatter.is_narrow(device, count, row_bytes)


def reduce(device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, epilogue: Epilogue) -> Array:
    """Return the (outer, segments, width) results."""
    if FLOAT16 in (fold.data, fold.out) and handled(FLOAT16) != FLOAT16:
        fill, wide = epilogue.fill, fold._replace(data=handled(fold.data), out=handled(fold.out))
        if fold.out == FLOAT16:
            fill = int(np.uint16(int(fill)).view(FLOAT16).astype(FLOAT32).view(np.uint32))
        terms = readable(device, terms, wide.data)
        return contiguous(device, reduce(device, wide, terms, by, epilogue._replace(fill=fill)), fold.out)
    out = device.empty((terms.outer, segment_count(by), terms.width), fold.out)
    if (other_way := swapped(terms)) is None:
        _reduce_into(device, fold, terms, by, epilogue, device.expect_result(out) if fold.exact else out)
    else:
        _reduce_swapped(device, fold, other_way, by, epilogue, device.expect_result(out))
    return out


def _reduce_swapped(
    device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, epilogue: Epilogue, out: Array
) -> None:
    """Fill the transposed results. Large ones are folded and transposed a slab at a time."""
    axis, cells = 2 if terms.width > 1 else 0, terms.outer * terms.width
    slab = cells if out.nbytes < _LEAST_FOR_SLABS else ceil_div(cells, _SLABS)
    if axis:
        slab = minimum(ceil_div(slab, _SLAB_COLUMNS) * _SLAB_COLUMNS, cells)
    terms = terms._replace(width=slab) if axis else terms._replace(outer=slab)
    if (
        isinstance(by, Ids)
        and slab < cells
        and (by.ascending or not prefers_ids(device, by.count, terms.width * fold.total_bytes))
    ):
        by = _group.by_id(device, by)
    results, done = device.empty((terms.outer, segment_count(by), terms.width), fold.out), 0
    while done < cells:
        start, done = minimum(done, cells - slab), done + slab  # the last may overlap the one before
        _reduce_into(device, fold, with_data(terms, terms.data.along(axis, start, slab)), by, epilogue, results)
        device.elementwise.assign(device, out.along(2 - axis, start, slab), results.transpose())


def _reduce_into(device: Device, fold: Fold, terms: Terms, by: Ids | Grouping, epilogue: Epilogue, out: Array) -> None:
    terms = readable(device, terms, fold.data)
    epilogue = epilogue._replace(needs_fallback=device.zeros((1,), UINT8)) if fold.exact else epilogue
    if isinstance(by, Ids) and not by.ascending:
        _fold_unsorted(device, fold, terms, by, epilogue, out)
    else:
        by = _group.by_id(device, by) if isinstance(by, Ids) else by
        _fold_grouped.fold_grouped(device, fold, terms, by, epilogue, out)
    if fold.exact and device.read(_launch.numpy(device, np.ndarray.item, epilogue.needs_fallback)):
        grouping = _group.by_id(device, by) if isinstance(by, Ids) else by
        work, steps = plan_exact_fallback(device, fold, terms, grouping, epilogue, out)
        compiled = _exact_fallback_kernel(variant_for(fold, terms, 1), grouping.offsets.dtype)
        for step in steps:
            _launch.spread(device, compiled, terms.outer * terms.count * terms.width * _WORK_PER_ELEMENT, work, *step)


def _fold_unsorted(device: Device, fold: Fold, terms: Terms, ids: Ids, epilogue: Epilogue, out: Array) -> None:
    if grouping := _group.if_ascending(device, ids):
        _fold_grouped.fold_grouped(device, fold, terms, grouping, epilogue, out)
    elif not _fold_scatter.suits(device, fold, terms, ids):
        _fold_grouped.fold_grouped(device, fold, terms, _group.by_id(device, ids), epilogue, out)
    elif (chunks := _fold_chunks.chunk_count(device, terms, ids)) > 1:
        _fold_chunks.fold_chunks(device, fold, terms, ids, chunks, epilogue, out)
    else:
        dealt, ids, ranges = _partition.if_quicker(device, fold, terms, ids)
        if ranges.starts is not None and terms.weights is not None:  # they are weighed already
            fold = fold._replace(missing=KEPT)
        _fold_scatter.fold_scatter(device, fold, dealt, ids, ranges, epilogue, out)


@functools.cache
def _exact_fallback_kernel(variant: Variant, position: DType) -> Kernel:
    recompute = exact_fallback_step(CPU, variant, position)

    @kernel(variant, offsets=position)
    def exact_fallback(task: int, tasks: int, work: Fallback, step: int, count: int) -> int:
        modes = keep_subnormals()
        for outer_index in range(work.terms.outer):
            for number in range(share(count, task, tasks), share(count, task + 1, tasks)):
                recompute(work, step, number, outer_index, 0, work.terms.width)
        restore_modes(modes)
        return 0

    return exact_fallback
