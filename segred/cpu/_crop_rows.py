"""Walks a row of a crop's samples. Working out one sample's place is a long chain of steps, so many go side by side."""

from collections.abc import Callable
from typing import Any

from segred._codegen.sampling import Position, position
from segred._codegen.vec import Vec, joined, lesser, where
from segred._core.dtypes import FLOAT32, INT64

_VECTOR, _STRETCH = 8, 128  # samples


def over_samples(crops: Any, spacing: Vec, visit: Callable[[Vec, Position], None]) -> None:
    """Do ``visit(column, x)`` for each column, given a box's spacing along x."""
    target, zero = spacing.target, crops.crop_width.like(0)
    lows, fractions = target.local(INT64, _STRETCH), target.local(FLOAT32, _STRETCH)
    steps = joined(*map(zero.like, range(_VECTOR)))
    with target.counting(zero, crops.crop_width, _STRETCH) as start:
        count = lesser(crops.crop_width - start, _STRETCH)
        with target.counting(zero, count, _VECTOR) as at:
            x = position(spacing, (start + at).repeat(_VECTOR) + steps, crops.width)
            lows.store(at, where(x.inside, x.low, x.low.like(-1)))
            fractions.store(at, x.fraction)
        with target.counting(zero, count) as at:
            low, fraction = lows.load(at, INT64, 1), fractions.load(at, FLOAT32, 1)
            visit(start + at, Position.after(low >= 0, low, fraction))
