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
from segred.cpu import _chunks, _launch
from segred.cpu._chunks import HALVES, Chunks, Logs, rows_of, tally_of
from segred.cpu._intrinsics import in_batches, share
from segred.cpu._jit import Kernel
from segred.cpu._layout import handled
from segred.cpu._routine import routine
from segred.cpu._stream import CACHED_BYTES, LEVELS, MOST_ROWS, Carries, Rows, over_rows

_MOST_COLUMNS = 4
_WORK_PER_ROW = 32
_CACHED_ROWS = 1024
# Where a segment's state has the count of its rows, that of those which are not missing, and three values.
_ROWS, _PRESENT, _FIRST, _TOTAL, _MEAN, _STATE_BYTES = 0, 4, 8, 16, 24, 32
_ONE_PRESENT = 1 << 8 * _PRESENT
_TALLY_BYTES = _TOTAL  # a chunk's tally is the start of a state
_TALLY, _JOIN, _LOG_OFFSETS, _FIND_MEANS, _LOG_SQUARES, _FINISH = range(6)  # the steps, if threads take chunks of rows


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
    check = None if ids.ascending else device.claim(kernel_rule(ids))  # it does not look at their order
    if columns == 1 and (count := _chunks.chunk_count(device, ids, threads)) > 1:
        chunks = _chunks.allocate(device, ids, count, _TALLY_BYTES, FLOAT64.itemsize)
        compiled = _chunks_kernel(variant, job.terms.row_stride == 1)
        _launch.run(device, compiled, count * HALVES, count, _TALLY, job, chunks, check=check)
        for step, tasks in ((_JOIN, 1), (_LOG_OFFSETS, count), (_FIND_MEANS, 1), (_LOG_SQUARES, count), (_FINISH, 1)):
            _launch.run(device, compiled, tasks, count, step, job, chunks)
    else:
        _launch.run(device, _variance_kernel(variant), adders + (threads > adders), threads, adders, job, check=check)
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
                    column.look_at_values(task.like(0), job.ids.count)
            with target.when(is_adder):
                column.begin()
                faulty.value |= column.sum_offsets()
                column.find_means()
                column.sum_squares()
                column.finish()
        return faulty.value

    return two_passes


