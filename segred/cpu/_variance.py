"""Variances of a few columns in two passes, where the general way takes ten. The arithmetic is the same.

The general way scales extreme values, which changes no bit of any others. So this one only looks out for them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from segred._codegen import rules
from segred._codegen.elementwise import apply_rule, safe_squares
from segred._codegen.vec import Memory, Target, Vec, lesser, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, UINT32, DType, is_integral, widened
from segred._core.records import Ids, Pointer, Terms, kernel_rule, terms_of
from segred._core.tracing import minimum
from segred.cpu import _launch
from segred.cpu._intrinsics import in_batches, share
from segred.cpu._jit import Kernel
from segred.cpu._layout import handled
from segred.cpu._routine import routine
from segred.cpu._stream import CACHED_BYTES, LEVELS, MOST_ROWS, Carries, Rows, over_rows

_MOST_COLUMNS = 4
_WORK_PER_ROW = 32
# Where a segment's state has the count of its rows, that of those which are not missing, and three values.
_ROWS, _PRESENT, _FIRST, _TOTAL, _MEAN, _STATE_BYTES = 0, 4, 8, 16, 24, 32


class _Job(NamedTuple):
    terms: Terms
    column_stride: int
    ids: Ids
    ddof: int
    fill: int
    out: Pointer
    states: Pointer  # (adders, segments, _STATE_BYTES)
    carries: Pointer  # (adders, segments, LEVELS) words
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
    out, columns = device.expect_result(device.empty((outer, ids.bound, width), dtype)), outer * width
    threads = _launch.thread_count(device, columns * (count + ids.bound) * _WORK_PER_ROW)
    adders = minimum(threads, columns)
    states, carries = (device.empty((adders, ids.bound, size), UINT8) for size in (_STATE_BYTES, 8 * LEVELS))
    job = _Job(
        terms_of(x, None, count), x.strides[2] // x.dtype.itemsize, ids, ddof, fill, out, states, carries, is_extreme
    )
    variant = _Variant(operation, x.dtype, dtype, ids.values.dtype, skipna, ids.bound * _STATE_BYTES > CACHED_BYTES)
    tasks = adders + (threads > adders)
    check = None if ids.ascending else device.claim(kernel_rule(ids))  # it does not look at their order
    _launch.run(device, _variance_kernel(variant), tasks, threads, adders, job, check=check)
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
    def two_passes(target: Target, task: Vec, tasks: Vec, adders: Vec, job: Any) -> Vec:
        """A task beyond the adders has the look at the values to itself."""
        columns, faulty = job.terms.outer * job.terms.width, target.variable(task.like(0))
        is_adder = task < adders
        first, stop = (share.rule(target, columns, each, adders) for each in (task, task + 1))
        with target.counting(where(is_adder, first, task.like(0)), lesser(stop, columns)) as number:
            column = _Column(variant, job, task, number)
            if not is_integral(variant.data):
                with target.when(~is_adder | tasks.equals(adders)):
                    column.look_at_values()
            with target.when(is_adder):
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

    def _field(self, segment: Vec, field: int) -> Memory:
        return self._states.shifted(segment * _STATE_BYTES + field)

    def _load(self, segment: Vec, field: int, dtype: DType) -> Vec:
        return self._field(segment, field).load(self._zero, dtype, 1)

    def _store(self, segment: Vec, field: int, value: Vec) -> None:
        self._field(segment, field).store(self._zero, value)

    def _count(self, segment: Vec, field: int) -> Vec:
        return self._load(segment, field, UINT32).astype(INT64)

    def _total(self, segment: Vec, dtype: DType) -> Vec:
        total = self._load(segment, _TOTAL, dtype)
        return Carries(self._carries, segment, total.like(0)).sum_with(self._count(segment, _ROWS), total)

    def _read(self, row: Vec, count: int = 1) -> Vec:
        stride, dtype = self._job.terms.row_stride, self._variant.data
        return self._data.load_strided(row * stride, stride, dtype, count).astype(widened(dtype))

    def _note_if(self, is_extreme: Vec) -> None:
        with self._target.when(is_extreme, likely=False):
            self._job.is_extreme.store(self._zero, self._target.constant(1, UINT8, 1))

    def look_at_values(self) -> None:
        """Look for values whose squares may be too large; or so small that even in float64 they may be 0."""
        wide, count, target = self._variant.accumulator, self._job.ids.count, self._target
        most = (target.constant(safe_squares(wide), wide, 1) / (count * 8).astype(wide)).sqrt()
        least = 0 if wide == FLOAT32 else 1 / math.sqrt(safe_squares(wide))

        def look(first: Vec, size: int) -> None:
            sizes = abs(self._read(first, size))
            tests = (sizes > most.repeat(size)) | ((sizes > 0) & (sizes < least))
            self._note_if(
                where(tests, target.constant(1, UINT8, size), target.zeros(UINT8, size)).view(np.dtype(f"u{size}")) > 0
            )

        in_batches(self._zero, count, look)

    def _pass(self, dtype: DType, term_of: Callable[[Vec, Vec], Vec]) -> Vec:
        """Add ``term_of(segment, value)`` to each total, or 0 for a missing value."""
        variant = self._variant

        def add(row: Vec, segment: Vec, value: Vec) -> None:
            rows, total, term = (
                self._load(segment, _ROWS, UINT32) + 1,
                self._load(segment, _TOTAL, dtype),
                term_of(segment, value),
            )
            total = where(rules.is_missing(value), total, total + term) if variant.skipna else total + term
            self._store(segment, _ROWS, rows)
            carries = Carries(self._carries, segment, term.like(0))
            carries.close_if_full(rows.astype(INT64), total, self._field(segment, _TOTAL))

        states = Rows(self._states, self._zero + _STATE_BYTES) if variant.prefetches else None
        rows = Rows(self._data, self._job.terms.row_stride * variant.data.itemsize, self._read)
        return over_rows(self._job.ids, variant.ids, self._zero, rows, states, add)

    def _offset(self, value: Vec, first: Vec) -> Vec:
        return (
            apply_rule("difference", self._variant.accumulator, value, first)
            if is_integral(value.dtype)
            else value - first
        )

    def sum_offsets(self) -> Vec:
        """Note each segment's first value, and sum the others' offsets from it. Tell whether an id was too large."""
        variant, target = self._variant, self._target
        with target.counting(self._zero, self._job.ids.bound) as segment:
            self._store(segment, _ROWS, target.zeros(UINT8, _STATE_BYTES))
            self._store(segment, _FIRST, ~self._zero)  # a NaN, until there is a value

        def offset_of(segment: Vec, value: Vec) -> Vec:
            first = self._load(segment, _FIRST, value.dtype)
            is_first = self._count(segment, _ROWS).equals(0) if is_integral(value.dtype) else rules.is_missing(first)
            self._store(segment, _FIRST, first := where(is_first, value, first))
            if variant.skipna:
                present = self._load(segment, _PRESENT, UINT32)
                self._store(
                    segment, _PRESENT, present + where(rules.is_missing(value), present.like(0), present.like(1))
                )
            return self._offset(value, first)

        return self._pass(variant.accumulator, offset_of)

    def _present(self, segment: Vec) -> Vec:
        return self._count(segment, _PRESENT if self._variant.skipna else _ROWS)

    def sum_squares(self) -> None:
        wide = self._variant.accumulator
        with self._target.counting(self._zero, self._job.ids.bound) as segment:
            self._store(segment, _MEAN, apply_rule("mean", wide, self._total(segment, wide), self._present(segment)))
            self._store(segment, _ROWS, self._zero.astype(UINT32))
            self._store(segment, _TOTAL, self._zero)

        def square_of(segment: Vec, value: Vec) -> Vec:
            offset = self._offset(value, self._load(segment, _FIRST, value.dtype))
            return apply_rule("squared distance", FLOAT64, offset, self._load(segment, _MEAN, wide))

        self._pass(FLOAT64, square_of)

    def finish(self) -> None:
        job, out, wide = self._job, self._variant.out, self._variant.accumulator
        with self._target.counting(self._zero, job.ids.bound) as segment:
            count, total = self._present(segment), self._total(segment, FLOAT64)
            # The offsets' own squares add up to at least this, and to 0 only if it is 0.
            self._note_if((total > 0) & (total < 4 / safe_squares(wide)))
            variance = apply_rule("variance", FLOAT64, total, count, job.ddof)
            result = apply_rule(self._variant.operation, out, variance, variance.like(1))
            self._out.store(segment * job.terms.width, where(count > 0, result, rules.filling(job.fill, out)))
