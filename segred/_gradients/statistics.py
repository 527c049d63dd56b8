"""The rules of the softmax family and of the variances."""

from segred._dispatch import apply
from segred._dtypes import BOOL, DType, native, widened
from segred._gradients.steps import (
    Chain,
    Step,
    chain_of,
    itself,
    mapped,
    needs_operand,
    needs_result,
    pullback,
    then,
    transpose,
)
from segred._primitives.calls import Operand, Spec
from segred._primitives.pointwise import Map
from segred._primitives.statistics import SLOPE, TOTAL, Center, Statistic
from segred._primitives.sums import Gather, Reduce


def _reads_result(call: Statistic) -> bool:
    """A result that was rounded to a half type is worked out again."""
    return call.operation in ("softmax", "log_softmax", "std") and call.dtype == widened(call.dtype)


needs_result.register(Statistic, _reads_result)


@needs_operand.register
def _(call: Statistic, field: str) -> bool:
    if call.operation in (SLOPE, TOTAL):
        return field == "spreads"
    return not (call.is_per_term and _reads_result(call))


@chain_of.register
def _(call: Statistic, field: str, result: Operand) -> Chain:
    if field == "spreads":
        return _spreads_chain(call)
    if call.operation in (SLOPE, TOTAL):
        return itself(call, field)
    data, wide = Spec.of(call.data), widened(native(call.data.dtype))
    if call.operation == "logsumexp":
        shares = apply(call._replace(operation="softmax", dtype=wide))
        return [_weighed(data, shares), _summed(call, Spec.of(shares), call.dtype)]
    if call.operation != "var" and not _reads_result(call):
        result = apply(call._replace(dtype=widened(call.dtype)))
    if call.operation in ("var", "std"):
        return _variance_chain(call, result)

    shared = call.by, call.axis, call.dtype, call.deterministic
    if call.operation == "log_softmax":
        return [(Center(data, mapped("exp", result), *shared, transposed=False, masks=True), "x")]
    # The Jacobian is symmetric. Written this way round, it is reverse mode that takes the fewer passes.
    centered = Center(Spec(data.shape, wide), result, *shared, transposed=True, masks=False)
    return [_weighed(data, result), (centered, "x")]


def _variance_chain(call: Statistic, result: Operand) -> Chain:
    data, wide = Spec.of(call.data), widened(native(call.data.dtype))
    # The slopes of std are near 1 however large or small the data, unlike the two factors that they are made of.
    slopes = apply(call._replace(operation=SLOPE, dtype=wide, spreads=result if call.operation == "std" else None))
    # A slope of 0 passes no gradient, though what is made of a segment with no spread may send an infinity or a NaN.
    shares = mapped("conjugate", slopes) if wide.kind == "c" else slopes
    steps = [_weighed(data, shares), _summed(call, Spec.of(shares), wide)]
    return steps if call.dtype == wide else then(steps, "copy", None, call.dtype)


def _spreads_chain(call: Statistic) -> Chain:
    """A slope falls by the share by which its spread grows."""
    spreads, wide = Spec.of(call.spreads), widened(native(call.data.dtype))
    # Too few rows have the spread NaN whatever they hold. A divisor of 0 gives them no gradient.
    divisors = mapped("keep", call.spreads, mapped("equal", call.spreads, call.spreads, BOOL))
    shares = Map("divide", spreads, divisors, spreads.shape, wide)
    slopes = mapped("negate", apply(call._replace(dtype=wide)))
    by = call.by._replace(bound=spreads.shape[call.axis], validate=False)
    return [(shares, "x"), (Gather(shares.specs()[0], slopes, by, call.axis, call.dtype, call.deterministic), "data")]


def _weighed(data: Spec, shares: Operand) -> Step:
    return Map("weigh", data, shares, data.shape, shares.dtype), "x"


def _summed(call: Statistic, data: Spec, dtype: DType) -> Step:
    return Reduce("sum", data, None, None, call.by, call.axis, dtype, call.deterministic), "data"


@chain_of.register
def _(call: Center, field: str, result: Operand) -> Chain:
    if field == "x":
        return itself(call, field)
    shares = Spec.of(call.shares)
    totals = Statistic(TOTAL, shares, call.by, call.axis, shares.dtype, call.deterministic)
    factors = mapped("negate", apply(totals._replace(data=call.x)) if call.transposed else call.x)
    products = Map("multiply", shares, factors, shares.shape, call.dtype if call.transposed else shares.dtype)
    return [(products, "x")] + [(totals._replace(dtype=call.dtype), "data")] * (not call.transposed)


@transpose.register
def _(call: Statistic, field: str, cotangent: Operand) -> Operand:
    return apply(call._replace(data=cotangent, dtype=native(call.data.dtype)))


@transpose.register
def _(call: Center, field: str, cotangent: Operand) -> Operand:
    if field == "shares":
        return pullback(call, cotangent, field, cotangent)
    return apply(call._replace(x=cotangent, dtype=native(call.x.dtype), transposed=not call.transposed))
