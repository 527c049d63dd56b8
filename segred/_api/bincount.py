"""Histograms of integers, as unsorted segment sums."""

from typing import Any

import numpy as np

from segred._api.conversion import data_for
from segred._api.entry import entry
from segred._determinism import as_flag
from segred._dispatch import apply, placed_like, settle
from segred._dtypes import INT64
from segred._operands.arguments import as_count, as_dtype, as_ids, require_rank
from segred._operands.arrays import as_array, exported
from segred._primitives import folds
from segred._primitives.index import Index
from segred._primitives.sums import Reduce


@entry
def bincount(
    x: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    dtype: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Count how often each value occurs in `x`, or add up the weights of each.

    Args:
        x: 1-D integers or bools. A negative one is an `IndexError`.
        weights: One number for each of `x`. The work runs on a device if either array is on one.
        minlength: The result has ``max(minlength, max(x) + 1)`` bins.
        length: If given, the result has exactly this many bins instead, and larger values are dropped.
        dtype: The type that the weights are converted to, and that of the result.
        exact: If true, a bin is the true sum of its weights, rounded once.
        deterministic: If true, a bin has the bits of the same `unsorted_segment_sum`.
        validate: If false, negative values are dropped.

    Returns:
        Counts, which by default are int64; or sums of the type that `unsorted_segment_sum` gives the weights.

    >>> segred.bincount([2, 0, 2])
    array([1, 0, 2])
    >>> segred.bincount([2, 0, 2], [1.0, 2.0, 4.0], length=2)
    array([2., 0.])
    """
    x, minlength = as_ids(x, "x", lazy=True, takes_bools=True), as_count(minlength, "minlength")
    length = None if length is None else as_count(length, "length")
    require_rank(x, "x", 1)
    if weights is not None:
        weights = as_array(weights, "weights", lazy=True)
        if weights.shape != x.shape:
            raise ValueError(f"weights has shape {weights.shape}, but x has shape {x.shape}")
    out = folds.sum_type(INT64 if weights is None else weights.dtype) if dtype is None else as_dtype(dtype)
    if weights is not None:
        weights = data_for(weights, "weights", out)
    if isinstance(weights, np.ndarray):  # plain weights go with `x`, and others lead as data does
        weights = placed_like(weights, x)
    by = Index(
        "x",
        x.shape,
        length,
        x,
        validate=as_flag(validate, "validate"),
        may_exceed=length is not None,
        least=minlength,
        bound_name="length",
    )
    setting = settle(deterministic, [x] if weights is None else [weights, x], exact=exact)
    subject = "{} bins (length, minlength, or the largest of x + 1)"
    return exported(apply(Reduce("sum", weights, None, None, by, 0, out, setting, subject=subject)))
