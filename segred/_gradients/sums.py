"""The rules of the reductions, gather and row dot."""

from typing import Any

from segred._determinism import is_exact
from segred._dispatch import apply
from segred._dtypes import BOOL, DType, arithmetic_type, native, position_type, widened
from segred._gradients.steps import (
    Chain,
    chain_of,
    fitted,
    itself,
    mapped,
    needs_operand,
    needs_result,
    pullback,
    then,
    transpose,
)
from segred._primitives.calls import Operand, Spec
from segred._primitives.index import Index
from segred._primitives.pointwise import Map
from segred._primitives.sums import Gather, Others, Reduce, RowDot


@needs_result.register
def _(call: Reduce) -> bool:
    return call.operation in ("min", "max")


@needs_operand.register
def _(call: Reduce, field: str) -> bool:
    return call.operation not in (("sum", "mean", "sqrt_n") if field == "data" else ("sum",))


@needs_operand.register
def _(call: Others, field: str) -> bool:
    return field == "data"


@chain_of.register
def _(call: Reduce, field: str, result: Operand) -> Chain:
    wide = arithmetic_type(call.data.dtype, call.dtype)
    total = call._replace(operation="sum", dtype=wide, fill=0)
    if call.operation == "sum":
        return itself(call, field)
    if call.operation == "prod":
        others = apply(Others(_widened_to(wide, call.data), None, call.by, call.axis))
        return itself(total._replace(weights=others, dtype=call.dtype), "data")
    if call.operation in ("min", "max"):
        # The terms that equal the result share it equally.
        is_result = mapped("equal", call.data, _per_term(call, result), BOOL)
        ties = apply(total._replace(data=is_result, dtype=position_type(call.by.size)))
        kept = Map("keep", Spec.of(call.data), is_result, call.data.shape, native(call.data.dtype))
        return then([(kept, "x"), *itself(total, "data")], "divide", ties, call.dtype)

    weights, divisor = _divisor(call, total)
    if field == "weights":
        # A weight adds its term to the total, and takes from the result by way of the divisor.
        mean = apply(call._replace(dtype=wide))
        share = (
            _per_term(call, mean)
            if call.operation == "mean"
            else _per_term(call, mapped("divide", mean, divisor), weights)
        )
        terms = (
            _widened_to(wide, call.data)
            if call.rows is None
            else apply(Gather(call.data, None, call.rows, call.axis, wide, call.deterministic))
        )
        total = total._replace(data=mapped("subtract", terms, share, wide), rows=None)
    return then(itself(total, field), "divide", divisor, call.dtype)


def _widened_to(dtype: DType, data: Operand) -> Operand:
    """Return data that a step which computes in its operand's accumulation type will compute on in `dtype`."""
    return data if widened(native(data.dtype)) == dtype else mapped("copy", data, dtype=dtype)


def _divisor(call: Reduce, total: Reduce) -> tuple[Operand, Operand]:
    """Return the weights in full, if there are any, and what a mean or a sqrt_n divides by."""
    by_root, plain = call.operation == "sqrt_n", total._replace(rows=None, weights=None)
    if call.weights is None:
        counts = apply(plain._replace(data=None, axis=0, dtype=position_type(call.by.size)))
        counts = counts.reshape((1,) * call.axis + counts.shape)
        return None, mapped("root", mapped("copy", counts, dtype=total.dtype)) if by_root else counts
    (before, _), rank = call.around, call.axis + len(call.by.shape)
    weights = mapped("copy", call.weights, dtype=total.dtype, shape=before + call.by.shape + call.weights.shape[rank:])
    divisor = apply(plain._replace(data=weights, weights=weights if by_root else None))
    return weights, mapped("root", divisor) if by_root else divisor


def _per_term(call: Reduce, results: Operand, weights: Operand = None) -> Operand:
    """Give each term its segment's value."""
    return apply(Gather(results, weights, call.by, call.axis, native(results.dtype), call.deterministic))


@chain_of.register
def _(call: Others, field: str, result: Operand) -> Chain:
    if field == "tangents":
        return itself(call, field)
    if call.tangents is not None:
        raise NotImplementedError("the derivatives of a segment product are available up to the second")
    return [(call._replace(tangents=Spec.of(call.data)), "tangents")]


def _weighted(
    call: Any, data: Operand, weights: Operand, rows: Index | None, to: Index | None, like: Operand
) -> Operand:
    """Send ``weights * data[rows]`` to the rows of `like` that `to` names, or without that to its terms in turn."""
    if to is None:
        return apply(Gather(data, weights, rows, call.axis, native(like.dtype), call.deterministic))  # type: ignore[arg-type]
    return apply(Reduce("sum", data, weights, rows, to, call.axis, native(like.dtype), call.deterministic))


def _dots(call: Any, left: Operand, left_rows: Index | None, right: Operand, right_rows: Index) -> Operand:
    weights = Spec.of(call.weights)
    dots = RowDot(left, right, left_rows, right_rows, call.axis, len(weights.shape), call.deterministic, weights.dtype)
    exact = is_exact(call.deterministic)
    if exact and (spec := dots.specs()[0]).shape != weights.shape:
        # A shared weight's products must meet in one sum, so no row is summed by itself.
        dots = dots._replace(rank=len(right.shape) - 1 + len(right_rows.shape), destined=spec.dtype)
    return fitted(apply(dots), weights, exact)


@transpose.register
def _(call: Reduce, field: str, cotangent: Operand) -> Operand:
    if call.operation != "sum":  # JAX may ask this of a mean
        return pullback(call, cotangent, field, cotangent)
    if field == "weights":
        return _dots(call, call.data, call.rows, cotangent, call.by)
    return _weighted(call, cotangent, call.weights, call.by, call.rows, call.data)


@transpose.register
def _(call: Gather, field: str, cotangent: Operand) -> Operand:
    if field == "weights":
        return _dots(call, cotangent, None, call.data, call.rows)
    return _weighted(call, cotangent, call.weights, None, call.rows, call.data)


@transpose.register
def _(call: RowDot, field: str, cotangent: Operand) -> Operand:
    if field == "left":
        return _weighted(call, call.right, cotangent, call.right_rows, call.left_rows, call.left)
    return _weighted(call, call.left, cotangent, call.left_rows, call.right_rows, call.right)


@transpose.register
def _(call: Others, field: str, cotangent: Operand) -> Operand:
    return fitted(apply(call._replace(tangents=cotangent)), call.tangents)  # a Hessian is symmetric
