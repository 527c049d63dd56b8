"""Where a grid's points lie in their image, and what each job does for a block of them. A backend shares blocks out.

A vector holds one value for each point of the block. Pixels are read a few adjacent channels at a time, into a vector
that has a row of those channels for each point.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from segred._codegen.binding import Compiler, Function
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.dtypes import INT32, INT64, DType
from segred._core.samples import PADDINGS, SLOPES, TAPS, VALUES, Grids, Interpolation

LONGEST_SIDE = 2**30  # so that a pixel's place along an axis fits in 32 bits, even once it is rounded
_A = -0.75  # of Keys' cubic convolution, as in PyTorch
_NEAR, _FAR = (_A + 2, -(_A + 3), 0, 1), (_A, -5 * _A, 8 * _A, -4 * _A)  # its polynomials in the distance


class GridVariant(NamedTuple):
    job: str
    interpolation: Interpolation
    points: int  # in a block, a power of two
    vector_width: int  # adjacent channels, a power of two that divides their number
    directions: int
    has_adjacent_grads: bool  # from point to point
    coordinates: DType
    pixels: Any  # these four are dtypes, or None where the job has no such array
    grads: Any
    out: Any
    ids: Any


def grid_variant(job: str, grids: Grids, interpolation: Interpolation, points: int, vector_width: int) -> GridVariant:
    directions = (grids.first_direction is not None) + (grids.second_direction is not None)
    arrays = grids.grid, grids.images.pixels, grids.grads, grids.out, grids.ids
    dtypes: Any = (None if each is None else each.dtype for each in arrays)
    is_adjacent = points > 1 and grids.grad_point_stride == 1
    return GridVariant(job, interpolation, points, vector_width, directions, is_adjacent, *dtypes)


class _Axis(NamedTuple):
    """The pixels that points may read along one axis."""

    used: list[Vec]
    pixels: list[Vec]  # 0 for one that is not used
    weights: Callable[[int], Sequence[Vec] | None]  # their derivative of some order in the place, or None for 0
    slope: Vec  # of the place, in the coordinate


def _rounded(x: Vec) -> Vec:
    """Round to the nearest whole number, and a tie to the even one."""
    whole = float(1 / np.finfo(x.dtype).eps)  # from here on no float has a fraction
    size = (abs(x) + whole) - whole
    return where(abs(x) < whole, where(x < 0, -size, size), x)


def _floor(x: Vec) -> Vec:
    nearest = _rounded(x)
    return where(nearest > x, nearest - 1, nearest)


def _padded(padding: Vec, place: Vec, size: Vec, aligned: Vec) -> list[Vec]:
    """Return the place that stands for one outside the image, and its slope in that. NaN stays NaN."""
    choose, last = place.target.choose, size - 1
    unchanged = joined(place, place.like(1))

    def reflected() -> Vec:
        edge, span = where(aligned, place.like(0), place.like(-0.5)), where(aligned, last, size)
        distance, period = abs(place - edge), span + span
        left = distance - _floor(distance / period) * period
        slope = where((place < edge) ^ (left > span), place.like(-1), place.like(1))
        return joined(where(span > 0, where(left > span, period - left, left) + edge, distance * 0), slope)

    def clipped() -> Vec:
        moved, slope = choose(padding.equals(PADDINGS.index("reflection")), reflected, lambda: unchanged).split(2)
        slope = where((moved > 0) & (moved < last), slope, slope.like(0))
        return joined(where(moved < 0, moved.like(0), where(moved > last, last, moved)), slope)

    return choose(padding.equals(PADDINGS.index("zeros")), lambda: unchanged, clipped).split(2)


def _polynomial(coefficients: Sequence[float], x: Vec) -> Vec:
    return functools.reduce(lambda total, each: total * x + each, coefficients[1:], x.like(coefficients[0]))


def _cubic_weights(fraction: Vec, order: int) -> list[Vec]:
    near, far = (np.polyder(np.array(each), order) for each in (_NEAR, _FAR))
    sign = (-1) ** order  # the last two pixels come closer as the place grows
    pairs = (far, fraction + 1), (near, fraction), (near * sign, 1 - fraction), (far * sign, 2 - fraction)
    return [_polynomial(coefficients.tolist(), distance) for coefficients, distance in pairs]


def _linear_weights(fraction: Vec, order: int) -> list[Vec] | None:
    return [[1 - fraction, fraction], [fraction.like(-1), fraction.like(1)], None][order]


def _axis(mode: str, coordinate: Vec, length: Vec, padding: Vec, align_corners: Vec) -> _Axis:
    count = len(coordinate)
    size, aligned = length.astype(coordinate.dtype).repeat(count), (align_corners > 0).repeat(count)
    slope = where(aligned, size - 1, size) * 0.5
    place = (coordinate + 1) * slope - where(aligned, size.like(0), size.like(0.5))
    if mode != "bicubic":  # which pads each pixel's place instead
        place, padded_slope = _padded(padding, place, size, aligned)
        slope *= padded_slope
    is_finite = abs(place) < math.inf
    place = where(is_finite, place, place.like(0))
    low = _floor(place)
    weights: Callable[[int], Sequence[Vec] | None]
    if mode == "nearest":
        places, weights = [_rounded(place)], lambda order: None if order else [place.like(1)]
    elif mode == "bilinear":
        places, weights = [low, low + 1], functools.partial(_linear_weights, place - low)
    else:
        places = [_padded(padding, low + step, size, aligned)[0] for step in (-1, 0, 1, 2)]
        weights = functools.partial(_cubic_weights, place - low)
    used, last = [is_finite & (each >= 0) & (each <= size - 1) for each in places], (length - 1).astype(INT32)
    pixels = [where(is_used, each, each.like(0)).astype(INT32) for is_used, each in zip(used, places, strict=True)]
    # Beyond 2**24 pixels, the last place may have rounded up.
    pixels = [where(each < last.repeat(count), each, last.repeat(count)).astype(INT64) for each in pixels]
    return _Axis(used, pixels, weights, slope)


class _Block:
    """Some adjacent points of one image. Axes are in the image's order, with x last, and taps in their C order."""

    def __init__(self, variant: GridVariant, grids: Any, image: Vec, point: Vec) -> None:
        self.variant, self.grids, self.image, self.point = variant, grids, image, point
        self.first, rank = image * grids.points + point, variant.interpolation.rank
        images = grids.images
        self.lengths = (images.depth, images.height, images.width)[-rank:]
        self.strides = (images.depth_stride, images.row_stride, images.pixel_stride)[-rank:]
        self.axes = [
            _axis(variant.interpolation.mode, coordinate, length, grids.padding, grids.align_corners)
            for coordinate, length in zip(self._per_axis(grids.grid), self.lengths, strict=True)
        ]
        self.used = self._over_taps([axis.used for axis in self.axes], Vec.__and__)

    def _per_axis(self, memory: Memory) -> list[Vec]:
        rank, variant = self.variant.interpolation.rank, self.variant
        step = self.first.like(rank)
        return [
            memory.load_strided(self.first * rank + k, step, variant.coordinates, variant.points)
            for k in reversed(range(rank))
        ]

    @staticmethod
    def _over_taps(per_axis: Sequence[Sequence[Vec]], combine: Callable[[Vec, Vec], Vec]) -> list[Vec]:
        return [functools.reduce(combine, each) for each in itertools.product(*per_axis)]

    def offsets(self, start: Vec, strides: Sequence[Vec]) -> list[Vec]:
        count = self.variant.points
        steps = [
            [each * stride.repeat(count) for each in axis.pixels]
            for axis, stride in zip(self.axes, strides, strict=True)
        ]
        return self._over_taps([[start.repeat(count)], *steps], Vec.__add__)

    def weights(self, along: int | None = None) -> list[Vec]:
        """Return the taps' weights, differentiated in each direction, and then perhaps in one axis's coordinate."""
        directions = (self.grids.first_direction, self.grids.second_direction)[: self.variant.directions]
        motions = [
            [(k, rate * self.axes[k].slope) for k, rate in enumerate(self._per_axis(direction))]
            for direction in directions
        ] + ([] if along is None else [[(along, self.axes[along].slope)]])
        shares = []
        for chosen in itertools.product(*motions):  # the product rule: each derivative falls on one axis
            factors: Any = [axis.weights(sum(k == i for k, _ in chosen)) for i, axis in enumerate(self.axes)]
            if all(factors):
                shares.append(self._over_taps([*factors, *([rate] for _, rate in chosen)], Vec.__mul__))
        totals = [functools.reduce(Vec.__add__, each) for each in zip(*shares, strict=True)]
        return [where(used, total, total.like(0)) for used, total in zip(self.used, totals, strict=True)]

    def over_channels(self, step: Callable[..., Any], *carried: Vec) -> list[Vec]:
        """Do ``carried = step(channel, the taps' values, *carried)`` for each vector of channels."""
        variant, images = self.variant, self.grids.images
        width, offsets = variant.vector_width, self.offsets(self.image * images.image_stride, self.strides)
        starts, masks = [each.split() for each in offsets], [each.each_repeated(width) for each in self.used]

        def read(channel: Vec, *carried: Vec) -> Any:
            plane = images.pixels.shifted(channel * images.channel_stride, variant.pixels)
            rows = (joined(*(plane.load(at, variant.pixels, width) for at in each)) for each in starts)
            values = (each.astype(variant.coordinates) for each in rows)
            taps = [where(mask, each, each.like(0)) for mask, each in zip(masks, values, strict=True)]
            return step(channel, taps, *carried)

        return self.first.target.loop(self.first.like(0), images.channels, width, read, *carried)

    def blender(self, weights: Sequence[Vec]) -> Callable[[Sequence[Vec]], list[Vec]]:
        """Return a function from the taps' values to their weighted sum in each of the vector's channels."""
        width = self.variant.vector_width
        weights = [each.each_repeated(width) for each in weights]
        return lambda taps: functools.reduce(Vec.__add__, map(Vec.__mul__, taps, weights)).columns(width)


