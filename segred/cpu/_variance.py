"""Variances of a few columns in two passes, where the general way takes ten. The arithmetic is the same.

The general way scales extreme values, which changes no bit of any others. So this one only looks out for them.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from segred._codegen import rules
from segred._codegen.elementwise import apply_rule, safe_squares
from segred._codegen.vec import Memory, Target, Vec, greater, lesser, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT64, INT64, UINT8, DType, is_integral, unsigned, widened
from segred._core.records import Ids, Pointer, Terms, kernel_rule, terms_of
from segred._core.tracing import minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import CACHE_LINE, prefetch, share
from segred.cpu._jit import Kernel
from segred.cpu._layout import handled
from segred.cpu._routine import routine
from segred.cpu._stream import LEVELS, MOST_ROWS, Carries, over_rows

_MOST_COLUMNS = 4
_WORK_PER_ROW = 32
_CACHED_BYTES, _BYTES_AHEAD = 1 << 19, 1024
# A segment's state is four words. The first has two halves: how many rows it has had, and how many of them count.
_COUNTS, _FIRST, _TOTAL, _MEAN, _WORDS = range(5)
_STATE_BYTES = 8 * _WORDS


class _Job(NamedTuple):
    terms: Terms
    column_stride: int
    ids: Ids
    ddof: int
    fill: int
    out: Pointer
    states: Pointer  # (tasks, segments, _WORDS)
    carries: Pointer  # (tasks, segments, LEVELS) words
    is_extreme: Pointer


def suits(x: Array, out: DType) -> bool:
    """Take (outer, count, width) terms."""
    is_narrow = x.shape[2] <= _MOST_COLUMNS or x.strides[1] == x.dtype.itemsize
    is_read = x.dtype.kind != "c" and x.is_readable() and (handled(x.dtype), handled(out)) == (x.dtype, out)
    return is_read and is_narrow and x.shape[1] <= MOST_ROWS


def variances(
    device: Device, operation: str, x: Array, ids: Ids, skipna: bool, ddof: int, fill: int, dtype: DType
) -> Array | None:
    """Return the (outer, segments, width) results of "var" or "std", or None if some values are extreme."""
    (outer, count, width), is_extreme = x.shape, device.zeros((1,), UINT8)
    out = device.empty((outer, ids.bound, width), dtype)
    threads = minimum(_launch.thread_count(device, outer * width * (count + ids.bound) * _WORK_PER_ROW), outer * width)
    scratch = (device.empty((threads, ids.bound, words), INT64) for words in (_WORDS, LEVELS))
    job = _Job(terms_of(x, None, count), x.strides[2] // x.dtype.itemsize, ids, ddof, fill, out, *scratch, is_extreme)  # type: ignore[call-arg]
    variant = _Variant(operation, x.dtype, dtype, ids.values.dtype, skipna, ids.bound * _STATE_BYTES > _CACHED_BYTES)
    device.expect_result(out)
    _launch.run(device, _variance_kernel(variant), threads, threads, job, check=device.claim(kernel_rule(ids)))
    may_be_extreme = not is_integral(x.dtype)
    return None if may_be_extreme and device.read(_launch.numpy(device, np.ndarray.item, is_extreme)) else out


class _Variant(NamedTuple):
    operation: str
    data: DType
    out: DType
    ids: DType
    skipna: bool
    prefetches: bool

    @property
    def accumulator(self) -> DType:
        return widened(self.out if is_integral(self.data) else self.data)


@functools.cache
def _variance_kernel(variant: _Variant) -> Kernel:
    @routine(variant, job=_Job)
    def two_passes(target: Target, task: Vec, tasks: Vec, job: Any) -> Vec:
        columns, faulty = job.terms.outer * job.terms.width, target.variable(task.like(0))
        with target.counting(*(share.rule(target, columns, each, tasks) for each in (task, task + 1))) as number:
            column = _Column(variant, job, task, number)
            faulty.value |= column.sum_offsets()
            column.sum_squares()
            column.finish()
        return faulty.value

    return two_passes


class _Column:
    def __init__(self, variant: _Variant, job: Any, task: Vec, number: Vec) -> None:
        self._variant, self._job, self._target, self._zero = variant, job, task.target, task.like(0)
        terms, bound = job.terms, job.ids.bound
        outer_index = number / terms.width
        column = number - outer_index * terms.width
        self._data = terms.data.shifted(outer_index * terms.outer_stride + column * job.column_stride, variant.data)
        self._out = job.out.shifted(outer_index * bound * terms.width + column, variant.out)
        self._states = job.states.shifted(task * bound * _STATE_BYTES)
        self._carries = job.carries.shifted(task * bound * LEVELS, INT64)

    def _word(self, segment: Vec, word: int) -> Memory:
        return self._states.shifted(segment * _WORDS + word, INT64)

    def _load(self, segment: Vec, word: int, dtype: DType) -> Vec:
        return self._word(segment, word).load(self._zero, dtype, 1)

    def _store(self, segment: Vec, word: int, value: Vec) -> None:
        self._word(segment, word).store(self._zero, value)

    def _counts(self, segment: Vec) -> list[Vec]:
        counts = self._load(segment, _COUNTS, INT64)
        return [counts & (2**32 - 1), (counts.bits() >> 32).view(INT64)]

    def _total(self, segment: Vec, dtype: DType) -> Vec:
        total = self._load(segment, _TOTAL, dtype)
        return Carries(self._carries, segment, total.like(0)).sum_with(self._counts(segment)[0], total)

    def _pass(self, dtype: DType, term_of: Any) -> Vec:
        """Add ``term_of(segment, value, how many that count came before)`` to each total, or 0 for a missing value."""
        variant, job, target = self._variant, self._job, self._target
        stride, asked = job.terms.row_stride, itertools.count()

        def ask_for(row: Vec, segment: Vec) -> None:
            if next(asked) % (CACHE_LINE // 8) == 0:
                prefetch.rule(target, self._data, row * stride * variant.data.itemsize + _BYTES_AHEAD)
            if variant.prefetches:
                prefetch.rule(target, self._states, segment * _STATE_BYTES)

        def add(row: Vec, segment: Vec) -> None:
            value, (earlier, present) = (
                self._data.load(row * stride, variant.data, 1).astype(widened(variant.data)),
                self._counts(segment),
            )
            term, step = term_of(segment, value, present), self._zero + (2**32 + 1)
            if variant.skipna:
                is_missing = rules.is_missing(value)
                term, step = where(is_missing, term.like(0), term), where(is_missing, step.like(1), step)
            total = Carries(self._carries, segment, term.like(0)).before_term(
                earlier, self._load(segment, _TOTAL, dtype)
            )
            self._store(segment, _TOTAL, total + term)
            self._store(segment, _COUNTS, self._load(segment, _COUNTS, INT64) + step)

        return over_rows(job.ids, variant.ids, self._zero, ask_for, add)

    def _offset(self, value: Vec, first: Vec) -> Vec:
        return (
            apply_rule("difference", self._variant.accumulator, value, first)
            if is_integral(value.dtype)
            else value - first
        )

    def sum_offsets(self) -> Vec:
        """Note each segment's first value, and sum the others' offsets from it. Tell whether an id was too large."""
        target, job, wide = self._target, self._job, self._variant.accumulator
        with target.counting(self._zero, job.ids.bound) as segment:
            self._store(segment, _COUNTS, target.zeros(INT64, _WORDS))
        largest, least = target.variable(target.zeros(wide, 1)), target.variable(~target.zeros(unsigned(wide), 1))

        def offset_of(segment: Vec, value: Vec, present: Vec) -> Vec:
            first = where(present > 0, self._load(segment, _FIRST, value.dtype), value)
            self._store(segment, _FIRST, first)
            offset = self._offset(value, first)
            if not is_integral(value.dtype):  # with the sign shifted out, 0 wraps round to the largest
                largest.value = greater(_magnitude(value), largest.value)
                least.value = lesser((offset.bits() << 1) - 1, least.value)
            return offset

        faulty, limit = self._pass(wide, offset_of), safe_squares(wide)
        is_large = largest.value * largest.value * (job.ids.count * 8).astype(wide) > limit
        is_small = least.value < largest.value.like(2 / math.sqrt(limit)).bits() << 1
        with target.when(is_large | is_small):
            job.is_extreme.store(self._zero, target.constant(1, UINT8, 1))
        return faulty

    def sum_squares(self) -> None:
        wide = self._variant.accumulator
        with self._target.counting(self._zero, self._job.ids.bound) as segment:
            self._store(segment, _MEAN, apply_rule("mean", wide, self._total(segment, wide), self._counts(segment)[1]))
            for word in (_COUNTS, _TOTAL):
                self._store(segment, word, self._zero)

        def square_of(segment: Vec, value: Vec, present: Vec) -> Vec:
            offset = self._offset(value, self._load(segment, _FIRST, value.dtype))
            return apply_rule("squared distance", FLOAT64, offset, self._load(segment, _MEAN, wide))

        self._pass(FLOAT64, square_of)

    def finish(self) -> None:
        job, out = self._job, self._variant.out
        with self._target.counting(self._zero, job.ids.bound) as segment:
            count = self._counts(segment)[1]
            variance = apply_rule("variance", FLOAT64, self._total(segment, FLOAT64), count, job.ddof)
            result = apply_rule(self._variant.operation, out, variance, variance.like(1))
            self._out.store(segment * job.terms.width, where(count > 0, result, rules.filling(job.fill, out)))


def _magnitude(value: Vec) -> Vec:
    return (value.bits() << 1 >> 1).view(value.dtype)
