"""exp and log from plain IEEE steps, within 2 ulp. The CPU's and the GPU's own libraries differ in the last bits."""

import decimal
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from segred._codegen.vec import Vec, where
from segred._core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_LN2 = Fraction(decimal.Context(40).ln(2))


class _Format(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    exp_degree: int  # of the series, whose first term left out is under a tenth of an ulp
    log_terms: int

    @property
    def ln2(self) -> tuple[float, float]:
        """Return a part that is short enough for its product with any exponent to be exact, and the rest."""
        unit = Fraction(1, 2 ** (self.fraction_bits - self.bias.bit_length() - 1))
        head = round(_LN2 / unit) * unit
        return float(head), float(_LN2 - head)


_FORMATS = {FLOAT32: _Format(INT32, 23, 127, 7, 4), FLOAT64: _Format(INT64, 52, 1023, 13, 10)}


def _polynomial(x: Vec, coefficients: list[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Vec) -> Vec:
    """Return 2**k * exp(r), where x = k ln 2 + r and |r| is at most half of ln 2."""
    form = _FORMATS[x.dtype]
    (head, tail), highest = form.ln2, (form.bias + 2) * math.log(2)
    # Masked scores are -inf, and working out their 0 through subnormals would be slow.
    vanishes = x < -(form.bias + form.fraction_bits + 1) * math.log(2)
    x = where(vanishes, x.like(0), where(x > highest, x.like(highest), x))

    rounder = x.like(1.5 * 2.0**form.fraction_bits)  # adding it leaves an integer in the lowest bits
    shifted = x * (1 / math.log(2)) + rounder
    k, exponent = shifted - rounder, shifted.view(form.integer) - rounder.view(form.integer)
    r = (x - k * head) - k * tail
    series = _polynomial(r, [1 / math.factorial(n) for n in range(2, form.exp_degree + 1)])
    result = (r + r * r * series) + 1
    # 2**k may be out of range. With two factors, only the second rounds.
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result *= ((part + form.bias) << form.fraction_bits).view(x.dtype)
    return where(vanishes, x.like(0), result)


def log(x: Vec) -> Vec:
    """Return k ln 2 + 2 atanh(f / (2 + f)), where x = 2**k (1 + f) and 1 + f is within a factor of sqrt 2 of 1."""
    form = _FORMATS[x.dtype]
    (head, tail), boost = form.ln2, form.fraction_bits + 1
    is_subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = where(is_subnormal, x * 2.0**boost, x).view(form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).view(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).view(x.dtype) - 1
    k = where(is_subnormal, exponent - boost, exponent).astype(INT32).astype(x.dtype)

    # 2 s = f - s f, which lets the exact f carry most of the result.
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(1, form.log_terms + 1)])
    half_square = f * f * 0.5
    result = k * head + (f - (half_square - (s * (half_square + series) + k * tail)))
    special = where(x.equals(0), x.like(-math.inf), where(x < 0, x.like(math.nan), x))
    return where((x > 0) & (x < math.inf), result, special)
