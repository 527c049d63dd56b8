"""The rules of elementwise steps, and of sums over broadcast axes."""

from segred._dispatch import apply
from segred._dtypes import native, widened
from segred._gradients.steps import (
    Chain,
    chain_of,
    fitted,
    itself,
    mapped,
    needs_operand,
    transpose,
)
from segred._primitives.calls import Operand, Spec
from segred._primitives.pointwise import Collapse, Map


@needs_operand.register
def _(call: Map, field: str) -> bool:
    return call.rule in ("root", "exp") or (call.rule, field) == ("divide", "y")


@chain_of.register
def _(call: Map, field: str, result: Operand) -> Chain:
    operand = Spec.of(getattr(call, field))

    def step(rule: str, y: Operand = None) -> Chain:
        return [(Map(rule, operand, y, call.shape, call.dtype), "x")]

    if call.rule in ("add", "subtract"):
        sign = "negate" if (call.rule, field) == ("subtract", "y") else "copy"
        return [] if sign == "copy" and operand == Spec.of(result) else step(sign)
    if call.rule == "exp":
        return step("multiply", apply(call))
    if call.rule == "root":
        root = apply(call)
        return step("divide", mapped("add", root, root))
    if (call.rule, field) == ("divide", "y"):
        quotient = apply(call._replace(dtype=widened(native(call.x.dtype))))
        return step("multiply", mapped("negate", mapped("divide", quotient, call.y)))
    return itself(call, field)


@transpose.register
def _(call: Map, field: str, cotangent: Operand) -> Operand:
    operand, other = (call.x, call.y) if field == "x" else (call.y, call.x)
    if call.rule in ("copy", "add"):
        return fitted(cotangent, operand)
    # A gradient that has still to be summed is not rounded yet.
    dtype = native(operand.dtype) if operand.shape == call.shape else widened(native(cotangent.dtype))
    return fitted(mapped(call.rule, cotangent, other, dtype), operand)


@transpose.register
def _(call: Collapse, field: str, cotangent: Operand) -> Operand:
    return mapped("copy", cotangent, dtype=native(call.x.dtype), shape=call.x.shape)
