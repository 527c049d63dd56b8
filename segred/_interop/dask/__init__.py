"""Reductions of Dask arrays, with the bits of the same call in memory.

Each chunk shrinks its terms as far as the arithmetic allows. Neighbouring chunks then merge in a tree, which also
deals the segments out to parts of about a chunk's size. A second tree sorts the parts' results into blocks.
"""

from collections.abc import Sequence
from typing import Any, cast

import dask.array as da
import numpy as np

from segred._core.arrays import Shape
from segred._interop.dask import tasks
from segred._interop.dask.chunks import without_empty_chunks
from segred._interop.dask.graph import lazy_reduction
from segred._ops.pointwise import Map
from segred._ops.reduce.primitives import Reduce
from segred._ops.segments import OffsetsToIds
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, Spec
from segred._runtime.dispatch import apply, values_of
from segred._runtime.ids import GroupedIds, PlainIds, with_known_bound
from segred._runtime.primitive import Primitive


class _Dask(Adapter):
    level = 2**62  # it sees a call first, to refuse an operand that another library tracks

    def require_usable(self, raw: da.Array, name: str) -> None:
        if type(raw._meta) is not np.ndarray:
            raise TypeError(f"{name} must have chunks that are NumPy arrays, not {type(raw._meta).__name__}")
        if np.isnan(raw.size):
            raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")

    def is_on_gpu(self, raw: da.Array) -> bool:
        return False

    def is_concrete(self, raw: da.Array) -> bool:
        return False

    def placed_like(self, operand: Operand, like: da.Array) -> Any:
        return operand.raw

    def reshape(self, raw: da.Array, shape: Shape) -> da.Array:
        return without_empty_chunks(raw).reshape(shape)

    def apply(self, call: Primitive) -> Sequence[da.Array]:
        def plain(operand: Operand | None, name: str) -> Any:
            if operand is None or self.owns(operand):
                return operand and without_empty_chunks(operand.raw)
            if operand.is_concrete() and operand.is_on_gpu():
                raise ValueError(f"{name} is on a GPU, and so cannot go with a Dask array")
            return values_of(operand, name)

        if isinstance(call, Map):  # a conversion to a reduction's dtype
            meta = np.empty((0,) * len(call.shape), call.dtype)
            return [call.x.raw.map_blocks(tasks.converted, call.dtype, meta=meta)]
        call = cast(Reduce, with_known_bound(call))
        by, bound = call.by, call.by.known_bound
        is_rebuilt = isinstance(by, GroupedIds) and not by.trusted
        ids = plain(apply(OffsetsToIds(by)) if by.values is None or is_rebuilt else by.values, by.rule.argument)
        data, weights = plain(call.data, "data"), plain(call.weights, "weights")
        return [
            lazy_reduction(call.replace(by=PlainIds(Spec(by.shape, ids.dtype), bound, by.rule)), data, weights, ids)
        ]


ADAPTERS["dask.array"] = _Dask()
