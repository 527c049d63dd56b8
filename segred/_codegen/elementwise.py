"""The fixed table of elementwise rules, and how a kernel walks operands that broadcast to apply one.

Each rule takes the result's type and up to three operands.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from segred._codegen import exact, rules, transcendental
from segred._codegen.vec import Memory, Target, Vec, complex_from, where
from segred._core.arrays import Array
from segred._core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType, finite_range, is_half, is_integral, widened
from segred._core.records import Pointer


def _converted(out: DType, x: Vec) -> Vec:
    x = x.parts()[0] if x.dtype.kind == "c" and out.kind != "c" else x
    if out.kind in "iu" and not is_integral(x.dtype):
        return _truncated(x.astype(FLOAT64)).astype(out)
    if is_half(out) and x.dtype.itemsize >= 4 and x.dtype != FLOAT32:  # float32 lies on the way, and must not round
        x = x.astype(FLOAT64)
        nearest = x.astype(FLOAT32)
        return exact.to_odd(nearest, x - nearest.astype(FLOAT64)).astype(out)
    return x.astype(out)


def _truncated(x: Vec) -> Vec:
    """Return the low 64 bits of a float's whole part. Devices differ on one that no integer type holds: that is 0."""
    x = where((x >= -(2.0**63)) & (x < 2.0**64), x, x.like(0))
    return where(x < 2.0**63, x, x - 2.0**64).astype(INT64)


def _conjugate(x: Vec) -> Vec:
    real, imag = x.parts()
    return complex_from(real, -imag)


def _weighed(x: Vec, share: Vec) -> Vec:
    """A share of 0 gives 0, even if `x` is not finite."""
    if x.dtype.kind != "c":
        return where(share.equals(0), share, x * share)
    is_zero = Vec.__and__(*(each.equals(0) for each in share.parts()))
    return complex_from(*(where(is_zero, each.like(0), each) for each in (x * share).parts()))


def _saturated(out: DType, x: Vec) -> Vec:
    (lowest, highest), (own_lowest, own_highest) = finite_range(out), finite_range(x.dtype)
    lowest, highest = max(lowest, own_lowest), min(highest, own_highest)
    return where(x < lowest, x.like(lowest), where(x > highest, x.like(highest), x)).astype(out)


def _as_bools(mask: Vec) -> Vec:
    one = mask.target.constant(1, UINT8, len(mask))
    return where(mask, one, one.like(0)).view(BOOL)


def _equal(out: DType, x: Vec, y: Vec) -> Vec:
    return _as_bools(x.astype(widened(x.dtype)).equals(y.astype(widened(x.dtype))))


def _match(takes_nan: bool, out: DType, x: Vec, extreme: Vec, position: Vec) -> Vec:
    """Return the position of a term that is its segment's extreme, and a larger number for any other."""
    x, extreme, position = x.astype(widened(x.dtype)), extreme.astype(widened(x.dtype)), position.astype(out)
    is_match = x.equals(extreme) | x.differs(x) if takes_nan else x.equals(extreme)
    return where(is_match, position, position.like(finite_range(out)[1]))


def _difference(out: DType, x: Vec, y: Vec) -> Vec:
    """Subtract floats, times their `_halving`; or integers before converting, which keeps the last digits."""
    if not is_integral(x.dtype):
        x, y = x.astype(out), y.astype(out)
        factor = _halving(y)
        return _scaled(x, factor) - _scaled(y, factor)
    x, y = x.astype(widened(x.dtype)), y.astype(widened(x.dtype))
    size = where(x < y, y - x, x - y).bits().astype(out)
    return where(x < y, -size, size)


def _halving(y: Vec) -> Vec:
    """Return 0.5 where a difference from `y` could overflow, and else 1."""
    limits = np.finfo(y.dtype)
    parts = y.parts() if y.dtype.kind == "c" else (y,)
    is_large = functools.reduce(Vec.__or__, (abs(each) > float(limits.max * limits.eps / 8) for each in parts))
    return where(is_large, parts[0].like(0.5), parts[0].like(1))


