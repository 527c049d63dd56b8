"""The dense gradients of `embedding` and `embedding_bag`, as segment sums."""

import torch
from torch import Tensor

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT32, INT64, is_integral, widened
from segred._core.layout import contiguous, flat_integers, reshaped
from segred._core.records import BY_COUNT, UNSCALED, Epilogue, Fold, terms_of
from segred._ops.scatter.steps import Places, cell_ids
from segred.torch._aten.routes import planned, require, route

_SUM, _MEAN, _MAX = range(3)


@planned
def _table_gradient(
    device: Device,
    grad: Array,
    indices: Array,
    bags: Array | None,
    weights: Array | None,
    rows: int,
    padding: int,
    by_frequency: bool,
) -> Array:
    """Sum ``weights * grad[bags]`` by index. Without bags, each index has a row of `grad` to itself."""
    require(grad.shape and not is_integral(grad.dtype) and indices.dtype in (INT32, INT64) and rows >= 0)
    count, width, wide = indices.size, grad.shape[-1], widened(grad.dtype)
    require(grad.size == count * width if bags is None else len(grad.shape) == 2 and bags.size == count)
    require(weights is None or (weights.size == count and weights.dtype == grad.dtype))
    require(rows * width * grad.dtype.itemsize <= device.capacity)
    if not (rows and width and count):
        return device.zeros((rows, width), grad.dtype)
    terms = terms_of(
        reshaped(device, grad, (1, count if bags is None else grad.shape[0], width)),
        bags and flat_integers(device, bags),
        count,
        weights and contiguous(device, weights, wide).reshape((1, count, 1)),
    )
    ids = cell_ids(device, Places.of(indices, rows)._replace(skipped=padding))
    epilogue = Epilogue(BY_COUNT if by_frequency else UNSCALED)
    return device.fold.reduce(device, Fold("add", grad.dtype, wide, grad.dtype), terms, ids, epilogue).reshape(
        (rows, width)
    )


@route("embedding_dense_backward")
def _embedding(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    return _table_gradient(grad, indices, None, None, rows, padding, by_frequency)


@route("_embedding_bag_dense_backward")
def _embedding_bag(
    grad: Tensor,
    indices: Tensor,
    bags: Tensor,
    sizes: Tensor,
    argmax: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    require(grad.ndim == 2 and grad.is_floating_point() and (mode == _SUM or len(sizes) >= len(grad)))
    if mode == _MAX:
        # An empty bag, or one of only padding, sends its gradient to a spare row.
        places = torch.where(sizes[: len(grad), None] > 0, argmax[: len(grad)], rows)
        return grad.new_zeros(rows + 1, grad.shape[1]).scatter_add_(0, places.long(), grad).resize_(rows, grad.shape[1])
    if mode == _MEAN:
        grad = grad / sizes[: len(grad), None].clamp(min=1)
    return _table_gradient(grad, indices, bags, weights, rows, padding, by_frequency)
