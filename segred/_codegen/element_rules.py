"""The fixed table of elementwise rules. Each takes the result's type and up to three operands."""

import functools
import math
from collections.abc import Callable

import numpy as np

from segred._codegen import exact, rules, transcendental
from segred._codegen.lanes import Lanes, complex_from, where
from segred._dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType, finite_range, is_half, is_integral, widened


def _converted(out: DType, x: Lanes) -> Lanes:
    x = x.parts()[0] if x.dtype.kind == "c" and out.kind != "c" else x
    if out.kind in "iu" and not is_integral(x.dtype):
        return _truncated(x.astype(FLOAT64)).astype(out)
    if is_half(out) and x.dtype.itemsize >= 4 and x.dtype != FLOAT32:  # float32 lies on the way, and must not round
        x = x.astype(FLOAT64)
        nearest = x.astype(FLOAT32)
        return exact.to_odd(nearest, x - nearest.astype(FLOAT64)).astype(out)
    return x.astype(out)


def _truncated(x: Lanes) -> Lanes:
    """Return the low 64 bits of a float's whole part. Devices differ on one that no integer type holds: that is 0."""
    x = where((x >= -(2.0**63)) & (x < 2.0**64), x, x.like(0))
    return where(x < 2.0**63, x, x - 2.0**64).astype(INT64)


def _conjugate(x: Lanes) -> Lanes:
    real, imag = x.parts()
    return complex_from(real, -imag)


def _weighed(x: Lanes, share: Lanes) -> Lanes:
    """A share of 0 gives 0, even if `x` is not finite."""
    if x.dtype.kind != "c":
        return where(share.equals(0), share, x * share)
    is_zero = Lanes.__and__(*(each.equals(0) for each in share.parts()))
    return complex_from(*(where(is_zero, each.like(0), each) for each in (x * share).parts()))


def _saturated(out: DType, x: Lanes) -> Lanes:
    (lowest, highest), (own_lowest, own_highest) = finite_range(out), finite_range(x.dtype)
    lowest, highest = max(lowest, own_lowest), min(highest, own_highest)
    return where(x < lowest, x.like(lowest), where(x > highest, x.like(highest), x)).astype(out)


def _equal(out: DType, x: Lanes, y: Lanes) -> Lanes:
    one = x.target.constant(1, UINT8, len(x))
    return where(x.astype(widened(x.dtype)).equals(y.astype(widened(x.dtype))), one, one.like(0)).view(BOOL)


def _match(out: DType, x: Lanes, extreme: Lanes, position: Lanes) -> Lanes:
    """Return the position of a term that is its segment's extreme, and a larger number for any other."""
    x, extreme, position = x.astype(widened(x.dtype)), extreme.astype(widened(x.dtype)), position.astype(out)
    return where(x.equals(extreme) | x.differs(x), position, position.like(finite_range(out)[1]))


def _difference(out: DType, x: Lanes, y: Lanes) -> Lanes:
    """Subtract floats, times their `_halving`; or integers before converting, which keeps the last digits."""
    if not is_integral(x.dtype):
        x, y = x.astype(out), y.astype(out)
        factor = _halving(y)
        return _scaled(x, factor) - _scaled(y, factor)
    x, y = x.astype(widened(x.dtype)), y.astype(widened(x.dtype))
    size = where(x < y, y - x, x - y).bits().astype(out)
    return where(x < y, -size, size)


def _halving(y: Lanes) -> Lanes:
    """Return 0.5 where a difference from `y` could overflow, and else 1."""
    limits = np.finfo(y.dtype)
    parts = y.parts() if y.dtype.kind == "c" else (y,)
    is_large = functools.reduce(Lanes.__or__, (abs(each) > float(limits.max * limits.eps / 8) for each in parts))
    return where(is_large, parts[0].like(0.5), parts[0].like(1))


def _scaled(x: Lanes, factor: Lanes) -> Lanes:
    return complex_from(*(each * factor for each in x.parts())) if x.dtype.kind == "c" else x * factor


def _safe_scale(squares: Lanes) -> Lanes:
    """Return a power of two that keeps the sums and squares of values in range. It is 1 unless they are extreme."""
    limit, factor = (2.0**100, 2.0**64) if squares.dtype == FLOAT32 else (2.0**800, 2.0**600)
    scale = where(squares < 1 / limit, squares.like(factor), squares.like(1))
    return where(squares > limit, squares.like(1 / factor), scale)


