"""Follows chains forwards and backwards, and holds the tables that the rules enter themselves in."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from segred._dispatch import apply
from segred._dtypes import DType, is_integral, native
from segred._engine.records import Shape
from segred._primitives.calls import Operand, Spec
from segred._primitives.index import Index
from segred._primitives.pointwise import Collapse, Map
from segred._primitives.statistics import Statistic
from segred._primitives.sums import Reduce

# A call, and the name of the operand that it is linear in. That operand is a `Spec`.
Step: TypeAlias = tuple[Any, str]
Chain: TypeAlias = list[Step] | None  # None for a derivative that is 0


def pushforward(call: Any, result: Operand, tangents: Mapping[str, Operand]) -> Operand:
    """Return the result's tangent, or None for 0."""
    total = None
    for field, tangent in tangents.items():
        steps = _chain(call, field, result)
        if steps is not None:
            for step, linear in steps:
                tangent = apply(step._replace(**{linear: tangent}))
            total = add(total, tangent)
    return total


def pullback(call: Any, result: Operand, field: str, cotangent: Operand) -> Operand:
    """Return an operand's gradient, or None for 0."""
    steps = _chain(call, field, result)
    for step, linear in reversed(steps or []):
        cotangent = transpose(step, linear, cotangent)
    return None if steps is None else cotangent


def add(total: Operand, term: Operand) -> Operand:
    return term if total is None else mapped("add", total, term)


def unchecked(call: Any, result: Operand) -> Any:
    """Return a call that has run, without the checks that it passed and with the number of segments that it found."""
    call = call._replace(
        **{name: each._replace(validate=False) for name, each in call._asdict().items() if isinstance(each, Index)}
    )
    if hasattr(call, "sampling"):
        return call._replace(sampling=unchecked(call.sampling, None))
    has_segments = isinstance(call, Reduce) or (isinstance(call, Statistic) and not call.is_per_term)
    return call._replace(by=call.by._replace(bound=result.shape[call.axis])) if has_segments else call


@functools.singledispatch
def chain_of(call: Any, field: str, result: Operand) -> Chain:
    """Return the derivative in one operand. Unless a rule says otherwise, the call is linear in it."""
    return itself(call, field)


@functools.singledispatch
def transpose(call: Any, field: str, cotangent: Operand) -> Operand:
    """Apply the transpose of a call that is linear in the operand `field`."""
    raise NotImplementedError(f"{type(call).__name__} has no transpose")


@functools.singledispatch
def needs_result(call: Any) -> bool:
    """Tell whether a gradient depends on the result's values."""
    return False


@functools.singledispatch
def needs_operand(call: Any, field: str) -> bool:
    """Tell whether an operand's own gradient depends on its values."""
    return False


def _chain(call: Any, field: str, result: Operand) -> Chain:
    return None if is_integral(result.dtype) else chain_of(call, field, result)


def itself(call: Any, field: str) -> list[Step]:
    return [(call._replace(**{field: Spec.of(getattr(call, field))}), field)]


def then(steps: list[Step], rule: str, y: Operand, dtype: DType) -> list[Step]:
    (spec,) = steps[-1][0].specs()
    return [*steps, (Map(rule, spec, y, spec.shape, dtype), "x")]


def mapped(rule: str, x: Operand, y: Operand = None, dtype: DType | None = None, shape: Shape | None = None) -> Operand:
    return apply(Map(rule, x, y, x.shape if shape is None else shape, native(x.dtype) if dtype is None else dtype))


def fitted(x: Operand, like: Operand, exact: bool = False) -> Operand:
    """Convert a gradient to its operand's type, summing over the axes along which that was broadcast."""
    spec = Spec.of(like)
    return x if Spec.of(x) == spec else apply(Collapse(x, spec.shape, spec.dtype, exact))
