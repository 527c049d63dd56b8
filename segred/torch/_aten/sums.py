"""Sums along a whole axis: `cumsum` of floats, and those of `nll_loss` on images."""

import math

import torch
from torch import Tensor

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import is_integral, widened
from segred._core.layout import reshaped
from segred._core.records import Epilogue, Fold, summing, terms_of
from segred.torch._aten.overlap import is_same_view, require_writable
from segred.torch._aten.routes import into, planned, require, route

_NONE, _MEAN, _SUM = range(3)


@planned
def _running_sums(device: Device, x: Array, dim: int) -> Array:
    require(not is_integral(x.dtype) and x.size and -len(x.shape) <= dim < len(x.shape))
    axis, out = int(dim) % len(x.shape), device.empty(x.shape, x.dtype)
    count = x.shape[axis]
    rows = reshaped(device, x, (math.prod(x.shape[:axis]), count, math.prod(x.shape[axis + 1 :])))
    fold, whole = Fold("add", x.dtype, widened(x.dtype), x.dtype), device.group.whole(device, count)
    device.scan.running_sums(device, fold, terms_of(rows, None, count), whole, False, out)
    return out


@route("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    require((dtype or x.dtype).is_floating_point or (dtype or x.dtype).is_complex)  # integers repeat already
    return _running_sums(x if dtype is None else x.to(dtype), dim)


@route("cumsum.out")
def _cumsum_into(x: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor) -> Tensor:
    require(dtype in (None, out.dtype) and out.device == x.device)
    _require_apart(out, x)
    return into(out, _cumsum(x, dim, dtype=out.dtype))


@planned
def _require_apart(device: Device, out: Array, x: Array) -> None:
    require_writable(out, *[] if is_same_view(out, x) else [x])


@route("cumsum_")
def _cumsum_in_place(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _cumsum_into(x, dim, dtype=dtype, out=x)


@planned
def _total(device: Device, x: Array) -> Array:
    """Return the sum of all elements, in the accumulation type."""
    terms, whole = terms_of(reshaped(device, x, (1, x.size, 1)), None, x.size), device.group.whole(device, x.size)
    return device.fold.reduce(device, summing(x.dtype, widened(x.dtype)), terms, whole, Epilogue()).reshape(())


@route("nll_loss2d_forward")
def _pixel_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    require(reduction in (_MEAN, _SUM))
    # PyTorch's loss for each pixel repeats, and makes every check.
    total = _total(torch.ops.aten.nll_loss2d_forward.default(x, target, weight, _NONE, ignored)[0])
    counts = target.long() != ignored
    if weight is None or not x.numel():
        divisor = counts.sum().to(total.dtype)
    else:
        divisor = _total(weight.flatten()[target.long() * counts].masked_fill_(~counts, 0))
    return (total / divisor if reduction == _MEAN else total).to(x.dtype), divisor.to(x.dtype)


@route("nll_loss2d_forward.output")
def _pixel_loss_into(x: Tensor, *args: object, output: Tensor, total_weight: Tensor) -> tuple[Tensor, Tensor]:
    require(all((each.dtype, each.device) == (x.dtype, x.device) for each in (output, total_weight)))
    loss, divisor = _pixel_loss(x, *args)
    return into(output, loss), into(total_weight, divisor)
