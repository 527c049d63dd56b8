"""Elementwise rules, sums over broadcast axes, and stacking."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from segred._dtypes import INT32, DType, native, widened
from segred._engine.backend import Backend
from segred._engine.records import Array, Ending, Ids, Shape, terms_of
from segred._operands.arguments import require_room
from segred._primitives import folds
from segred._primitives.calls import Operand, Spec, record


@record
class Map(NamedTuple):
    """Apply a rule of `_codegen.element_rules`. Operands line up with the result's first axes, and broadcast."""

    rule: str
    x: Operand
    y: Operand
    shape: Shape
    dtype: DType

    def specs(self) -> list[Spec]:
        return [Spec(self.shape, self.dtype)]

    def batched(self, size: int) -> Map:
        return self._replace(shape=(size, *self.shape))

    def run(self, backend: Backend) -> list[Array]:
        operands = [each.reshape(_padded(each.shape, self.shape)) for each in (self.x, self.y) if each is not None]
        return [backend.map(self.rule, operands, self.shape, self.dtype)]


@record
class Collapse(NamedTuple):
    """Sum `x` over the axes along which an operand of this shape would repeat in a `Map`."""

    x: Operand
    shape: Shape
    dtype: DType
    exact: bool = False

    def specs(self) -> list[Spec]:
        return [Spec(self.shape, self.dtype)]

    def batched(self, size: int) -> Collapse:
        return self._replace(shape=(size, *self.shape))

    def run(self, backend: Backend) -> list[Array]:
        x, accumulator = self.x, widened(native(self.x.dtype))
        if not x.size:
            return [backend.zeros(self.shape, self.dtype)]
        lengths = _padded(self.shape, x.shape)
        if self.exact:  # adjacent axes are summed in one fold, and so rounded once
            order = sorted(range(len(lengths)), key=lambda axis: lengths[axis] > 1)
            x, lengths = x.transpose(*order), tuple(lengths[axis] for axis in order)
        pairs, panels, left = zip(x.shape, lengths, strict=True), 1, x.size
        for is_summed, axes in itertools.groupby(pairs, lambda pair: pair[1] == 1):
            count = math.prod(length for length, _ in axes)
            left //= count
            if is_summed and count > 1:
                terms = terms_of(backend.panels(x, (panels, count, left)), None, count)
                ids = Ids(backend.zeros((count,), INT32, keep=False), count, 1, may_drop=False, ascending=True)
                x = backend.fold(
                    folds.summing(x.dtype, accumulator, self.exact, self.dtype), terms, ids, Ending(), False
                )
            elif not is_summed:
                panels *= count
        return [backend.map("copy", [x], x.shape, self.dtype).reshape(self.shape)]


@record
class Stack(NamedTuple):
    arrays: tuple[Operand, ...]
    axis: int

    def specs(self) -> list[Spec]:
        shape = self.arrays[0].shape
        return [Spec((*shape[: self.axis], len(self.arrays), *shape[self.axis :]), native(self.arrays[0].dtype))]

    def run(self, backend: Backend) -> list[Array]:
        (spec,), shape = self.specs(), self.arrays[0].shape
        require_room(backend, f"stacked values of shape {spec.shape}", spec.shape, spec.dtype)
        flat = math.prod(shape[: self.axis]), math.prod(shape[self.axis :])
        parts = [backend.contiguous(each, spec.dtype, shape).reshape(flat) for each in self.arrays]
        return [backend.join(parts).reshape(spec.shape)]


@record
class Unstack(NamedTuple):
    array: Operand
    axis: int

    def specs(self) -> list[Spec]:
        before, (count, *after) = self.array.shape[: self.axis], self.array.shape[self.axis :]
        return [Spec((*before, *after), native(self.array.dtype))] * count

    def run(self, backend: Backend) -> list[Array]:
        shape, axis = self.array.shape, self.axis
        width = math.prod(shape[axis + 1 :])
        rows = backend.panels(self.array, (1, math.prod(shape[:axis]), shape[axis] * width))
        return [
            backend.copy(backend.columns(rows, i * width, (i + 1) * width), spec.dtype).reshape(spec.shape)
            for i, spec in enumerate(self.specs())
        ]


def _padded(shape: Shape, like: Shape) -> Shape:
    return shape + (1,) * (len(like) - len(shape))
