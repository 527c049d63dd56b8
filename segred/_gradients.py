"""The one registry of gradient rules, written in the primitives. It serves `vjp`, PyTorch and JAX alike.

A rule gives the derivative for one operand as a chain of linear steps. Forward mode takes the steps in order, and
reverse mode takes their transposes backwards, so every front end computes the same bits. A transpose does not
conjugate, which is JAX's convention. The steps are primitives too, and so can be differentiated in turn.
"""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from segred._dispatch import apply
from segred._dtypes import BOOL, DType, is_integral, native, position_type, widened
from segred._engine import Shape
from segred._primitives.calls import Operand, Spec
from segred._primitives.crop import BoxGradient, Crop, ImageGradient
from segred._primitives.index import Index
from segred._primitives.pointwise import Collapse, Map
from segred._primitives.sums import Gather, Others, Reduce, RowDot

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
    return term if total is None else _map("add", total, term)


def unchecked(call: Any, result: Operand) -> Any:
    """Return a call that has run, without the checks that it passed and with the number of segments that it found."""
    call = call._replace(
        **{name: each._replace(validate=False) for name, each in call._asdict().items() if isinstance(each, Index)}
    )
    if hasattr(call, "sampling"):
        return call._replace(sampling=unchecked(call.sampling, None))
    return call._replace(by=call.by._replace(bound=result.shape[call.axis])) if isinstance(call, Reduce) else call


def needs_result(call: Any) -> bool:
    return isinstance(call, Reduce) and call.operation in ("min", "max")


def needs_operand(call: Any, field: str) -> bool:
    """Tell whether an operand's own gradient depends on its values."""
    if isinstance(call, Reduce):
        return call.operation not in (("sum", "mean", "sqrt_n") if field == "data" else ("sum",))
    if isinstance(call, Map):
        return call.rule == "root" or (call.rule, field) == ("divide", "y")
    return field == "boxes" or (isinstance(call, Others) and field == "data")


def _chain(call: Any, field: str, result: Operand) -> Chain:
    if is_integral(result.dtype):
        return None
    return _CHAINS.get(type(call), _itself)(call, field, result)


def _itself(call: Any, field: str, result: Operand = None) -> list[Step]:
    return [(call._replace(**{field: Spec.of(getattr(call, field))}), field)]


def _then(steps: list[Step], rule: str, y: Operand, dtype: DType) -> list[Step]:
    (spec,) = steps[-1][0].specs()
    return [*steps, (Map(rule, spec, y, spec.shape, dtype), "x")]


def _map(rule: str, x: Operand, y: Operand = None, dtype: DType | None = None, shape: Shape | None = None) -> Operand:
    return apply(Map(rule, x, y, x.shape if shape is None else shape, native(x.dtype) if dtype is None else dtype))


def _fitted(x: Operand, like: Operand) -> Operand:
    """Convert a gradient to its operand's type, summing over the axes along which that was broadcast."""
    spec = Spec.of(like)
    return x if Spec.of(x) == spec else apply(Collapse(x, spec.shape, spec.dtype))


def _reduce_chain(call: Reduce, field: str, result: Operand) -> Chain:
    wide = widened(native(call.data.dtype))
    total = call._replace(operation="sum", dtype=wide, fill=0)
    if call.operation == "sum":
        return _itself(call, field)
    if call.operation == "prod":
        others = apply(Others(call.data, None, call.by, call.axis))
        return _itself(total._replace(weights=others, dtype=call.dtype), "data")
    if call.operation in ("min", "max"):
        # The terms that equal the result share it equally.
        is_result = _map("equal", call.data, _spread(call, result), BOOL)
        ties = apply(total._replace(data=is_result, dtype=position_type(call.by.size)))
        kept = Map("keep", Spec.of(call.data), is_result, call.data.shape, native(call.data.dtype))
        return _then([(kept, "x"), *_itself(total, "data")], "divide", ties, call.dtype)

    weights, divisor = _divisor(call, total)
    if field == "weights":
        # A weight adds its term to the total, and takes from the result by way of the divisor.
        mean = apply(call._replace(dtype=wide))
        share = (
            _spread(call, mean) if call.operation == "mean" else _spread(call, _map("divide", mean, divisor), weights)
        )
        terms = (
            call.data
            if call.rows is None
            else apply(Gather(call.data, None, call.rows, call.axis, wide, call.deterministic))
        )
        total = total._replace(data=_map("subtract", terms, share, wide), rows=None)
    return _then(_itself(total, field), "divide", divisor, call.dtype)


def _divisor(call: Reduce, total: Reduce) -> tuple[Operand, Operand]:
    """Return the weights in full, if there are any, and what a mean or a sqrt_n divides by."""
    by_root, plain = call.operation == "sqrt_n", total._replace(rows=None, weights=None)
    if call.weights is None:
        counts = apply(plain._replace(data=None, axis=0, dtype=position_type(call.by.size)))
        counts = counts.reshape((1,) * call.axis + counts.shape)
        return None, _map("root", _map("copy", counts, dtype=total.dtype)) if by_root else counts
    (before, _), rank = call.around, call.axis + len(call.by.shape)
    weights = _map("copy", call.weights, dtype=total.dtype, shape=before + call.by.shape + call.weights.shape[rank:])
    divisor = apply(plain._replace(data=weights, weights=weights if by_root else None))
    return weights, _map("root", divisor) if by_root else divisor


