"""Follows the chains of linear steps that primitives give as their derivatives, for `vjp`, PyTorch and JAX alike.

A chain uses its tangent once, so a framework never adds anything within it.
"""

from collections.abc import Iterator, Mapping

from segred._core.dtypes import is_integral
from segred._runtime.adapters import Operand
from segred._runtime.dispatch import apply
from segred._runtime.primitive import Chain, Primitive


def tangent_shares(call: Primitive, result: Operand, tangents: Mapping[str, Operand]) -> Iterator[Operand]:
    """Yield what each operand's tangent adds to the result's, unless that is 0."""
    for operand, tangent in tangents.items():
        if (steps := _chain(call, operand, result)) is not None:
            for step, linear in steps:
                tangent = apply(step.replace(**{linear: tangent}))
            yield tangent


def pullback(call: Primitive, result: Operand, operand: str, cotangent: Operand) -> Operand | None:
    """Return an operand's gradient, or None for 0."""
    steps = _chain(call, operand, result)
    for step, linear in reversed(steps or []):
        cotangent = step.transpose(linear, cotangent)
    return None if steps is None else cotangent


def _chain(call: Primitive, operand: str, result: Operand) -> Chain:
    return None if is_integral(result.dtype) else call.derivative(operand, result)
