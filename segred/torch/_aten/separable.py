"""The gradient of an operator that maps each spatial axis by itself: a small CSR product along each in turn."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT32, DType, is_integral, widened
from segred._core.layout import contiguous, reshaped
from segred._core.records import Epilogue, Fold, Grouping, terms_of
from segred._runtime.dispatch import kept
from segred._runtime.operands import wrap
from segred.torch._aten.axis_maps import AxisMap
from segred.torch._aten.routes import planned, require
from segred.torch._internals import channels_last_format
from segred.torch._tensors import NUMPY_TYPES

_MOST_PIXELS = 1 << 26  # along an axis, so that a matrix's entries can be counted in 32 bits
_SHORT_AXES = 8192  # pixels in and out. Few longer ones are kept, since their matrices may be as large as the data

_captured: set[Tensor] = set()  # a CUDA graph may read these for ever


class Along(NamedTuple):
    """The map ``make(dtype, inputs, outputs, *parameters)``."""

    make: Callable[..., AxisMap]
    parameters: tuple[Any, ...] = ()


def gradient(
    grad: Tensor, input_shape: Sequence[int], axes: Sequence[Along | None], laid_out_like: Tensor | None
) -> Tensor:
    """Apply the transposes of maps of the last axes. None leaves an axis as it is.

    The result is contiguous, unless `laid_out_like` has its channels last.
    """
    first, shape = grad.ndim - len(axes), grad.shape
    require(len(input_shape) == grad.ndim and shape[:first] == tuple(input_shape[:first]))
    require(
        grad.dtype in NUMPY_TYPES and all(0 < each <= _MOST_PIXELS for each in (*shape[first:], *input_shape[first:]))
    )
    dtype, device, lengths = widened(NUMPY_TYPES[grad.dtype]), grad.device, tuple(input_shape[first:])
    require(not is_integral(dtype))
    matrices: list[Any] = [None] * 3
    for i, (along, inputs, outputs) in enumerate(zip(axes, lengths, shape[first:], strict=True)):
        require(along or inputs == outputs)
        cached = _short_matrices if inputs + outputs <= _SHORT_AXES else _long_matrices
        matrices[i] = along and cached(along, dtype, inputs, outputs, device)
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.update(each for each in matrices if each is not None)

    is_channels_last = first == 2 and channels_last_format(grad) is not None
    result = _products(grad.movedim(1, -1) if is_channels_last else grad, first - is_channels_last, lengths, *matrices)
    if is_channels_last:
        image, *spatial, channel = result.stride()
        result.as_strided_(input_shape, (image, channel, *spatial))
    return result.to(memory_format=layout) if (layout := format_of(laid_out_like)) else result.contiguous()


def format_of(tensor: Tensor | None) -> torch.memory_format | None:
    return None if tensor is None else channels_last_format(tensor)


def _transposed(along: Along, dtype: DType, inputs: int, outputs: int, device: torch.device) -> Tensor:
    """Return a map's transpose as one array of int32: the bits of any weights, the indices, and the offsets."""
    entries = along.make(dtype, inputs, outputs, *along.parameters)
    order = np.argsort(entries.inputs, kind="stable")
    offsets = np.searchsorted(entries.inputs[order], np.arange(inputs + 1))
    weights = [] if entries.weights is None else [entries.weights[order].astype(dtype).view(INT32)]
    packed = torch.from_numpy(np.concatenate([*weights, entries.outputs[order], offsets], dtype=INT32))
    # Its rank tells a plan whether it has weights.
    packed = packed if weights else packed[None]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("segred needs one call with these sizes before a CUDA graph is captured")
    return kept(wrap(packed.to(device, non_blocking=True)))


_short_matrices, _long_matrices = (functools.lru_cache(count)(_transposed) for count in (256, 4))


@planned
def _products(device: Device, grad: Array, first: int, lengths: tuple[int, ...], *matrices: Array | None) -> Array:
    first, dtype, wide = int(first), grad.dtype, widened(grad.dtype)
    shape = *grad.shape[:first], *lengths, *grad.shape[first + len(lengths) :]
    require(math.prod(shape) * dtype.itemsize <= device.capacity)
    if not grad.size:
        return device.empty(shape, dtype)
    # The last axis may take two transposes, so it goes where the array is the smallest.
    steps = [(first + i, matrix) for i, matrix in enumerate(matrices) if matrix is not None]
    steps, x = steps if grad.size >= math.prod(shape) else steps[::-1], grad
    for done, (axis, matrix) in enumerate(steps, 1):
        fold = Fold("add", x.dtype, wide, dtype if done == len(steps) else wide)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = reshaped(device, x, (math.prod(before), x.shape[axis], math.prod(after)))
        if after:
            x = _product(device, fold, matrix, shape[axis], rows)
        else:  # whole rows fold far sooner than scalars
            x = _product(device, fold, matrix, shape[axis], contiguous(device, rows.transpose())).transpose()
        x = contiguous(device, x).reshape((*before, shape[axis], *after))
    return contiguous(device, x)


def _product(device: Device, fold: Fold, packed: Array, length: int, rows: Array) -> Array:
    words = fold.accumulator.itemsize // INT32.itemsize if len(packed.shape) == 1 else 0
    count = (packed.size - length - 1) // (words + 1)
    weights = packed.view((1, count, 1), None, dtype=fold.accumulator) if words else None
    indices = packed.view((count,), None, count * words * INT32.itemsize)
    offsets = packed.view((length + 1,), None, count * (words + 1) * INT32.itemsize)
    return device.fold.reduce(
        device, fold, terms_of(rows, indices, count, weights), Grouping(offsets, None, length), Epilogue()
    )
