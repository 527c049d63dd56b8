"""The fixed table of elementwise rules. Each takes the result's type and up to three operands."""

import math
from collections.abc import Callable

from segred._codegen import rules, transcendental
from segred._codegen.lanes import Lanes, complex_from, where
from segred._dtypes import BOOL, UINT8, DType, finite_range, is_integral, widened


def _converted(out: DType, x: Lanes) -> Lanes:
    return (x.parts()[0] if x.dtype.kind == "c" and out.kind != "c" else x).astype(out)


def _conjugate(x: Lanes) -> Lanes:
    real, imag = x.parts()
    return complex_from(real, -imag)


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
    """Subtract in floats; or integers first, which keeps the last digits of large ones."""
    if not is_integral(x.dtype):
        return x.astype(out) - y.astype(out)
    x, y = x.astype(widened(x.dtype)), y.astype(widened(x.dtype))
    size = where(x < y, y - x, x - y).bits().astype(out)
    return where(x < y, -size, size)


def _squared_distance(x: Lanes, y: Lanes) -> Lanes:
    if x.dtype.kind != "c":
        return (x - y) * (x - y)
    real, imag = (x - y).parts()
    return real * real + imag * imag


def _variance(total: Lanes, count: Lanes, ddof: Lanes) -> Lanes:
    undefined = where(count > 0, total.like(math.nan), total.like(0))
    return where(count > ddof, total / (count - ddof).astype(total.dtype), undefined)


def _half_freedom(out: DType, count: Lanes, ddof: Lanes) -> Lanes:
    return where(count > ddof, count - ddof, count.like(0)).astype(out) * 0.5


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
    "weigh": _arithmetic(lambda x, share: where(share.equals(0), share, x * share)),  # even if x is not finite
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
    "squared distance": _arithmetic(_squared_distance),
    "var": lambda out, *operands: _variance(*operands).astype(out),
    "std": lambda out, *operands: _variance(*operands).sqrt().astype(out),
    "half freedom": _half_freedom,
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