@functools.cache
def _chunks_kernel(variant: _Variant, is_packed: bool) -> Kernel:
    @routine((variant, is_packed), job=_Job, chunks=Chunks)
    def take_step(target: Target, task: Vec, tasks: Vec, step: Vec, job: Any, chunks: Any) -> Vec:
        job = job._replace(terms=job.terms._replace(row_stride=task.like(1))) if is_packed else job
        column, faulty = _Column(variant, job, task.like(0), task.like(0)), target.variable(task.like(0))
        offsets, squares = (Logs(chunks, job.ids, target.zeros(each, 1)) for each in (variant.accumulator, FLOAT64))
        with target.when(step.equals(_TALLY)):
            faulty.value = column.tally(chunks, task, tasks)
        with target.when(step.equals(_JOIN)):
            column.begin()
            column.join_tallies(chunks)
        with target.when(step.equals(_LOG_OFFSETS)):
            column.log(offsets, task, column.offset_of)
        with target.when(step.equals(_FIND_MEANS)):
            offsets.replay(column.add)
            column.find_means()
        with target.when(step.equals(_LOG_SQUARES)):
            column.log(squares, task, column.square_of)
        with target.when(step.equals(_FINISH)):
            squares.replay(column.add)
            column.finish()
        return faulty.value

    return take_step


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

    def look_at_values(self, start: Vec, stop: Vec) -> None:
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

        in_batches(start, stop, look)

    def begin(self) -> None:
        with self._target.counting(self._zero, self._job.ids.bound) as segment:
            self._clear(self._field(segment, 0), _STATE_BYTES)

    def _clear(self, state: Memory, size: int) -> None:
        state.store(self._zero, self._target.zeros(UINT8, size))
        state.shifted(self._zero + _FIRST).store(self._zero, ~self._zero)  # a NaN, until there is a value

    def _note(self, state: Memory, value: Vec, counts: Vec) -> Vec:
        """Add to a state's two counts, which are one word. Return its first value, which may be this one."""
        zero, place = self._zero, state.shifted(self._zero + _FIRST)
        earlier, first = state.load(zero, INT64, 1), place.load(zero, value.dtype, 1)
        is_first = earlier.equals(0) if is_integral(value.dtype) else rules.is_missing(first)
        state.store(zero, earlier + counts)
        if self._variant.prefetches:  # among many segments, a branch would often be mispredicted
            place.store(zero, where(is_first, value, first))
        else:
            with self._target.when(is_first, likely=False):
                place.store(zero, value)
        return where(is_first, value, first)

    def _counts_of(self, value: Vec) -> Vec:
        counts = self._zero + 1
        return where(rules.is_missing(value), counts, counts + _ONE_PRESENT) if self._variant.skipna else counts

    def _with_term(self, total: Vec, value: Vec, term: Vec) -> Vec:
        return where(rules.is_missing(value), total, total + term) if self._variant.skipna else total + term

    def _close_if_full(self, segment: Vec, total: Vec) -> None:
        carries = Carries(self._carries, segment, total.like(0))
        carries.close_if_full(self._count(segment, _ROWS), total, self._field(segment, _TOTAL))

    def add(self, segment: Vec, rows: Vec, total: Vec) -> None:
        """Add the total of some rows of one run."""
        self._store(segment, _ROWS, self._load(segment, _ROWS, UINT32) + rows.astype(UINT32))
        self._close_if_full(segment, self._load(segment, _TOTAL, total.dtype) + total)

    def _rows(self) -> Rows:
        return Rows(self._data, self._job.terms.row_stride * self._variant.data.itemsize, self._read)

    def _pass(self, step: Callable[[Vec, Vec, Vec], None], span: tuple[Vec, Vec] | None = None) -> Vec:
        """Tell whether an id was too large."""
        states = Rows(self._states, self._zero + _STATE_BYTES) if self._variant.prefetches else None
        return over_rows(self._job.ids, self._variant.ids, self._zero, self._rows(), states, step, span)

    def _offset(self, value: Vec, first: Vec) -> Vec:
        wide = self._variant.accumulator
        return apply_rule("difference", wide, value, first) if is_integral(value.dtype) else value - first

    def offset_of(self, segment: Vec, value: Vec) -> Vec:
        return self._offset(value, self._load(segment, _FIRST, value.dtype))

    def square_of(self, segment: Vec, value: Vec) -> Vec:
        mean = self._load(segment, _MEAN, self._variant.accumulator)
        return apply_rule("squared distance", FLOAT64, self.offset_of(segment, value), mean)

    def sum_offsets(self) -> Vec:
        """Note each segment's first value, and sum the others' offsets from it."""

        def add(row: Vec, segment: Vec, value: Vec) -> None:
            offset = self._offset(value, self._note(self._field(segment, 0), value, self._counts_of(value)))
            self._close_if_full(segment, self._with_term(self._load(segment, _TOTAL, offset.dtype), value, offset))

        return self._pass(add)

    def _present(self, segment: Vec) -> Vec:
        return self._count(segment, _PRESENT if self._variant.skipna else _ROWS)

    def find_means(self) -> None:
        wide = self._variant.accumulator
        with self._target.counting(self._zero, self._job.ids.bound) as segment:
            self._store(segment, _MEAN, apply_rule("mean", wide, self._total(segment, wide), self._present(segment)))
            self._store(segment, _ROWS, self._zero.astype(UINT32))
            self._store(segment, _TOTAL, self._zero)

    def sum_squares(self) -> None:
        def add(row: Vec, segment: Vec, value: Vec) -> None:
            total = self._with_term(self._load(segment, _TOTAL, FLOAT64), value, self.square_of(segment, value))
            self._store(segment, _ROWS, self._load(segment, _ROWS, UINT32) + 1)
            self._close_if_full(segment, total)

        self._pass(add)

    def tally(self, chunks: Any, half: Vec, halves: Vec) -> Vec:
        """Count a half chunk's rows, note its first values, and look for extreme ones."""
        target, (start, stop) = self._target, rows_of(self._job.ids, half, halves)
        tallies, faulty = tally_of(chunks, half, self._zero), target.variable(self._zero)

        def note(row: Vec, segment: Vec, value: Vec) -> None:
            self._note(tallies.shifted(segment * _TALLY_BYTES), value, self._counts_of(value))

        with target.counting(self._zero, self._job.ids.bound) as segment:
            self._clear(tallies.shifted(segment * _TALLY_BYTES), _TALLY_BYTES)
        with target.counting(start, stop, _CACHED_ROWS) as first:
            span = first, lesser(first + _CACHED_ROWS, stop)
            faulty.value |= self._pass(note, span)
            if not is_integral(self._variant.data):
                self.look_at_values(*span)
        return faulty.value

    def join_tallies(self, chunks: Any) -> None:
        """The replay counts the rows again."""
        target, zero = self._target, self._zero
        with target.counting(zero, self._job.ids.bound) as segment:
            with target.counting(zero, chunks.count * HALVES) as half:
                tally = tally_of(chunks, half, segment)
                first = tally.shifted(zero + _FIRST).load(zero, widened(self._variant.data), 1)
                with target.when((counts := tally.load(zero, INT64, 1)).differs(0)):
                    self._note(self._field(segment, 0), first, counts)
            self._store(segment, _ROWS, zero.astype(UINT32))

    def log(self, logs: Logs, chunk: Vec, term_of: Callable[[Vec, Vec], Vec]) -> None:
        logs.write(
            chunk,
            self._variant.ids,
            self._rows(),
            lambda total, segment, value: self._with_term(total, value, term_of(segment, value)),
        )

    def finish(self) -> None:
        job, out, wide = self._job, self._variant.out, self._variant.accumulator
        with self._target.counting(self._zero, job.ids.bound) as segment:
            count, total = self._present(segment), self._total(segment, FLOAT64)
            # The offsets' own squares add up to at least this, and to 0 only if it is 0.
            self._note_if((total > 0) & (total < 4 / safe_squares(wide)))
            variance = apply_rule("variance", FLOAT64, total, count, job.ddof)
            result = apply_rule(self._variant.operation, out, variance, variance.like(1))
            self._out.store(segment * job.terms.width, where(count > 0, result, rules.filling(job.fill, out)))
