"""Where a crop's samples lie, and what each of the three operations does for one. A backend only shares them out.

Every step rounds to float32, so the order of the steps is part of the result. Rounding never carries a sample past an
edge of the image that its box does not cross.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from segred._codegen.binding import Compiler, VecType, namespace
from segred._codegen.row_dot import Sharing, row_dots
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.dtypes import FLOAT32, INT64, UINT32, DType
from segred._core.samples import BOX_TERMS, TAPS, VALUES, Crops


class Tap(NamedTuple):
    """A pixel along one axis that a sample may read."""

    used: Vec
    pixel: Vec
    weight: Vec


class Position(NamedTuple):
    """A sample's place along one axis: `fraction` of the way from pixel `low` to pixel `high`."""

    inside: Vec
    low: Vec
    high: Vec  # equal to low if the fraction is 0
    fraction: Vec

    @classmethod
    def after(cls, inside: Vec, low: Vec, fraction: Vec) -> "Position":
        return cls(inside, low, where(fraction > 0, low + 1, low), fraction)

    @property
    def is_between(self) -> Vec:
        return self.fraction > 0

    def if_between(self, value: Vec) -> Vec:
        return where(self.is_between, value, value.like(0))

    def taps(self, nearest: bool) -> list[Tap]:
        if nearest:
            return [Tap(self.inside, where(self.fraction < 0.5, self.low, self.high), self.fraction.like(1))]
        low = Tap(self.inside, self.low, 1 - self.fraction)
        return [low, Tap(self.inside & self.is_between, self.high, self.fraction)]


def position_at(coordinate: Vec, inside: Vec, pixels: Vec) -> Position:
    """If it is inside, the coordinate must lie from the first pixel to the last."""
    coordinate = where(inside, coordinate, coordinate.like(0))
    low = coordinate.astype(INT64)
    fraction = coordinate - low.astype(coordinate.dtype)
    low = where(low.bits() < pixels.bits(), low, pixels - 1)  # beyond 2**24 pixels, the extent may have rounded up
    return Position.after(inside, low, fraction)


def corners(y: Position, x: Position, nearest: bool = False) -> list[tuple[Vec, Vec, Vec, Vec]]:
    """Return the pixels that a sample reads: one, or top left, top right, bottom left and bottom right.

    Each is whether it gets a gradient, its y, its x and its weight.
    """
    pairs = itertools.product(y.taps(nearest), x.taps(nearest))
    return [(down.used & across.used, down.pixel, across.pixel, down.weight * across.weight) for down, across in pairs]


def sample_spacing(first: Vec, last: Vec, pixels: Vec, samples: Vec) -> Vec:
    """For a box from `first` to `last`, return the first coordinate, the step, and the least and greatest allowed."""
    extent, single = _extent(pixels), samples.equals(1)
    origin = where(single, (first + last) * 0.5, first) * extent
    step = where(single, first.like(0), (last - first) * extent / _extent(samples))
    least = where((first >= 0) & (last >= 0), first.like(0), first.like(-math.inf))
    return joined(origin, step, least, where((first <= 1) & (last <= 1), extent, first.like(math.inf)))


def coordinate_of(spacing: Vec, sample: Vec) -> Vec:
    origin, step, least, greatest = (each.repeat(len(sample)) for each in spacing.split())
    coordinate = origin + sample.astype(FLOAT32) * step
    return where(coordinate < least, least, where(coordinate > greatest, greatest, coordinate))


def position(spacing: Vec, sample: Vec, pixels: Vec) -> Position:
    """`sample` is the number of one, or of several."""
    coordinate, pixels = coordinate_of(spacing, sample), pixels.repeat(len(sample))
    inside = (coordinate >= 0) & (coordinate <= _extent(pixels))  # false for the NaN that a huge box may give
    return position_at(coordinate, inside, pixels)


def sensitivities(sample: Vec, pixels: Vec, samples: Vec) -> tuple[Vec, Vec]:
    """Return how far a sample moves with the box's first edge, and with its last."""
    extent = _extent(pixels)
    along = where(samples.equals(1), extent.like(0.5), sample.astype(FLOAT32) / _extent(samples))
    return extent * (1 - along), extent * along


def _extent(count: Vec) -> Vec:
    return (count - 1).astype(FLOAT32)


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
    sharing = Sharing(*map(int, sharing))
    return CropVariant(job, nearest, sharing, crops.channel_stride != 1, directions, crops.box_indices.dtype, *dtypes)


