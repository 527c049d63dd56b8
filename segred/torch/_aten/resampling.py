"""The gradients of interpolation, pools and padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from segred.torch._aten import axis_maps
from segred.torch._aten.routes import require, route_gradient
from segred.torch._aten.separable import Along, format_of, gradient


def _interpolation(
    make: Callable[..., axis_maps.AxisMap],
    keeps_layout: bool,
    grad: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    require(grad.is_floating_point() and grad.shape[2:] == tuple(output_size) and len(input_size) == grad.ndim)
    # What keeps its size is copied, whatever the scale: on a GPU only a whole image, and on the CPU each axis by
    # itself, unless it is bicubic.
    is_same = [a == b for a, b in zip(output_size, input_size[2:], strict=True)]
    is_copied = [all(is_same) if grad.is_cuda else each and make is not axis_maps.cubic for each in is_same]
    scales += (None,) * (len(is_same) - len(scales))
    axes = [
        None if copied else Along(make, (align_corners, scale)) for copied, scale in zip(is_copied, scales, strict=True)
    ]
    return gradient(grad, input_size, axes, grad if keeps_layout else None)


for _name, _make, _keeps_layout in (
    ("upsample_linear1d", axis_maps.linear, False),
    ("upsample_bilinear2d", axis_maps.linear, True),
    ("upsample_trilinear3d", axis_maps.linear, True),
    ("upsample_bicubic2d", axis_maps.cubic, False),
    ("_upsample_bilinear2d_aa", axis_maps.antialiased_linear, True),
    ("_upsample_bicubic2d_aa", axis_maps.antialiased_cubic, False),
):
    route_gradient(f"{_name}_backward")(functools.partial(_interpolation, _make, _keeps_layout))


def _require_images(grad: Tensor, input: Tensor, rank: int) -> None:
    require(grad.ndim == input.ndim and grad.ndim - rank in (1, 2) and 0 not in input.shape[-rank - 1 :])
    require(grad.dtype == input.dtype and grad.device == input.device)


def _adaptive_average(rank: int, grad: Tensor, input: Tensor) -> Tensor:
    _require_images(grad, input, rank)
    require(grad.is_floating_point())
    return gradient(grad, input.shape, [Along(axis_maps.adaptive_average)] * rank, input if rank == 2 else None)


@route_gradient("avg_pool3d_backward")
def _average(
    grad: Tensor,
    input: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    _require_images(grad, input, 3)
    windows = [list(each) * (3 if len(each) == 1 else 1) for each in (sizes, strides or sizes, paddings)]
    require(grad.is_floating_point() and all(len(each) == 3 for each in windows) and divisor != 0)
    axes = []
    for size, stride, padding, inputs, outputs in zip(*windows, input.shape[-3:], grad.shape[-3:], strict=True):
        require(stride > 0 and 0 <= padding <= size // 2 and 0 < size <= inputs)
        steps = (inputs + 2 * padding - size + (stride - 1) * ceil_mode) // stride
        require(outputs == steps + (not ceil_mode or steps * stride < inputs + padding))
        axes.append(Along(axis_maps.average, (size, stride, padding, counts_padding, divisor)))
        divisor = divisor and 1  # one axis divides by all of it
    return gradient(grad, input.shape, axes, None)


def _padding(
    make: Callable[..., axis_maps.AxisMap], rank: int, grad: Tensor, input: Tensor, padding: Sequence[int]
) -> Tensor:
    _require_images(grad, input, rank)
    require(len(padding) == 2 * rank)
    axes = []
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        require(grad.shape[-axis] == before + input.shape[-axis] + after)
        require(make is axis_maps.replication or max(before, after) < input.shape[-axis])
        axes.append(Along(make, (before,)) if before or after else None)
    keeps_layout = grad.is_cpu and (rank == 3 or (rank, grad.ndim) == (2, 4))
    return gradient(grad, input.shape, axes[::-1], input if keeps_layout else None)


def _maximum(rank: int, keeps_layout: bool, grad: Tensor, input: Tensor, *others: Any) -> Tensor:
    """Each gradient goes to the pixel of its plane that was the largest. The indices are the last argument."""
    _require_images(grad, input, rank)
    indices = others[-1]
    require(grad.is_floating_point() and indices.shape == grad.shape and grad.shape[:-rank] == input.shape[:-rank])
    layout = format_of(input if keeps_layout and grad.ndim == rank + 2 else None) or torch.contiguous_format
    result = torch.zeros_like(input, memory_format=layout)
    result.flatten(-rank).scatter_add_(-1, indices.flatten(-rank), grad.flatten(-rank))
    return result


for _rank in (1, 2, 3):
    for _name, _make in (("reflection", axis_maps.reflection), ("replication", axis_maps.replication)):
        route_gradient(f"{_name}_pad{_rank}d_backward")(functools.partial(_padding, _make, _rank))
for _rank in (2, 3):
    route_gradient(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_average, _rank))
    route_gradient(f"adaptive_max_pool{_rank}d_backward")(functools.partial(_maximum, _rank, _rank == 2))
    route_gradient(f"fractional_max_pool{_rank}d_backward")(functools.partial(_maximum, _rank, False))


@route_gradient("max_pool3d_with_indices_backward")
def _windowed_maximum(grad: Tensor, input: Tensor, *others: Any) -> Tensor:
    """A dilated window may hold only padding, and then names no pixel."""
    require((indices := others[-1]).shape == grad.shape and indices.device == grad.device)
    is_pixel = (indices >= 0) & (indices < input.shape[-3:].numel())
    return _maximum(3, True, torch.where(is_pixel, grad, 0), input, indices * is_pixel)
