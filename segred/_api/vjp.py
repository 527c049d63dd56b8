"""Reverse-mode gradients of compositions of segred's functions, with no framework."""

from collections.abc import Callable
from typing import Any

from segred._api.conversion import converted
from segred._api.trees import leaves, map_leaves
from segred._dispatch import copied, placed_like
from segred._dtypes import is_integral, native
from segred._frameworks.tape import Tape, zeros_like
from segred._frameworks.traced import Traced
from segred._operands.arguments import require_factor_type
from segred._operands.arrays import as_array, exported
from segred._primitives.calls import Operand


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
        array = as_array(primal, name)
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
    map_leaves(lambda name, leaf: tape.owns(leaf) or as_array(leaf, name), "f's output", outputs)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds: list[tuple[Traced, Operand]] = []

        def seed(name: str, output: Any, given: Any) -> None:
            if tape.owns(output) and given is not None:
                seeds.append((output, _as_cotangent(given, name, output._value)))

        map_leaves(seed, "cotangent", outputs, cotangent)
        gradients, given = iter(tape.gradients(seeds, leaves(traced))), [id(each) for _, each in seeds]

        def deliver(name: str, primal: Traced) -> Any:
            gradient = next(gradients)
            if gradient is None:
                return exported(zeros_like(primal._value))
            return exported(placed_like(copied(gradient) if id(gradient) in given else gradient, primal._value))

        return map_leaves(deliver, "primals", traced)

    def released(tree: Any) -> Any:
        return map_leaves(lambda name, leaf: exported(tape.release(leaf)) if tape.owns(leaf) else leaf, "output", tree)

    return (released(outputs), pullback, released(returned[1])) if has_aux else (released(outputs), pullback)


def _as_cotangent(value: Any, name: str, output: Operand) -> Operand:
    cotangent, dtype = as_array(value, name), native(output.dtype)
    if cotangent.shape != output.shape:
        raise ValueError(f"{name} has shape {cotangent.shape}, but its output has shape {output.shape}")
    require_factor_type(name, cotangent.dtype, "its output", dtype, "take its real part")
    return converted(placed_like(cotangent, output), dtype)