class _Sample(NamedTuple):
    number: Vec  # among those of all crops
    box: Vec
    row: Vec  # of the crop
    column: Vec
    image: Vec
    y: Position
    x: Position

    @property
    def inside(self) -> Vec:
        return self.y.inside & self.x.inside


@functools.cache
def crop_arithmetic(compiler: Compiler, variant: CropVariant) -> Any:
    @compiler.bind(types.int64)
    def image_of(target: Target, crops: Any, box: Vec) -> Vec:
        """Return a box's image, or -1 if the box is not finite or there is no such image."""
        image = crops.box_indices.load(box, variant.box_indices, 1).astype(INT64)
        tests = [image.bits() < crops.batch.bits(), *(abs(edge) < math.inf for edge in _edges(crops.boxes, box))]
        return where(functools.reduce(Vec.__and__, tests), image, image.like(-1))

    @compiler.bind(VecType(FLOAT32, 8))
    def spacing_of(target: Target, crops: Any, box: Vec) -> Vec:
        top, left, bottom, right = _edges(crops.boxes, box)
        return joined(
            sample_spacing(top, bottom, crops.height, crops.crop_height),
            sample_spacing(left, right, crops.width, crops.crop_width),
        )

    @compiler.bind()
    def visit(target: Target, crops: Any, box: Vec, image: Vec, spacing: Vec, row: Vec, column: Vec, lane: Vec) -> None:
        along_y, along_x = spacing.split(2)
        y, x = position(along_y, row, crops.height), position(along_x, column, crops.width)
        visit_at(variant, crops, (box, row, column), image, y, x, lane)

    return namespace(image_of, spacing_of, visit)


def visit_at(
    variant: CropVariant, crops: Any, index: tuple[Vec, Vec, Vec], image: Vec, y: Position, x: Position, lane: Vec
) -> None:
    """Do the job for a sample whose place is known. `index` is its box, its row and its column."""
    box, row, column = index
    number = (box * crops.crop_height + row) * crops.crop_width + column
    sample = _Sample(number, box, row, column, image, y._replace(inside=y.inside & (image >= 0)), x)
    _JOBS[variant.job](lane.target, variant, crops, sample, lane)


def _edges(boxes: Memory, box: Vec) -> list[Vec]:
    return [boxes.load(box * 4 + side, FLOAT32, 1) for side in range(4)]


def _sensitivities(crops: Any, sample: _Sample) -> list[Vec]:
    """Return how far a sample moves with each of its box's edges."""
    top, bottom = sensitivities(sample.row, crops.height, crops.crop_height)
    left, right = sensitivities(sample.column, crops.width, crops.crop_width)
    return [top, left, bottom, right]


def _motions(variant: CropVariant, crops: Any, sample: _Sample) -> list[tuple[Vec, Vec]]:
    """Return how fast a sample moves along y and x, in each direction. On a pixel that counts for nothing."""
    motions = []
    for direction in (crops.first_direction, crops.second_direction)[: variant.directions]:
        top, left, bottom, right = map(Vec.__mul__, _edges(direction, sample.box), _sensitivities(crops, sample))
        motions.append((sample.y.if_between(top + bottom), sample.x.if_between(left + right)))
    return motions


def _derivative(pixels: list[Vec], sample: _Sample, motions: list[tuple[Vec, Vec]]) -> Vec:
    """Return the first or second derivative of the blend of the four corners."""
    (dy, dx), count = motions[-1], len(pixels[0])
    y_slope, x_slope = _slopes(pixels, sample, motions[:-1])
    return y_slope * dy.repeat(count) + x_slope * dx.repeat(count)


def _slopes(pixels: list[Vec], sample: _Sample, motions: list[tuple[Vec, Vec]]) -> tuple[Vec, Vec]:
    """Return the blend's slopes along y and x, or with one motion how fast they change."""
    (top_left, top_right, bottom_left, bottom_right), count = pixels, len(pixels[0])
    if motions:
        (dy, dx), twist = motions[0], (bottom_right - bottom_left) - (top_right - top_left)
        return twist * dx.repeat(count), twist * dy.repeat(count)
    fy, fx = sample.y.fraction.repeat(count), sample.x.fraction.repeat(count)
    y_slope = (1 - fx) * (bottom_left - top_left) + fx * (bottom_right - top_right)
    return y_slope, (1 - fy) * (top_right - top_left) + fy * (bottom_right - bottom_left)


