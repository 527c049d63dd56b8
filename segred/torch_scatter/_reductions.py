"""The reductions that the three families share, by torch_scatter's rules. A given `out` takes part in them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import segred
from segred.torch_scatter._groups import Groups, delivered


def by_name(reduce: str, **functions: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return the function that `reduce` names, without the places that a min or a max gives too."""
    functions["add"] = functions["sum"]
    if reduce not in functions:
        raise ValueError(f"reduce must be one of {', '.join(map(repr, functions))}, not {reduce!r}")
    function = functions[reduce]
    return (lambda *arguments: function(*arguments)[0]) if reduce in ("min", "max") else function


def total(groups: Groups, out: Tensor | None, operation: str = "sum") -> Tensor:
    if out is not None:
        return out.copy_(groups.reduce_into(out, operation))
    function = segred.unsorted_segment_sum if operation == "sum" else segred.unsorted_segment_prod
    return groups.reduce(function, groups.src, dtype=groups.src.dtype)


def mean(groups: Groups, out: Tensor | None, integer_rounding: str) -> Tensor:
    src = groups.src
    rounding = None if src.is_floating_point() or src.is_complex() else integer_rounding
    if out is not None:  # it adds to the sum, and not to the count
        return out.copy_(groups.reduce_into(out, "sum").div(groups.counts().clamp(min=1), rounding_mode=rounding))
    if rounding == "floor":
        return groups.reduce_into(src.new_zeros(groups.shape), "mean", include_self=False)
    return groups.reduce(segred.unsorted_segment_mean, src, dtype=src.dtype)


def extreme(groups: Groups, out: Tensor | None, is_max: bool, takes_limits: bool = False) -> tuple[Tensor, Tensor]:
    """An element wins if it is the first to beat the others, and beats `out` or else the dtype's finite limit.

    A NaN beats nothing. Without a winner the result is `out` or 0, and the place is the length of `src`. If it
    `takes_limits`, every group that has elements has a winner.
    """
    keys = groups.src.detach()
    if keys.is_complex() or keys.dtype == torch.bool:
        raise TypeError(f"src must hold real numbers for a min or a max, not {keys.dtype}")
    limits = (torch.finfo if keys.is_floating_point() else torch.iinfo)(keys.dtype)
    if keys.is_floating_point():
        keys = keys.nan_to_num(-math.inf if is_max else math.inf, math.inf, -math.inf)
    values, places = groups.pick(segred.unsorted_segment_argmax if is_max else segred.unsorted_segment_argmin, keys)
    rival = (limits.min if is_max else limits.max) if out is None else out
    wins = places >= 0 if takes_limits else (places >= 0) & (values > rival if is_max else values < rival)
    result = values.where(wins, 0 if out is None else out)
    return delivered(result, out), places.where(wins, keys.shape[groups.dim])
