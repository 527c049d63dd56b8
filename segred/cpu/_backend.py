"""The CPU's side of the `Backend` protocol. Its kernels are always the ordered ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

from segred._dtypes import FLOAT16, FLOAT32, INT64, LARGEST_INT, UINT8, UINT64, DType, id_type, native
from segred._engine.crops import Crops
from segred._engine.records import (
    Allocator,
    Array,
    Ending,
    Fold,
    Grouping,
    Ids,
    Shape,
    Survey,
    Terms,
    grouping_rules,
    segment_count,
)
from segred.cpu import (
    _crop,
    _elementwise,
    _fold,
    _gather,
    _group,
    _layout,
    _memory,
    _mending,
    _others,
    _row_dot,
    _scatter,
    _splat,
    _stream,
    _survey,
    _unique,
)
from segred.cpu._intrinsics import converts_float16

T = TypeVar("T")


class CpuBackend:
    is_ordered = True

    def __init__(self, allocator: Allocator | None = None) -> None:
        self._allocator, self._faulty = allocator, False

    def __enter__(self) -> "CpuBackend":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def scope(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self) -> None:
        pass

    def capacity(self) -> int:
        return _memory.capacity()

    def empty(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        lent = self._allocator(shape, dtype, keep) if keep and self._allocator else None
        return _memory.empty(shape, dtype) if lent is None else lent

    def zeros(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        return np.zeros(shape, dtype)

    def integer(self, value: int, dtype: DType) -> Array:
        return np.full(1, value, dtype)

    def assign(self, out: Array, source: Array) -> None:
        out[...] = source

    def contiguous(self, array: Array, dtype: DType, shape: Shape) -> Array:
        if array.shape != shape:
            array = np.broadcast_to(array, shape)
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        return self.copy(array, dtype)

    def copy(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(dtype, order="C")

    def readable(self, array: Array, any_strides: bool = False) -> Array:
        as_it_is = _layout.is_plain(array) if any_strides else _layout.has_plain_rows(array)
        return array if as_it_is and array.dtype == _handled(array.dtype) else self.copy(array, _handled(array.dtype))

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
        self._faulty |= _survey.has_fault(ids)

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

    def guarded(self, grouping: Grouping, count: int) -> Grouping:
        sound = all(survey.first_fault is None for survey in self.survey(*grouping_rules(grouping, count)))
        return grouping if sound else grouping._replace(offsets=np.zeros_like(grouping.offsets))

    def prefers_ids(self, row_bytes: int) -> bool:
        return _scatter.is_narrow(row_bytes)

    def for_several_folds(self, ids: Ids) -> Grouping:
        return self.group(ids)

    def fold(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending, keep: bool = True) -> Array:
        if FLOAT16 in (fold.data, fold.out) and not converts_float16():
            return self._fold_as_float32(fold, terms, by, ending)
        if not _layout.has_plain_rows(terms.data):
            if columns := _layout.as_columns(terms):
                return self.copy(self.fold(fold, columns, by, ending, keep=False).T, fold.out)
            terms = _layout.copied(terms, fold.data)
        out = self.empty((terms.panels, segment_count(by), terms.width), fold.out, keep)
        ending = ending._replace(doubts=np.zeros(1, UINT8)) if fold.exact else ending
        if isinstance(by, Ids) and not by.ascending:
            self._fold_unsorted(fold, terms, by, ending, out)
        else:
            by = self.group(by) if isinstance(by, Ids) else by
            _fold.fold_groups(fold, terms, by, ending, out)
        if fold.exact and ending.doubts[0]:
            _mending.mend(self, fold, terms, self.group(by) if isinstance(by, Ids) else by, ending, out)
        return out

    def _fold_unsorted(self, fold: Fold, terms: Terms, ids: Ids, ending: Ending, out: Array) -> None:
        if _survey.looks_ascending(ids):
            grouping, is_not = _group.find_boundaries(ids._replace(may_drop=True))
            if not is_not:
                return _fold.fold_groups(fold, terms, grouping, ending, out)
        if _scatter.suits(fold, terms, ids):
            self._faulty |= _scatter.scatter(fold, terms, ids, ending, out)
            return
        counts = self._noting_faults(*_group.count(ids, terms.count * terms.width * fold.data.itemsize))
        if not (_stream.suits(fold, terms) and _stream.stream(fold, terms, ids, counts, ending, out)):
            _fold.fold_groups(fold, terms, _group.sort(ids, counts), ending, out)

    def _fold_as_float32(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending) -> Array:
        terms = _layout.copied(terms, fold.accumulator)
        fill = np.uint16(ending.fill).view(FLOAT16).astype(FLOAT32).view(np.uint32)
        out = self.fold(fold._replace(data=FLOAT32, out=FLOAT32), terms, by, ending._replace(fill=int(fill)))
        return self.contiguous(out, fold.out, out.shape)

    def gather(self, terms: Terms, dtype: DType, keep: bool = True, rule: str | None = None) -> Array:
        out = self.empty((terms.panels, terms.count, terms.width), _handled(dtype), keep)
        self._faulty |= _gather.gather(_readable_terms(terms), out, rule) and not rule
        return self.contiguous(out, dtype, out.shape)

    def row_dot(self, left: Terms, right: Terms, groups: int, dtype: DType, exact: int) -> Array:
        out = self.empty((left.panels, left.count, groups), dtype)
        _row_dot.row_dot(_readable_terms(left), _readable_terms(right), out, exact)
        return out

    def others(self, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
        return _others.others(self, values, tangents, grouping)

    def map(self, rule: str, operands: Sequence[Array], shape: Shape, dtype: DType, keep: bool = True) -> Array:
        out = self.empty(shape, _handled(dtype), keep)
        if out.size:
            _elementwise.apply_rule(rule, out, [self.contiguous(x, _handled(x.dtype), x.shape) for x in operands])
        return self.contiguous(out, dtype, shape)

    def splat(self, crops: Crops, grads: Array, nearest: bool) -> Array | None:
        if not _splat.suits(crops):
            return None
        rows = self.readable(grads.reshape(crops.samples, crops.depth))
        out = self.zeros((crops.batch, crops.height, crops.width, crops.depth), FLOAT32)
        crops = crops._replace(out=out, grads=rows, grad_stride=rows.strides[0] // rows.itemsize)
        return out if _splat.splat(self, crops, nearest) else None

    def sample(self, job: str, crops: Crops, nearest: bool) -> None:
        self._faulty |= _crop.sample(job, crops, nearest)


def _handled(dtype: DType) -> DType:
    """Return the type in which kernels on this processor read and write `dtype`."""
    return FLOAT32 if native(dtype) == FLOAT16 and not converts_float16() else native(dtype)


def _readable_terms(terms: Terms) -> Terms:
    dtype = _handled(terms.data.dtype)
    if terms.weights is not None:
        terms = terms._replace(weights=terms.weights.astype(_handled(terms.weights.dtype), copy=False))
    return terms if terms.data.dtype == dtype and _layout.has_plain_rows(terms.data) else _layout.copied(terms, dtype)
