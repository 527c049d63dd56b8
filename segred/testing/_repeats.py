"""Repeats a function, and says how its results differ."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import is_integral, native
from segred._ops.sparse.matrices import Matrix
from segred._runtime.arguments import as_count
from segred._runtime.dispatch import to_numpy
from segred._runtime.operands import as_operand
from segred.testing._fingerprint import canonical_bits


def check_deterministic(f: Callable[..., Any], *args: Any, repeats: int = 5) -> None:
    """Call ``f(*args)`` several times, and raise an `AssertionError` unless every result has the same bits.

    `f` need not use segred. It returns an array or a number, or tuples, lists and dicts of them, and must leave its
    arguments as they were. All NaNs count as one. No setting is changed, so wrap the check in `deterministic_mode` to
    try that mode. A race shows best on large inputs of mixed magnitude, and passing does not prove that there is none.

    >>> segred.testing.check_deterministic(segred.segment_sum, [0.1, 0.2, 0.3], [0, 0, 0])
    >>> results = iter([[1.0, 0.1 + 0.2], [1.0, 0.3]])
    >>> segred.testing.check_deterministic(lambda: next(results))  # doctest: +NORMALIZE_WHITESPACE
    Traceback (most recent call last):
    AssertionError: run 2 differs from run 1 in result: 1 of 2 elements, by up to 1 ulp
      [1]: 0.30000000000000004, then 0.3 (1 ulp)
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not of type {type(f).__name__}")
    if as_count(repeats, "repeats") < 2:
        raise ValueError(f"repeats must be at least 2, not {repeats}")
    # The next run may write to the same memory.
    first = {name: each.copy() for name, each in _arrays_in(f(*args)).items()}
    if not first:
        raise TypeError("f returned no array or number to compare")
    for run in range(2, repeats + 1):
        later = _arrays_in(f(*args))
        if later.keys() != first.keys():
            raise AssertionError(f"run {run} returned {list(later)}, but run 1 returned {list(first)}")
        if reports := [f"{name}: {report}" for name in first if (report := _differences(first[name], later[name]))]:
            raise AssertionError(f"run {run} differs from run 1 in " + "\nand in ".join(reports))


def _arrays_in(value: Any, name: str = "result") -> dict[str, NDArray[Any]]:
    if (parts := _parts_of(value)) is None:
        return {name: to_numpy(as_operand(value, name).raw)}
    return {key: array for suffix, part in parts.items() for key, array in _arrays_in(part, name + suffix).items()}


def _parts_of(value: Any) -> dict[str, Any] | None:
    """Take apart what one dense array could not hold without loss, or else return None."""
    if value is None or getattr(getattr(value, "dtype", None), "itemsize", None) == 0:  # JAX's gradient for integers
        return {}
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        return {f"[{key!r}]": each for key, each in value.items()}
    if isinstance(value, tuple | list):
        is_array = isinstance(value, list) and len(set(map(type, value))) == 1 and isinstance(value[0], Number)
        return None if is_array else {f"[{i}]": each for i, each in enumerate(value)}
    if isinstance(value, Matrix):
        return {".shape": list(value.shape), ".indices": value._index_arrays(), ".values": value.values}
    if str(getattr(value, "layout", "")).startswith("torch.sparse"):
        entries = value.detach().to_sparse_coo()
        return {".shape": list(value.shape), ".indices": entries._indices(), ".values": entries._values()}
    if hasattr(value, "tocoo"):  # SciPy's or CuPy's
        entries = value.tocoo()
        return {".shape": list(value.shape), ".row": entries.row, ".col": entries.col, ".data": entries.data}
    return None


def _differences(first: NDArray[Any], later: NDArray[Any]) -> str | None:
    if (first.shape, native(first.dtype)) != (later.shape, native(later.dtype)):
        return f"{first.dtype} of shape {first.shape}, then {later.dtype} of shape {later.shape}"
    bits = canonical_bits(first), canonical_bits(later)
    places = np.flatnonzero((bits[0] != bits[1]).any(1))
    if not len(places):
        return None
    is_float, one, other = not is_integral(first.dtype), bits[0][places], bits[1][places]
    ends = [_ordinals(each, is_float, first.dtype.kind == "i") for each in (one, other)]
    nan = np.iinfo(one.dtype).max
    has_nan = ((one == nan) != (other == nan)).any(1) & is_float
    distances, unit = np.where(has_nan, 0, (np.maximum(*ends) - np.minimum(*ends)).max(1)), " ulp" * is_float

    size = f"by up to {distances.max()}{unit}" if distances.any() else "in the sign of a zero"
    sizes = [size] * (not has_nan.all())
    sizes += [f"{has_nan.sum()} of them NaN in one run only"] * bool(has_nan.any())
    lines = [", ".join([f"{len(places)} of {first.size} elements", *sizes])]
    for i in sorted({*range(min(3, len(places))), int(distances.argmax())}):  # the first few, and the worst
        at = np.unravel_index(places[i], first.shape)
        size = "" if has_nan[i] else f" ({distances[i]}{unit})"
        lines.append(f"  {list(map(int, at))}: {first[at]!s}, then {later[at]!s}{size}")
    return "\n".join(lines)


def _ordinals(bits: NDArray[Any], is_float: bool, is_signed: bool) -> NDArray[Any]:
    """Number values in their order, so that neighbours are 1 apart."""
    sign = bits.dtype.type(1 << 8 * bits.itemsize - 1)
    if is_float:
        return np.where(bits & sign, sign - (bits ^ sign), bits | sign)
    return bits ^ sign if is_signed else bits
