"""The steps that the statistics take on a device: folds, and elementwise rules between terms and their segments."""

import functools

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import BOOL, INT64, DType, is_integral, widened
from segred._core.layout import contiguous
from segred._core.records import SKIPPED, Epilogue, Fold, Grouping, Ids, Terms, terms_of
from segred._ops.reduce.folds import COUNTING, filled, fold_terms, for_several_folds, ones, reduction_for
from segred._runtime.adapters import Operand
from segred._runtime.ids import DeviceIds


class DeviceSteps:
    """Terms are contiguous (outer, count, width), and values of segments (outer, segments, width)."""

    def __init__(self, device: Device, by: DeviceIds, shape: Shape, accumulator: DType) -> None:
        self._device, self._shape, self._given, self.accumulator = device, shape, by, accumulator

    @property
    def _ids(self) -> Ids:
        return self._given.flat()

    @functools.cached_property
    def _by(self) -> Ids | Grouping:
        row_bytes = self._shape[2] * self.accumulator.itemsize
        return for_several_folds(self._device, self._given.for_fold(row_bytes), row_bytes)

    def fused_softmax(self, operation: str, terms: Array, dtype: DType) -> Array | None:
        """Return a result of the softmax family, if the device has kernels that suit it."""
        if self._device.softmax is None or not self._device.softmax.suits(*self._shape, self._given.bound):
            return None
        grouping = self._given.grouping()
        ids = None if grouping.order is None else self._ids.values
        return self._device.softmax.softmax_family(self._device, operation, terms, grouping, ids, dtype)

    def fused_variance(
        self, operation: str, data: Operand, skipna: bool, ddof: int, fill: int, dtype: DType
    ) -> Array | None:
        """Like `fused_softmax`, for var and std."""
        device, rows = self._device, data.array.try_reshape(self._shape)
        if device.variance is None or rows is None or not device.variance.suits(rows, dtype):
            return None
        return device.variance.variances(device, operation, rows, self._ids, skipna, ddof, fill, dtype)

    def terms(self, operand: Operand, dtype: DType | None = None) -> Array:
        return contiguous(self._device, operand.array, dtype).reshape(self._shape)

    def per_segment(self, operand: Operand, dtype: DType) -> Array:
        return contiguous(self._device, operand.array, dtype).reshape((self._shape[0], self._ids.bound, self._shape[2]))

    def ones(self, dtype: DType) -> Array:
        """Return a 1 for each column of each segment."""
        return contiguous(
            self._device, self._device.integer(1, dtype), dtype, (self._shape[0], self._ids.bound, self._shape[2])
        )

    def integer(self, value: int) -> Array:
        return self._device.integer(value, INT64)

    def fold(
        self, combine: str, terms: Array, weights: Array | None = None, fill: int = 0, skipna: bool = False
    ) -> Array:
        fold = Fold(combine, terms.dtype, widened(terms.dtype), widened(terms.dtype), missing=SKIPPED * skipna)
        return self._folded(fold, terms_of(terms, None, self._given.count, weights), fill)

    def _folded(self, fold: Fold, terms: Terms, fill: int = 0) -> Array:
        return fold_terms(self._device, fold, terms, self._by, Epilogue(fill=fill))

    def counts(self, present: Array | None = None) -> Array:
        if present is None:
            return self._folded(COUNTING, ones(self._device, self._given.count, INT64))
        return self._folded(COUNTING._replace(data=BOOL), terms_of(present, None, self._given.count))

    def firsts(self, terms: Array) -> Array:
        fold = reduction_for("first", terms.dtype, terms.dtype, 0, skipna=not is_integral(terms.dtype)).fold
        return self._folded(fold, terms_of(terms, None, self._given.count))

    def filled(self, results: Array, counts: Array, fill: int) -> Array:
        return filled(self._device, results, counts, fill)

    def each(self, rule: str, terms: Array, values: Array, dtype: DType) -> Array:
        """Apply an elementwise rule to each term and its segment's value."""
        return self._device.gather.rows(
            self._device, terms_of(values, self._ids.values, self._ids.count, terms), dtype, rule
        )

    def map(self, rule: str, dtype: DType, *operands: Array) -> Array:
        """Apply an elementwise rule to terms, or to values of segments."""
        shape = self._shape[0], operands[0].shape[1], self._shape[2]
        return self._device.elementwise.apply(self._device, rule, operands, shape, dtype)
