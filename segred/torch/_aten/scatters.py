"""`index_add`, `index_reduce`, `scatter_add`, `scatter_reduce`, and the accumulating `index_put` and `put`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from segred._core.arrays import Array, broadcast_shape
from segred._core.device import Device
from segred._core.dtypes import INT32, INT64
from segred._core.layout import contiguous, copy
from segred._ops.scatter.steps import Index
from segred.torch._aten.overlap import is_same_view, require_writable
from segred.torch._aten.routes import ROUTES, Declined, Kernel, into, planned, require, route
from segred.torch._aten.updates import update

_INDEX_OPERATIONS = {"prod": "prod", "mean": "mean", "amin": "min", "amax": "max"}
_OPERATIONS = _INDEX_OPERATIONS | {name: name for name in ("sum", "min", "max")}
_OLD_OPERATIONS = {"add": "sum", "multiply": "prod"}
# The two ways in which an index lines up with the source.
_SLICES, _ELEMENTS = "slices", "elements"


@planned
def _along_dim(
    device: Device,
    target: Array,
    dim: int,
    index: Array,
    source: Array,
    kind: str,
    operation: str,
    include_self: bool,
    in_place: bool,
) -> Array | None:
    require(index.dtype in (INT32, INT64))
    if in_place:
        require_writable(target, index, source)
    shape = target.shape
    if kind == _SLICES:
        require(len(index.shape) < 2 and len(source.shape) == len(shape))
    target, index, source = (each if each.shape else each.reshape((1,)) for each in (target, index, source))
    rank = len(target.shape)
    require(-rank <= dim < rank)
    axis = int(dim % rank)
    others = [i for i in range(rank) if i != axis]
    if kind == _SLICES:
        require(source.shape[axis] == index.size and all(source.shape[i] == target.shape[i] for i in others))
        index = index.reshape(tuple(index.size if i == axis else 1 for i in range(rank)))
    else:
        require(
            len(index.shape) == len(source.shape) == rank and all(index.shape[i] <= target.shape[i] for i in others)
        )
        if index.shape != source.shape:
            require(all(own <= most for own, most in zip(index.shape, source.shape, strict=True)))
            source = source.view(index.shape, source.strides)

    is_whole = not in_place and source.size > 0 and all(source.shape[i] == target.shape[i] for i in others)
    if not in_place:
        target = contiguous(device, target) if is_whole else device.expect_result(copy(device, target, target.dtype))
    strides = tuple(0 if i == axis else stride for i, stride in enumerate(target.strides))
    indices = [Index(index, target.shape[axis], target.strides[axis])]
    result = update(device, operation, target, strides, indices, source, include_self, in_place=not is_whole)
    return None if in_place else result.reshape(shape)


def _index_add(in_place: bool, target: Tensor, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> Any:
    if alpha != 1:
        require(source.dtype == target.dtype)
        _require_apart(source, target if in_place else None)
        try:
            factor = torch.full((), alpha, dtype=source.dtype, device="cpu")
        except RuntimeError:  # the type cannot hold it
            raise Declined from None
        source = source * factor
    return _along_dim(target, dim, index, source, _SLICES, "sum", True, in_place)


def _index_reduce(
    in_place: bool, target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    require(reduce in _INDEX_OPERATIONS and not (target.is_complex() or target.dtype == torch.bool))
    return _along_dim(target, dim, index, source, _SLICES, _OPERATIONS[reduce], include_self, in_place)


def _scatter_add(in_place: bool, target: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _along_dim(target, dim, index, source, _ELEMENTS, "sum", True, in_place)


def _scatter_reduce(
    in_place: bool, target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    require(reduce in _OPERATIONS)
    return _along_dim(target, dim, index, source, _ELEMENTS, _OPERATIONS[reduce], include_self, in_place)


def _scatter(in_place: bool, target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Any:
    require(reduce in _OLD_OPERATIONS)
    return _along_dim(target, dim, index, source, _ELEMENTS, _OLD_OPERATIONS[reduce], True, in_place)


@planned
def _require_apart(device: Device, source: Array, out: Array | None, *others: Array) -> None:
    """Decline a source of another kind than is routed, and an `out` that may not be written."""
    if out is not None:
        require_writable(out, source, *others)


@planned
def _require_same_or_apart(device: Device, out: Array, target: Array) -> None:
    if not is_same_view(out, target):
        require_writable(out, target)


def _in_three_forms(kernel: Callable[..., Any]) -> tuple[Kernel, Kernel, Kernel]:
    def in_place(target: Tensor, *args: Any, **options: Any) -> Tensor:
        kernel(True, target, *args, **options)
        return target

    def with_out(
        target: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, out: Tensor, **options: Any
    ) -> Tensor:
        require(out.dtype == target.dtype)
        _require_apart(source, out, index)
        _require_same_or_apart(out, target)
        return into(out, kernel(False, target, dim, index, source, *args, **options))

    return functools.partial(kernel, False), in_place, with_out


for _kernel, _names in {
    _index_add: "index_add index_add_ index_add.out",
    _index_reduce: "index_reduce index_reduce_ index_reduce.out",
    _scatter_add: "scatter_add scatter_add_ scatter_add.out",
    _scatter_reduce: "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out",
    _scatter: "scatter.reduce scatter_.reduce scatter.reduce_out",
}.items():
    ROUTES.update(zip(_names.split(), _in_three_forms(_kernel), strict=True))  # type: ignore[arg-type]


@route("_index_put_impl_")
def _index_put(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    require(accumulate)
    by_axis: list[Tensor | None] = []
    for each in indices:
        require(each is None or each.is_cpu or each.device == target.device)
        if each is not None and each.dtype in (torch.bool, torch.uint8):
            require(each.ndim and each.shape == target.shape[len(by_axis) : len(by_axis) + each.ndim])
            by_axis += each.nonzero().to(target.device).unbind(1)
        else:
            by_axis.append(None if each is None else _beside(each, target))
    _add_at(target, _beside(values, target) if not values.ndim else values, *by_axis)
    return target


def _beside(tensor: Tensor, target: Tensor) -> Tensor:
    """One number reaches a GPU by a fill, which unlike an upload does not wait."""
    if tensor.is_cpu and target.is_cuda and not tensor.ndim:
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=target.device)
    return tensor.to(target.device)


@planned
def _add_at(device: Device, target: Array, values: Array, *by_axis: Array | None) -> None:
    given = {axis: each for axis, each in enumerate(by_axis) if each is not None}
    require(
        given and len(by_axis) <= len(target.shape) and all(each.dtype in (INT32, INT64) for each in given.values())
    )
    require_writable(target, values, *given.values())
    rank = max(len(each.shape) for each in given.values())
    along = (1,) * rank
    for each in given.values():
        along = broadcast_shape(along, _with_rank(each, rank).shape) or ()
        require(len(along) == rank)

    # The indices' axes take the place of those that they index if those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = target.transpose(*given, *(axis for axis in range(len(target.shape)) if axis not in given))
    others = others.only_axes(slice(len(given), None))
    shape = *others.shape[:first], *along, *others.shape[first:]
    strides = *others.strides[:first], *(0,) * rank, *others.strides[first:]
    require(len(values.shape) <= len(shape))
    values, after = _with_rank(values, len(shape)), (1,) * (len(others.shape) - first)
    require(broadcast_shape(values.shape, shape) == shape)
    indices = [
        Index(_with_rank(each.reshape(each.shape + after), len(shape)), target.shape[axis], target.strides[axis])
        for axis, each in given.items()
    ]
    update(device, "sum", target, strides, indices, values.broadcast_to(shape), wraps=True)


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - len(array.shape)) + array.shape)


@route("put_")
def _put(target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require(accumulate and index.dtype == torch.int64 and index.numel() == source.numel())
    _require_apart(source, target, index)
    rows, by_axis = target.view(-1) if target.is_contiguous() else target, [index.reshape(-1)]
    for length in reversed(rows.shape[1:]):  # the first index keeps the sign, and any excess
        by_axis[:1] = by_axis[0] // length, by_axis[0] % length
    _add_at(rows, source.reshape(-1), *by_axis)
    return target
