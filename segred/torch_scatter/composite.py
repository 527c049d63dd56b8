"""The statistics by an index in any order. Their arguments are those of `scatter`."""

import math

import torch
from torch import Tensor

import segred
from segred.torch_scatter._groups import Groups, by_index, delivered

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

_ADDED_TO_DIVISOR = 1e-6


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Return the root of the squared deviations' sum over ``max(n - unbiased, 1) + 1e-6``, which for one element is 0.

    That sum is added to `out`, in place, and the result is a new tensor.
    """
    groups = by_index(src, index, dim, out, dim_size)
    counts = groups.counts().double()
    divisors = (counts - int(unbiased)).clamp(min=1) + _ADDED_TO_DIVISOR
    if out is None:
        spreads = groups.reduce(segred.unsorted_segment_std, src)
        return spreads * (counts / divisors).sqrt().to(spreads.dtype)
    out += groups.reduce(segred.unsorted_segment_var, src) * counts
    return (out / divisors).sqrt().to(out.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Return the log of the sum of ``exp(src)``, and of ``exp(out)``, or 0 where that sum is 0. NaN is passed over.

    `eps` is added to the sum once that has been divided by its largest term.
    """
    groups = by_index(_floats(src, "scatter_logsumexp"), index, dim, out, dim_size)
    src = src.masked_fill(src.isnan(), -math.inf)
    result = groups.reduce(segred.unsorted_segment_logsumexp, src)
    if eps > torch.finfo(src.dtype).eps:
        result = _log_add(result, _largest(groups, src) + math.log(eps))
    return delivered((result if out is None else _log_add(result, out)).nan_to_num(neginf=0.0), out)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """Return ``exp(src)`` over its sum among the elements that share a position. A group of only -inf gives 0."""
    groups = by_index(_floats(src, "scatter_softmax"), index, dim, None, dim_size)
    return groups.per_element(segred.unsorted_segment_softmax, src)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Return the log of `scatter_softmax`, with `eps` as in `scatter_logsumexp`."""
    groups = by_index(_floats(src, "scatter_log_softmax"), index, dim, None, dim_size)
    result = groups.per_element(segred.unsorted_segment_log_softmax, src)
    if eps > torch.finfo(src.dtype).eps:
        result = result - groups.spread(torch.log1p(eps * _largest(groups, result).exp()))
    return result


def _floats(src: Tensor, function: str) -> Tensor:
    if not src.is_floating_point():
        raise ValueError(f"src must hold floats for {function}, not {src.dtype}")
    return src


def _largest(groups: Groups, src: Tensor) -> Tensor:
    return groups.reduce(segred.unsorted_segment_max, src, fill_value=-math.inf)


def _log_add(x: Tensor, y: Tensor) -> Tensor:
    """Unlike `torch.logaddexp`, this has a gradient where both are -inf."""
    pair = torch.stack([x, y])
    return segred.segment_logsumexp(pair, pair.new_zeros(2, dtype=torch.int32), 1, validate=False)[0]