def _corner_reader(variant: CropVariant, crops: Any, sample: _Sample) -> Callable[[Vec, int], list[Vec]]:
    image = sample.image * crops.image_stride
    taps = corners(sample.y, sample.x, variant.nearest)
    starts = [image + y * crops.row_stride + x * crops.pixel_stride for _, y, x, _ in taps]

    def read(start: Vec, channel: Vec, count: int) -> Any:
        if variant.strided:
            return crops.pixels.load_strided(
                start + channel * crops.channel_stride, crops.channel_stride, variant.pixels, count
            )
        return crops.pixels.load(start + channel, variant.pixels, count)

    return lambda channel, count: [read(start, channel, count).astype(FLOAT32) for start in starts]


def _write_crop(target: Target, variant: CropVariant, crops: Any, sample: _Sample, lane: Vec) -> None:
    (vector_width, subwarp, _), read = variant.sharing, _corner_reader(variant, crops, sample)
    y, x, last, motions = sample.y, sample.x, crops.depth - vector_width, _motions(variant, crops, sample)

    def write(test: Vec, values: Callable[[Vec], Vec]) -> None:
        def write_some(channel: Vec) -> None:
            channel = where(channel < last, channel, last)  # overlapping the ones before, so that none needs a mask
            crops.out.store(sample.number * crops.depth + channel, values(channel))

        with target.when(test):
            target.loop(lane * vector_width, crops.depth, vector_width * subwarp, write_some)

    def blend(low: Vec, high: Vec, position: Position) -> Vec:
        # On a pixel, blending would turn an infinity into NaN.
        fraction = position.fraction.repeat(vector_width)
        return where(fraction > 0, low + (high - low) * fraction, low)

    def sampled(channel: Vec) -> Vec:
        if variant.nearest:
            return read(channel, vector_width)[0]
        if motions:
            return _derivative(read(channel, vector_width), sample, motions)
        top_left, top_right, bottom_left, bottom_right = read(channel, vector_width)
        return blend(blend(top_left, top_right, x), blend(bottom_left, bottom_right, x), y)

    write(sample.inside, sampled)
    write(~sample.inside, lambda channel: crops.fill.astype(UINT32).view(FLOAT32).repeat(vector_width))


def _write_taps(target: Target, variant: CropVariant, crops: Any, sample: _Sample, lane: Vec) -> None:
    taps, first_row = corners(sample.y, sample.x, variant.nearest), sample.image * crops.height
    ids = (where(used, (first_row + y) * crops.width + x, x.like(-1)).astype(variant.ids) for used, y, x, _ in taps)
    crops.ids.store(sample.number * len(taps), joined(*ids))
    if variant.directions:
        # Element k holds an image that is 1 at corner k and 0 at the others.
        units = [joined(*(target.constant(k == corner, FLOAT32, 1) for k in range(4))) for corner in range(4)]
        crops.out.store(sample.number * 4, _derivative(units, sample, _motions(variant, crops, sample)))
    elif not variant.nearest:
        crops.out.store(sample.number * 4, joined(*(weight for *_, weight in taps)))


def _write_box_terms(target: Target, variant: CropVariant, crops: Any, sample: _Sample, lane: Vec) -> None:
    read, motions = _corner_reader(variant, crops, sample), _motions(variant, crops, sample)
    zero = target.constant(0, FLOAT32, 1)

    def products(channel: Vec, count: int) -> list[Vec]:
        grad = crops.grads.load(sample.number * crops.grad_stride + channel, variant.grads, count).astype(FLOAT32)
        return [grad * slope for slope in _slopes(read(channel, count), sample, motions)]

    def shares() -> Vec:
        along_y, along_x = row_dots(variant.sharing, lane, crops.depth, (zero, zero), products)
        # On a pixel the slope is 0, even if the pixel is infinite.
        sums = [sample.y.if_between(along_y), sample.x.if_between(along_x)] * 2
        return joined(*map(Vec.__mul__, sums, _sensitivities(crops, sample)))

    terms = target.choose(sample.inside, shares, lambda: zero.repeat(4))
    with target.when(lane.equals(0)):
        crops.out.store(sample.number * 4, terms)
        crops.ids.store(sample.number, sample.box.astype(variant.ids))


_JOBS = {VALUES: _write_crop, TAPS: _write_taps, BOX_TERMS: _write_box_terms}
