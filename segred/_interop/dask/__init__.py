"""Reductions of Dask arrays, with the bits of the same call in memory.

Each chunk shrinks its terms as far as the arithmetic allows. Neighbouring chunks then merge in a tree, which also
deals the segments out to parts of about a chunk's size. A second tree sorts the parts' results into blocks.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import dask.array as da
import numpy as np

from segred._core.arrays import Shape
from segred._core.dtypes import DType
from segred._interop.dask import tasks
from segred._interop.dask.chunks import UNKNOWN, without_empty_chunks
from segred._interop.dask.graph import lazy_reduction
from segred._interop.dask.variance import lazy_variance
from segred._ops.pointwise import Map
from segred._ops.reduce.primitives import Reduce
from segred._ops.segments import OffsetsToIds
from segred._ops.statistics.primitives import Statistic
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, Spec
from segred._runtime.dispatch import apply, values_of
from segred._runtime.ids import GroupedIds, PlainIds, with_known_bound
from segred._runtime.primitive import Primitive


class _Dask(Adapter):
    level = 2**62  # it sees a call first, to refuse an operand that another library tracks

    def require_usable(self, raw: da.Array, name: str) -> None:
        if type(raw._meta) is not np.ndarray:
            raise TypeError(f"{name} must have chunks that are NumPy arrays, not {type(raw._meta).__name__}")

    def describe(self, raw: da.Array) -> tuple[Shape, DType]:
        return tuple(UNKNOWN if math.isnan(length) else length for length in raw.shape), raw.dtype

    def is_on_gpu(self, raw: da.Array) -> bool:
        return False

    def is_concrete(self, raw: da.Array) -> bool:
        return False

    def placed_like(self, operand: Operand, like: da.Array) -> Any:
        return operand.raw

    def reshape(self, raw: da.Array, shape: Shape) -> da.Array:
        if UNKNOWN not in shape:
            return without_empty_chunks(raw).reshape(shape)
        # Only weights come here, to gain and lose axes of length 1.
        squeezed = raw[tuple(0 if length == 1 else slice(None) for length in raw.shape)]
        return squeezed[tuple(None if length == 1 else slice(None) for length in shape)]

    def full(self, scalar: Operand, is_weak: bool, shape: Shape, like: da.Array) -> da.Array:
        meta = np.empty((0,) * like.ndim, scalar.dtype)
        return like.map_blocks(functools.partial(tasks.full_like, scalar.raw), meta=meta)

    def apply(self, call: Primitive) -> Sequence[da.Array]:
        def plain(operand: Operand | None, name: str) -> Any:
            if operand is None or self.owns(operand):
                return operand and without_empty_chunks(operand.raw)
            if operand.is_concrete() and operand.is_on_gpu():
                raise ValueError(f"{name} is on a GPU, and so cannot go with a Dask array")
            return values_of(operand, name)

        if isinstance(call, Map) and not call.x.shape and UNKNOWN not in call.shape:  # a scalar for each row
            return [da.broadcast_to(call.x.raw, call.shape)]
        if isinstance(call, Map):  # a conversion to a reduction's dtype
            meta = np.empty((0,) * len(call.shape), call.dtype)
            return [call.x.raw.map_blocks(tasks.converted, call.dtype, meta=meta)]
        call = cast(Reduce | Statistic, with_known_bound(call))
        by, bound = call.by, call.by.known_bound
        is_rebuilt = isinstance(by, GroupedIds) and not by.trusted
        ids = plain(apply(OffsetsToIds(by)) if by.values is None or is_rebuilt else by.values, by.rule.argument)
        data, by = plain(call.data, "data"), PlainIds(Spec(by.shape, ids.dtype), bound, by.rule)
        if isinstance(call, Statistic):
            return [lazy_variance(call.replace(by=by), data, ids)]
        return [lazy_reduction(call.replace(by=by), data, plain(call.weights, "weights"), ids)]


ADAPTERS["dask.array"] = _Dask()
