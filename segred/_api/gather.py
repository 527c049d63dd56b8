"""Selects rows by index: the transpose of an unsorted segment sum."""

from typing import Any

from segred._api.entry import entry
from segred._api.segments import Segments, index_of, kept_ids
from segred._determinism import as_flag
from segred._dispatch import apply, settle
from segred._dtypes import native
from segred._operands.arguments import as_axis
from segred._operands.arrays import as_array, exported, require_together
from segred._primitives.index import Index
from segred._primitives.sums import Gather


@entry
def gather(
    params: Any, indices: Any, axis: int = 0, *, deterministic: bool | None = None, validate: bool = True
) -> Any:
    """Return ``numpy.take(params, indices, axis)``, on the device of `params`.

    Args:
        params: An array of any numeric dtype, whose values are copied bit for bit.
        indices: Integers of any shape. A negative one, or one too large, is an `IndexError`. A `Segments` of at most
            ``params.shape[axis]`` segments stands for its ids, and a row that it drops comes out as zeros.
        axis: The axis of `params` that the axes of `indices` replace.
        deterministic: The setting of the gradient, which is an unsorted segment sum.
        validate: If false, the indices go unchecked, and one out of range gives zeros.

    >>> segred.gather([[1, 2], [3, 4]], [1, 1, 0])
    array([[3, 4],
           [3, 4],
           [1, 2]])
    """
    params = as_array(params, "params")
    axis, is_grouped = as_axis(axis, "params", params.shape), isinstance(indices, Segments)
    length = params.shape[axis]
    rows = index_of(indices, "indices", None if is_grouped else length, as_flag(validate, "validate"))
    require_together({"params": params, "indices": rows.given})
    setting = settle(deterministic, [params, rows.given])
    if rows.limit > length:
        raise ValueError(f"indices is a Segments of {rows.bound}, but params has {length} along axis {axis}")
    if rows.limit < length:  # the gradient needs more segments than it has
        rows, setting = Index(rows.name, rows.shape, length, kept_ids(rows)), True
    return exported(apply(Gather(params, None, rows, axis, native(params.dtype), setting)))
