"""The arithmetic of every reduction, written once for both backends.

Each step is one IEEE operation, correctly rounded and never fused, so the backends agree to the bit.
"""

import functools
import math
from typing import Any

from segred._codegen import exact
from segred._codegen.vec import Vec, complex_from, joined, where
from segred._core.dtypes import FLOAT64, INT64, DType, component, finite_range, is_integral, unsigned, widened
from segred._core.records import BY_ROOT, COUNTED, ENDS, KEPT, TALLIED, UNSCALED, Fold


def is_missing(values: Vec) -> Vec:
    values = values.astype(widened(values.dtype))
    return functools.reduce(
        Vec.__or__, (each.differs(each) for each in (values.parts() if values.dtype.kind == "c" else [values]))
    )


def identity(fold: Fold) -> float:
    if not fold.selects:
        return int(fold.combine == "multiply")
    if fold.missing:
        return math.nan
    lowest, highest = finite_range(fold.accumulator) if is_integral(fold.accumulator) else (-math.inf, math.inf)
    return lowest if fold.combine == "max" else highest


def term(fold: Fold, values: Vec, weights: Vec | None) -> Vec:
    """Return what some elements of the data add to their totals."""
    if fold.missing == COUNTED:
        terms = weights or values.target.constant(1, fold.accumulator, len(values))
    else:
        terms = values.astype(fold.accumulator) * weights if weights else values.astype(fold.accumulator)
    if fold.missing in (KEPT, TALLIED) or fold.selects:
        return terms
    return where(is_missing(values), terms.like(identity(fold)), terms)


def combine(fold: Fold, a: Vec, b: Vec) -> Vec:
    if fold.missing == TALLIED:
        return _tallied(a, b)
    if fold.combine == "add":
        return exact.combine(fold, a, b) if fold.exact else a + b
    if fold.combine == "multiply":
        return a * b
    if fold.combine in ENDS:
        return where(is_missing(a), b, a) if fold.combine == "first" else where(is_missing(b), a, b)
    is_max = fold.combine == "max"
    chosen = where(a > b if is_max else a < b, a, b)
    if is_integral(a.dtype):
        return chosen
    # Equal values can differ only in the sign of a zero, and -0.0 counts as the smaller.
    tie = a.bits() & b.bits() if is_max else a.bits() | b.bits()
    return where(is_missing(b if fold.missing else a), a, where(a.equals(b), tie.view(a.dtype), chosen))


def _tallied(total: Vec, other: Vec) -> Vec:
    """Add terms, or another total. A total is sums, and then the bits of as many counts."""
    sums, counts = total.split(2)
    if len(other) == len(total):
        terms, more = other.split(2)
    else:  # masks, since a choice might become a branch that cannot be predicted
        is_present = where(is_missing(other), other.bits().like(0), other.bits().like(1))
        terms, more = (other.bits() & (0 - is_present)).view(other.dtype), is_present
    return joined(sums + terms, (counts.bits() + more.bits()).view(sums.dtype))


def filling(bits: Vec, dtype: DType) -> Vec:
    """Return the result that `Epilogue.fill` stands for."""
    return bits.astype(unsigned(component(dtype))).view(component(dtype)).astype(dtype)


def finish(fold: Fold, total: Vec, count: Vec, epilogue: Any) -> Vec:
    """Return the result of a segment of `count` terms whose fold is `total`."""
    choose, scaling = total.target.choose, epilogue.scaling

    def filled() -> Vec:
        return filling(epilogue.fill, fold.out).repeat(len(total))

    def divisor_of(terms: Vec) -> Vec:
        return choose(scaling.equals(BY_ROOT), terms.sqrt, lambda: terms)

    if fold.missing == TALLIED:
        total, counts = total.split(2)
        quotients = (total / divisor_of(counts.bits().astype(total.dtype))).astype(fold.out)
        return where(counts.bits() > 0, quotients, filled())
    if fold.selects and fold.missing:
        return where(is_missing(total), filled(), total.astype(fold.out))
    if fold.selects:
        return choose(count > 0, lambda: total.astype(fold.out), filled)
    if fold.combine == "multiply" or is_integral(total.dtype):
        return total.astype(fold.out)

    def scaled() -> Vec:
        parts = total.view(component(total.dtype))
        quotients = (parts / divisor_of(count.astype(parts.dtype)).repeat(len(parts))).view(total.dtype)
        return where((count > 0).repeat(len(total)), quotients.astype(fold.out), filled())

    return choose(scaling.differs(UNSCALED), scaled, lambda: total.astype(fold.out), likely=False)


