"""Lets one kernel find minima and maxima: the largest value is the least, once the order of all values is reversed."""

from segred._codegen.vec import Vec
from segred._core.dtypes import is_integral
from segred._core.records import Fold


def as_minimum(fold: Fold) -> tuple[Fold, int]:
    """Return the fold to compile, and -1 if the order of its terms and totals must be reversed, or else 0."""
    return (fold._replace(combine="min"), -1) if fold.combine == "max" else (fold, 0)


def mirrored(fold: Fold, values: Vec, mirror: Vec) -> Vec:
    if fold.combine != "min":
        return values
    if is_integral(values.dtype):
        return values ^ mirror.astype(values.dtype).repeat(len(values))
    return values * (mirror | 1).astype(values.dtype).repeat(len(values))
