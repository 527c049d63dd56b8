"""Reduce, gather and row dot. Each is one face of the same sum, which makes them closed under differentiation:

    the sum over i of weights[i] * x[rows[i]] * y[by[i]]

In each, `axis` is where the terms' axes stand, and weights line up with the terms' first axes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from segred._determinism import is_exact
from segred._dtypes import DType, arithmetic_type, native, widened
from segred._engine.backend import Backend
from segred._engine.records import Array, Grouping, Shape, Terms
from segred._operands.arguments import count_of_segments, require_room
from segred._primitives import folds
from segred._primitives.calls import Operand, Setting, Spec, record
from segred._primitives.checks import Checks, Resolved
from segred._primitives.folds import Layout
from segred._primitives.index import Index


@record
class Reduce(NamedTuple):
    """Reduce the terms ``weights * data[rows]`` over the segments of `by`."""

    operation: str
    data: Operand  # None for ones
    weights: Operand
    rows: Index | None
    by: Index
    axis: int
    dtype: DType
    deterministic: Setting
    fill: int = 0  # the bits of an empty segment's min or max
    subject: str = ""  # what an error about the result's size calls the segments, with {} for their number

    @property
    def around(self) -> tuple[Shape, Shape]:
        return ((), ()) if self.data is None else _around(self.data, self.axis, self.rows, self.by)

    @property
    def reduction(self) -> folds.Reduction:
        data = arithmetic_type(self.dtype, self.dtype) if self.data is None else native(self.data.dtype)
        return folds.plan(self.operation, data, self.dtype, self.fill, is_exact(self.deterministic))

    def specs(self) -> list[Spec]:
        before, after = self.around
        return [Spec((*before, self.by.known_bound, *after), self.dtype)]

    def batched(self, size: int) -> Reduce:
        return self._replace(axis=self.axis + 1)

    def run(self, backend: Backend) -> list[Array]:
        # Kernels drop a negative id in silence, unless the ids are sorted. A survey also notices if they are.
        watched = self.by.may_drop or self.by.ascending
        checks = Checks(backend, self.by, self.rows, at_once=self.by.validate and not watched)
        by, (before, after) = checks.resolved[0], self.around
        shape = (*before, by.bound, *after)
        reduction = self.reduction
        size, subject = math.prod(shape), self.subject.format(by.bound) or count_of_segments(by.bound)
        scratch = size * folds.scratch_per_result(reduction, self.weights is not None) + 8 * by.bound if size else 0
        require_room(backend, subject, shape, self.dtype, scratch)
        if not size:
            checks.finish()
            return [backend.empty(shape, self.dtype)]

        layout = Layout(self.data, None, self.weights, before, self.by.shape, after)
        grouped = by.by if self.rows else folds.best_form(backend, by, math.prod(after) * reduction.fold.total_bytes)
        if self.rows is not None and self.by.partners is not None and isinstance(grouped, Grouping):
            # The kept sort has the indices in order. The weights may have changed since.
            layout = layout._replace(
                indices=backend.integers(self.by.partners), weights=self._weights_in(backend, grouped.order)
            )
            grouped = grouped._replace(order=None)
        elif self.rows is not None:
            layout = layout._replace(indices=checks.resolved[1].ids.values)
        out = folds.reduce(backend, reduction, layout, grouped)
        checks.finish(None if by.is_grouped else by)
        return [out.reshape(shape)]

    def _weights_in(self, backend: Backend, order: Array) -> Array:
        weights, dtype = self.weights, native(self.weights.dtype)
        layout = Layout(weights, order, None, weights.shape[: self.axis], self.by.shape, weights.shape[self.axis + 1 :])
        return backend.gather(folds.terms(backend, layout, dtype), dtype, keep=False).reshape(weights.shape)


@record
class Gather(NamedTuple):
    """Return the terms ``weights * data[rows]``."""

    data: Operand
    weights: Operand
    rows: Index
    axis: int
    dtype: DType
    deterministic: Setting  # for the gradient

    def specs(self) -> list[Spec]:
        before, after = _around(self.data, self.axis, self.rows, self.rows)
        return [Spec(before + self.rows.shape + after, self.dtype)]

    def batched(self, size: int) -> Gather:
        return self._replace(axis=self.axis + 1)

    def run(self, backend: Backend) -> list[Array]:
        (spec,) = self.specs()
        require_room(backend, f"gathered values of shape {spec.shape}", spec.shape, self.dtype)
        checks = Checks(backend, self.rows)
        if not spec.size:
            checks.finish()
            return [backend.empty(spec.shape, self.dtype)]
        (rows,) = checks.resolved
        accumulator = arithmetic_type(self.data.dtype, self.dtype)
        terms = _terms(backend, self.data, self.weights, self.axis, rows, self.rows, accumulator)
        out = backend.gather(terms, self.dtype)
        checks.finish(rows)
        return [out.reshape(spec.shape)]


@record
class RowDot(NamedTuple):
    """Sum ``left[left_rows] * right[right_rows]`` over all axes but the first `rank`, in the accumulation type."""

    left: Operand
    right: Operand
    left_rows: Index | None
    right_rows: Index
    axis: int
    rank: int
    deterministic: Setting
    destined: DType  # the type that the result will be converted to, which an exact one must allow for

    def specs(self) -> list[Spec]:
        before, after = _around(self.right, self.axis, self.right_rows, self.right_rows)
        shape = (before + self.right_rows.shape + after)[: self.rank]
        return [Spec(shape, arithmetic_type(self.left.dtype, self.right.dtype))]

    def batched(self, size: int) -> RowDot:
        return self._replace(axis=self.axis + 1, rank=self.rank + 1)

    def run(self, backend: Backend) -> list[Array]:
        (spec,), along = self.specs(), self.right_rows
        checks = Checks(backend, along, self.left_rows)
        if spec.size and self.left.size and self.right.size:
            right_rows, left_rows = (*checks.resolved, None)[:2]
            left = _terms(backend, self.left, None, self.axis, left_rows, along, spec.dtype)
            right = _terms(backend, self.right, None, self.axis, right_rows, along, spec.dtype)
            exact = folds.rounding(is_exact(self.deterministic), spec.dtype, self.destined)
            out = backend.row_dot(left, right, spec.size // (left.panels * left.count), spec.dtype, exact)
        else:
            out = backend.zeros(spec.shape, spec.dtype)
        checks.finish()
        return [out.reshape(spec.shape)]


@record
class Others(NamedTuple):
    """Give each term the product of the others in its segment; or with `tangents`, that product's derivative."""

    data: Operand
    tangents: Operand
    by: Index
    axis: int

    def specs(self) -> list[Spec]:
        return [Spec(self.data.shape, widened(native(self.data.dtype)))]

    def batched(self, size: int) -> Others:
        return self._replace(axis=self.axis + 1)

    def run(self, backend: Backend) -> list[Array]:
        (spec,), (before, after) = self.specs(), _around(self.data, self.axis, None, self.by)
        if not spec.size:
            return [backend.empty(spec.shape, spec.dtype)]
        values, tangents = (
            None
            if each is None
            else backend.contiguous(each, spec.dtype, spec.shape).reshape(
                (math.prod(before), self.by.size, math.prod(after))
            )
            for each in (self.data, self.tangents)
        )
        return [backend.others(values, tangents, Resolved(backend, self.by).grouping).reshape(spec.shape)]


def _around(data: Operand, axis: int, rows: Index | None, along: Index) -> tuple[Shape, Shape]:
    """Return the axes before and after those of the terms."""
    return data.shape[:axis], data.shape[axis + (len(along.shape) if rows is None else 1) :]


def _terms(
    backend: Backend,
    data: Array,
    weights: Array | None,
    axis: int,
    rows: Resolved | None,
    along: Index,
    accumulator: DType,
) -> Terms:
    before, after = _around(data, axis, rows.index if rows else None, along)
    layout = Layout(data, rows.ids.values if rows else None, weights, before, along.shape, after)
    return folds.terms(backend, layout, accumulator)
