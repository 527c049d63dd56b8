"""Turns torch_scatter's `index`, `dim` and `indptr` into segment ids, and the results back into its shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import segred
from segred._ops.scatter.steps import span_of
from segred._runtime.adapters import first_of_repeats
from segred._runtime.arguments import DEFERRED, Validate, as_axis, as_count


def validation_of(index: Tensor) -> Validate:
    """A CUDA graph cannot wait for the check."""
    is_captured = index.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    return DEFERRED if is_captured else True


def with_trailing_axes(index: Tensor, rank: int) -> Tensor:
    return index.reshape((*index.shape, *[1] * (rank - index.ndim)))


def lined_up(index: Tensor, dim: int, rank: int) -> Tensor:
    return with_trailing_axes(index.reshape(*[1] * dim, index.numel()) if index.ndim == 1 else index, rank)


class Groups:
    """The elements of `src` that meet in each element of a result. That has `size` entries along `dim`."""

    def __init__(self, src: Tensor, index: Tensor, dim: int, size: int | None, spare: int = 0) -> None:
        """With a `spare` of 1, the indices count from 1, and 0 and ``size + 1`` drop their elements."""
        self.src, self.dim = src, as_axis(dim, "src", tuple(src.shape))
        full = lined_up(index, self.dim, src.ndim)
        if full.ndim > src.ndim or any(
            own != 1 and own != other for own, other in zip(full.shape, src.shape, strict=False)
        ):
            raise ValueError(
                f"index has shape {tuple(index.shape)}, which does not broadcast to src, "
                f"of shape {tuple(src.shape)}, along dim {dim}"
            )
        index = first_of_repeats(full, full.stride())
        if size is None:
            size = max(int(index.max()) + 1, 0) if index.numel() else 0
        self.shape = *src.shape[: self.dim], as_count(size, "dim_size"), *src.shape[self.dim + 1 :]
        self._span = span = span_of([tuple(index.shape)], [self.dim])

        # Looking up each index's segment checks it against its own axis.
        axis, self._count = self.dim - span.start, math.prod(self.shape[span])
        numbers = torch.arange(self._count, device=index.device).view(self.shape[span])
        if spare:
            numbers = torch.nn.functional.pad(numbers, [0, 0] * (span.stop - self.dim - 1) + [1, 1], value=-1)
        index = index.reshape(index.shape[span]).expand(src.shape[span])
        self._ids = segred.take_along_axis(numbers, index, axis, validate=validation_of(index))

    def per_element(self, function: Callable[..., Tensor], src: Tensor, **options: Any) -> Tensor:
        return function(src, self._ids, self._count, axis=self._span.start, validate=False, **options)

    def reduce(self, function: Callable[..., Tensor], src: Tensor, **options: Any) -> Tensor:
        return self._shaped(self.per_element(function, src, **options))

    def reduce_into(self, base: Tensor, operation: str, include_self: bool = True) -> Tensor:
        """Return `base` with the elements reduced into it, by `segred.scatter_reduce`."""
        rows, options = self._rows(base.clone()), {"include_self": include_self, "validate": False}  # base may change
        return self._shaped(
            segred.scatter_reduce(
                rows, self._ids.flatten(), self._rows(self.src), self._span.start, operation, **options
            )
        )

    def counts(self) -> Tensor:
        """Return how many elements each group has, in a shape that broadcasts to the result's."""
        counts = segred.bincount(self._ids.flatten(), length=self._count, validate=False)
        return with_trailing_axes(counts.view(self.shape[self._span]), len(self.shape) - self._span.start)

    def spread(self, results: Tensor) -> Tensor:
        """Give each element its group's result."""
        return segred.gather(self._rows(results), self._ids, self._span.start, validate=False)

    def pick(self, function: Callable[..., Tensor], keys: Tensor) -> tuple[Tensor, Tensor]:
        """For an argmin or argmax of keys, return the elements that it picks, and their places along `dim` or -1."""
        places = self.per_element(function, keys)
        values = segred.take_along_axis(self._rows(self.src), places, self._span.start, validate=False)
        inner, length = math.prod(self.src.shape[self.dim + 1 : self._span.stop]), self.src.shape[self.dim]
        if self._ids.ndim > 1 and self.src.numel():
            places = torch.where(places < 0, -1, places // inner % length)
        return self._shaped(values), self._shaped(places)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(self._span.start, self._span.stop - 1)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if self._ids.ndim == 1 else rows.reshape(self.shape)


def by_index(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Groups:
    groups = Groups(src, index, dim, dim_size if out is None else out.size(dim))
    require_fit(out, groups.shape, src)
    return groups


def by_indptr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Groups:
    dim = last_dim(indptr, "indptr", src)
    groups = Groups(
        src,
        with_trailing_axes(rows_to_segments(indptr, src.shape[dim]), src.ndim),
        dim,
        max(indptr.shape[dim] - 1, 0),
        spare=1,
    )
    require_fit(out, groups.shape, src)
    return groups


def last_dim(index: Tensor, name: str, src: Tensor) -> int:
    if not 1 <= index.ndim <= src.ndim:
        raise ValueError(f"{name} must have from 1 to {src.ndim} axes, as src has, not the shape {tuple(index.shape)}")
    return index.ndim - 1


def rows_to_segments(indptr: Tensor, rows: int) -> Tensor:
    """Return for each row how many of the offsets are at most its number: 1 + its segment, if it has one."""
    if validation_of(indptr) is True and not torch.compiler.is_compiling():
        ends = indptr.new_zeros((*indptr.shape[:-1], 1))
        if (indptr.diff(prepend=ends, append=ends + rows) < 0).any():
            raise ValueError(f"indptr must never decrease, and must lie between 0 and the number of rows, {rows}")
    marks = torch.zeros((*indptr.shape[:-1], rows + 1), dtype=torch.int32, device=indptr.device)
    marks = segred.scatter_reduce(marks, indptr, marks.new_ones(()), -1, validate=False)
    return marks[..., :-1].cumsum(-1, dtype=torch.int32)


def require_fit(out: Tensor | None, shape: tuple[int, ...], src: Tensor) -> None:
    if out is not None and (out.shape, out.dtype, out.device) != (shape, src.dtype, src.device):
        raise ValueError(
            f"out has shape {tuple(out.shape)} and dtype {out.dtype} on {out.device}, "
            f"but needs {shape} and {src.dtype} on {src.device}"
        )


def delivered(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)
