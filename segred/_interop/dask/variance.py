"""Var and std of Dask arrays: the steps of the call in memory, with a lazy reduction for each fold.

Each fold waits for the earlier ones and loads the chunks again, since keeping them would take all the data.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.graph_manipulation import bind
from numpy.typing import NDArray

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, is_integral, native, widened
from segred._core.layout import contiguous, flat_integers
from segred._core.records import terms_of
from segred._interop.dask import tasks
from segred._interop.dask.chunks import aligned
from segred._interop.dask.graph import lazy_reduction
from segred._ops.reduce.folds import filled
from segred._ops.reduce.primitives import Reduce
from segred._ops.statistics.primitives import Statistic
from segred._ops.statistics.variance import variance
from segred._runtime.adapters import Spec
from segred._runtime.dispatch import on_device
from segred._runtime.signatures import Static


def lazy_variance(call: Statistic, data: Any, ids: Any) -> da.Array:
    summing = Reduce("sum", call.data, call.dtype, by=call.by, axis=call.axis, deterministic=call.deterministic)
    if not call.specs()[0].size:
        return lazy_reduction(summing, data, None, ids)
    steps = _LazySteps(summing, *aligned(summing, data, None, ids)[::2])
    return variance(steps, call.operation, steps.terms, call.skipna, call.ddof, call.fill, call.dtype)


class _Terms(NamedTuple):
    """How to make an array of terms from one copy of the data and the ids."""

    make: Callable[[da.Array, da.Array], da.Array]
    dtype: DType


class _LazySteps:
    """Arrays keep the data's axes, with those of the ids as one. A value for all segments is an ndarray."""

    def __init__(self, summing: Reduce, data: da.Array, ids: da.Array) -> None:
        self._summing, self._data, self._ids, self._axis = summing, data, ids, summing.axis
        self._tables: list[da.Array] = []  # the results of the folds so far
        dtype = native(data.dtype)
        self.accumulator = widened(summing.dtype if is_integral(dtype) else dtype)
        self.terms = _Terms(
            lambda data, ids: self._blockwise(partial(tasks.declared, name="data", dtype=dtype), dtype, data), dtype
        )

    def integer(self, value: int) -> NDArray[Any]:
        return np.full((1,) * self._data.ndim, value, INT64)

    def ones(self, dtype: DType) -> NDArray[Any]:
        return self.integer(1).astype(dtype)

    def fold(self, combine: str, terms: _Terms, weights: _Terms | None = None) -> da.Array:
        return self._reduced("sum", terms, widened(terms.dtype), weights)

    def counts(self, present: _Terms | None = None) -> da.Array:
        return self._reduced("sum" if present else "count", present or self.terms, INT64)

    def firsts(self, terms: _Terms) -> da.Array:
        return self._reduced("first", terms, terms.dtype, skipna=not is_integral(terms.dtype))

    def _reduced(
        self, operation: str, terms: _Terms, dtype: DType, weights: _Terms | None = None, skipna: bool = False
    ) -> da.Array:
        data, ids, call, axis = self._data, self._ids, self._summing, self._axis
        by, (before, after) = call.by, call.around
        if self._tables and (operation != "count" or math.isnan(data.size)):  # else it loads no data
            data, ids = bind((data, ids), self._tables, seed=tokenize(*self._tables))
            by = by.without_checks()  # the first pass has made them
        call = call.replace(
            operation=operation, data=Spec(before + by.shape + after, terms.dtype), dtype=dtype, skipna=skipna, by=by
        )
        table = lazy_reduction(call, terms.make(data, ids), weights and weights.make(data, ids), ids)
        self._tables.append(table.rechunk({i: -1 if i == axis else each for i, each in enumerate(data.chunks)}))
        return self._tables[-1]

    def each(self, rule: str, terms: _Terms, values: da.Array, dtype: DType) -> _Terms:
        def make(data: da.Array, ids: da.Array) -> da.Array:
            axes, axis = tuple(range(data.ndim)), self._axis
            of_table = tuple(data.ndim if i == axis else i for i in axes)
            operands = terms.make(data, ids), axes, ids, (axis,), values, of_table
            task, meta = partial(_each_in_chunk, rule, dtype, axis), np.empty((0,) * data.ndim, dtype)
            return da.blockwise(task, axes, *operands, align_arrays=False, concatenate=True, meta=meta)

        return _Terms(make, dtype)

    def map(self, rule: str, dtype: DType, *operands: Any) -> Any:
        task = partial(_map_chunk, rule, dtype)
        if not isinstance(operands[0], _Terms):
            return self._blockwise(task, dtype, *operands)
        return _Terms(lambda *copy: self._blockwise(task, dtype, *(each.make(*copy) for each in operands)), dtype)

    def filled(self, results: da.Array, counts: da.Array, fill: int) -> da.Array:
        return self._blockwise(partial(_fill_chunk, fill), results.dtype, results, counts)

    def _blockwise(self, task: Callable[..., Any], dtype: DType, *arrays: Any) -> da.Array:
        axes = tuple(range(self._data.ndim))
        operands = (part for each in arrays for part in (each, axes if isinstance(each, da.Array) else None))
        return da.blockwise(task, axes, *operands, align_arrays=False, meta=np.empty((0,) * len(axes), dtype))


def _map_chunk(rule: str, dtype: DType, *operands: NDArray[Any]) -> NDArray[Any]:
    return _mapped(Static(rule), dtype, *operands)


def _fill_chunk(fill: int, results: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    return _filled(fill, results, counts)


@on_device
def _mapped(device: Device, rule: str, dtype: DType, *operands: Array) -> Array:
    return device.elementwise.apply(device, rule, operands, operands[0].shape, dtype)


@on_device
def _filled(device: Device, fill: int, results: Array, counts: Array) -> Array:
    return filled(device, results, counts, fill)


def _each_in_chunk(rule: str, dtype: DType, axis: int, terms: Any, ids: Any, values: Any) -> NDArray[Any]:
    tasks.require_rows(terms, "data", axis, len(ids))
    rows = (
        each.reshape(math.prod(each.shape[:axis]), each.shape[axis], math.prod(each.shape[axis + 1 :]))
        for each in (terms, values)
    )
    return _each(Static(rule), dtype, ids, *rows).reshape(terms.shape)


@on_device
def _each(device: Device, rule: str, dtype: DType, ids: Array, terms: Array, values: Array) -> Array:
    lookups = terms_of(values, flat_integers(device, ids), ids.size, contiguous(device, terms))
    return device.gather.rows(device, lookups, dtype, rule)
