"""True sums in rational arithmetic, and terms that are hard to sum."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


def nearest(value, dtype):
    """Round a Fraction once, to nearest even."""
    info = ml_dtypes.finfo(dtype)
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(value / unit) * unit
    return float(rounded) if abs(rounded) <= float(info.max) else math.inf if value > 0 else -math.inf


def true_sum(terms, dtype):
    if terms.dtype.kind == "c":
        return complex(*(true_sum(part, part.dtype) for part in (terms.real, terms.imag)))
    values = terms.astype(np.float64).tolist()
    if special := [each for each in values if not math.isfinite(each)]:
        return sum(special)
    return nearest(Fraction(sum(int(Fraction(each) * 2**1074) for each in values), 2**1074), dtype)


def true_sums(terms, ids, segments, dtype=None):
    out = np.zeros((segments, *terms.shape[1:]), dtype or terms.dtype)
    for segment, *column in np.ndindex(out.shape):
        out[segment, *column] = true_sum(terms[ids == segment][:, *column], out.dtype)
    return out


def hard_terms(rng, kind, shape, dtype):
    """Return terms whose rows are hard to sum together."""
    if np.dtype(dtype).kind == "c":
        parts = [hard_terms(rng, kind, shape, np.finfo(dtype).dtype) for _ in range(2)]
        return np.stack(parts, -1).view(dtype)[..., 0]
    info, half = ml_dtypes.finfo(dtype), shape[0] // 2
    lowest, highest = {
        "subnormal": (info.minexp - info.nmant, info.minexp + 2),
        "near overflow": (info.maxexp - 2, info.maxexp),
        "ordinary": (-3, 3),
    }.get(kind, (info.minexp - info.nmant, info.maxexp))
    values = np.ldexp(rng.uniform(-0.99, 0.99, shape), rng.integers(lowest, highest + 1, shape))
    if kind in ("cancelling", "near overflow", "ties"):
        values[shape[0] - half :] = -values[:half]
    if kind == "cancelling":
        values[:1] = values[shape[0] - half :][:1] = values[:1] * 2.0**-9
    if kind == "ties" and half > 2:
        # All else cancels, and leaves a value, half of its last place, and nothing or the least that there is.
        values[:3] = values[shape[0] - half :][:3] = 0
        values[0], values[1] = 2**info.nmant * 2 + 2 * rng.integers(0, 2, shape[1:]), 1
        values[2] = rng.integers(-1, 2, shape[1:]) * float(info.smallest_subnormal)
    return values.astype(dtype)


KINDS = "ordinary", "any exponent", "cancelling", "subnormal", "ties", "near overflow"


def hard_segments(rng, lengths, row, dtype, kinds=KINDS):
    """Return shuffled terms and ids, with a segment of each length for each kind."""
    parts = [hard_terms(rng, kind, (length, *row), dtype) for kind in kinds for length in lengths]
    ids = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, parts)))
    order = rng.permutation(len(ids))
    return np.concatenate(parts)[order], ids[order], len(parts)
