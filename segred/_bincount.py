"""Histograms of integers, as unsorted segment sums."""

from typing import Any

from segred import _reductions
from segred._arguments import as_count, as_ids, require_rank
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for, on_host
from segred._dtypes import native, position_type
from segred._reductions import Layout
from segred._validation import Checks


def bincount(
    x: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Count how often each value occurs in `x`, or add up the weights of each.

    Args:
        x: 1-D integers. A negative one is an `IndexError`.
        weights: One number for each of `x`. The work runs on a device if either array is on one.
        minlength: The result has ``max(minlength, max(x) + 1)`` bins.
        length: If given, the result has exactly this many bins instead, and larger values are dropped.
        deterministic: If true, a bin has the bits of the same `unsorted_segment_sum`.
        validate: If false, negative values are dropped.

    Returns:
        An array of the dtype of `weights` (int64 for bools). Counts are int32, unless `x` has 2**31 values or more.

    >>> segred.bincount([2, 0, 2])
    array([1, 0, 2], dtype=int32)
    >>> segred.bincount([2, 0, 2], [1.0, 2.0, 4.0], length=2)
    array([2., 0.])
    """
    deterministic, validate = is_deterministic(deterministic), as_flag(validate, "validate")
    x, minlength = as_ids(x, "x"), as_count(minlength, "minlength")
    length = None if length is None else as_count(length, "length")
    require_rank(x, "x", 1)
    if weights is not None:
        weights = as_array(weights, "weights")
        if weights.shape != x.shape:
            raise ValueError(f"weights has shape {weights.shape}, but x has shape {x.shape}")
    data = _reductions.ones(x.size, position_type(x.size)) if weights is None else weights

    with backend_for(
        {"x": x, "weights": data} if on_host(data) else {"weights": data, "x": x}, deterministic
    ) as backend:
        checks = Checks(backend, validate)
        ids = checks.add("x", x, None, may_exceed=length is not None)
        bins = max(minlength, checks.survey()[0].largest + 1) if length is None else length
        reduction, layout = _reductions.plan("sum", native(data.dtype)), Layout(data, None, None, (), x.shape, ())
        subject = f"{bins} bins (length, minlength, or the largest of x + 1)"
        out = _reductions.compute(backend, reduction, layout, ids._replace(bound=bins, may_drop=True), subject)
        # A fold's own check would object to the large values, and pass the negative ones.
        checks.finish(kernels_ran=False)
        return out
