"""Chooses the chunks of a reduction's operands and of its result."""

import math
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from segred._core.records import RUN, UNSCALED
from segred._interop.dask.partials import needs_order
from segred._ops.reduce.primitives import Reduce

_MOST_BLOCKS = 1 << 17


class _Unknown(int):
    def __repr__(self) -> str:
        return "nan"


UNKNOWN = _Unknown(1 << 47)  # stands for the length of an axis whose chunks have unknown sizes, and exceeds it


def without_empty_chunks(array: da.Array) -> da.Array:
    """Dask cannot reshape an array that has any. Those along an axis of unknown length stay."""
    known = (axis for axis, length in enumerate(array.shape) if not math.isnan(length))
    return array.rechunk({axis: tuple(filter(None, array.chunks[axis])) or (0,) for axis in known})


def rows_per_chunk(ids: da.Array, row_bytes: int) -> int:
    """Chunks of unknown size are taken to be as large as Dask would make them."""
    return max(1, _chunk_bytes() // row_bytes) if math.isnan(ids.size) else max(1, *ids.chunks[0])


def keeps_rows(call: Reduce) -> bool:
    """Tell whether a segment's terms may travel unfolded. Even a mean of integers may take sums of floats."""
    fold, epilogue, *_ = call.reduction
    return bool(call.deterministic and (fold.exact or needs_order(fold) or epilogue.scaling != UNSCALED))


def aligned(call: Reduce, data: Any, weights: Any, ids: Any) -> tuple[Any, Any, da.Array]:
    """Merge the ids' axes into one, and give all the chunks of the first Dask array along it."""
    axis, along, count = call.axis, call.by.shape, call.by.size
    if any(each is not None and math.isnan(each.size) for each in (data, weights, ids)):
        return _aligned_unknown(axis, data, weights, ids)

    def flat(array: Any, axis: int) -> Any:
        if ids.ndim == 1 and len(along) != 1:  # they have been merged before
            return array
        before, after = array.shape[:axis], array.shape[axis + len(along) :]
        broadcast = da.broadcast_to if isinstance(array, da.Array) else np.broadcast_to
        if not count:
            return np.empty((*before, 0, *after), array.dtype)
        return broadcast(array, before + along + after).reshape((*before, count, *after))

    arrays = [None if each is None else flat(each, at) for each, at in ((data, axis), (weights, axis), (ids, 0))]
    lazy = (each.chunks[at] for each, at in zip(arrays, (axis, axis, 0), strict=True) if isinstance(each, da.Array))
    data, weights, ids = arrays
    chunks: list[Any] = [(count,)] if data is None else list(getattr(data, "chunks", None) or zip(data.shape))
    chunks[axis] = next(lazy, (count,))
    if keeps_rows(call):
        chunks = _narrowed(chunks, axis, count, call.reduction.fold.accumulator.itemsize)

    def chunked(array: Any, chunks: list[Any]) -> Any:
        if array is None:
            return None
        wanted = tuple(each if sum(each) == length else (1,) for each, length in zip(chunks, array.shape, strict=False))
        return array.rechunk(wanted) if isinstance(array, da.Array) else da.from_array(array, wanted)

    return chunked(data, chunks), chunked(weights, chunks), chunked(ids, chunks[axis:])


def _aligned_unknown(axis: int, data: Any, weights: Any, ids: da.Array) -> tuple[Any, Any, da.Array]:
    """Chunks of unknown size cannot be cut, so they must line up already. Tasks check their sizes."""
    for name, array, at in (("segment_ids", ids, 0), ("data", data, axis), ("weights", weights, axis)):
        if array is None:
            continue
        if ids.ndim > 1 or any(math.isnan(length) for i, length in enumerate(array.shape) if i != at):
            raise ValueError(
                f"{name} has shape {array.shape}, but only the axis of 1-D ids may have chunks of unknown size; "
                "call its compute_chunk_sizes() first"
            )
        if array.numblocks[at] != ids.npartitions:
            raise ValueError(
                f"{name} has {array.numblocks[at]} chunks of unknown size, but the ids have {ids.npartitions}; "
                "call compute_chunk_sizes() on both"
            )
    if weights is not None:
        weights = weights.rechunk(
            {i: data.chunks[i] for i, length in enumerate(weights.shape) if i != axis and length > 1}
        )
    return data, weights, ids


def _narrowed(chunks: list[Any], axis: int, count: int, item_bytes: int) -> list[Any]:
    """Halve the other axes' chunks until the rows that one segment may keep are no larger than a chunk."""
    others, chunks = [i for i in range(len(chunks)) if i != axis], list(chunks)

    def row_bytes() -> int:
        return item_bytes * math.prod(max(chunks[i]) for i in others)

    most = max(max(chunks[axis]) * row_bytes(), _chunk_bytes() // 4)
    while min(count, 2 * RUN) * row_bytes() > most and row_bytes() > item_bytes:
        widest = max(others, key=lambda i: max(chunks[i]))
        chunks[widest] = tuple(half for each in chunks[widest] for half in (each - each // 2, each // 2) if half)
    return chunks


def _chunk_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def segments_per_block(segments: int, rows: int, chunks: int, row_bytes: int) -> int:
    """Blocks are as long as the input's chunks, and no more in number, unless that would make them too large."""
    largest = max(1, _chunk_bytes() // row_bytes)
    length = min(max(rows, -(-segments // chunks)), largest, segments)
    if segments > length * _MOST_BLOCKS:
        raise MemoryError(
            f"{segments} segments need more than {_MOST_BLOCKS} chunks of {length * row_bytes:,} bytes; "
            "lower num_segments, or raise Dask's array.chunk-size"
        )
    return length
