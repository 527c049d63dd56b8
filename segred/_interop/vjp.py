"""Reverse-mode gradients of compositions of segred's functions, with no framework."""

from collections.abc import Callable
from numbers import Number
from typing import Any

from segred._core.dtypes import is_integral, native
from segred._interop.tape import Tape, Traced, zeros_like
from segred._ops.pointwise import converted, copied
from segred._ops.sparse.matrices import Matrix
from segred._runtime.adapters import Operand
from segred._runtime.arguments import require_factor_type
from segred._runtime.dispatch import placed_like
from segred._runtime.operands import as_operand


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return ``f(*primals)`` and its pullback, as `jax.vjp` does, for an `f` made of segred's functions.

    Args:
        f: It may do nothing with its arguments but pass them to segred, and read their shapes and dtypes. It returns
            an array, or tuples, lists and dicts of them.
        primals: Float or complex arrays, `CSR` or `COO` matrices, or tuples, lists and dicts of them. Whatever `f`
            takes from elsewhere gets no gradient, and costs nothing. No input may change until the pullback has run.
        has_aux: If true, `f` returns a pair, whose second part is not differentiated and is returned third.

    Returns:
        The output and the pullback. That takes cotangents laid out as the output is, with None for zeros, and returns
        a tuple of one gradient for each primal. It can be called again. It does not conjugate complex values.

    >>> out, pullback = segred.vjp(lambda x: segred.unsorted_segment_mean(x, [1, 0, 1]), [1.0, 2.0, 4.0])
    >>> out, pullback([10.0, 1.0])
    (array([2. , 2.5]), (array([ 0.5, 10. ,  0.5]),))
    """
    tape = Tape()

    def trace(name: str, primal: Any) -> Traced:
        array = as_operand(primal, name)
        if is_integral(array.dtype):
            raise TypeError(f"{name} has dtype {array.dtype}, which has no gradient; let f take it from outside")
        return tape.trace(array)

    traced = map_leaves(trace, "primals", primals)
    try:
        returned = f(*traced)
    finally:
        tape.is_open = False
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError("with has_aux, f must return a pair")
    outputs = returned[0] if has_aux else returned
    map_leaves(lambda name, leaf: tape.traces(leaf) or as_operand(leaf, name), "f's output", outputs)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds: list[tuple[Traced, Operand]] = []

        def seed(name: str, output: Any, given: Any) -> None:
            if tape.traces(output) and given is not None:
                seeds.append((output, _as_cotangent(given, name, output._value)))

        map_leaves(seed, "cotangent", outputs, cotangent)
        gradients, given = iter(tape.gradients(seeds, leaves(traced))), [id(each) for _, each in seeds]

        def deliver(name: str, primal: Traced) -> Any:
            gradient = next(gradients)
            if gradient is None:
                return zeros_like(primal._value).raw
            return placed_like(copied(gradient) if id(gradient) in given else gradient, primal._value).raw

        return map_leaves(deliver, "primals", traced)

    def released(tree: Any) -> Any:
        return map_leaves(lambda name, leaf: tape.release(leaf).raw if tape.traces(leaf) else leaf, "output", tree)

    return (released(outputs), pullback, released(returned[1])) if has_aux else (released(outputs), pullback)


def _as_cotangent(value: Any, name: str, output: Operand) -> Operand:
    cotangent, dtype = as_operand(value, name), native(output.dtype)
    if cotangent.shape != output.shape:
        raise ValueError(f"{name} has shape {cotangent.shape}, but its output has shape {output.shape}")
    require_factor_type(name, cotangent.dtype, "its output", dtype, "take its real part")
    return converted(placed_like(cotangent, output), dtype)


def map_leaves(change: Callable[..., Any], name: str, tree: Any, *twins: Any) -> Any:
    """Replace each leaf of a nest of tuples, lists, dicts and matrices by ``change(its name, leaf, the twins' there)``.

    In a twin, None stands for any part.
    """
    if tree is None:
        return None
    if isinstance(tree, Matrix):
        values = (twin.values if isinstance(twin, Matrix) else twin for twin in twins)
        return tree._sharing_entries(change(f"{name}.values", tree.values, *values))
    if not isinstance(tree, dict | tuple | list) or (isinstance(tree, list) and _holds_numbers(tree)):
        return change(name, tree, *twins)
    keys = _keys(tree)
    for twin in twins:
        if twin is not None and not (isinstance(twin, dict | tuple | list) and set(_keys(twin)) == set(keys)):
            raise ValueError(f"{name} must be a {type(tree).__name__} of {len(keys)}, as the output is")
    parts = [
        map_leaves(change, f"{name}[{key!r}]", tree[key], *(None if twin is None else twin[key] for twin in twins))
        for key in keys
    ]
    if isinstance(tree, dict):
        return dict(zip(keys, parts, strict=True))
    return getattr(tree, "_make", type(tree))(parts)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda name, leaf: found.append(leaf), "", tree)
    return found


def _keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _holds_numbers(items: list[Any]) -> bool:
    """Such a list is an array, as it is everywhere in segred."""
    return bool(items) and (_holds_numbers(items[0]) if isinstance(items[0], list) else isinstance(items[0], Number))
