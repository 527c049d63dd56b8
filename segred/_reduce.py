"""The one implementation behind every segment reduction: from the caller's arguments to a result of their kind."""

from typing import Any, NamedTuple

from segred import _arguments, _reductions
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for
from segred._dtypes import native
from segred._engine import Grouping, Ids
from segred._reductions import Layout
from segred._segments import Segments, require_count
from segred._validation import Checks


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
) -> Any:
    deterministic, validate = is_deterministic(deterministic, of_segments=True), as_flag(validate, "validate")
    data, count = as_array(data, "data"), _arguments.as_segment_count(num_segments)
    reduction = _reductions.plan(operation, native(data.dtype), not family.is_sorted, fill_value)
    if isinstance(segment_ids, Segments):
        require_count(segment_ids, count)
        grouping = segment_ids._partition.grouping
    else:
        grouping, segment_ids = None, _arguments.as_ids(segment_ids, "segment_ids")
    ids_shape = segment_ids.shape
    if family.is_sorted and len(ids_shape) != 1:
        raise ValueError(f"segment_ids must be 1-D for {family.prefix}{operation}, not of shape {ids_shape}")
    if family is SPARSE:
        indices = _arguments.as_indices(indices, data.shape, ids_shape)
        terms_shape = ids_shape + data.shape[1:]
    else:
        axis, terms_shape = _arguments.as_ids_axis(axis, data.shape, ids_shape), data.shape
    if weights is not None:
        weights = _arguments.as_weights(weights, data.dtype, terms_shape, axis, ids_shape)

    placed_ids = segment_ids if grouping is None else grouping.offsets
    operands = {"data": data, "segment_ids": placed_ids, "indices": indices, "weights": weights}
    with backend_for(operands, deterministic) as backend:
        checks = Checks(backend, validate)
        by: Ids | Grouping
        if grouping is None:
            advice = family.advice.format(operation)
            by = checks.add(
                "segment_ids",
                segment_ids,
                count,
                may_drop=not family.is_sorted,
                ascending=family.is_sorted,
                advice=advice,
            )
        else:
            by = backend.adopt(grouping)
        if indices is not None:
            data, indices = backend.narrowed(data, 0, checks.add_indices(indices, data.shape[0]))
        if isinstance(by, Ids) and count is None:
            by = by._replace(bound=checks.survey()[0].largest + 1)

        before, after = terms_shape[:axis], terms_shape[axis + len(ids_shape) :]
        layout = Layout(data, indices, weights, before, ids_shape, after)
        out = _reductions.compute(backend, reduction, layout, by)
        checks.finish(kernels_ran=out.size > 0)
        return out
