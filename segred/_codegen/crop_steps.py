"""What each crop operation does for one sample. A backend only decides which threads take which samples."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from segred._codegen import sampling
from segred._codegen.binding import Compiler, LanesType, toolkit
from segred._codegen.lanes import Lanes, Memory, Target, joined, where
from segred._codegen.row_dot import Sharing, row_dots
from segred._codegen.sampling import Position
from segred._dtypes import FLOAT32, INT64, UINT32, DType
from segred._engine.crops import BOX_TERMS, CROPS, TAPS, Crops


class CropVariant(NamedTuple):
    job: str
    nearest: bool
    sharing: Sharing
    strided: bool  # whether the pixels' channels are not adjacent
    directions: int
    box_indices: DType
    pixels: Any  # these three are dtypes, or None where the job has no such array
    grads: Any
    ids: Any


def crop_variant(job: str, crops: Crops, nearest: bool, sharing: Sharing) -> CropVariant:
    dtypes = (None if array is None else array.dtype for array in (crops.pixels, crops.grads, crops.ids))
    directions = (crops.first_direction is not None) + (crops.second_direction is not None)
    return CropVariant(job, nearest, sharing, crops.channel_stride != 1, directions, crops.box_indices.dtype, *dtypes)


class _Sample(NamedTuple):
    number: Lanes  # among those of all crops
    box: Lanes
    row: Lanes  # of the crop
    column: Lanes
    image: Lanes
    y: Position
    x: Position

    @property
    def inside(self) -> Lanes:
        return self.y.inside & self.x.inside

    def corners(self, nearest: bool) -> list[tuple[Lanes, Lanes, Lanes, Lanes]]:
        """Return the pixels that it reads: one, or top left, top right, bottom left and bottom right.

        Each is whether it gets a gradient, its y, its x and its weight.
        """
        pairs = itertools.product(self.y.taps(nearest), self.x.taps(nearest))
        return [(y_used & x_used, y, x, y_weight * x_weight) for (y_used, y, y_weight), (x_used, x, x_weight) in pairs]


@functools.cache
def crop_toolkit(compiler: Compiler, variant: CropVariant) -> Any:
    @compiler.bind(types.int64)
    def image_of(target: Target, crops: Any, box: Lanes) -> Lanes:
        """Return a box's image, or -1 if the box is not finite or there is no such image."""
        image = crops.box_indices.load(box, variant.box_indices, 1).astype(INT64)
        tests = [image.bits() < crops.batch.bits(), *(abs(edge) < math.inf for edge in _edges(crops.boxes, box))]
        return where(functools.reduce(Lanes.__and__, tests), image, image.like(-1))

    @compiler.bind(LanesType(FLOAT32, 8))
    def spacing_of(target: Target, crops: Any, box: Lanes) -> Lanes:
        top, left, bottom, right = _edges(crops.boxes, box)
        return joined(
            sampling.spacing(top, bottom, crops.height, crops.crop_height),
            sampling.spacing(left, right, crops.width, crops.crop_width),
        )

    @compiler.bind()
    def visit(
        target: Target, crops: Any, box: Lanes, image: Lanes, spacing: Lanes, row: Lanes, column: Lanes, member: Lanes
    ) -> None:
        along_y, along_x = spacing.split(2)
        y, x = sampling.position(along_y, row, crops.height), sampling.position(along_x, column, crops.width)
        number = (box * crops.crop_height + row) * crops.crop_width + column
        sample = _Sample(number, box, row, column, image, y._replace(inside=y.inside & (image >= 0)), x)
        _JOBS[variant.job](target, variant, crops, sample, member)

    return toolkit(image_of, spacing_of, visit)


def _edges(boxes: Memory, box: Lanes) -> list[Lanes]:
    return [boxes.load(box * 4 + side, FLOAT32, 1) for side in range(4)]


def _sensitivities(crops: Any, sample: _Sample) -> list[Lanes]:
    """Return how far a sample moves with each of its box's edges."""
    top, bottom = sampling.sensitivities(sample.row, crops.height, crops.crop_height)
    left, right = sampling.sensitivities(sample.column, crops.width, crops.crop_width)
    return [top, left, bottom, right]


def _motions(variant: CropVariant, crops: Any, sample: _Sample) -> list[tuple[Lanes, Lanes]]:
    """Return how fast a sample moves along y and x, in each direction. On a pixel that counts for nothing."""
    motions = []
    for direction in (crops.first_direction, crops.second_direction)[: variant.directions]:
        top, left, bottom, right = map(Lanes.__mul__, _edges(direction, sample.box), _sensitivities(crops, sample))
        motions.append((sample.y.if_between(top + bottom), sample.x.if_between(left + right)))
    return motions


def _derivative(corners: list[Lanes], sample: _Sample, motions: list[tuple[Lanes, Lanes]]) -> Lanes:
    """Return the first or second derivative of the blend of some corners."""
    (dy, dx), count = motions[-1], len(corners[0])
    y_slope, x_slope = _slopes(corners, sample, motions[:-1])
    return y_slope * dy.repeat(count) + x_slope * dx.repeat(count)


