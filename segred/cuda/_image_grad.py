"""The image gradient of a few channels, whose taps would cost far more to sort than to add.

A warp owns a tile of a few rows of 32 pixels, and each lane one column of that:

    for each box that touches the tile, in order:
        for each row of samples near the tile, and each sample in it near this lane's column:
            add its taps in that column to their pixels

That is the fold order as long as no pixel has more than `RUN` terms. A lane that meets more samples gives up, and
the taps are sorted after all.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import float32, int64, uint32

from segred._codegen.row_dot import Sharing
from segred._codegen.sampling import CropVariant, coordinate_of, crop_arithmetic, crop_variant, position
from segred._codegen.vec import Memory, Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Check
from segred._core.dtypes import FLOAT32
from segred._core.layout import contiguous
from segred._core.records import RUN, Pointer
from segred._core.samples import TAPS, Crops
from segred._core.tracing import ceil_div
from segred.cuda import _deferred
from segred.cuda._atomics import load_count, raise_to
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, from_lane, pointer, quotient, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning

_EXACT_PIXELS = 1 << 24  # along an axis, that float32 tells apart
_Y, _X = range(2)
_BEFORE, _NEAR, _PAST = range(3)
_Strides = tuple[int, int, int, int]


def scatter_image_grad(
    device: Launcher,
    crops: Crops,
    grads: Array,
    nearest: bool,
    check: Check | None,
    fold_taps: Callable[[Array, Check | None], Array],
) -> Array:
    """Return the image gradient. `fold_taps` is the general way to it."""
    if not (device.is_ordered and crops.depth <= tuning.walk_most_depth and 0 < crops.count <= tuning.walk_most_boxes):
        return fold_taps(grads, check)
    tiles = crops.batch * ceil_div(crops.height, tuning.walk_rows) * ceil_div(crops.width, WARP)
    is_cheap = 0 < tiles * crops.count <= tuning.walk_tests_per_sample * crops.samples
    if not is_cheap or (crops.height | crops.width) >= _EXACT_PIXELS:
        return fold_taps(grads, check)
    grads = grads if device.holds(grads) and grads.is_readable() else contiguous(device, grads)
    compiled = walk_kernel(crop_variant(TAPS, crops._replace(grads=grads), nearest, Sharing(crops.depth)))
    strides, flag = tuple(each // grads.dtype.itemsize for each in grads.strides), _deferred.flag_for(device, check)

    def walk(out: Array, gave_up: Array) -> None:
        device.cover(compiled, tiles * WARP, crops._replace(grads=grads, out=out), strides, gave_up, flag)

    return device.with_fallback(walk, lambda: fold_taps(grads, None))


@functools.cache
def walk_kernel(variant: CropVariant) -> Kernel:
    steps, depth = crop_arithmetic(GPU, variant), variant.sharing.vector_width
    threads, rows, line = tuning.walk_threads, tuning.walk_rows, WARP * depth
    totals_count = threads * rows * depth

    @GPU.bind(int64)
    def side(target: Target, spacing: Vec, axis: Vec, sample: Vec, first: Vec, last: Vec) -> Vec:
        """Tell where a sample lies from some pixels. It never falls from one sample to the next."""
        along_y, along_x = spacing.split(2)
        along = target.choose(axis.equals(_Y), lambda: along_y, lambda: along_x)
        coordinate, is_flipped = coordinate_of(along, sample), along.split()[1] < 0
        above, below = coordinate > (first - 1).astype(FLOAT32), coordinate < (last + 1).astype(FLOAT32)
        # The NaN that a huge box may give is neither, and only ever follows samples that lie before.
        has_arrived, has_not_left = where(is_flipped, below, above), where(is_flipped, above, below)
        return where(has_arrived, where(has_not_left, sample.like(_NEAR), sample.like(_PAST)), sample.like(_BEFORE))

    @GPU.function
    def touches(spacing: Any, axis: int, samples: int, first: int, last: int) -> bool:
        return side(spacing, axis, 0, first, last) != _PAST and side(spacing, axis, samples - 1, first, last) != _BEFORE

    @GPU.function
    def count_short_of(wanted: int, spacing: Any, axis: int, samples: int, first: int, last: int) -> int:
        low, high = 0, samples
        while low < high:
            middle = (low + high) >> 1
            if side(spacing, axis, middle, first, last) < wanted:
                low = middle + 1
            else:
                high = middle
        return low

    @GPU.bind()
    def add_taps(
        target: Target,
        crops: Any,
        totals: Memory,
        spacing: Vec,
        row: Vec,
        column: Vec,
        at: Vec,
        step: Vec,
        top: Vec,
        x: Vec,
        own: Vec,
    ) -> None:
        """Add what a sample, whose channels lie `step` apart from `at` on, gives to the column `x` of the tile."""
        along_y, along_x = spacing.split(2)
        grad = crops.grads.load_strided(at, step, variant.grads, depth).astype(FLOAT32)
        (is_hit, x_weight), *others = (
            (used & pixel.equals(x), weight)
            for used, pixel, weight in position(along_x, column, crops.width).taps(variant.nearest)
        )
        for is_other, weight in others:
            is_hit, x_weight = is_hit | is_other, where(is_other, weight, x_weight)
        for used, y, y_weight in position(along_y, row, crops.height).taps(variant.nearest):
            with target.when(is_hit & used & ((y - top).bits() < rows)):
                for channel, term in enumerate((grad * (y_weight * x_weight).repeat(depth)).split()):
                    cell = own + (y - top) * line + channel
                    totals.store(cell, totals.load(cell, FLOAT32, 1) + term)

    @kernel(threads, variant, out=FLOAT32, box_indices=variant.box_indices)
    def walk_boxes(crops: Crops, strides: _Strides, gave_up: Pointer, flag: Pointer) -> None:
        totals, lane = pointer(cuda.shared.array(totals_count, float32)), cuda.threadIdx.x & (WARP - 1)
        box = cuda.grid(1)
        while box < crops.count:
            if steps.image_of(crops, box) < 0:
                report_fault(flag)
            box += cuda.gridsize(1)

        across, down = (crops.width + WARP - 1) // WARP, (crops.height + rows - 1) // rows
        band = quotient(cuda.grid(1) >> 5, across)
        image, left = quotient(band, down), ((cuda.grid(1) >> 5) - band * across) * WARP
        top, x, base = (band - image * down) * rows, left + lane, (cuda.threadIdx.x >> 5) * rows * line
        if image >= crops.batch or cuda.any_sync(WHOLE_WARP, load_count(gave_up, 0) != 0):
            return
        for k in range(rows * depth):
            totals[base + k * WARP + lane] = 0
        cuda.syncwarp()

        first_box, bottom, met = 0, top + rows - 1, 0
        while first_box < crops.count:
            is_near = first_box + lane < crops.count and crops.box_indices[first_box + lane] == image
            if is_near:
                spacing = steps.spacing_of(crops, first_box + lane)
                is_near = steps.image_of(crops, first_box + lane) == image  # it is finite
                is_near &= touches(spacing, _Y, crops.crop_height, top, bottom)
                is_near &= touches(spacing, _X, crops.crop_width, left, left + WARP - 1)
            near = uint32(cuda.ballot_sync(WHOLE_WARP, is_near))
            while near:
                box, near = first_box + cuda.ffs(near) - 1, uint32(near & (near - 1))
                spacing = steps.spacing_of(crops, box)
                found = count_short_of(_NEAR + (lane & 1), spacing, _Y, crops.crop_height, top, bottom)
                row, stop_row = from_lane(found, 0), from_lane(found, 1)
                first_column = count_short_of(_NEAR, spacing, _X, crops.crop_width, x, x)
                columns = count_short_of(_PAST, spacing, _X, crops.crop_width, x, x) - first_column
                met += max((stop_row - row) * columns, 1)
                if cuda.any_sync(WHOLE_WARP, met > RUN):
                    if lane == 0:
                        raise_to(gave_up, 0, 1)
                    return
                while row < stop_row and cuda.any_sync(WHOLE_WARP, columns > 0):
                    column = first_column
                    while cuda.any_sync(WHOLE_WARP, column < first_column + columns):
                        # A lane with no sample left looks for taps in column -1, which has none.
                        wanted, sample = x if column < first_column + columns else -1, min(column, crops.crop_width - 1)
                        at = box * strides[0] + row * strides[1] + sample * strides[2]
                        add_taps(crops, totals, spacing, row, sample, at, strides[3], top, wanted, base + lane * depth)
                        column += 1
                    row += 1
            first_box += WARP

        cuda.syncwarp()
        for k in range(rows * depth):
            y, cell = top + k // depth, k % depth * WARP + lane
            if y < crops.height and left * depth + cell < crops.width * depth:
                crops.out[((image * crops.height + y) * crops.width + left) * depth + cell] = totals[
                    base + k * WARP + lane
                ]

    return walk_boxes
