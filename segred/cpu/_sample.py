"""Visits the samples of crops, whole rows of them to a thread, or adds their gradients straight into the image."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segred._codegen.binding import Function
from segred._codegen.row_dot import Sharing, lone_sharing
from segred._codegen.sampling import CropVariant, crop_arithmetic, crop_variant, position
from segred._codegen.vec import Target, Vec
from segred._core.arrays import Array
from segred._core.device import Check, Device
from segred._core.dtypes import FLOAT32, INT64, UINT8
from segred._core.layout import reshaped, with_readable_rows
from segred._core.records import BOX_TERMS, CROPS, RUN, TAPS, Crops, Epilogue, Fold, Ids, Pointer, terms_of
from segred._core.tracing import minimum
from segred.cpu import _fold, _launch
from segred.cpu._intrinsics import (
    CACHE_LINE,
    CPU,
    add_and_fetch,
    keep_subnormals,
    prefetch,
    restore_modes,
    share,
    vector_width_for,
)
from segred.cpu._jit import kernel
from segred.cpu._layout import handled

_WIDEST_VECTOR = 16
_WORK_PER_SAMPLE, _WORK_PER_CHANNEL = 64, 16

_SHALLOW = 8  # channels: sorting their taps would take longer than the sums
_DEEPEST = 512  # more would make the log larger than the list of taps
_CACHED_BYTES = 3 << 19  # of the samples over one row of the image. Folding more by pixel reads each from memory twice
_FEWEST_ROWS = 32
_WIDEST_SCATTER, _BYTES_AHEAD = 64, 2048
_BANDS_PER_THREAD = 8


def as_pixels(device: Device, image: Array, any_strides: bool) -> Array:
    """Return an array as the kernels read it: aligned, native, and unless any strides will do in readable rows."""
    is_ready = any_strides and image.is_readable() and image.dtype == handled(image.dtype)
    return image if is_ready else with_readable_rows(device, image, handled(image.dtype))


def visit(device: Device, job: str, crops: Crops, nearest: bool, check: Check | None) -> None:
    """Write `CROPS`, `TAPS` or `BOX_TERMS`. A box that is not finite or has no image lies outside, and is a fault."""
    sharing = Sharing(1)
    if job == CROPS:
        sharing = Sharing(vector_width_for(crops.depth, _WIDEST_VECTOR))
    elif job == BOX_TERMS:
        sharing = lone_sharing(crops.depth)
    work = crops.samples * (_WORK_PER_SAMPLE + (job != TAPS) * crops.depth * _WORK_PER_CHANNEL)
    _launch.spread(device, _sample_kernel(crop_variant(job, crops, nearest, sharing)), work, crops, check=check)


@functools.cache
def _sample_kernel(variant: CropVariant) -> Function:
    steps = crop_arithmetic(CPU, variant)

    @kernel(variant)
    def visit_samples(task: int, tasks: int, crops: Crops) -> int:
        modes, rows, faulty = keep_subnormals(), crops.count * crops.crop_height, False
        for number in range(share(rows, task, tasks), share(rows, task + 1, tasks)):
            box = number // crops.crop_height
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            faulty |= image < 0
            for column in range(crops.crop_width):
                steps.visit(crops, box, image, spacing, number - box * crops.crop_height, column, 0)
        restore_modes(modes)
        return faulty

    return visit_samples


class _Log(NamedTuple):
    counts: Pointer  # of each pixel's taps, modulo RUN
    totals: Pointer  # (entries, depth)
    pixels: Pointer
    length: Pointer
    room: int


def _scatter_suits(crops: Crops) -> bool:
    rows = crops.batch * crops.height
    outgrows_cache = rows >= _FEWEST_ROWS and 4 * crops.samples * crops.depth > _CACHED_BYTES * rows
    return crops.depth <= _SHALLOW or (outgrows_cache and crops.depth <= _DEEPEST)


def scatter_image_grad(
    device: Device,
    crops: Crops,
    grads: Array,
    nearest: bool,
    check: Check | None,
    fold_taps: Callable[[Array, Check | None], Array],
) -> Array:
    """Return the image gradient. `fold_taps` is the general way to it.

    Each task owns a band of the images' rows, and goes through all boxes in order. A pixel whose run is full moves its
    total to a log, whose rows are the terms of the tree's next level.
    """
    if not _scatter_suits(crops):
        return fold_taps(grads, check)
    pixels, depth, room = crops.batch * crops.height * crops.width, crops.depth, 4 * crops.samples // RUN
    rows = as_pixels(device, reshaped(device, grads, (crops.samples, depth)), any_strides=False)
    image, entries = (
        device.zeros((pixels, depth), FLOAT32),
        room + minimum(room, pixels),
    )  # crowded pixels' last runs too
    crops = crops._replace(out=image, grads=rows, grad_stride=rows.strides[0] // rows.dtype.itemsize)
    totals, owners = device.empty((entries, depth), FLOAT32), device.empty((entries,), INT64)
    log = _Log(device.zeros((pixels,), UINT8), totals, owners, device.zeros((1,), INT64), room)
    vector_width = int(minimum(depth, _WIDEST_SCATTER))
    variant = crop_variant(TAPS, crops, nearest, Sharing(vector_width, rest=depth % vector_width))
    threads = _launch.thread_count(device, crops.samples * (_WORK_PER_SAMPLE + depth * _WORK_PER_CHANNEL))
    bands = threads * _BANDS_PER_THREAD if threads > 1 else 1
    _launch.run(device, _scatter_kernel(variant, depth == vector_width), bands, threads, crops, log, check=check)
    if logged := minimum(device.read(_launch.numpy(device, np.ndarray.item, log.length), image), room):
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
def _scatter_kernel(variant: CropVariant, one_block: bool) -> Function:
    steps, (vector_width, _, rest) = crop_arithmetic(CPU, variant), variant.sharing

    def over_channels(depth: Vec, step: Callable[[Vec, int], None]) -> None:
        if one_block:
            return step(depth.like(0), vector_width)
        depth.target.loop(depth.like(0), depth - rest, vector_width, lambda channel: step(channel, vector_width))
        if rest:
            step(depth - rest, rest)

    def add_tap(target: Target, crops: Any, log: Any, sample: Vec, pixel: Vec, weight: Vec) -> None:
        depth = pixel.like(vector_width) if one_block else crops.depth

        def add(channel: Vec, count: int) -> None:
            at, size = sample * crops.grad_stride + channel, variant.grads.itemsize
            for line in range(0, count * size * (vector_width > _SHALLOW), CACHE_LINE):
                prefetch.rule(target, crops.grads, at * size + (_BYTES_AHEAD + line))
            grad = crops.grads.load(at, variant.grads, count).astype(FLOAT32)
            term = grad if variant.nearest else grad * weight.repeat(count)
            crops.out.store(pixel * depth + channel, crops.out.load(pixel * depth + channel, FLOAT32, count) + term)

        def move(channel: Vec, count: int) -> None:
            log.totals.store(entry * depth + channel, crops.out.load(pixel * depth + channel, FLOAT32, count))
            crops.out.store(pixel * depth + channel, target.zeros(FLOAT32, count))

        over_channels(depth, add)
        taps = log.counts.load(pixel, UINT8, 1) + 1
        log.counts.store(pixel, taps)
        with target.when(taps.equals(0), likely=False):
            entry = add_and_fetch.rule(target, log.length, pixel.like(0), pixel.like(1)) - 1
            with target.when(entry < log.room):  # always, unless another thread is changing the boxes
                log.pixels.store(entry, pixel)
                over_channels(depth, move)

    @CPU.bind()
    def scatter_row(
        target: Target, crops: Any, log: Any, box: Vec, image: Vec, spacing: Vec, row: Vec, first: Vec, stop: Vec
    ) -> None:
        """Add one row of a crop to the image's rows from `first` to `stop`."""
        along_y, along_x = spacing.split(2)
        samples = (box * crops.crop_height + row) * crops.crop_width

        def add_sample(line: Vec, y_weight: Vec, column: Vec) -> None:
            for used, pixel, x_weight in position(along_x, column, crops.width).taps(variant.nearest):
                with target.when(used, likely=True):
                    add_tap(target, crops, log, samples + column, line * crops.width + pixel, y_weight * x_weight)

        # A sample's two rows of taps are different pixels, so one row after the other keeps each pixel's order.
        for used, y_pixel, weight in position(along_y, row, crops.height).taps(variant.nearest):
            line = image * crops.height + y_pixel
            with target.when(used & (line >= first) & (line < stop)):
                target.loop(row.like(0), crops.crop_width, 1, functools.partial(add_sample, line, weight))

    @kernel((variant, one_block))
    def scatter_image_grad(task: int, tasks: int, crops: Crops, log: _Log) -> int:
        modes, faulty = keep_subnormals(), False
        first, stop = share(crops.batch * crops.height, task, tasks), share(crops.batch * crops.height, task + 1, tasks)
        for box in range(crops.count):
            image = steps.image_of(crops, box)
            faulty |= image < 0
            if image >= 0 and image * crops.height < stop and first < (image + 1) * crops.height:
                spacing = steps.spacing_of(crops, box)
                for row in range(crops.crop_height):
                    scatter_row(crops, log, box, image, spacing, row, first, stop)
        restore_modes(modes)
        return faulty

    return scatter_image_grad
