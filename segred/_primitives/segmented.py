"""Steps back and forth between terms and their segments, for primitives that take several over one grouping."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from segred._dtypes import INT64, DType, is_integral, native, position_type, widened
from segred._engine.backend import Backend
from segred._engine.records import Array, Ending, Fold, Ids, Shape, terms_of
from segred._operands.arguments import count_of_segments, require_room
from segred._primitives import folds
from segred._primitives.checks import Checks, Resolved

# The most arrays of the accumulation type that are scratch at once. A variance's float64 squares count double.
_SCRATCH, _VARIANCE_SCRATCH = (3, 4), (4, 10)  # with a row for each term, and for each segment


class Segmented:
    """Terms are contiguous (panels, count, width), and values of segments (panels, segments, width).

    What it makes lasts for this call only, unless it is to be kept.
    """

    def __init__(self, backend: Backend, by: Resolved, shape: Shape, accumulator: DType) -> None:
        self._backend, self._shape, self._ids, self.accumulator = backend, shape, by.ids, accumulator
        self._by = folds.best_form(backend, by, shape[2] * accumulator.itemsize)
        if isinstance(self._by, Ids) and (by.ascending or not backend.prefers_ids(shape[2] * accumulator.itemsize)):
            self._by = backend.for_several_folds(self._by)

    def terms(self, array: Array, dtype: DType | None = None) -> Array:
        dtype = native(array.dtype) if dtype is None else dtype
        return self._backend.contiguous(array, dtype, array.shape).reshape(self._shape)

    def per_segment(self, array: Array, dtype: DType) -> Array:
        shape = self._shape[0], self._ids.bound, self._shape[2]
        return self._backend.contiguous(array, dtype, array.shape).reshape(shape)

    def ones(self, dtype: DType) -> Array:
        """Return a 1 for each column of each segment."""
        shape = self._shape[0], self._ids.bound, self._shape[2]
        return self._backend.contiguous(self._backend.integer(1, dtype).reshape((1, 1, 1)), dtype, shape)

    def fold(self, combine: str, terms: Array, weights: Array | None = None, **ending: int) -> Array:
        wide = widened(terms.dtype)
        fold = Fold(combine, terms.dtype, wide, wide)
        return self._backend.fold(
            fold, terms_of(terms, None, self._ids.count, weights), self._by, Ending(**ending), keep=False
        )

    def counts(self) -> Array:
        ones = folds.ones(self._backend, self._ids.count, INT64)
        return self._backend.fold(folds.COUNTING, ones, self._by, Ending(), keep=False)

    def firsts(self, terms: Array) -> Array:
        """Return each segment's first term, or for an empty one any term."""
        count, ids = self._ids.count, self._ids.values.reshape((1, self._ids.count, 1))
        positions = self._backend.gather(terms_of(ids, None, count, ids), position_type(count), False, "position")
        starts = terms_of(terms, self.fold("min", positions).reshape((self._ids.bound,)), self._ids.bound)
        return self._backend.gather(starts, terms.dtype, keep=False)

    def each(self, rule: str, terms: Array, values: Array, dtype: DType, keep: bool = False) -> Array:
        """Apply an elementwise rule to each term and its segment's value."""
        return self._backend.gather(terms_of(values, self._ids.values, self._ids.count, terms), dtype, keep, rule)

    def map(self, rule: str, dtype: DType, *operands: Array, keep: bool = False) -> Array:
        """Apply an elementwise rule to terms, or to values of segments."""
        shape = self._shape[0], operands[0].shape[1], self._shape[2]
        return self._backend.map(rule, operands, shape, dtype, keep)

    def integer(self, value: int) -> Array:
        return self._backend.integer(value, INT64).reshape((1, 1, 1))


@contextlib.contextmanager
def segmented(
    backend: Backend, call: Any, data: Array, is_variance: bool = False
) -> Iterator[tuple[Segmented | None, Shape]]:
    """Check a call's ids, and yield their `Segmented` unless the result is empty, and the result's shape."""
    checks = Checks(backend, call.by)
    (by,), before, after = checks.resolved, data.shape[: call.axis], data.shape[call.axis + len(call.by.shape) :]
    shape = call._replace(by=call.by._replace(bound=by.bound)).specs()[0].shape
    panels, width = math.prod(before), math.prod(after)
    wide = widened(call.dtype if is_integral(data.dtype) else native(data.dtype))
    is_empty = not math.prod(shape)
    of_terms, of_segments = _VARIANCE_SCRATCH if is_variance else _SCRATCH
    scratch = panels * width * wide.itemsize * (of_terms * by.count + of_segments * by.bound)
    scratch += 2 * INT64.itemsize * by.bound  # offsets and counts
    require_room(backend, count_of_segments(by.bound), shape, call.dtype, 0 if is_empty else scratch)
    yield None if is_empty else Segmented(backend, by, (panels, by.count, width), wide), shape
    checks.finish(None if is_empty or by.is_grouped or not by.bound else by)
