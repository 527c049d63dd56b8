"""Where the samples of a region's bins lie, and what each job does for one bin. A backend only shares the bins out.

The coordinates take torchvision's steps. A sample up to a pixel outside the image counts as on its edge.
"""

import functools
import math
from typing import Any, NamedTuple

from numba import types

from segred._codegen.binding import Compiler, Function
from segred._codegen.sampling import Position, corners, position_at
from segred._codegen.vec import Target, Vec, joined, where
from segred._core.dtypes import FLOAT64, INT64, DType
from segred._core.samples import COUNTS, TAPS, VALUES, Regions

_MOST_SAMPLES = 2.0**61  # along a bin's side, that are counted
_SPARE_SAMPLES = 8


class RegionVariant(NamedTuple):
    job: str
    vector_width: int  # channels
    strided: bool  # whether those are read one by one
    coordinates: DType
    pixels: Any  # these four are dtypes, or None where the job has no such array
    out: Any
    ids: Any
    rows: Any


def region_variant(job: str, regions: Regions, vector_width: int = 1, strided: bool = False) -> RegionVariant:
    arrays = regions.boxes, regions.images.pixels, regions.out, regions.ids, regions.rows
    dtypes: Any = (None if each is None else each.dtype for each in arrays)
    return RegionVariant(job, vector_width, strided, *dtypes)


class _Side:
    """The samples of one bin along one axis. Those from `first` to `stop` are listed, and no other is in the image."""

    def __init__(self, regions: Any, low: Vec, high: Vec, bins: Vec, number: Vec, pixels: Vec, exists: Vec) -> None:
        dtype, zero, aligned = low.dtype, number.like(0), regions.aligned > 0
        scale, shift = regions.scale.view(FLOAT64).astype(dtype), where(aligned, low.like(0.5), low.like(0))
        start = low * scale - shift
        extent = (high * scale - shift) - start
        self._length = where(~aligned & (extent < 1), extent.like(1), extent) / bins.astype(dtype)
        self._origin, self._pixels = start + number.astype(dtype) * self._length, pixels
        self._exists = exists & (abs(self._length) < math.inf)

        is_adaptive, is_counted = regions.ratio.equals(0), self._exists & (self._length > 0)
        length = where(
            is_counted, where(self._length < _MOST_SAMPLES, self._length, low.like(_MOST_SAMPLES)), low.like(0)
        )
        whole = length.astype(INT64)
        samples = where(is_adaptive, where(whole.astype(dtype) < length, whole + 1, whole), regions.ratio)
        self.samples = samples.astype(dtype)
        is_listed = ~is_adaptive | (self.position(zero).inside & self.position(samples - 1).inside)
        ends = low.target.choose(is_listed, lambda: joined(zero, samples), lambda: self._inside(samples))
        self.first, stop = ends.split()
        # Adaptive samples are half a pixel apart or more, unless rounding heaps up those of a huge box.
        most = self.first + pixels * 2 + _SPARE_SAMPLES
        self.stop = where(is_adaptive & (stop > most), most, stop)

    def _coordinate(self, sample: Vec) -> Vec:
        return self._origin + (sample.astype(self._origin.dtype) + 0.5) * self._length / self.samples

    def _inside(self, samples: Vec) -> Vec:
        """Search for the first sample in the image, and the first past it. Their coordinates never fall."""
        bits, size = (samples.astype(FLOAT64).view(INT64) >> 52) - 1022, self._pixels.astype(self._origin.dtype)

        def halve(done: Vec, first: Vec, stop: Vec) -> list[Vec]:
            step = done.like(1) << (bits - 1 - done)
            is_before = (first + step <= samples) & (self._coordinate(first + step - 1) < -1)
            is_not_past = (stop + step <= samples) & (self._coordinate(stop + step - 1) <= size)
            return [where(is_before, first + step, first), where(is_not_past, stop + step, stop)]

        return joined(*samples.target.loop(samples.like(0), bits, 1, halve, samples.like(0), samples.like(0)))

    def position(self, sample: Vec) -> Position:
        coordinate = self._coordinate(sample)
        size = self._pixels.astype(coordinate.dtype)
        inside = self._exists & (coordinate >= -1) & (coordinate <= size)
        coordinate = where(coordinate < 0, size.like(0), where(coordinate > size - 1, size - 1, coordinate))
        return position_at(coordinate, inside, self._pixels)


