"""Sums over only the ids that are present."""

from typing import Any

from segred._api.conversion import data_for
from segred._api.entry import entry
from segred._api.segments import index_of
from segred._determinism import SEGMENTS, as_flag
from segred._dispatch import apply, apply_all, copied, place_of, placed_like, settle
from segred._dtypes import native, position_type
from segred._operands.arguments import as_dtype, as_ids_axis
from segred._operands.arrays import as_array, exported, is_on_gpu, require_together
from segred._primitives import folds
from segred._primitives.index import Index
from segred._primitives.structure import Unique
from segred._primitives.sums import Reduce


@entry
def unique_segment_sum(
    data: Any,
    segment_ids: Any,
    *,
    dtype: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: bool = True,
) -> tuple[Any, Any]:
    """Return the ids that are present, in ascending order, and the sum of each one's rows.

    This is the sparse form of a gather's gradient: neither time nor memory depends on how large the ids are.
    `segment_ids` has the shape of the first axes of `data`, or is a `Segments`. Rows with a negative id are dropped,
    and an id of 2**63 - 1 or more is an `IndexError`. An array of ids keeps its dtype. The sums have the type and the
    bits of a deterministic or an `exact` `unsorted_segment_sum`, whatever `deterministic` is.

    >>> segred.unique_segment_sum([1.0, 2.0, 4.0], [10**15, 7, 10**15])
    (array([               7, 1000000000000000]), array([2., 5.]))
    """
    data, by = (
        as_array(data, "data"),
        index_of(segment_ids, "segment_ids", None, as_flag(validate, "validate"), may_drop=True),
    )
    as_ids_axis(0, data.shape, by.shape)
    require_together({"data": data, "segment_ids": by.given})
    setting = settle(deterministic, [data], SEGMENTS, exact)
    out = folds.sum_type(data.dtype) if dtype is None else as_dtype(dtype)
    data = data_for(data, "data", out)
    by, grouped = by._replace(bound=by.limit), bool(is_on_gpu(by.given))
    present, *parts = apply_all(
        Unique(by, grouped, position_type(by.limit) if by.ids is None else native(by.ids.dtype))
    )
    ranks = Index(by.name, by.shape, present.shape[0], *((None, *parts) if grouped else parts))
    sums = Reduce("sum", data, None, None, ranks, 0, out, setting if exact else True)
    if place_of(present) != place_of(data):  # a copy is a result of the data's library, in a type that it holds
        present = copied(placed_like(present, data))
    return exported(present), exported(apply(sums))
