"""Sums over only the ids that are present."""

from typing import Any

from segred import _reductions
from segred._arguments import as_ids_axis
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for
from segred._dtypes import native
from segred._reductions import Layout
from segred._segments import ids_from
from segred._validation import Checks


def unique_segment_sum(
    data: Any, segment_ids: Any, *, deterministic: bool | None = None, validate: bool = True
) -> tuple[Any, Any]:
    """Return the ids that are present, in ascending order, and the sum of each one's rows.

    This is the sparse form of a gather's gradient: neither time nor memory depends on how large the ids are.
    `segment_ids` has the shape of the first axes of `data`, or is a `Segments`. Rows with a negative id are dropped,
    and an id of 2**63 - 1 or more is an `IndexError`. An array of ids keeps its dtype. The sums have the bits of a
    deterministic `unsorted_segment_sum`, whatever `deterministic` is.

    >>> segred.unique_segment_sum([1.0, 2.0, 4.0], [10**15, 7, 10**15])
    (array([               7, 1000000000000000]), array([2., 5.]))
    """
    is_deterministic(deterministic, of_segments=True)  # only to refuse a bad setting
    validate, data, given = as_flag(validate, "validate"), as_array(data, "data"), ids_from(segment_ids, "segment_ids")
    as_ids_axis(0, data.shape, given.shape)
    layout = Layout(data, None, None, (), given.shape, data.shape[len(given.shape) :])
    with backend_for({"data": data, "segment_ids": given}) as backend:
        checks = Checks(backend, validate)
        present, by, faulty = backend.unique(checks.add("segment_ids", given, None, may_drop=True))
        if faulty and validate:
            checks.survey()
        sums = _reductions.compute(backend, _reductions.plan("sum", native(data.dtype)), layout, by)
        return backend.export(backend.copy(present, native(given.dtype)), present.shape), sums
