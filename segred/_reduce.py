"""The one implementation behind every segment reduction: from the caller's arguments to a result of their kind."""

import math
from typing import Any

from segred import _arguments, _reductions, _validation
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for
from segred._dtypes import LARGEST_INT, native
from segred._engine import Array, Grouping, Ids, segment_count
from segred._segments import Segments, require_count

SORTED, UNSORTED, SPARSE = "segment_", "unsorted_segment_", "sparse_segment_"


def reduce_segments(
    family: str,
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
    deterministic, validate = is_deterministic(deterministic), as_flag(validate, "validate")
    data, count = as_array(data, "data"), _arguments.as_segment_count(num_segments)
    reduction = _reductions.plan(operation, native(data.dtype), family == UNSORTED, fill_value)
    if isinstance(segment_ids, Segments):
        require_count(segment_ids, count)
        grouping, count = segment_ids._grouping, segment_ids.num_segments
    else:
        grouping, segment_ids = None, _arguments.as_ids(segment_ids, "segment_ids")
    ids_shape = segment_ids.shape
    if family != UNSORTED and len(ids_shape) != 1:
        raise ValueError(f"segment_ids must be 1-D for {family}{operation}, not of shape {ids_shape}")
    if family == SPARSE:
        indices = _sparse_indices(indices, data, ids_shape)
        terms_shape = ids_shape + data.shape[1:]
    else:
        axis, terms_shape = _arguments.as_axis(axis, data.shape, ids_shape), data.shape
    before, after = terms_shape[:axis], terms_shape[axis + len(ids_shape) :]
    panels, length, width = math.prod(before), math.prod(ids_shape), math.prod(after)
    if weights is not None:
        weights = _arguments.as_weights(weights, data.dtype)
        weights = weights.reshape(_arguments.weights_shape(weights.shape, terms_shape, axis, ids_shape))

    placed_ids = segment_ids if grouping is None else grouping.offsets
    operands = {"data": data, "segment_ids": placed_ids, "indices": indices, "weights": weights}
    with backend_for(operands, deterministic) as backend:
        unchecked = []
        by: Ids | Grouping
        if grouping is None:
            unchecked.append(
                _validation.operand(
                    backend,
                    "segment_ids",
                    segment_ids,
                    LARGEST_INT if count is None else count,
                    may_drop=family == UNSORTED,
                    ascending=family != UNSORTED,
                    advice=_ADVICE[family].format(operation),
                )
            )
            by = unchecked[0].ids
        else:
            by = backend.adopt(grouping)
        if indices is not None:
            rows = _validation.operand(backend, "indices", indices, data.shape[0], may_drop=False, ascending=False)
            unchecked.append(rows)

        # A call waits for the device once: now if the result's size depends on it, or else when all work is queued.
        if count is None or not panels * count * width:
            if count is None or validate:
                surveys = _validation.inspect(backend, unchecked, validate)
            if count is None and isinstance(by, Ids):
                by = by._replace(bound=surveys[0].largest + 1)
            validate = False
        shape = (*before, segment_count(by), *after)
        if not math.prod(shape):
            return backend.export(backend.empty(shape, reduction.fold.out), shape)
        _arguments.require_room(backend, segment_count(by), panels * width * reduction.fold.out.itemsize)

        if indices is not None and validate:
            backend.screen(rows.ids)
        layout = _reductions.Layout(
            backend.panels(data, (panels, length if indices is None else data.shape[0], width)),
            None if indices is None else rows.ids.values,
            length,
            weights,
            *_weight_extent(weights, terms_shape, axis),
        )
        out = _reductions.reduce(backend, reduction, layout, by)
        if validate and unchecked and backend.saw_fault():
            _validation.inspect(backend, unchecked)
        return backend.export(out, shape)


_ADVICE = {
    SORTED: "; unsorted_segment_{} takes ids in any order",
    SPARSE: "; a Segments, or unsorted_segment_{} of data[indices], takes ids in any order",
    UNSORTED: "",
}


def _sparse_indices(value: Any, data: Array, ids_shape: tuple[int, ...]) -> Array:
    indices = _arguments.as_ids(value, "indices")
    if not data.shape:
        raise ValueError("data must have at least one axis for indices to select from")
    if indices.shape != ids_shape:
        raise ValueError(f"indices has shape {indices.shape}, but segment_ids has shape {ids_shape}")
    return indices


def _weight_extent(weights: Array | None, terms_shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], int]:
    """Return the shape that the weights are broadcast to, and the number of panels in it."""
    if weights is None:
        return (), 1
    shared = math.prod(weights.shape[:axis]) == 1
    panels = weights.shape[:axis] if shared else terms_shape[:axis]
    return panels + terms_shape[axis : len(weights.shape)], math.prod(panels)