def _slopes(corners: list[Lanes], sample: _Sample, motions: list[tuple[Lanes, Lanes]]) -> tuple[Lanes, Lanes]:
    """Return the blend's slopes along y and x, or with one motion how fast they change."""
    (top_left, top_right, bottom_left, bottom_right), count = corners, len(corners[0])
    if motions:
        (dy, dx), twist = motions[0], (bottom_right - bottom_left) - (top_right - top_left)
        return twist * dx.repeat(count), twist * dy.repeat(count)
    fy, fx = sample.y.fraction.repeat(count), sample.x.fraction.repeat(count)
    y_slope = (1 - fx) * (bottom_left - top_left) + fx * (bottom_right - top_right)
    return y_slope, (1 - fy) * (top_right - top_left) + fy * (bottom_right - bottom_left)


def _corner_reader(variant: CropVariant, crops: Any, sample: _Sample) -> Callable[[Lanes, int], list[Lanes]]:
    image = sample.image * crops.image_stride
    starts = [image + y * crops.row_stride + x * crops.pixel_stride for _, y, x, _ in sample.corners(variant.nearest)]

    def read(start: Lanes, channel: Lanes, count: int) -> Any:
        if variant.strided:
            return crops.pixels.load_strided(
                start + channel * crops.channel_stride, crops.channel_stride, variant.pixels, count
            )
        return crops.pixels.load(start + channel, variant.pixels, count)

    return lambda channel, count: [read(start, channel, count).astype(FLOAT32) for start in starts]


def _write_crop(target: Target, variant: CropVariant, crops: Any, sample: _Sample, member: Lanes) -> None:
    (lanes, team, _), read = variant.sharing, _corner_reader(variant, crops, sample)
    y, x, last, motions = sample.y, sample.x, crops.depth - lanes, _motions(variant, crops, sample)

    def write(test: Lanes, values: Callable[[Lanes], Lanes]) -> None:
        def write_some(channel: Lanes) -> None:
            channel = where(channel < last, channel, last)  # overlapping the ones before, so that none needs a mask
            crops.out.store(sample.number * crops.depth + channel, values(channel))

        with target.when(test):
            target.loop(member * lanes, crops.depth, lanes * team, write_some)

    def blend(low: Lanes, high: Lanes, position: Position) -> Lanes:
        # On a pixel, blending would turn an infinity into NaN.
        return where(position.is_between.repeat(lanes), low + (high - low) * position.fraction.repeat(lanes), low)

    def sampled(channel: Lanes) -> Lanes:
        if variant.nearest:
            return read(channel, lanes)[0]
        if motions:
            return _derivative(read(channel, lanes), sample, motions)
        top_left, top_right, bottom_left, bottom_right = read(channel, lanes)
        return blend(blend(top_left, top_right, x), blend(bottom_left, bottom_right, x), y)

    write(sample.inside, sampled)
    write(~sample.inside, lambda channel: crops.fill.astype(UINT32).view(FLOAT32).repeat(lanes))


def _write_taps(target: Target, variant: CropVariant, crops: Any, sample: _Sample, member: Lanes) -> None:
    taps, first_row = sample.corners(variant.nearest), sample.image * crops.height
    ids = (where(used, (first_row + y) * crops.width + x, x.like(-1)).astype(variant.ids) for used, y, x, _ in taps)
    crops.ids.store(sample.number * len(taps), joined(*ids))
    if variant.directions:
        # Lane k holds an image that is 1 at corner k and 0 at the others.
        corners = [joined(*(target.constant(k == corner, FLOAT32, 1) for k in range(4))) for corner in range(4)]
        crops.out.store(sample.number * 4, _derivative(corners, sample, _motions(variant, crops, sample)))
    elif not variant.nearest:
        crops.out.store(sample.number * 4, joined(*(weight for *_, weight in taps)))


def _write_box_terms(target: Target, variant: CropVariant, crops: Any, sample: _Sample, member: Lanes) -> None:
    read, motions = _corner_reader(variant, crops, sample), _motions(variant, crops, sample)
    zero = target.constant(0, FLOAT32, 1)

    def products(channel: Lanes, count: int) -> list[Lanes]:
        grad = crops.grads.load(sample.number * crops.grad_stride + channel, variant.grads, count).astype(FLOAT32)
        return [grad * slope for slope in _slopes(read(channel, count), sample, motions)]

    def shares() -> Lanes:
        along_y, along_x = row_dots(variant.sharing, member, crops.depth, (zero, zero), products)
        # On a pixel the slope is 0, even if the pixel is infinite.
        sums = [sample.y.if_between(along_y), sample.x.if_between(along_x)] * 2
        return joined(*map(Lanes.__mul__, sums, _sensitivities(crops, sample)))

    terms = target.choose(sample.inside, shares, lambda: zero.repeat(4))
    with target.when(member.equals(0)):
        crops.out.store(sample.number * 4, terms)
        crops.ids.store(sample.number, sample.box.astype(variant.ids))


_JOBS = {CROPS: _write_crop, TAPS: _write_taps, BOX_TERMS: _write_box_terms}
