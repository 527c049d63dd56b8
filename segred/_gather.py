"""Selects rows by index: the transpose of an unsorted segment sum."""

import math
from typing import Any

from segred._arguments import as_axis, require_room
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for
from segred._dtypes import native
from segred._engine import terms_of
from segred._segments import Segments, ids_from
from segred._validation import Checks


def gather(
    params: Any, indices: Any, axis: int = 0, *, deterministic: bool | None = None, validate: bool = True
) -> Any:
    """Return ``numpy.take(params, indices, axis)``, on the device of `params`.

    Args:
        params: An array of any numeric dtype, whose values are copied bit for bit.
        indices: Integers of any shape. A negative one, or one too large, is an `IndexError`. A `Segments` of at most
            ``params.shape[axis]`` segments stands for its ids, and a row that it drops comes out as zeros.
        axis: The axis of `params` that the axes of `indices` replace.
        deterministic: Changes nothing here, since a gather does no arithmetic.
        validate: If false, the indices go unchecked, and one out of range gives zeros.

    >>> segred.gather([[1, 2], [3, 4]], [1, 1, 0])
    array([[3, 4],
           [3, 4],
           [1, 2]])
    """
    is_deterministic(deterministic)  # only to refuse a bad setting
    validate, params = as_flag(validate, "validate"), as_array(params, "params")
    axis = as_axis(axis, "params", params.shape)
    before, (rows, *after) = params.shape[:axis], params.shape[axis:]
    if isinstance(indices, Segments):
        validate = False
        if indices.num_segments > rows:
            raise ValueError(
                f"indices is a Segments of {indices.num_segments}, but params has {rows} along axis {axis}"
            )
    indices = ids_from(indices, "indices")
    shape, dtype = (*before, *indices.shape, *after), native(params.dtype)

    with backend_for({"params": params, "indices": indices}) as backend:
        require_room(backend, f"gathered values of shape {shape}", shape, dtype)
        checks = Checks(backend, validate)
        ids = checks.add("indices", indices, rows)
        if size := math.prod(shape):
            params, flat = backend.narrowed(params, axis, ids.values.reshape((ids.count,)))
            data = backend.panels(params, (math.prod(before), params.shape[axis], math.prod(after)))
            out = backend.gather(terms_of(data, flat, ids.count))
        else:
            out = backend.empty(shape, dtype)
        checks.finish(kernels_ran=size > 0)
        return backend.export(out, shape)