def _write_values(block: _Block) -> None:
    grids, blend = block.grids, block.blender(block.weights())

    def write(channel: Vec, taps: list[Vec]) -> None:
        for k, values in enumerate(blend(taps)):
            plane = block.image * grids.images.channels + channel + k
            grids.out.store(plane * grids.points + block.point, values.astype(block.variant.out))

    block.over_channels(write)


def _write_taps(block: _Block) -> None:
    variant, grids, sizes = block.variant, block.grids, [block.first.like(1)]
    for length in reversed(block.lengths):
        sizes.insert(0, sizes[0] * length)
    pixels = block.offsets(block.image * sizes[0], sizes[1:])
    ids = [where(used, each, each.like(-1)).astype(variant.ids) for used, each in zip(block.used, pixels, strict=True)]
    grids.ids.store(block.first * len(ids), joined(*ids).transposed(variant.points))
    if variant.out is not None:
        grids.out.store(block.first * len(ids), joined(*block.weights()).transposed(variant.points))


def _write_slopes(block: _Block) -> None:
    """A point's gradient adds its channels' shares from first to last."""
    variant, grids, rank = block.variant, block.grids, len(block.axes)
    blenders = [block.blender(block.weights(along)) for along in range(rank)]
    start = block.image * grids.grad_image_stride + block.point * grids.grad_point_stride

    def grad_of(channel: Vec) -> Vec:
        at = start + channel * grids.grad_channel_stride
        if variant.has_adjacent_grads:
            return grids.grads.load(at, variant.grads, variant.points)
        return grids.grads.load_strided(at, grids.grad_point_stride, variant.grads, variant.points)

    def add(channel: Vec, taps: list[Vec], *totals: Vec) -> list[Vec]:
        grads = [grad_of(channel + k).astype(variant.coordinates) for k in range(variant.vector_width)]
        return [
            functools.reduce(Vec.__add__, map(Vec.__mul__, grads, blend(taps)), total)
            for blend, total in zip(blenders, totals, strict=True)
        ]

    totals = block.over_channels(add, *(axis.slope.like(0) for axis in block.axes))
    for k, total in enumerate(reversed(totals)):
        for i, value in enumerate(total.astype(variant.out).split()):
            grids.out.store((block.first + i) * rank + k, value)


_JOBS = {VALUES: _write_values, TAPS: _write_taps, SLOPES: _write_slopes}


@functools.cache
def block_visitor(compiler: Compiler, variant: GridVariant) -> Function:
    @compiler.bind()
    def visit_block(target: Target, grids: Any, image: Vec, point: Vec) -> None:
        _JOBS[variant.job](_Block(variant, grids, image, point))

    visitor: Function = visit_block
    return visitor