def _spread(call: Reduce, results: Operand, weights: Operand = None) -> Operand:
    """Give each term its segment's value."""
    return apply(Gather(results, weights, call.by, call.axis, native(results.dtype), call.deterministic))


def _others_chain(call: Others, field: str, result: Operand) -> Chain:
    if field == "tangents":
        return _itself(call, field)
    if call.tangents is not None:
        raise NotImplementedError("the derivatives of a segment product are available up to the second")
    return [(call._replace(tangents=Spec.of(call.data)), "tangents")]


def _map_chain(call: Map, field: str, result: Operand) -> Chain:
    operand = Spec.of(getattr(call, field))

    def step(rule: str, y: Operand = None) -> Chain:
        return [(Map(rule, operand, y, call.shape, call.dtype), "x")]

    if call.rule in ("add", "subtract"):
        sign = "negate" if (call.rule, field) == ("subtract", "y") else "copy"
        return [] if sign == "copy" and operand == Spec.of(result) else step(sign)
    if call.rule == "root":
        root = apply(call)
        return step("divide", _map("add", root, root))
    if (call.rule, field) == ("divide", "y"):
        quotient = apply(call._replace(dtype=widened(native(call.x.dtype))))
        return step("multiply", _map("negate", _map("divide", quotient, call.y)))
    return _itself(call, field)


def _crop_chain(call: Any, field: str, result: Operand) -> Chain:
    call = call._replace(fill=0) if isinstance(call, Crop) else call
    if field != "boxes":
        return _itself(call, field)
    # Between pixels a sample is bilinear in its place, so its third derivative is 0. A nearest one is constant.
    free = [name for name in ("first", "second") if getattr(call, name, ...) is None]
    return [(call._replace(**{free[0]: Spec.of(call.boxes)}), free[0])] if free and not call.sampling.nearest else None


_CHAINS: dict[type, Any] = {
    Reduce: _reduce_chain,
    Others: _others_chain,
    Map: _map_chain,
    **dict.fromkeys((Crop, ImageGradient, BoxGradient), _crop_chain),
}


@functools.singledispatch
def transpose(call: Any, field: str, cotangent: Operand) -> Operand:
    """Apply the transpose of a call that is linear in the operand `field`."""
    raise NotImplementedError(f"{type(call).__name__} has no transpose")


def _weighted(
    call: Any, data: Operand, weights: Operand, rows: Index | None, to: Index | None, like: Operand
) -> Operand:
    """Send ``weights * data[rows]`` to the rows of `like` that `to` names, or without that to its terms in turn."""
    if to is None:
        return apply(Gather(data, weights, rows, call.axis, native(like.dtype), call.deterministic))  # type: ignore[arg-type]
    return apply(Reduce("sum", data, weights, rows, to, call.axis, native(like.dtype), call.deterministic))


def _dots(call: Any, left: Operand, left_rows: Index | None, right: Operand, right_rows: Index) -> Operand:
    dots = RowDot(left, right, left_rows, right_rows, call.axis, len(call.weights.shape), call.deterministic)
    return _fitted(apply(dots), call.weights)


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
    return _fitted(apply(call._replace(tangents=cotangent)), call.tangents)  # a Hessian is symmetric


@transpose.register
def _(call: Map, field: str, cotangent: Operand) -> Operand:
    operand, other = (call.x, call.y) if field == "x" else (call.y, call.x)
    if call.rule in ("copy", "add"):
        return _fitted(cotangent, operand)
    # A gradient that has still to be summed is not rounded yet.
    dtype = native(operand.dtype) if operand.shape == call.shape else widened(native(cotangent.dtype))
    return _fitted(_map(call.rule, cotangent, other, dtype), operand)


@transpose.register
def _(call: Collapse, field: str, cotangent: Operand) -> Operand:
    return _map("copy", cotangent, dtype=native(call.x.dtype), shape=call.x.shape)


@transpose.register(Crop)
@transpose.register(ImageGradient)
@transpose.register(BoxGradient)
def _(call: Any, field: str, cotangent: Operand) -> Operand:
    # The three are faces of one sum over grads, an image and directions. The cotangent fills in the call's own face.
    own = {Crop: "grads", ImageGradient: "image", BoxGradient: "second"}[type(call)]
    known = {name: each for name, each in (call._asdict() | {own: cotangent}).items() if name != field}
    directions = [known[name] for name in ("first", "second") if known.get(name) is not None]
    shared = call.boxes, call.sampling, call.deterministic
    if field == "grads":
        gradient = apply(Crop(known["image"], *shared, 0, *directions))
    elif field == "image":
        gradient = apply(ImageGradient(known["grads"], *shared, *directions))
    else:
        gradient = apply(BoxGradient(known["grads"], known["image"], *shared, *directions))
    return _fitted(gradient, getattr(call, field))
