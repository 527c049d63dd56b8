"""CUDA's side of the `Backend` protocol: it chooses kernels, and queues them without waiting."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from segred._dtypes import INT64, UINT8, UINT64, DType, id_type, native
from segred._engine.crops import Crops
from segred._engine.records import Allocator, Array, Ending, Fold, Grouping, Ids, Shape, Survey, Terms
from segred.cuda import (
    _atomic,
    _copy,
    _crop,
    _elementwise,
    _fold_narrow,
    _fold_wide,
    _gather,
    _guard,
    _members,
    _mending,
    _offsets,
    _others,
    _row_dot,
    _sort,
    _survey,
    _unique,
)
from segred.cuda._arrays import DeviceArray
from segred.cuda._queue import Queue


class CudaBackend:
    def __init__(
        self, operands: Mapping[str, Array | None], deterministic: bool = True, allocator: Allocator | None = None
    ) -> None:
        self._queue = Queue({name: each for name, each in operands.items() if isinstance(each, DeviceArray)}, allocator)
        self.is_ordered = deterministic

    def __enter__(self) -> "CudaBackend":
        self._queue.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._queue.__exit__()

    @functools.cached_property
    def _report(self) -> DeviceArray:
        return self._queue.zeros((_survey.REPORT_WORDS,), INT64)

    def wait(self) -> None:
        self._queue.wait()

    def scope(self) -> AbstractContextManager[None]:
        _ = self._report  # it must outlast the scope
        return self._queue.scope()

    def capacity(self) -> int:
        return self._queue.device.memory

    def empty(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        return self._queue.empty(shape, dtype, keep)

    def zeros(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        return self._queue.zeros(shape, dtype, keep)

    def integer(self, value: int, dtype: DType) -> Array:
        return self._queue.integer(value, dtype)

    def assign(self, out: Array, source: Array) -> None:
        _copy.assign(self._queue, out, source)

    def contiguous(self, array: Array, dtype: DType, shape: Shape) -> Array:
        if isinstance(array, np.ndarray):
            array = self._upload(array, dtype, keep=False)
        array = array.broadcast_to(shape)
        if array.dtype == dtype and array.is_plain and array.is_contiguous:
            return array
        return _copy.copy(self._queue, array, dtype)

    def copy(self, array: Array, dtype: DType) -> Array:
        if isinstance(array, np.ndarray):
            return self._upload(array, dtype, keep=True)
        return _copy.copy(self._queue, array, dtype, keep=True)

    def _upload(self, array: Array, dtype: DType, keep: bool) -> DeviceArray:
        with np.errstate(all="ignore"):
            return self._queue.upload(array.astype(dtype, order="C", copy=False), keep)

    def readable(self, array: Array, any_strides: bool = False) -> Array:
        if isinstance(array, DeviceArray) and (array.is_plain if any_strides else array.has_plain_rows):
            return array
        return self.contiguous(array, native(array.dtype), array.shape)

    def columns(self, array: Array, start: int, stop: int) -> Array:
        shape = *array.shape[:-1], min(stop, array.shape[-1]) - start
        return array._replace(address=array.address + start * array.strides[-1], shape=shape)

    def join(self, arrays: Sequence[Array]) -> Array:
        return _copy.join(self._queue, [self.contiguous(each, native(each.dtype), each.shape) for each in arrays])

    def download(self, array: Array) -> Array:
        dtype = native(array.dtype)
        return self._queue.download(self.contiguous(array, dtype, array.shape), np.empty(array.shape, dtype))

    def integers(self, array: Array) -> Array:
        if native(array.dtype) == UINT64:
            return self.map("saturate", [array], array.shape, INT64, keep=False)
        return self.contiguous(array, id_type(array.dtype), array.shape)

    def panels(self, array: Array, shape: tuple[int, int, int]) -> Array:
        if isinstance(array, np.ndarray):
            distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
            array = self._upload(distinct, native(array.dtype), keep=False).broadcast_to(array.shape)
        view = array.try_reshape(shape) if array.is_plain else None
        if view is not None and view.has_plain_rows:
            return view
        if view is not None and shape[1] > 1 and not view.strides[1]:  # all rows are the same one
            return self.panels(view._replace(shape=(shape[0], 1, shape[2])), (shape[0], 1, shape[2])).broadcast_to(
                shape
            )
        return self.contiguous(array, native(array.dtype), array.shape).reshape(shape)

    def narrowed(self, array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
        return array, indices

    def element(self, array: Array, position: Shape) -> int:
        if isinstance(array, np.ndarray):
            return int(array[position])
        address = array.address + sum(map(int.__mul__, position, array.strides))
        return int(self._queue.download(DeviceArray(address, (), (), array.dtype), np.empty((), array.dtype)))

    def survey(self, *ids: Ids) -> list[Survey]:
        return _survey.survey(self._queue, ids)

    def screen(self, ids: Ids) -> None:
        _survey.enqueue(self._queue, ids, self._report.address)

    def saw_fault(self) -> bool:
        return self._queue.read(self._report)[_survey.FAULT] != 0

    def group(self, ids: Ids, keep: bool = False) -> Grouping:
        return self._group(ids, None, keep)

    def _group(self, ids: Ids, payload: DeviceArray | None, keep: bool) -> Grouping:
        """Group by id. A payload takes the place of the order, as the same values sorted."""
        keys, order = (ids, None) if ids.ascending else _sort.sort(self._queue, ids, self._report, payload, keep)
        offsets = _offsets.find_offsets(self._queue, keys, self._report, order is None, keep)
        if order is not None:
            self._queue.free(keys.values)
        return Grouping(offsets, order, ids.bound)

    def members(self, grouping: Grouping, count: int) -> Array:
        return _members.members(self._queue, grouping, count)

    def unique(self, ids: Ids) -> tuple[Array, Grouping, bool]:
        return _unique.unique(self._queue, ids, self._report)

    def guarded(self, grouping: Grouping, count: int) -> Grouping:
        return _guard.guarded(self._queue, grouping, count)

    def prefers_ids(self, row_bytes: int) -> bool:
        return False

    def for_several_folds(self, ids: Ids) -> Ids | Grouping:
        return self.group(ids) if self.is_ordered else ids

    def fold(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending, keep: bool = True) -> Array:
        if isinstance(by, Ids):
            if not self.is_ordered and fold.has_exact_identity:
                return _atomic.fold_atomically(self._queue, fold, terms, by, ending, self._report, keep)
            if not by.ascending and _is_scalars(terms):
                # Sorting the values themselves spares a sector's worth of traffic for each.
                by = self._group(by, terms.data, keep=False)
                terms, by = terms._replace(data=by.order), by._replace(order=None)
            else:
                by = self.group(by)
        out = self._queue.empty((terms.panels, by.segments, terms.width), fold.out, keep)
        launch = _fold_narrow.fold_narrow if _fold_narrow.suits(fold, terms) else _fold_wide.fold_wide
        ending = ending._replace(doubts=self._queue.zeros((1,), UINT8)) if fold.exact else ending
        launch(self._queue, fold, terms, by, ending, out)
        if fold.exact:
            _mending.mend(self, self._queue, fold, terms, by, ending, out)
        return out

    def gather(self, terms: Terms, dtype: DType, keep: bool = True, rule: str | None = None) -> Array:
        out = self._queue.empty((terms.panels, terms.count, terms.width), dtype, keep)
        _gather.gather(self._queue, terms, out, rule, self._report)
        return out

    def splat(self, crops: Crops, grads: Array, nearest: bool) -> None:
        return None

    def sample(self, job: str, crops: Crops, nearest: bool) -> None:
        _crop.sample(self._queue, job, crops, nearest, self._report)

    def row_dot(self, left: Terms, right: Terms, groups: int, dtype: DType, exact: int) -> Array:
        out = self.empty((left.panels, left.count, groups), dtype)
        _row_dot.row_dot(self._queue, left, right, out, exact)
        return out

    def others(self, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
        return _others.others(self, self._queue, values, tangents, grouping)

    def map(self, rule: str, operands: Sequence[Array], shape: Shape, dtype: DType, keep: bool = True) -> Array:
        out = self.empty(shape, dtype, keep)
        if out.size:
            operands = [self.contiguous(each, native(each.dtype), each.shape) for each in operands]
            _elementwise.apply_rule(self._queue, rule, out, operands)
        return out


def _is_scalars(terms: Terms) -> bool:
    plain = not terms.is_indirect and terms.weights is None
    return plain and terms.panels == terms.width == terms.row_stride == 1 and terms.data.dtype.itemsize <= 8
