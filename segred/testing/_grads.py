"""Compares gradients with finite differences."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from segred._core.dtypes import FLOAT64, is_bfloat16, is_integral
from segred._interop.vjp import leaves, map_leaves, vjp
from segred._runtime.arguments import as_count
from segred._runtime.dispatch import placed_like, to_numpy
from segred._runtime.operands import as_operand, wrap

_DIRECTIONS = 2


def check_grads(
    f: Callable[..., Any], args: Sequence[Any], order: int = 1, *, eps: float | None = None, rtol: float | None = None
) -> None:
    """Raise an `AssertionError` unless the gradients from `segred.vjp` agree with central differences.

    Each array in `args` is moved in a few seeded random directions. Choose values that are well over `eps` from any
    kink, such as a tie in a max or a sample on a pixel.

    Args:
        f: A function that `segred.vjp` can differentiate.
        args: Its arguments, as the primals of `segred.vjp`.
        order: 2 also checks the gradients of the gradients, and so on.
        eps: The step. The default suits values near 1 of the narrowest dtype among the arguments and the outputs.
        rtol: The error allowed beyond rounding, relative to the derivative's size. The default suits the same dtype.

    >>> segred.testing.check_grads(lambda x: segred.segment_prod(x, [0, 0, 1]), [np.array([1.0, 2.0, 4.0])], order=2)
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list of f's arguments, not of type {type(args).__name__}")
    if as_count(order, "order") < 1:
        raise ValueError("order must be at least 1")
    for name, value in {"eps": eps, "rtol": rtol}.items():
        if value is not None and not (isinstance(value, Real) and float(value) > 0):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    rng, args = np.random.default_rng(0), tuple(args)
    out, pullback = vjp(f, *args)
    cotangent = map_leaves(lambda name, leaf: _like(_random(rng, leaf), leaf), "output", out)
    all_weights, gradients = _flat(cotangent), leaves(pullback(cotangent))
    precision = max(map(_precision, leaves((args, out))), default=0)
    step, tolerance = eps or precision ** (1 / 3) / 4, precision ** (1 / 2) * 10 if rtol is None else rtol

    arguments: list[tuple[str, Any]] = []
    map_leaves(lambda *named: arguments.append(named), "args", args)
    for (name, argument), gradient in zip(arguments, gradients, strict=True):
        for _ in range(_DIRECTIONS):
            # The step that is taken is the one left after rounding.
            shift = step * _random(rng, argument)
            ends = [_like(_wide(argument) + sign * shift, argument) for sign in (1, -1)]
            high, low = (_flat(f(*_replaced(args, name, end))) for end in ends)
            moved = np.isfinite(high) | (high != low)  # an empty segment may hold an infinity
            weights, high, low = all_weights[moved], high[moved], low[moved]
            terms, claimed = weights * (high - low), _flat(gradient) * (_flat(ends[0]) - _flat(ends[1]))
            allowed = tolerance * np.linalg.norm(terms) + 4 * precision * np.linalg.norm(weights * high)
            if not abs(terms.sum().real - claimed.sum().real) <= allowed:
                found, given = (each.sum().real / (2 * step) for each in (terms, claimed))
                raise AssertionError(
                    f"the gradient of {name} gives a derivative of {given:.9g} in a random direction, "
                    f"but central differences with eps={step:.3g} give {found:.9g}"
                )
    if order > 1:
        check_grads(
            lambda args, cotangent: vjp(f, *args)[1](cotangent),
            (args, _floats(cotangent)),
            order - 1,
            eps=eps,
            rtol=rtol,
        )


def _replaced(args: tuple[Any, ...], name: str, value: Any) -> Any:
    return map_leaves(lambda other, leaf: value if other == name else leaf, "args", args)


def _floats(tree: Any) -> Any:
    return map_leaves(lambda name, leaf: leaf if _precision(leaf) else None, "", tree)


def _precision(array: Any) -> float:
    dtype = as_operand(array, "an output").dtype
    return 0 if is_integral(dtype) else 2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def _wide(array: Any) -> Any:
    values = to_numpy(array)
    return values.astype(np.complex128 if values.dtype.kind == "c" else FLOAT64)


def _flat(tree: Any) -> Any:
    return np.concatenate([[], *(_wide(leaf).ravel() for leaf in leaves(tree) if _precision(leaf))])


def _random(rng: np.random.Generator, like: Any) -> Any:
    array = as_operand(like, "an output")
    real, imag = rng.uniform(-1, 1, (2, *array.shape))
    return real + 1j * imag if array.dtype.kind == "c" else real


def _like(values: Any, like: Any) -> Any:
    array = as_operand(like, "an output")
    return placed_like(wrap(np.asarray(values).astype(array.dtype)), array).raw
