"""Where a crop's samples lie, for both backends and all three operations.

Every step rounds to float32, so the order of the steps is part of the result. Rounding never carries a sample past an
edge of the image that its box does not cross.
"""

import math
from typing import NamedTuple

from segred._codegen.lanes import Lanes, joined, where
from segred._dtypes import FLOAT32, INT64


class Position(NamedTuple):
    """A sample's place along one axis: `fraction` of the way from pixel `low` to pixel `high`."""

    inside: Lanes
    low: Lanes
    high: Lanes  # equal to low if the fraction is 0
    fraction: Lanes

    @property
    def is_between(self) -> Lanes:
        return self.fraction > 0

    def if_between(self, value: Lanes) -> Lanes:
        return where(self.is_between, value, value.like(0))

    def taps(self, nearest: bool) -> list[tuple[Lanes, Lanes, Lanes]]:
        """For each pixel that it may read, return whether that gets a gradient, the pixel, and its weight."""
        if nearest:
            return [(self.inside, where(self.fraction < 0.5, self.low, self.high), self.fraction.like(1))]
        return [(self.inside, self.low, 1 - self.fraction), (self.inside & self.is_between, self.high, self.fraction)]


def spacing(first: Lanes, last: Lanes, pixels: Lanes, samples: Lanes) -> Lanes:
    """For a box from `first` to `last`, return the first coordinate, the step, and the least and greatest allowed."""
    extent, single = _extent(pixels), samples.equals(1)
    origin = where(single, (first + last) * 0.5, first) * extent
    step = where(single, first.like(0), (last - first) * extent / _extent(samples))
    least = where((first >= 0) & (last >= 0), first.like(0), first.like(-math.inf))
    return joined(origin, step, least, where((first <= 1) & (last <= 1), extent, first.like(math.inf)))


def position(spacing: Lanes, sample: Lanes, pixels: Lanes) -> Position:
    origin, step, least, greatest = spacing.split()
    coordinate = origin + sample.astype(FLOAT32) * step
    coordinate = where(coordinate < least, least, where(coordinate > greatest, greatest, coordinate))
    inside = (coordinate >= 0) & (coordinate <= _extent(pixels))  # false for the NaN that a huge box may give
    coordinate = where(inside, coordinate, coordinate.like(0))
    low = coordinate.astype(INT64)
    fraction = coordinate - low.astype(FLOAT32)
    low = where(low.bits() < pixels.bits(), low, pixels - 1)  # beyond 2**24 pixels, the extent may have rounded up
    return Position(inside, low, where(fraction > 0, low + 1, low), fraction)


def sensitivities(sample: Lanes, pixels: Lanes, samples: Lanes) -> tuple[Lanes, Lanes]:
    """Return how far a sample moves with the box's first edge, and with its last."""
    extent = _extent(pixels)
    along = where(samples.equals(1), extent.like(0.5), sample.astype(FLOAT32) / _extent(samples))
    return extent * (1 - along), extent * along


def _extent(count: Lanes) -> Lanes:
    return (count - 1).astype(FLOAT32)