def _scaled(x: Vec, factor: Vec) -> Vec:
    return complex_from(*(each * factor for each in x.parts())) if x.dtype.kind == "c" else x * factor


def safe_squares(dtype: DType) -> float:
    """Return the limit within which, and its inverse, a sum of squares needs no scale."""
    return 2.0**100 if dtype == FLOAT32 else 2.0**800


def _safe_scale(squares: Vec) -> Vec:
    """Return a power of two that keeps the sums and squares of values in range. It is 1 unless they are extreme."""
    limit, factor = safe_squares(squares.dtype), 2.0**64 if squares.dtype == FLOAT32 else 2.0**600
    scale = where(squares < 1 / limit, squares.like(factor), squares.like(1))
    return where(squares > limit, squares.like(1 / factor), scale)


def _squared_distance(out: DType, x: Vec, y: Vec) -> Vec:
    if x.dtype.kind != "c":
        distance = (x - y).astype(out)
        return distance * distance
    real, imag = (each.astype(out) for each in (x - y).parts())
    return real * real + imag * imag


def _variance(total: Vec, count: Vec, ddof: Vec) -> Vec:
    undefined = where(count > 0, total.like(math.nan), total.like(0))
    return where(count > ddof, total / (count - ddof).astype(total.dtype), undefined)


def _freedom(out: DType, count: Vec, ddof: Vec, factor: Vec) -> Vec:
    """Return the degrees of freedom times a factor, or 0 if there are none."""
    return where(count > ddof, (count - ddof).astype(out) * factor, factor.like(0))


def _arithmetic(rule: Callable[..., Vec]) -> Callable[..., Vec]:
    """Compute in the first operand's accumulation type, and round once."""
    return lambda out, x, *others: _converted(out, rule(*(each.astype(widened(x.dtype)) for each in (x, *others))))


