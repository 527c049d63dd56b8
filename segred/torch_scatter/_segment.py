"""The reductions and gathers along the last axis of a sorted index, or of offsets."""

from torch import Tensor

import segred
from segred.torch_scatter._groups import (
    Groups,
    by_index,
    by_indptr,
    delivered,
    last_dim,
    require_fit,
    rows_to_segments,
    validation_of,
    with_trailing_axes,
)
from segred.torch_scatter._reductions import by_name, extreme, mean, total


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Return `scatter` along the last axis of `index`. There is no "mul"."""
    function = by_name(reduce, sum=segment_sum_coo, mean=segment_mean_coo, min=segment_min_coo, max=segment_max_coo)
    return function(src, index, out, dim_size)


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Return `scatter_sum` along the last axis of `index`."""
    return total(_by_last_dim(src, index, out, dim_size), out)


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """Return `scatter_mean` along the last axis of `index`, but with integers rounded towards zero."""
    return mean(_by_last_dim(src, index, out, dim_size), out, "trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return `scatter_min` along the last axis of `index`."""
    return extreme(_by_last_dim(src, index, out, dim_size), out, is_max=False)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return `scatter_max` along the last axis of `index`."""
    return extreme(_by_last_dim(src, index, out, dim_size), out, is_max=True)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the entries of `src` that `index` names along its own last axis."""
    dim, index = last_dim(index, "index", src), with_trailing_axes(index, src.ndim)
    result = segred.take_along_axis(src, index, dim, validate=validation_of(index))
    require_fit(out, tuple(result.shape), src)
    return delivered(result, out)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce the stretches ``indptr[..., i]:indptr[..., i + 1]`` of `src`, along the last axis of `indptr`.

    Rows before the first offset and from the last one on are left out. An empty stretch gives 0, and `out` is
    overwritten.
    """
    function = by_name(reduce, sum=segment_sum_csr, mean=segment_mean_csr, min=segment_min_csr, max=segment_max_csr)
    return function(src, indptr, out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sum as in `segment_csr`."""
    return delivered(total(by_indptr(src, indptr, out), None), out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Average as in `segment_csr`. Integers are rounded towards zero."""
    return delivered(mean(by_indptr(src, indptr, out), None, "trunc"), out)


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the minima of `segment_csr`, and their places as in `scatter_min`."""
    values, places = extreme(by_indptr(src, indptr, out), None, is_max=False, takes_limits=True)
    return delivered(values, out), places


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the maxima of `segment_csr`, and their places as in `scatter_max`."""
    values, places = extreme(by_indptr(src, indptr, out), None, is_max=True, takes_limits=True)
    return delivered(values, out), places


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat each entry of `src` over its stretch of the result. Other rows hold 0, or keep their values in `out`."""
    dim = last_dim(indptr, "indptr", src)
    if src.shape[dim] != max(indptr.shape[dim] - 1, 0):
        raise ValueError(
            f"indptr has {indptr.shape[dim]} offsets, but src has {src.shape[dim]} entries along dim {dim}"
        )
    rows = out.size(dim) if out is not None else int(indptr.max()) if indptr.numel() else 0
    index = with_trailing_axes(rows_to_segments(indptr, rows) - 1, src.ndim)
    result = segred.take_along_axis(src, index, dim, validate=False)
    require_fit(out, tuple(result.shape), src)
    return result if out is None else out.copy_(result.where((index >= 0) & (index < src.shape[dim]), out))


def _by_last_dim(src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None) -> Groups:
    return by_index(src, index, last_dim(index, "index", src), out, dim_size)


segment_add_coo, segment_add_csr = segment_sum_coo, segment_sum_csr
