"""Lets one kernel find minima and maxima: the largest value is the least, once the order of all values is reversed."""

from segred._codegen.vec import Vec
from segred._core.dtypes import is_integral
from segred._core.records import Fold


def as_minimum(fold: Fold) -> tuple[Fold, int]:
    """Return the fold to compile, and the bits to flip in its terms and totals."""
    if fold.combine != "max":
        return fold, 0
    flipped = -1 if is_integral(fold.accumulator) else -1 << 8 * fold.accumulator.itemsize - 1
    return fold._replace(combine="min"), flipped


def mirrored(fold: Fold, values: Vec, flipped: Vec) -> Vec:
    if fold.combine != "min":
        return values
    return (values.bits() ^ flipped.astype(values.bits().dtype).repeat(len(values))).view(values.dtype)
