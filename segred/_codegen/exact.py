"""The quick way to an exact sum: float64 totals that keep account of all that they lose.

A total of float32 terms is (sum, lost), and one of float64 terms is (sum, the sum's own errors, lost, special), where
`special` adds up the terms that are not finite, and
`lost` adds up the magnitudes of the errors that were not kept. If the true sum rounds to one value wherever it lies
within that distance, that is the result. Otherwise it is in doubt, and left to the `limbs`.
"""

import functools
import math

from segred._codegen.vec import Vec, joined, where
from segred._core.dtypes import FLOAT32, FLOAT64, component
from segred._core.records import TO_ODD, Fold


def two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Return the rounded sum and, exactly, its error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def to_odd(nearest: Vec, error: Vec) -> Vec:
    """Of the two floats around ``nearest + error``, return the odd one. Rounding that again rounds only once."""
    bits = nearest.bits()
    is_negative = (bits >> (8 * nearest.dtype.itemsize - 1)).differs(0)
    neighbour = where((error < 0) ^ is_negative, bits - 1, bits + 1)
    return where(((error < 0) | (error > 0)) & (bits & 1).equals(0), neighbour, bits).view(nearest.dtype)


def sum_of_two(fold: Fold, a: Vec, b: Vec) -> Vec:
    """Add float64 values, rounding to odd if the sum will be rounded again."""
    return to_odd(*two_sum(a, b)) if fold.exact == TO_ODD or component(fold.accumulator) == FLOAT32 else a + b


def to_accumulator(fold: Fold, value: Vec) -> Vec:
    """Round float64 values to the type of the accumulator's parts."""
    nearest = value.astype(component(fold.accumulator))
    return to_odd(nearest, value - nearest.astype(FLOAT64)) if fold.exact == TO_ODD else nearest


def _taken_apart(fold: Fold, total: Vec) -> tuple[list[Vec], Vec]:
    if component(fold.accumulator) == FLOAT32:
        kept, lost = total.split(2)
        return [kept], lost
    kept, errors, lost, _ = total.split(4)
    return [kept, errors], lost


def _special(total: Vec) -> Vec:
    return total.split(4)[3]


def _magnitude(value: Vec) -> Vec:
    return (value.bits() & (2**63 - 1)).view(FLOAT64)


def combine(fold: Fold, total: Vec, other: Vec) -> Vec:
    """Add terms, or another total."""
    kept, lost = _taken_apart(fold, total)
    if other.value.type == total.value.type:
        terms, also_lost = _taken_apart(fold, other)
        lost, special = lost + also_lost, _special(other) if len(kept) > 1 else lost
    else:
        terms = [other.view(component(other.dtype)).astype(FLOAT64)]
        special = where(_magnitude(terms[0]) < math.inf, terms[0].like(0), terms[0])
    for term in terms:
        for level, part in enumerate(kept):
            kept[level], term = two_sum(part, term)
        lost += _magnitude(term)
    return joined(*kept, lost, _special(total) + special) if len(kept) > 1 else joined(*kept, lost)


def rounded(fold: Fold, total: Vec) -> tuple[Vec, Vec]:
    """Return the sums in the accumulator's type, with NaN for each that is in doubt; and whether any is."""
    (*first, last), lost = _taken_apart(fold, total)
    # The factors cover the rounding of `lost` itself, and of the two ends.
    margin = where(lost.equals(0), lost, lost * 2 + abs(last) * 2.0**-51)
    low, high = (
        to_accumulator(fold, sum_of_two(fold, first[0], end) if first else end)
        for end in (last - margin, last + margin)
    )
    special = _special(total) if first else last  # float32 terms cannot overflow their sum
    is_finite = abs(special) < math.inf
    result, is_sure = where(is_finite, high, special.astype(high.dtype)), low.equals(high) | ~is_finite
    needs_fallback = ~is_sure
    while not len(needs_fallback) % 2:
        needs_fallback = Vec.__or__(*needs_fallback.split(2))
    result = where(is_sure, result, result.like(math.nan))
    return result.view(fold.accumulator), functools.reduce(Vec.__or__, needs_fallback.split())
