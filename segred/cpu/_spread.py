"""The image gradient of a few channels, added straight into the image. A list of taps would take longer than the sums.

Each task owns a band of the images' rows, and goes through all boxes in order. That is the fold order while no pixel
has more taps than one run.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from segred._codegen import sampling
from segred._codegen.binding import Function
from segred._codegen.crop_steps import CropVariant, crop_toolkit, crop_variant
from segred._codegen.lanes import Lanes, Memory, Target
from segred._codegen.row_dot import Sharing
from segred._dtypes import FLOAT32, INT64, UINT8
from segred._engine import RUN, TAPS, Crops, Pointer
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, keep_subnormals, restore_modes, share
from segred.cpu._jit import kernel

_DEEPEST = 8
_WORK_PER_SAMPLE = 64
_BANDS_PER_THREAD = 4


def suits(crops: Crops) -> bool:
    """Crowded pixels would only make it give up."""
    return crops.depth <= _DEEPEST and 4 * crops.samples <= RUN // 8 * crops.batch * crops.height * crops.width


def spread(crops: Crops, nearest: bool) -> bool:
    """Add to `crops.out`, which holds zeros. Tell whether it did: no box was bad, and no pixel crowded."""
    counts, threads = (
        np.zeros(crops.batch * crops.height * crops.width, UINT8),
        _threads.thread_count(crops.samples * _WORK_PER_SAMPLE),
    )
    compiled = _spread_kernel(crop_variant(TAPS, crops, nearest, Sharing(crops.depth)))
    return not _threads.run(compiled, threads * _BANDS_PER_THREAD if threads > 1 else 1, threads, crops, counts)


@functools.cache
def _spread_kernel(variant: CropVariant) -> Function:
    steps = crop_toolkit(CPU, variant)
    lanes = variant.sharing.lanes

    @CPU.bind(types.int64)
    def spread_row(
        target: Target,
        crops: Any,
        counts: Memory,
        box: Lanes,
        image: Lanes,
        spacing: Lanes,
        row: Lanes,
        first: Lanes,
        stop: Lanes,
    ) -> Lanes:
        """Add one row of a crop to the image's rows from `first` to `stop`. Return nonzero if a count overflowed."""
        y_origin, y_step, x_origin, x_step = spacing.split()
        y, zero = sampling.position(y_origin, y_step, row, crops.height), row.like(0)
        grads = (box * crops.crop_height + row) * crops.crop_width

        def along(line: Lanes, y_weight: Lanes) -> Lanes:
            def add_sample(column: Lanes, overflows: Lanes) -> list[Lanes]:
                x = sampling.position(x_origin, x_step, column, crops.width)
                grad = crops.grads.load((grads + column) * crops.grad_stride, variant.grads, lanes).astype(FLOAT32)

                def add(pixel: Lanes, x_weight: Lanes) -> Lanes:
                    term = grad if variant.nearest else grad * (y_weight * x_weight).repeat(lanes)
                    crops.out.store(pixel * lanes, crops.out.load(pixel * lanes, FLOAT32, lanes) + term)
                    count = counts.load(pixel, UINT8, 1).astype(INT64) + 1
                    counts.store(pixel, count.astype(UINT8))
                    return count >> 8

                for used, pixel, weight in x.taps(variant.nearest):
                    overflows |= target.choose(
                        used, functools.partial(add, line * crops.width + pixel, weight), lambda: zero, True
                    )
                return [overflows]

            return target.loop(zero, crops.crop_width, 1, add_sample, zero)[0]

        # A sample's two rows of taps are different pixels, so one row after the other keeps each pixel's order.
        overflows = zero
        for used, y_pixel, weight in y.taps(variant.nearest):
            line = image * crops.height + y_pixel
            overflows |= target.choose(
                used & (line >= first) & (line < stop), functools.partial(along, line, weight), lambda: zero
            )
        return overflows

    @kernel(variant)
    def spread_band(task: int, tasks: int, crops: Crops, counts: Pointer) -> int:
        modes, gives_up = keep_subnormals(), 0
        first, stop = share(crops.batch * crops.height, task, tasks), share(crops.batch * crops.height, task + 1, tasks)
        for box in range(crops.count):
            image = steps.image_of(crops, box)
            gives_up |= image < 0
            if gives_up:
                break
            if image * crops.height < stop and first < (image + 1) * crops.height:
                spacing = steps.spacing_of(crops, box)
                for row in range(crops.crop_height):
                    gives_up |= spread_row(crops, counts, box, image, spacing, row, first, stop)
        restore_modes(modes)
        return gives_up

    return spread_band