class _Bin:
    def __init__(self, variant: RegionVariant, regions: Any, box: Vec, row: Vec, column: Vec) -> None:
        self.variant, self.regions, self.box, images = variant, regions, box, regions.images
        self.number = (box * regions.bins_down + row) * regions.bins_across + column
        image, left, top, right, bottom = (regions.boxes.load(box * 5 + k, variant.coordinates, 1) for k in range(5))
        self.image = where((image > -1) & (image < 2.0**62), image, image.like(-1)).astype(INT64)
        tests = (abs(edge) < math.inf for edge in (left, top, right, bottom))
        self.is_sound = functools.reduce(Vec.__and__, tests, self.image.bits() < images.batch.bits())
        self.y = _Side(regions, top, bottom, regions.bins_down, row, images.height, self.is_sound)
        self.x = _Side(regions, left, right, regions.bins_across, column, images.width, self.is_sound)
        samples = self.y.samples * self.x.samples
        self.divisor = where(samples > 1, samples, samples.like(1))
        self.listed = (self.y.stop - self.y.first) * (self.x.stop - self.x.first)


def _write_mean(bin: _Bin, block: Vec, _: Vec) -> None:
    """A bin adds each row of samples by itself, and then the rows, so that a large one loses few digits."""
    variant, regions, images, target = bin.variant, bin.regions, bin.regions.images, block.target
    width = variant.vector_width
    # The last block overlaps the one before, so that none needs a mask.
    channel = where((block + 1) * width > images.channels, images.channels - width, block * width)
    start, zero = (
        bin.image * images.image_stride + channel * images.channel_stride,
        target.zeros(variant.coordinates, width),
    )

    def read(y: Vec, x: Vec) -> Vec:
        at = start + y * images.row_stride + x * images.pixel_stride
        if variant.strided:
            return images.pixels.load_strided(at, images.channel_stride, variant.pixels, width)
        return images.pixels.load(at, variant.pixels, width)

    def add_row(row: Vec, total: Vec) -> list[Vec]:
        down = bin.y.position(row)

        def add_sample(column: Vec, total: Vec) -> list[Vec]:
            across = bin.x.position(column)

            def added() -> Vec:
                taps = corners(down, across)
                shares = (read(y, x).astype(zero.dtype) * weight.repeat(width) for _, y, x, weight in taps)
                return total + functools.reduce(Vec.__add__, shares)

            return [target.choose(down.inside & across.inside, added, lambda: total, likely=True)]

        return [total + target.loop(bin.x.first, bin.x.stop, 1, add_sample, zero)[0]]

    (total,) = target.loop(bin.y.first, bin.y.stop, 1, add_row, zero)
    bins = regions.bins_down * regions.bins_across
    at = (bin.box * (images.channels - 1) + channel) * bins + bin.number
    for k, mean in enumerate((total / bin.divisor.repeat(width)).astype(variant.out).split()):
        regions.out.store(at + bins * k, mean)


def _write_count(bin: _Bin, *_: Vec) -> None:
    bin.regions.out.store(bin.number, bin.listed)


def _write_taps(bin: _Bin, lane: Vec, lanes: Vec) -> None:
    """A lane lists every `lanes`th sample."""
    variant, regions, images, target = bin.variant, bin.regions, bin.regions.images, lane.target
    first = target.choose(
        regions.ratio > 0, lambda: bin.number * bin.listed, lambda: regions.ends.load(bin.number, INT64, 1) - bin.listed
    )
    across = bin.x.stop - bin.x.first

    def write(turn: Vec) -> None:
        sample = lane + turn * lanes
        row, at = sample / across, first + sample
        taps = corners(bin.y.position(bin.y.first + row), bin.x.position(bin.x.first + (sample - row * across)))
        ids = (where(used, (bin.image * images.height + y) * images.width + x, x.like(-1)) for used, y, x, _ in taps)
        with target.when(at.bits() < regions.listed.bits()):  # always, unless another thread is changing the boxes
            regions.ids.store(at * 4, joined(*ids).astype(variant.ids))
            regions.out.store(at * 4, joined(*(weight for *_, weight in taps)) / bin.divisor.repeat(4))
            regions.rows.store(at, bin.number.astype(variant.rows))

    target.loop(lane.like(0), (bin.listed - lane + (lanes - 1)) / lanes, 1, write)


_JOBS: dict[str, Any] = {VALUES: _write_mean, COUNTS: _write_count, TAPS: _write_taps}


@functools.cache
def bin_visitor(compiler: Compiler, variant: RegionVariant) -> Function:
    @compiler.bind(types.boolean)
    def visit_bin(target: Target, regions: Any, box: Vec, row: Vec, column: Vec, part: Vec, parts: Vec) -> Vec:
        """Do one of some parts of a bin's job, and tell whether its box is finite and has an image."""
        bin = _Bin(variant, regions, box, row, column)
        _JOBS[variant.job](bin, part, parts)
        return bin.is_sound

    visitor: Function = visit_bin
    return visitor
