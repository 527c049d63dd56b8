"""The one front end of every segment reduction: from the caller's arguments to a result of their kind."""

from typing import Any, NamedTuple

from segred._api.conversion import data_for, weights_for
from segred._api.segments import index_of
from segred._api.small import reduce_small
from segred._determinism import SEGMENTS, as_flag
from segred._dispatch import apply, settle
from segred._dtypes import INT64, component, native
from segred._operands import arguments
from segred._operands.arrays import as_array, exported, require_together
from segred._primitives import folds
from segred._primitives.index import Index
from segred._primitives.statistics import Statistic
from segred._primitives.sums import Reduce


class Family(NamedTuple):
    prefix: str
    is_sorted: bool
    advice: str  # for ids that are not


SORTED = Family("segment_", True, "; unsorted_segment_{} takes ids in any order")
SPARSE = Family("sparse_segment_", True, "; a Segments, or unsorted_segment_{} of data[indices], takes any order")
UNSORTED = Family("unsorted_segment_", False, "")


def reduce_segments(
    family: Family,
    operation: str,
    data: Any,
    segment_ids: Any,
    num_segments: int | None,
    deterministic: bool | None,
    validate: bool,
    *,
    axis: int = 0,
    indices: Any = None,
    weights: Any = None,
    fill_value: Any = None,
    dtype: Any = None,
    exact: bool = False,
) -> Any:
    validate, is_sorted = as_flag(validate, "validate"), family.is_sorted
    is_plain = family is not SPARSE and weights is None and fill_value is None and dtype is None and exact is False
    if is_plain and type(axis) is int and not axis:
        out = reduce_small(operation, is_sorted, data, segment_ids, num_segments)
        if out is not None:
            settle(deterministic, (), SEGMENTS)  # only to refuse a bad setting
            return out
    lazy = family is not SPARSE
    data = as_array(data, "data", lazy=lazy)
    out, fill = folds.default_result(operation, native(data.dtype), is_sorted)
    out = out if dtype is None else arguments.as_dtype(dtype)
    fill = fill if fill_value is None else arguments.fill_bits(fill_value, out, "fill_value")
    by, rows = _index(family, operation, segment_ids, num_segments, validate, lazy), None
    if family is SPARSE:
        indices = arguments.as_indices(indices, data.shape, by.shape)
        rows, terms_shape = (
            Index("indices", by.shape, data.shape[0], indices, validate=validate),
            by.shape + data.shape[1:],
        )
    else:
        axis, terms_shape = arguments.as_ids_axis(axis, data.shape, by.shape), data.shape
    if weights is not None:
        weights = arguments.as_weights(weights, terms_shape, axis, by.shape, lazy)
        if dtype is None:
            arguments.require_factor_type("weights", weights.dtype, "data", data.dtype, "convert data")

    operands = {"data": data, "weights": weights, "segment_ids": by.given, "indices": indices}
    require_together(operands)
    setting = settle(deterministic, list(operands.values()), SEGMENTS, exact)
    if dtype is not None:
        weights = None if weights is None else weights_for(weights, "weights", out)
        data = data_for(data, "data", out, is_mean=operation == "mean")
    return exported(apply(Reduce(operation, data, weights, rows, by, axis, out, setting, fill)))


def segment_statistic(
    family: Family,
    operation: str,
    data: Any,
    segment_ids: Any,
    num_segments: int | None,
    axis: int,
    deterministic: bool | None,
    validate: bool,
    ddof: int = 0,
) -> Any:
    data, ddof = as_array(data, "data"), arguments.as_count(ddof, "ddof")
    if operation not in ("var", "std"):
        folds.require_order(operation, data.dtype)
    dtype = INT64 if operation in ("argmin", "argmax") else component(folds.float_type(native(data.dtype)))
    by = _index(family, operation, segment_ids, num_segments, as_flag(validate, "validate"))
    axis = arguments.as_ids_axis(axis, data.shape, by.shape)
    require_together({"data": data, "segment_ids": by.given})
    setting = settle(deterministic, [data, by.given], SEGMENTS)
    return exported(apply(Statistic(operation, data, by, axis, dtype, setting, ddof)))


def _index(
    family: Family, operation: str, segment_ids: Any, num_segments: int | None, validate: bool, lazy: bool = False
) -> Index:
    rule = {"may_drop": not family.is_sorted, "ascending": family.is_sorted, "advice": family.advice.format(operation)}
    by = index_of(segment_ids, "segment_ids", arguments.as_segment_count(num_segments), validate, lazy, **rule)
    if family.is_sorted and len(by.shape) != 1:
        raise ValueError(f"segment_ids must be 1-D for {family.prefix}{operation}, not of shape {by.shape}")
    return by
