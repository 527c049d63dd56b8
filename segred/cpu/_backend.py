"""The CPU's side of the `Backend` protocol. Its kernels are always the ordered ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

from segred._dtypes import FLOAT16, FLOAT32, INT64, LARGEST_INT, UINT64, DType, id_type, native
from segred._engine import Array, Crops, Ending, Fold, Grouping, Ids, Shape, Survey, Terms, segment_count
from segred.cpu import _crop, _divide, _fold, _gather, _group, _layout, _memory, _scatter, _stream, _survey, _unique
from segred.cpu._intrinsics import converts_float16

T = TypeVar("T")


class CpuBackend:
    _faulty = False

    def __enter__(self) -> "CpuBackend":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def scope(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capacity(self) -> int:
        return _memory.capacity()

    def empty(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        return _memory.empty(shape, dtype)

    def export(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def contiguous(self, array: Array, dtype: DType, shape: Shape) -> Array:
        if array.shape != shape:
            array = np.broadcast_to(array, shape)
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        return self.copy(array, dtype)

    def copy(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(dtype, order="C")

    def conjugate(self, array: Array) -> Array:
        return np.conjugate(array, order="C")

    def readable(self, array: Array, any_strides: bool = False) -> Array:
        if native(array.dtype) == FLOAT16 and not converts_float16():
            return self.copy(array, FLOAT32)
        as_it_is = _layout.is_plain(array) if any_strides else _layout.has_plain_rows(array)
        return array if as_it_is else self.copy(array, native(array.dtype))

    def columns(self, array: Array, start: int, stop: int) -> Array:
        return array[..., start:stop]

    def join(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, axis=-1)

    def download(self, array: Array) -> Array:
        return array

    def integers(self, array: Array) -> Array:
        if native(array.dtype) == UINT64:
            return np.minimum(array, np.uint64(LARGEST_INT), out=np.empty(array.shape, UINT64)).view(INT64)
        return self.contiguous(array, id_type(array.dtype), array.shape)

    def panels(self, array: Array, shape: tuple[int, int, int]) -> Array:
        return array.reshape(shape)

    def narrowed(self, array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
        return _layout.narrowed(array, axis, indices)

    def element(self, array: Array, position: Shape) -> int:
        return int(array[position])

    def survey(self, *ids: Ids) -> list[Survey]:
        return [_survey.survey(each) for each in ids]

    def screen(self, ids: Ids) -> None:
        self._faulty |= _survey.survey(ids).first_fault is not None

    def saw_fault(self) -> bool:
        return self._faulty

    def group(self, ids: Ids, keep: bool = False) -> Grouping:
        if ids.ascending:
            return self._noting_faults(*_group.find_boundaries(ids))
        return _group.sort(ids, self._noting_faults(*_group.count(ids)))

    def _noting_faults(self, result: T, faulty: bool) -> T:
        self._faulty |= faulty
        return result

    def members(self, grouping: Grouping, count: int) -> Array:
        return _group.members(grouping, count)

    def unique(self, ids: Ids) -> tuple[Array, Ids, bool]:
        present, ranks, faulty = _unique.unique(ids)
        return present, Ids(ranks, ids.count, len(present), may_drop=True, ascending=False), faulty

    def adopt(self, grouping: Grouping) -> Grouping:
        return grouping

    def for_several_folds(self, ids: Ids) -> Grouping:
        return self.group(ids)

    def fold(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending, keep: bool = True) -> Array:
        if fold.data == FLOAT16 and not converts_float16():
            return self._fold_as_float32(fold, terms, by, ending)
        if not _layout.has_plain_rows(terms.data):
            if columns := _layout.as_columns(terms):
                return np.ascontiguousarray(self.fold(fold, columns, by, ending).T)
            terms = _layout.copied(terms, fold.data)
        out = _memory.empty((terms.panels, segment_count(by), terms.width), fold.out)
        if isinstance(by, Ids) and not by.ascending:
            self._fold_unsorted(fold, terms, by, ending, out)
        else:
            _fold.fold_groups(fold, terms, self.group(by) if isinstance(by, Ids) else by, ending, out)
        return out

    def _fold_unsorted(self, fold: Fold, terms: Terms, ids: Ids, ending: Ending, out: Array) -> None:
        if _scatter.suits(fold, terms):
            self._faulty |= _scatter.scatter(fold, terms, ids, ending, out)
            return
        counts = self._noting_faults(*_group.count(ids, terms.count * terms.width * fold.data.itemsize))
        if not (_stream.suits(fold, terms) and _stream.stream(fold, terms, ids, counts, ending, out)):
            _fold.fold_groups(fold, terms, _group.sort(ids, counts), ending, out)

    def _fold_as_float32(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending) -> Array:
        terms = _layout.copied(terms, FLOAT32)
        fill = np.uint16(ending.fill).view(FLOAT16).astype(FLOAT32).view(np.uint32)
        out = self.fold(fold._replace(data=FLOAT32, out=FLOAT32), terms, by, ending._replace(fill=int(fill)))
        return self.contiguous(out, fold.out, out.shape)

    def gather(self, terms: Terms, keep: bool = True) -> Array:
        if not _layout.has_plain_rows(terms.data):
            terms = _layout.copied(terms, native(terms.data.dtype))
        out = _memory.empty((terms.panels, terms.count, terms.width), terms.data.dtype)
        self._faulty |= _gather.gather(terms, out)
        return out

    def sample(self, job: str, crops: Crops, nearest: bool) -> None:
        self._faulty |= _crop.sample(job, crops, nearest)

    def divide(self, totals: Array, estimates: Array | None, divisors: Array, scaling: int, out: DType) -> Array:
        result = np.empty(totals.shape, FLOAT32 if out == FLOAT16 and not converts_float16() else out)
        _divide.divide(result, totals, estimates, divisors, scaling)
        return self.contiguous(result, out, result.shape)
