"""Adds the gradients of samples straight into the image, a line of pixels at a time.

    list:  the one or two lines of pixels that each row of samples has taps on
    group: those entries by line, which keeps them in the order of boxes and rows
    add:   for each line, for each of its entries, for each sample: add the taps to their pixels

A pixel whose run is full moves its total to a log, whose rows are the terms of the tree's next level.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segred._codegen.binding import Function
from segred._codegen.row_dot import Sharing
from segred._codegen.sampling import CropVariant, Position, crop_arithmetic, crop_variant, position
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Check, Device
from segred._core.dtypes import FLOAT32, INT64, UINT8, DType, position_type, unsigned
from segred._core.layout import with_readable_rows
from segred._core.records import RUN, Epilogue, Fold, Grouping, Ids, Pointer, terms_of
from segred._core.samples import TAPS, Crops
from segred._core.tracing import minimum
from segred.cpu import _fold, _group, _launch
from segred.cpu._crop_rows import over_samples
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    advance,
    clamp,
    keep_subnormals,
    prefetch,
    restore_modes,
    share,
)
from segred.cpu._jit import Kernel, kernel
from segred.cpu._layout import handled

_WORK_PER_SAMPLE, _WORK_PER_CHANNEL, _WORK_PER_ROW = 64, 16, 64
_SHALLOW = 8  # channels: sorting their taps would take longer than the sums
_DEEPEST = 512  # more would make the log larger than the list of taps
_FEWEST_LINES = 32
_WIDEST_VECTOR = 64
_ENTRIES_AHEAD, _BYTES_AHEAD = 4, 2048
_TASKS_PER_THREAD = 8


class _Log(NamedTuple):
    totals: Pointer  # (entries, depth)
    pixels: Pointer
    length: Pointer
    room: int


class _Lines(NamedTuple):
    entries: Grouping  # entry 2 * r + k is tap k along y of row r of the samples
    counts: Pointer  # (tasks, counts_stride): of the taps on each pixel of the line in hand, modulo RUN
    counts_stride: int
    grad_strides: tuple[int, int, int, int]
    staged: Pointer  # (tasks, crop_width, depth), unless a sample's channels are adjacent


def scatter_image_grad(
    device: Device,
    crops: Crops,
    grads: Array,
    nearest: bool,
    check: Check | None,
    fold_taps: Callable[[Array, Check | None], Array],
) -> Array:
    """Return the image gradient. `fold_taps` is the general way to it."""
    line_count, depth = crops.batch * crops.height, crops.depth
    if not (
        crops.samples and line_count and (depth <= _SHALLOW or (depth <= _DEEPEST and line_count >= _FEWEST_LINES))
    ):
        return fold_taps(grads, check)
    if not (grads.is_readable() and grads.dtype == handled(grads.dtype)):
        grads = with_readable_rows(device, grads, handled(grads.dtype))
    pixels, room, rows = line_count * crops.width, 4 * crops.samples // RUN, crops.count * crops.crop_height
    image, entries = (
        device.empty((pixels, depth), FLOAT32),
        room + minimum(room, pixels),
    )  # crowded pixels' last runs too
    crops = crops._replace(out=image, grads=grads, ids=device.empty((2 * rows,), position_type(line_count)))
    device.expect_result(image)
    vector_width = int(minimum(depth, _WIDEST_VECTOR))
    variant = crop_variant(TAPS, crops, nearest, Sharing(vector_width, rest=depth % vector_width))
    listing = variant._replace(sharing=Sharing(1), grads=None)
    _launch.spread(device, _list_kernel(listing), rows * _WORK_PER_ROW, crops, check=check)
    by_line = _group.by_id(device, Ids(crops.ids, 2 * rows, line_count, may_drop=True, ascending=False))

    work = crops.samples * (_WORK_PER_SAMPLE + depth * _WORK_PER_CHANNEL) + image.nbytes
    threads = _launch.thread_count(device, work)
    tasks, stride = minimum(threads * _TASKS_PER_THREAD, line_count) if threads > 1 else 1, crops.width + CACHE_LINE
    is_staged = not grads.has_readable_rows()
    staged = device.empty((tasks, crops.crop_width, depth), grads.dtype) if is_staged else None
    strides: Any = tuple(each // grads.dtype.itemsize for each in grads.strides)
    lines = _Lines(by_line, device.empty((tasks, stride), UINT8), stride, strides, staged)
    totals, owners = device.empty((entries, depth), FLOAT32), device.empty((entries,), INT64)
    log = _Log(totals, owners, device.zeros((1,), INT64), room)
    compiled = _scatter_kernel(variant._replace(strided=is_staged), depth == vector_width, by_line.offsets.dtype)
    _launch.run(device, compiled, tasks, threads, crops, lines, log)
    if logged := minimum(device.read(_launch.numpy(device, np.ndarray.item, log.length)), room):
        numbers = device.empty((entries,), INT64)
        crowded = device.read(_launch.numpy(device, _number_crowded, numbers, owners, totals, image, logged))
        ids = Ids(numbers.view((logged + crowded,), None), logged + crowded, crowded, may_drop=True, ascending=False)
        terms = terms_of(totals.view((1, ids.count, depth), None), None, ids.count)
        sums = _fold.reduce(device, Fold("add", FLOAT32, FLOAT32, FLOAT32), terms, ids, Epilogue())
        _launch.numpy(device, operator.setitem, image, owners.view((crowded,), None), sums.reshape((crowded, depth)))
    return image


def _number_crowded(
    numbers: NDArray[Any], owners: NDArray[Any], totals: NDArray[Any], image: NDArray[Any], logged: int
) -> int:
    """Add the last run of each pixel in the log to it, list those pixels in `owners`, and return how many there are."""
    crowded, numbers[:logged] = np.unique(owners[:logged], return_inverse=True)
    count = logged + len(crowded)
    totals[logged:count] = image[crowded]  # a last run of no taps is +0, which changes no sum
    numbers[logged:count], owners[: len(crowded)] = np.arange(len(crowded)), crowded
    return len(crowded)


@functools.cache
def _list_kernel(variant: CropVariant) -> Kernel:
    steps = crop_arithmetic(CPU, variant)

    @CPU.bind()
    def list_row(target: Target, crops: Any, at: Vec, image: Vec, spacing: Vec, row: Vec) -> None:
        taps = position(spacing.split(2)[0], row, crops.height).taps(variant.nearest)
        lines = [where(used & (image >= 0), image * crops.height + y, y.like(-1)) for used, y, _ in taps]
        for k, line in enumerate([*lines, row.like(-1)][:2]):
            crops.ids.store(at + k, line.astype(variant.ids))

    @kernel(variant)
    def list_lines(task: int, tasks: int, crops: Crops) -> int:
        modes, faulty = keep_subnormals(), False
        for box in range(share(crops.count, task, tasks), share(crops.count, task + 1, tasks)):
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            faulty |= image < 0
            for row in range(crops.crop_height):
                list_row(crops, 2 * (box * crops.crop_height + row), image, spacing, row)
        restore_modes(modes)
        return faulty

    return list_lines


@functools.cache
def _row_adder(variant: CropVariant, one_block: bool) -> Function:
    vector_width, _, rest = variant.sharing

    def over_channels(depth: Vec, step: Callable[[Vec, int], None]) -> None:
        if one_block:
            return step(depth.like(0), vector_width)
        depth.target.loop(depth.like(0), depth - rest, vector_width, lambda channel: step(channel, vector_width))
        if rest:
            step(depth - rest, rest)

    @CPU.bind()
    def add_row(
        target: Target,
        crops: Any,
        log: Any,
        counts: Memory,
        grads: Memory,
        stride: Vec,
        spacing: Vec,
        row: Vec,
        tap: Vec,
        line: Vec,
    ) -> None:
        """Add a row of samples, whose gradients lie `stride` apart, to the line of one of its taps along y."""
        depth, (along_y, along_x) = row.like(vector_width) if one_block else crops.depth, spacing.split(2)
        y_taps = position(along_y, row, crops.height).taps(variant.nearest)
        y_weight, first = where(tap.equals(0), y_taps[0][2], y_taps[-1][2]), line * crops.width

        def add_tap(column: Vec, x: Vec, weight: Vec) -> None:
            def add(channel: Vec, count: int) -> None:
                grad = grads.load(column * stride + channel, variant.grads, count).astype(FLOAT32)
                term = grad if variant.nearest else grad * weight.repeat(count)
                crops.out.store(at + channel, crops.out.load(at + channel, FLOAT32, count) + term)

            def move(channel: Vec, count: int) -> None:
                log.totals.store(entry * depth + channel, crops.out.load(at + channel, FLOAT32, count))
                crops.out.store(at + channel, target.zeros(FLOAT32, count))

            at = (first + x) * depth
            over_channels(depth, add)
            taps = counts.load(x, UINT8, 1) + 1
            counts.store(x, taps)
            with target.when(taps.equals(0), likely=False):
                entry = add_and_fetch.rule(target, log.length, x.like(0), x.like(1)) - 1
                with target.when(entry < log.room):  # always, unless another thread is changing the boxes
                    log.pixels.store(entry, first + x)
                    over_channels(depth, move)

        def add_sample(column: Vec, place: Position) -> None:
            for used, x, x_weight in place.taps(variant.nearest):
                with target.when(used, likely=True):
                    add_tap(column, x, y_weight * x_weight)

        over_samples(crops, along_x, add_sample)

    adder: Function = add_row
    return adder


@functools.cache
def _scatter_kernel(variant: CropVariant, one_block: bool, position_of_entry: DType) -> Kernel:
    steps, add_row, is_staged = crop_arithmetic(CPU, variant), _row_adder(variant, one_block), variant.strided
    bits, item_bytes = unsigned(variant.grads), variant.grads.itemsize

    @CPU.function
    def first_line(entries: Grouping, task: int, tasks: int) -> int:
        """Tasks take equal shares of the entries and lines together."""
        low, high = 0, entries.segments
        key = share(entries.offsets[high] + high, task, tasks)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if entries.offsets[middle] + middle < key else (low, middle)
        return low

    @kernel(
        (variant, one_block), out=FLOAT32, offsets=position_of_entry, order=position_of_entry, grads=bits, staged=bits
    )
    def scatter_lines(task: int, tasks: int, crops: Crops, lines: _Lines, log: _Log) -> int:
        modes, (offsets, order, line_count), strides = keep_subnormals(), lines.entries, lines.grad_strides
        counts, cells = advance(lines.counts, task * lines.counts_stride), crops.width * crops.depth
        staged, last = advance(lines.staged, task * crops.crop_width * crops.depth), offsets[line_count] - 1
        ahead_bytes = clamp(crops.crop_width * strides[2] * item_bytes, 0, _BYTES_AHEAD)
        for line in range(first_line(lines.entries, task, tasks), first_line(lines.entries, task + 1, tasks)):
            for cell in range(line * cells, (line + 1) * cells):
                crops.out[cell] = 0
            for x in range(crops.width if offsets[line] < offsets[line + 1] else 0):
                counts[x] = 0
            for i in range(offsets[line], offsets[line + 1]):
                box, row = divmod(order[clamp(i + _ENTRIES_AHEAD, 0, last)] >> 1, crops.crop_height)
                for byte in range(0, ahead_bytes, CACHE_LINE):
                    prefetch(crops.grads, (box * strides[0] + row * strides[1]) * item_bytes + byte)
                box, row = divmod(order[i] >> 1, crops.crop_height)
                grads, stride = advance(crops.grads, box * strides[0] + row * strides[1]), strides[2]
                if is_staged:
                    for channel in range(crops.depth):
                        for column in range(crops.crop_width):
                            staged[column * crops.depth + channel] = grads[column * stride + channel * strides[3]]
                    grads, stride = staged, crops.depth
                add_row(crops, log, counts, grads, stride, steps.spacing_of(crops, box), row, order[i] & 1, line)
        restore_modes(modes)
        return 0

    return scatter_lines
