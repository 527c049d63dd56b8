"""A scatter as steps of a device. The cells of the array that it updates are the segments of one fold.

number:  give each term its cell, and mark the cells that are named
narrow:  if most cells are not named, go on with only those that are
fold:    with the array's own rows ahead of the terms, so that each is its segment's first
move:    write the named cells' results into the array, or the other cells' rows into the results
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from segred._core.arrays import Array, Shape, Storage
from segred._core.device import Device
from segred._core.dtypes import INT32, UINT8, position_type
from segred._core.layout import contiguous, copy, flat_integers
from segred._core.records import CELL_AXES, Cells, Ids, terms_of
from segred._ops.reduce.folds import Layout, Reduction, reduce

# Besides its row, what each cell costs in the fold, and each term in narrowing, as bytes of traffic.
_COST_OF_A_CELL, _COST_OF_NARROWING = 8, 128


class Index(NamedTuple):
    values: Array  # they broadcast to the terms' shape
    length: int  # of the axis that they index
    stride: int  # of that axis, in cells


class Places(NamedTuple):
    """A term's cell is its position times `strides`, plus each of its indices times that one's stride."""

    shape: Shape
    strides: Shape
    indices: Sequence[Index]
    bound: int  # each cell is less
    wraps: bool = False  # whether a negative index counts from the end
    skipped: int = -1  # an index whose terms are dropped
    insists: bool = False  # whether an index out of range ends the call. Otherwise its term is dropped

    @classmethod
    def of(cls, ids: Array, bound: int) -> "Places":
        return cls(ids.shape, (0,) * len(ids.shape), [Index(ids, bound, 1)], bound)


def span_of(indices_shapes: Sequence[Shape], indexed_axes: Sequence[int]) -> slice:
    """Return the axes from the first to the last along which indices vary. Those around them move as whole rows."""
    rank = len(indices_shapes[0])
    axes = [axis for axis in range(rank) if axis in indexed_axes or any(each[axis] != 1 for each in indices_shapes)]
    return slice(axes[0], axes[-1] + 1) if axes else slice(0, 0)


def cell_ids(device: Device, places: Places, head: int = 0, named: Array | None = None) -> Ids:
    """Return the numbers up to `head`, and then each term's cell or -1."""
    count = math.prod(places.shape)
    axes = Array(Storage(None), places.shape, UINT8, places.strides).merged_axes()
    if len(axes) > CELL_AXES:
        return cell_ids(device, _with_fewer_axes(device, places), head, named)
    axes += [(1, 0)] * (CELL_AXES - len(axes))
    lengths: Any = tuple(length for length, _ in axes[1:])
    strides: Any = tuple(stride for _, stride in axes[1:])
    out = None
    for index in places.indices:
        values = flat_integers(device, index.values.broadcast_to(places.shape))
        extra, marks = (head, named) if index is places.indices[-1] else (0, None)
        earlier, out = out, device.empty((extra + count,), position_type(places.bound))
        rule = index.length, index.stride, index.length * places.wraps, places.skipped
        cells = Cells(
            values, earlier, out, marks, marks.shape[1] if marks else 0, extra, count, *rule, *axes[0], lengths, strides
        )
        check = device.claim(Ids(values, count, index.length, may_drop=False, ascending=False))
        device.scatter.number_cells(device, cells, check, places.insists)
    return Ids(out, head + count, places.bound, may_drop=True, ascending=False)


def _with_fewer_axes(device: Device, places: Places) -> Places:
    """Turn the first axes' share of each cell into one more index."""
    first, last = slice(1 - CELL_AXES), slice(1 - CELL_AXES, None)
    shape = places.shape[first]
    zero = Index(device.zeros((1,) * len(shape), INT32), 1, 0)
    shares = cell_ids(device, Places(shape, places.strides[first], [zero], places.bound)).values
    index = Index(shares.reshape(shape + (1,) * (CELL_AXES - 1)), places.bound, 1)
    return places._replace(strides=(0,) * len(shape) + places.strides[last], indices=[index, *places.indices])


def scatter(
    device: Device,
    reduction: Reduction,
    base: Array,
    layout: Layout,
    places: Places,
    include_self: bool,
    in_place: bool,
) -> Array:
    """Return (outer, cells, width) rows after their updates. Neither they nor the terms may be empty.

    In place, the last step is the only one that writes to `base`, so a plan that stops early has changed nothing.
    """
    (outer, cells, width), count, present = base.shape, math.prod(places.shape), None
    row_bytes = outer * width * base.dtype.itemsize
    if cells * (row_bytes + _COST_OF_A_CELL) > count * (row_bytes + _COST_OF_NARROWING):
        base = base if in_place else device.expect_result(copy(device, base, base.dtype))
        present, numbers = device.group.numbered(device, cell_ids(device, places))
        cells, places = present.size, Places.of(numbers, present.size)
        if not cells:
            return base
    head = None
    if include_self and present:
        head = device.gather.rows(device, terms_of(base, present, cells), base.dtype)
    elif include_self:
        head = contiguous(device, base)
    named = device.scatter.new_marks(device, cells, count)
    ids = cell_ids(device, places, cells * include_self, named)
    results = reduce(device, reduction, layout._replace(head=head), ids).reshape((outer, cells, width))
    if in_place or present:
        device.scatter.move_rows(device, base, results, named, True, present)
        return base
    device.scatter.move_rows(device, results, head or contiguous(device, base), named, False, None)
    return results