def _squared_distance(out: DType, x: Lanes, y: Lanes) -> Lanes:
    if x.dtype.kind != "c":
        distance = (x - y).astype(out)
        return distance * distance
    real, imag = (each.astype(out) for each in (x - y).parts())
    return real * real + imag * imag


def _variance(total: Lanes, count: Lanes, ddof: Lanes) -> Lanes:
    undefined = where(count > 0, total.like(math.nan), total.like(0))
    return where(count > ddof, total / (count - ddof).astype(total.dtype), undefined)


def _freedom(out: DType, count: Lanes, ddof: Lanes, factor: Lanes) -> Lanes:
    """Return the degrees of freedom times a factor, or 0 if there are none."""
    return where(count > ddof, (count - ddof).astype(out) * factor, factor.like(0))


def _arithmetic(rule: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """Compute in the first operand's accumulation type, and round once."""
    return lambda out, x, *others: _converted(out, rule(*(each.astype(widened(x.dtype)) for each in (x, *others))))


RULES: dict[str, Callable[..., Lanes]] = {
    "copy": _converted,  # of a complex number to a real one, its real part
    "saturate": _saturated,
    "equal": _equal,
    "keep": lambda out, x, mask: where(mask.differs(0), x, x.target.zeros(x.dtype, len(x))).astype(out),
    "conjugate": _arithmetic(_conjugate),
    "negate": _arithmetic(Lanes.__neg__),
    "root": _arithmetic(rules.root),
    "add": _arithmetic(Lanes.__add__),
    "subtract": _arithmetic(Lanes.__sub__),
    "multiply": _arithmetic(Lanes.__mul__),
    "weigh": _arithmetic(_weighed),
    "divide": _arithmetic(lambda x, y: rules.divide(x.dtype, False, x, y)),
    # The last step of a mean or a sqrt_n: a total, its divisor, and for integers perhaps an estimate.
    "mean": lambda out, *operands: rules.divide(out, False, *operands),
    "sqrt_n": lambda out, *operands: rules.divide(out, True, *operands),
    "exp": _arithmetic(transcendental.exp),
    "log": _arithmetic(transcendental.log),
    "if finite": _arithmetic(lambda x: where(abs(x) < math.inf, x, x.like(0))),
    "exp of difference": _arithmetic(lambda x, y: transcendental.exp(x - y)),
    "subtract log": _arithmetic(lambda x, log: where(log.equals(-math.inf), log, x - log)),
    "difference": _difference,
    "second": lambda out, x, y: y.astype(out),
    # The variances work on scaled values, and their last step takes the scale out again.
    "halving": lambda out, y, scale: _halving(y.astype(widened(y.dtype))).astype(out) * scale.astype(out),
    "safe scale": lambda out, squares: _safe_scale(_converted(out, squares)),
    "scale": lambda out, x, factor: _scaled(x, factor),
    "squared distance": _squared_distance,
    "variance": lambda out, *operands: _variance(*operands),
    "var": lambda out, variance, scale: _converted(out, variance / scale.astype(FLOAT64) / scale.astype(FLOAT64)),
    "std": lambda out, variance, scale: _converted(out, variance.sqrt() / scale.astype(FLOAT64)),
    "freedom": _freedom,
    "half": lambda out, x: x * 0.5,
}

# These also take the term's position, and so serve only `between_term_and_segment`.
_POSITIONAL_RULES: dict[str, Callable[..., Lanes]] = {
    "match": _match,
    "position": lambda out, x, value, position: position.astype(out),
}


def between_term_and_segment(rule: str, out: DType, x: Lanes, value: Lanes, position: Lanes, dropped: Lanes) -> Lanes:
    """Apply a rule to a term and its segment's value. A dropped term gets 0, or the log of that."""

    def applied() -> Lanes:
        if rule in RULES:
            return RULES[rule](out, x, value)
        return _POSITIONAL_RULES[rule](out, x, value, position.repeat(len(x)))

    def nothing() -> Lanes:
        return x.target.constant(-math.inf if rule == "subtract log" else 0, widened(out), len(x)).astype(out)

    return x.target.choose(dropped, nothing, applied, likely=False)