_RULES: dict[str, Callable[..., Vec]] = {
    "copy": _converted,  # of a complex number to a real one, its real part
    "saturate": _saturated,
    "equal": _equal,
    "keep": lambda out, x, mask: where(mask.differs(0), x, x.target.zeros(x.dtype, len(x))).astype(out),
    "drop": lambda out, x, mask: where(mask.equals(0), x, x.target.zeros(x.dtype, len(x))).astype(out),
    "or one": lambda out, x, mask: where(mask.differs(0), x, x.like(1)).astype(out),
    "present": lambda out, x: _as_bools(~rules.is_missing(x)),
    "true": lambda out, x: x.target.constant(1, BOOL, len(x)),
    "is the first": lambda out, rank, present: _as_bools(rank.equals(1) & present.differs(0)),
    "or fill": lambda out, x, count, fill: where(count > 0, x, fill.astype(out)),
    "if found": lambda out, at: where(at.equals(finite_range(at.dtype)[1]), at.like(-1), at).astype(out),
    "decrement": lambda out, x: (x - 1).astype(out),
    "increment": lambda out, x: (x + 1).astype(out),
    "conjugate": _arithmetic(_conjugate),
    "negate": _arithmetic(Vec.__neg__),
    "root": _arithmetic(rules.root),
    "add": _arithmetic(Vec.__add__),
    "subtract": _arithmetic(Vec.__sub__),
    "multiply": _arithmetic(Vec.__mul__),
    "weigh": _arithmetic(_weighed),
    "divide": _arithmetic(lambda x, y: rules.divide(x.dtype, False, x, y)),
    # The last step of a mean or a sqrt_n: a total, its divisor, and for integers perhaps an estimate.
    "mean": lambda out, *operands: rules.divide(out, False, *operands),
    "sqrt_n": lambda out, *operands: rules.divide(out, True, *operands),
    "floored mean": rules.floored_mean,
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
_POSITIONAL_RULES: dict[str, Callable[..., Vec]] = {
    "match": functools.partial(_match, True),
    "match a number": functools.partial(_match, False),
}


def apply_rule(rule: str, out: DType, *operands: Vec) -> Vec:
    return _RULES[rule](out, *operands)


def of_dropped_term(target: Target, rule: str, out: DType, count: int) -> Vec:
    """Return 0, or the log of that."""
    return target.constant(-math.inf if rule == "subtract log" else 0, widened(out), count).astype(out)


def between_term_and_segment(rule: str, out: DType, x: Vec, value: Vec, position: Vec, dropped: Vec) -> Vec:
    """Apply a rule to a term and its segment's value."""

    def applied() -> Vec:
        if rule in _RULES:
            return _RULES[rule](out, x, value)
        return _POSITIONAL_RULES[rule](out, x, value, position.repeat(len(x)))

    return x.target.choose(dropped, lambda: of_dropped_term(x.target, rule, out, len(x)), applied, likely=False)


_OPERANDS, _AXES = 3, 4
_Outer = tuple[int, int, int]


class Walk(NamedTuple):
    """A result as rows of `width`, numbered over three outer axes, and the operands' strides along those."""

    out: Pointer
    x: Pointer
    y: Pointer
    z: Pointer
    width: int
    rows: int
    lengths: _Outer  # innermost first
    x_strides: _Outer
    y_strides: _Outer
    z_strides: _Outer


class MapVariant(NamedTuple):
    rule: str
    out: DType
    operands: tuple[tuple[DType, bool], ...]  # each one's type, and whether it varies along a row
    vector_width: int = 1


def plan_map(rule: str, out: Array, operands: Sequence[Array]) -> tuple[MapVariant, Walk]:
    """Merge the axes along which the same contiguous operands vary."""
    axes: list[tuple[int, list[bool]]] = []
    for axis in reversed(range(len(out.shape))):
        varies = [each.shape[axis] > 1 for each in operands]
        if axes and varies == axes[-1][1]:
            axes[-1] = axes[-1][0] * out.shape[axis], varies
        elif out.shape[axis] > 1:
            axes.append((out.shape[axis], varies))
    assert len(axes) <= _AXES, "no operation broadcasts in more ways"
    axes += [(1, [False] * len(operands))] * (_AXES - len(axes))

    def outer_strides(operand: int) -> Any:
        strides, stride = [], 1
        for length, varies in axes:
            moves = operand < len(operands) and varies[operand]
            strides.append(stride * moves)
            stride *= length if moves else 1
        return tuple(strides[1:])

    (width, varies), lengths = axes[0], tuple(length for length, _ in axes[1:])
    fields = (
        *(*operands, None, None)[:_OPERANDS],
        width,
        out.size // width,
        lengths,
        *map(outer_strides, range(_OPERANDS)),
    )
    return MapVariant(rule, out.dtype, tuple(zip((each.dtype for each in operands), varies, strict=True))), Walk._make(
        (out, *fields)
    )


def row_starts(walk: Any, row: Vec) -> list[Vec]:
    """Return where each operand's part in a row of the result begins."""
    starts, all_strides = [row.like(0)] * _OPERANDS, (walk.x_strides, walk.y_strides, walk.z_strides)
    for axis, length in enumerate(walk.lengths):
        rest = row.target.choose(
            row >= length, functools.partial(Vec.__truediv__, row, length), functools.partial(row.like, 0)
        )
        index, row = row - rest * length, rest
        starts = [start + index * strides[axis] for start, strides in zip(starts, all_strides, strict=True)]
    return starts


def map_vector(variant: MapVariant, walk: Any, row: Vec, starts: Sequence[Vec], column: Vec) -> None:
    def read(memory: Memory, start: Vec, dtype: DType, varies: bool) -> Vec:
        if varies:
            return memory.load(start + column, dtype, variant.vector_width)
        return memory.load(start, dtype, 1).repeat(variant.vector_width)

    places = zip((walk.x, walk.y, walk.z), starts, variant.operands, strict=False)
    operands = (read(memory, start, *kind) for memory, start, kind in places)
    walk.out.store(row * walk.width + column, _RULES[variant.rule](variant.out, *operands))