def divide(out: DType, by_root: bool, total: Vec, divisor: Vec, estimate: Vec | None = None) -> Vec:
    """Divide totals by divisors or their roots. A zero divisor gives 0.

    An integer total may have wrapped. Its float64 `estimate` then tells how often.
    """
    divisor = divisor if is_integral(total.dtype) else divisor.astype(total.dtype)
    if total.dtype.kind == "c":
        return _complex_quotient(total, root(divisor) if by_root else divisor)
    if is_integral(total.dtype):
        estimate = estimate or total.astype(FLOAT64)
        if is_integral(out):
            return _truncated_quotient(total, estimate, divisor).astype(out)
        total, divisor = _unwrapped(total, estimate).astype(out), divisor.astype(out)
    divisor = root(divisor) if by_root else divisor
    return where(divisor.equals(0), total.like(0), total / divisor).astype(out)


def floored_mean(out: DType, total: Vec, count: Vec, estimate: Vec | None = None) -> Vec:
    whole = _truncated_quotient(total, estimate or total.astype(FLOAT64), count)
    return where(total - whole * count < 0, whole - 1, whole).astype(out)


def root(value: Vec) -> Vec:
    return _complex_root(value) if value.dtype.kind == "c" else value.sqrt()


def _complex_quotient(total: Vec, divisor: Vec) -> Vec:
    """Divide by Smith's method, which squares nothing; or part by part if the divisor is real."""
    (a, b), (c, d) = total.parts(), divisor.parts()
    steep = abs(c) < abs(d)
    large, small = where(steep, d, c), where(steep, c, d)
    ratio = small / large
    scale = large + small * ratio
    real = where(d.equals(0), a / c, where(steep, a * ratio + b, a + b * ratio) / scale)
    imag = where(d.equals(0), b / c, where(steep, b * ratio - a, b - a * ratio) / scale)
    is_zero = c.equals(0) & d.equals(0)
    return complex_from(where(is_zero, a.like(0), real), where(is_zero, a.like(0), imag))


def _complex_root(value: Vec) -> Vec:
    """Return the principal square root, which for a real value is the real one."""
    a, b = value.parts()
    steep = abs(a) < abs(b)
    large, small = abs(where(steep, b, a)), abs(where(steep, a, b))
    ratio = small / large
    modulus = large * (ratio * ratio + 1).sqrt()
    major = where(b.equals(0), abs(a), modulus * 0.5 + abs(a) * 0.5).sqrt()
    minor = where(b.equals(0), b.like(0), abs(b) / (major * 2))
    imag = where(a < 0, major, minor)
    return complex_from(where(a < 0, minor, major), where(b < 0, -imag, imag))


def _unwrapped(total: Vec, estimate: Vec) -> Vec:
    wrapped = total.astype(FLOAT64)
    rounder = 1.5 * 2.0**52  # adding it drops the fraction
    wraps = ((estimate - wrapped) * 2.0**-64 + rounder) - rounder
    return wrapped + wraps * 2.0**64


def _truncated_quotient(total: Vec, estimate: Vec, divisor: Vec) -> Vec:
    """Guess the quotient from the estimate. What is left of the total then fits in 64 bits, and corrects the guess."""
    is_zero, flip = divisor.equals(0), divisor < 0
    total, estimate = where(flip, -total, total), where(flip, -estimate, estimate)
    divisor = where(is_zero, divisor.like(1), abs(divisor))

    # In quarters, so that a quotient of up to 2**64 converts.
    quarter = estimate / divisor.astype(FLOAT64) * 0.25
    quarter = where(abs(quarter) < 2.0**63, quarter, quarter.like(0)).astype(INT64)
    left = total - (quarter << 2) * divisor
    correction = left / divisor
    whole, remainder = (quarter << 2) + correction, left - correction * divisor

    sign = quarter.astype(FLOAT64) * 4 + correction.astype(FLOAT64)
    whole = where((sign > 0) & (remainder < 0), whole - 1, where((sign < 0) & (remainder > 0), whole + 1, whole))
    return where(is_zero, whole.like(0), whole)
