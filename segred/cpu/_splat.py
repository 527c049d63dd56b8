"""The image gradient, added straight into the image where a list of taps would be slower.

Each task owns a band of the images' rows, and goes through all boxes in order. A pixel whose run is full moves its
total to a log, whose rows are the terms of the tree's next level.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from segred._codegen import sampling
from segred._codegen.binding import Function
from segred._codegen.crop_steps import CropVariant, crop_toolkit, crop_variant
from segred._codegen.lanes import Lanes, Target
from segred._codegen.row_dot import Sharing
from segred._dtypes import FLOAT32, INT64, UINT8
from segred._engine.backend import Backend
from segred._engine.crops import TAPS, Crops
from segred._engine.records import RUN, Ending, Fold, Ids, Pointer, terms_of
from segred.cpu import _threads
from segred.cpu._intrinsics import CACHE_LINE, CPU, add_and_fetch, keep_subnormals, prefetch, restore_modes, share
from segred.cpu._jit import kernel

_SHALLOW = 8  # channels: sorting their taps would take longer than the sums
_DEEPEST = 512  # more would make the log larger than the list of taps
_CACHED_BYTES = 3 << 19  # of the samples over one row of the image. Folding more by pixel reads each from memory twice
_FEWEST_ROWS = 32
_MOST_LANES, _BYTES_AHEAD = 64, 2048
_WORK_PER_SAMPLE, _WORK_PER_CHANNEL = 64, 16
_BANDS_PER_THREAD = 8


class _Log(NamedTuple):
    counts: Pointer  # of each pixel's taps, modulo RUN
    totals: Pointer  # (entries, depth)
    pixels: Pointer
    length: Pointer
    room: int


def suits(crops: Crops) -> bool:
    rows = crops.batch * crops.height
    outgrows_cache = rows >= _FEWEST_ROWS and 4 * crops.samples * crops.depth > _CACHED_BYTES * rows
    return crops.depth <= _SHALLOW or (outgrows_cache and crops.depth <= _DEEPEST)


def splat(backend: Backend, crops: Crops, nearest: bool) -> bool:
    """Add to `crops.out`, which holds zeros. Tell whether every box was sound."""
    pixels, depth, room = crops.batch * crops.height * crops.width, crops.depth, 4 * crops.samples // RUN
    rows = room + min(room, pixels)  # the last run of a crowded pixel joins the others
    log = _Log(
        np.zeros(pixels, UINT8), np.empty((rows, depth), FLOAT32), np.empty(rows, INT64), np.zeros(1, INT64), room
    )
    lanes = min(depth, _MOST_LANES)
    compiled = _splat_kernel(crop_variant(TAPS, crops, nearest, Sharing(lanes, rest=depth % lanes)), depth == lanes)
    threads = _threads.thread_count(crops.samples * (_WORK_PER_SAMPLE + depth * _WORK_PER_CHANNEL))
    if _threads.run(compiled, threads * _BANDS_PER_THREAD if threads > 1 else 1, threads, crops, log):
        return False
    if logged := min(int(log.length[0]), room):
        crowded, numbers = np.unique(log.pixels[:logged], return_inverse=True)
        image, count = crops.out.reshape(pixels, depth), logged + len(crowded)
        log.totals[logged:count] = image[crowded]  # a last run of no taps is +0, which changes no sum
        ids = Ids(np.concatenate([numbers, np.arange(len(crowded))]), count, len(crowded), False, False)
        terms = terms_of(log.totals[None, :count], None, count)
        image[crowded] = backend.fold(Fold("add", FLOAT32, FLOAT32, FLOAT32), terms, ids, Ending(), keep=False)[0]
    return True


@functools.cache
def _splat_kernel(variant: CropVariant, one_block: bool) -> Function:
    steps, (lanes, _, rest) = crop_toolkit(CPU, variant), variant.sharing

    def over_channels(depth: Lanes, step: Callable[[Lanes, int], None]) -> None:
        if one_block:
            return step(depth.like(0), lanes)
        depth.target.loop(depth.like(0), depth - rest, lanes, lambda channel: step(channel, lanes))
        if rest:
            step(depth - rest, rest)

    def add_tap(target: Target, crops: Any, log: Any, sample: Lanes, pixel: Lanes, weight: Lanes) -> None:
        depth = pixel.like(lanes) if one_block else crops.depth

        def add(channel: Lanes, count: int) -> None:
            at, size = sample * crops.grad_stride + channel, variant.grads.itemsize
            for line in range(0, count * size * (lanes > _SHALLOW), CACHE_LINE):
                prefetch.rule(target, crops.grads, at * size + (_BYTES_AHEAD + line))
            grad = crops.grads.load(at, variant.grads, count).astype(FLOAT32)
            term = grad if variant.nearest else grad * weight.repeat(count)
            crops.out.store(pixel * depth + channel, crops.out.load(pixel * depth + channel, FLOAT32, count) + term)

        def move(channel: Lanes, count: int) -> None:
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
    def splat_row(
        target: Target,
        crops: Any,
        log: Any,
        box: Lanes,
        image: Lanes,
        spacing: Lanes,
        row: Lanes,
        first: Lanes,
        stop: Lanes,
    ) -> None:
        """Add one row of a crop to the image's rows from `first` to `stop`."""
        along_y, along_x = spacing.split(2)
        samples = (box * crops.crop_height + row) * crops.crop_width

        def add_sample(line: Lanes, y_weight: Lanes, column: Lanes) -> None:
            for used, pixel, x_weight in sampling.position(along_x, column, crops.width).taps(variant.nearest):
                with target.when(used, likely=True):
                    add_tap(target, crops, log, samples + column, line * crops.width + pixel, y_weight * x_weight)

        # A sample's two rows of taps are different pixels, so one row after the other keeps each pixel's order.
        for used, y_pixel, weight in sampling.position(along_y, row, crops.height).taps(variant.nearest):
            line = image * crops.height + y_pixel
            with target.when(used & (line >= first) & (line < stop)):
                target.loop(row.like(0), crops.crop_width, 1, functools.partial(add_sample, line, weight))

    @kernel((variant, one_block))
    def splat_band(task: int, tasks: int, crops: Crops, log: _Log) -> int:
        modes, faulty = keep_subnormals(), False
        first, stop = share(crops.batch * crops.height, task, tasks), share(crops.batch * crops.height, task + 1, tasks)
        for box in range(crops.count):
            image = steps.image_of(crops, box)
            faulty |= image < 0
            if image >= 0 and image * crops.height < stop and first < (image + 1) * crops.height:
                spacing = steps.spacing_of(crops, box)
                for row in range(crops.crop_height):
                    splat_row(crops, log, box, image, spacing, row, first, stop)
        restore_modes(modes)
        return faulty

    return splat_band
