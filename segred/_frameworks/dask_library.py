"""Dask arrays in, and lazy ones out."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from segred._dask import tasks
from segred._dask.chunks import without_empty_chunks
from segred._dask.graph import lazy_reduction
from segred._dispatch import apply, with_known_bound
from segred._engine.records import Array, Shape
from segred._operands.arrays import natively
from segred._operands.devices import on_host
from segred._operands.library import Library
from segred._primitives.pointwise import Map
from segred._primitives.structure import Members


class _Dask(Library):
    level = 2**62  # it sees a call first, to refuse an operand that another library tracks

    def require_usable(self, raw: da.Array, name: str) -> None:
        if type(raw._meta) is not np.ndarray:
            raise TypeError(f"{name} must have chunks that are NumPy arrays, not {type(raw._meta).__name__}")
        if np.isnan(raw.size):
            raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")

    def is_on_gpu(self, raw: da.Array) -> bool:
        return False

    def is_inert(self, raw: da.Array) -> bool:
        return False

    def placed_like(self, array: Array, like: da.Array) -> Any:
        return array

    def reshape(self, raw: da.Array, shape: Shape) -> da.Array:
        return without_empty_chunks(raw).reshape(shape)

    def apply(self, call: Any) -> Sequence[da.Array]:
        def plain(array: Array, name: str) -> Any:
            if array is None or self.wraps(array):
                return array and without_empty_chunks(array.raw)
            if not on_host(array := natively(array, name)):
                raise ValueError(f"{name} is on a GPU, and so cannot go with a Dask array")
            return array

        if isinstance(call, Map):  # a conversion to a reduction's dtype
            meta = np.empty((0,) * len(call.shape), call.dtype)
            return [call.x.raw.map_blocks(tasks.converted, call.dtype, meta=meta)]
        by = with_known_bound(call).by
        ids = plain(apply(Members(by)) if by.ids is None or not by.trusted else by.ids, by.name)
        by = by._replace(bound=by.known_bound, ids=None, offsets=None, order=None, trusted=True)
        data, weights = plain(call.data, "data"), plain(call.weights, "weights")
        return [lazy_reduction(call._replace(by=by), data, weights, ids)]


LIBRARY = _Dask()
