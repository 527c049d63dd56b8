"""`grid_sample` and torchvision's `roi_align`, forward and backward."""

import functools
import math
import struct
from collections.abc import Sequence

from torch import Tensor

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import is_integral
from segred._core.layout import contiguous
from segred._core.samples import MODES, PADDINGS
from segred._ops.grid_sample import GridSampling, shape_fault
from segred._ops.roi_align import MOST_RATIO, Pooling
from segred.torch._aten.routes import planned, require, route


def _require_floats(first: Array, *others: Array) -> None:
    require(
        not is_integral(first.dtype) and first.dtype.kind != "c" and all(each.dtype == first.dtype for each in others)
    )


def _grid_sampling(input: Array, grid: Array, rank: int, mode: int, padding: int, align_corners: bool) -> GridSampling:
    _require_floats(input, grid)
    require(len(input.shape) == rank + 2 and mode in range(len(MODES)) and padding in range(len(PADDINGS)))
    require(not shape_fault(input.shape, grid.shape, MODES[mode]))
    return GridSampling(MODES[mode], PADDINGS[padding], align_corners, input.shape, input.dtype)


@planned
def _grid_samples(
    device: Device, input: Array, grid: Array, rank: int, mode: int, padding: int, aligned: bool
) -> Array:
    return _grid_sampling(input, grid, rank, mode, padding, aligned).samples(device, input, grid)


@planned
def _grid_gradients(
    device: Device,
    grad: Array,
    input: Array,
    grid: Array,
    rank: int,
    mode: int,
    padding: int,
    aligned: bool,
    of_input: bool,
) -> tuple[Array, ...]:
    sampling = _grid_sampling(input, grid, rank, mode, padding, aligned)
    require(grad.dtype == input.dtype and grad.shape == sampling.samples_shape(grid.shape))
    of_grid = contiguous(device, sampling.grid_gradient(device, grad, input, grid), grid.dtype)
    return (of_grid, sampling.input_gradient(device, grad, grid)) if of_input else (of_grid,)


def _grid_sampler(rank: int, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return _grid_samples(input, grid, rank, mode, padding, align_corners)


def _grid_sampler_backward(
    rank: int, grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    of_grid, *of_input = _grid_gradients(grad, input, grid, rank, mode, padding, aligned, wanted[0])
    return of_input[0] if of_input else None, of_grid


for _rank in (2, 3):
    route(f"grid_sampler_{_rank}d")(functools.partial(_grid_sampler, _rank))
    route(f"grid_sampler_{_rank}d_backward")(functools.partial(_grid_sampler_backward, _rank))


# On a GPU, PyTorch gives cuDNN the bilinear samples of images with zeros around them and their corners aligned.
@route("cudnn_grid_sampler")
def _cudnn(input: Tensor, grid: Tensor) -> Tensor:
    return _grid_sampler(2, input, grid, 0, 0, True)


@route("cudnn_grid_sampler_backward")
def _cudnn_backward(input: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    return _grid_sampler_backward(2, grad, input, grid, 0, 0, True, (True, True))


def _pooling(
    like: Array, boxes: Array, shape: Sequence[int], size: Sequence[int], scale: int, ratio: int, aligned: bool
) -> Pooling:
    _require_floats(like, boxes)
    require(len(like.shape) == 4 and boxes.shape[1:] == (5,) and ratio <= MOST_RATIO)
    require(all(each > 0 for each in (*shape[2:], *size)) and shape[0] >= 0)
    return Pooling(tuple(shape), tuple(size), scale, max(int(ratio), 0), aligned, like.dtype)


@planned
def _pooled(
    device: Device, input: Array, boxes: Array, size: Sequence[int], scale: int, ratio: int, aligned: bool
) -> Array:
    return _pooling(input, boxes, input.shape, size, scale, ratio, aligned).pooled(device, input, [boxes])


@planned
def _pooling_gradient(
    device: Device,
    grad: Array,
    boxes: Array,
    shape: Sequence[int],
    size: Sequence[int],
    scale: int,
    ratio: int,
    aligned: bool,
) -> Array:
    pooling = _pooling(grad, boxes, shape, size, scale, ratio, aligned)
    require(grad.shape == pooling.pooled_shape([boxes]))
    return pooling.input_gradient(device, grad, [boxes])


def _bits_of(scale: float) -> int:
    require(math.isfinite(scale))
    return struct.unpack("q", struct.pack("d", scale))[0]


@route("torchvision::roi_align")
def _roi_align(input: Tensor, boxes: Tensor, scale: float, down: int, across: int, ratio: int, aligned: bool) -> Tensor:
    return _pooled(input, boxes, (down, across), _bits_of(scale), ratio, aligned)


@route("torchvision::_roi_align_backward")
def _roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, down: int, across: int, *others: int) -> Tensor:
    *shape, ratio, aligned = others
    return _pooling_gradient(grad, boxes, tuple(shape), (down, across), _bits_of(scale), ratio, aligned)
