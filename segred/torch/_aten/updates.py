"""Reduces values into a tensor of any strides, at places that are described as in PyTorch's advanced indexing."""

import math
from collections.abc import Sequence

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import BOOL
from segred._ops.reduce.folds import Layout, reduction_for
from segred._ops.scatter.steps import Index, Places, scatter, span_of
from segred.torch._aten.overlap import may_overlap_itself
from segred.torch._aten.routes import require


def update(
    device: Device,
    operation: str,
    target: Array,
    strides: Shape,
    indices: Sequence[Index],
    values: Array,
    include_self: bool = True,
    wraps: bool = False,
    in_place: bool = True,
) -> Array:
    """Reduce values into elements that are found as in `Places`, but by strides in bytes.

    Unless it is in place, the target is contiguous, and the values reach along all of its other axes.
    """
    dtype, shape = target.dtype, values.shape
    require(values.dtype == dtype and target.aligned_width(1) == 1)
    require(not (dtype.kind == "c" and operation in ("min", "max")) and (dtype, operation) != (BOOL, "mean"))
    if not values.size:
        return target
    require(all(index.length for index in indices))
    indices = [index._replace(values=index.values.without_repeats()) for index in indices]
    span = span_of([index.values.shape for index in indices], [i for i, stride in enumerate(strides) if not stride])

    frame = target.view(shape, strides)
    if may_overlap_itself(target):  # each element of its memory is then a cell, whichever positions name it
        span = slice(0, len(shape))
    elif target.given_strides is not None:
        order, span = _in_memory_order(strides, span, max(index.stride for index in indices))
        frame, values = frame.transpose(*order), values.transpose(*order)
        indices = [index._replace(values=index.values.transpose(*order)) for index in indices]

    # Axes around the span that do not merge into whole rows join it.
    spans = (slice(start, stop) for stop in range(span.stop, len(shape) + 1) for start in range(span.start, -1, -1))
    span, rows = next((each, rows) for each in spans if (rows := _cell_rows(frame, each, indices)))
    unit, shape, strides = rows.strides[1], frame.shape, frame.strides
    in_span = [Index(index.values.only_axes(span), index.length, index.stride // unit) for index in indices]
    places = Places(
        shape[span], tuple(each // unit for each in strides[span]), in_span, rows.shape[1], wraps, insists=True
    )
    reduction = reduction_for(operation, dtype, dtype, 0)._replace(floors=True)
    layout = Layout(values, None, None, shape[: span.start], shape[span], shape[span.stop :])
    return scatter(device, reduction, rows, layout, places, include_self, in_place).view(target.shape, None)


def _in_memory_order(strides: Shape, span: slice, index_stride: int) -> tuple[list[int], slice]:
    """Sort the other axes around the span. Its own keep their order, which is that of the terms."""
    spanned = list(range(len(strides))[span])
    others = sorted(
        (axis for axis in range(len(strides)) if axis not in spanned), key=strides.__getitem__, reverse=True
    )
    start = len([axis for axis in others if strides[axis] > index_stride])
    return others[:start] + spanned + others[start:], slice(start, start + len(spanned))


def _cell_rows(frame: Array, span: slice, indices: Sequence[Index]) -> Array | None:
    """Return (outer, cells, width) rows that cover all that the indices could name, and any gaps between those."""
    outer, width = (
        frame.only_axes(axes).try_reshape((math.prod(frame.shape[axes]),))
        for axes in (slice(span.start), slice(span.stop, None))
    )
    axes = [*zip(frame.shape[span], frame.strides[span], strict=True), *(index[1:] for index in indices)]
    axes = [(length, stride) for length, stride in axes if stride and length > 1]
    unit = min((stride for _, stride in axes), default=frame.dtype.itemsize)
    if span == slice(0, len(frame.shape)) and any(stride % unit for _, stride in axes):
        unit = frame.dtype.itemsize
    if outer is None or width is None or any(stride % unit for _, stride in axes):
        return None
    cells = 1 + sum((length - 1) * (stride // unit) for length, stride in axes)
    return frame.view((outer.size, cells, width.size), (outer.strides[0], unit, width.strides[0]))
