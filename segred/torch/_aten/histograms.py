"""`bincount` with weights, and `histc`."""

import math

import torch
from torch import Tensor

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT32, FLOAT64, LARGEST_INT
from segred._core.layout import contiguous, flat_integers
from segred._core.records import Epilogue, Ids, summing, terms_of
from segred._core.tracing import maximum
from segred._ops.reduce.folds import COUNTING, ones
from segred.torch._aten.routes import into, planned, require, route


@route("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    require(weights is not None)  # PyTorch's counts repeat already
    return _weighted_bins(x, weights, minlength)


@planned
def _weighted_bins(device: Device, x: Array, weights: Array, minlength: int) -> Array:
    require(len(x.shape) == 1 and x.dtype.kind in "iu" and weights.shape == x.shape and weights.dtype.kind != "c")
    require(x.size and minlength >= 0)
    ids = Ids(flat_integers(device, x), x.size, LARGEST_INT, may_drop=False, ascending=False)
    (stats,) = device.group.id_stats(device, ids)  # PyTorch waits for the result's size too
    require(stats.first_fault < 0)
    bins, dtype = maximum(stats.largest + 1, minlength), FLOAT32 if weights.dtype == FLOAT32 else FLOAT64
    require(bins * dtype.itemsize <= device.capacity)
    terms = terms_of(contiguous(device, weights, dtype).reshape((1, x.size, 1)), None, x.size)
    return device.fold.reduce(device, summing(dtype, dtype), terms, ids._replace(bound=bins), Epilogue()).reshape(
        (bins,)
    )


@route("histc")
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    require(x.dtype in (torch.float32, torch.float64) or (x.is_cpu and x.dtype in (torch.float16, torch.bfloat16)))
    require(bins > 0 and not isinstance(low, complex) and not isinstance(high, complex))
    if low == high and x.numel():
        low, high = torch.stack(x.aminmax()).tolist()  # PyTorch waits here too
    low, high = (low - 1, high + 1) if low == high else (low, high)
    low, high = torch.tensor([low, high], dtype=x.dtype, device="cpu").tolist()
    require(math.isfinite(high - low) and low < high)
    # PyTorch's own steps, each rounded to the type of x. On a GPU, dividing by a number would multiply instead.
    span = x.new_full((), high) - low
    if (high - low) * bins * 2 < torch.finfo(x.dtype).max:
        places = (x - low).mul_(bins).div_(span)
    else:  # where PyTorch's steps would overflow
        places = (x.double() - low).div_(high - low).mul_(bins)
    places = places.to(torch.int32 if bins < 2**30 else torch.int64).clamp_(0, bins - 1)
    return _counts(places.masked_fill_(~((x >= low) & (x <= high)), -1), bins).to(x.dtype)


@planned
def _counts(device: Device, places: Array, bins: int) -> Array:
    require(bins * COUNTING.out.itemsize <= device.capacity)
    ids = Ids(flat_integers(device, places), places.size, bins, may_drop=True, ascending=False)
    return device.fold.reduce(device, COUNTING, ones(device, ids.count, COUNTING.data), ids, Epilogue()).reshape(
        (bins,)
    )


@route("histc.out")
def _histc_into(x: Tensor, *args: float, out: Tensor) -> Tensor:
    require(out.dtype == x.dtype and out.device == x.device)
    return into(out, _histc(x, *args))
