"""Builds a reduction's graph. Blocks of the other axes share the work on the ids, and are otherwise independent."""

import itertools
import math
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from segred._dask import tasks
from segred._dask.partials import needs_order
from segred._dask.tables import joined
from segred._dask.tree import Graph, Key, Tree
from segred._engine.records import RUN, UNSCALED
from segred._primitives.index import Index
from segred._primitives.sums import Reduce

_MOST_BLOCKS = 1 << 17


def lazy_reduction(call: Reduce, data: Any, weights: Any, ids: Any) -> da.Array:
    """The three arrays, each a Dask array, an ndarray or None, stand for those of the call."""
    (spec,), axis, count, bound = call.specs(), call.axis, call.by.size, call.by.limit
    if not spec.size:
        return da.empty(spec.shape, dtype=spec.dtype, chunks=-1)
    data, weights, ids = _aligned(call, data, weights, ids)
    chunks, rows = ids.chunks if data is None else data.chunks, max(1, *ids.chunks[0])
    row_bytes = spec.dtype.itemsize * math.prod(max(each) for i, each in enumerate(chunks) if i != axis)
    block_length = _block_length(bound, rows, ids.npartitions, row_bytes)
    lengths = (block_length,) * (bound // block_length) + (bound % block_length,) * (bound % block_length > 0)
    out_chunks = *chunks[:axis], lengths, *chunks[axis + 1 :]

    job = tasks.Job(call.reduction, bool(call.deterministic), count, axis)
    token, graph = tokenize(repr((job, call.by, out_chunks)), data, weights, ids), Graph()
    name, groups = f"segment-{call.operation}-{token}", _add_groups(graph, token, call.by, ids)
    ranked = _keeps_rows(call) and not job.reduction.exact
    earlier = (
        _add_earlier_counts(graph, token, groups, -(-min(bound, count) // rows)) if ranked else [None] * len(groups)
    )

    # A segment shrinks to about a run's worth of rows, or to one.
    parts = -(-min(count, bound * (RUN if _keeps_rows(call) else 1)) // rows)
    merging = Tree(len(groups), max(1, min(parts, bound)))
    sorting = Tree(merging.parts, len(lengths), block_length)
    for others in itertools.product(*(range(len(each)) for i, each in enumerate(chunks) if i != axis)):
        places = [(*others[:axis], i, *others[axis:]) for i in range(max(len(groups), len(lengths)))]
        leaves = [
            (partial(tasks.started, job), *of_ids, _key_of(data, place), _key_of(weights, place))
            for place, *of_ids in zip(places, groups, earlier, strict=False)
        ]
        states = merging.build(graph, (f"merge-{token}", *others), leaves, tasks.share_of_state, tasks.merged_states)
        results = [(partial(tasks.finished, job.reduction), state) for state in states]
        tables = sorting.build(graph, (f"results-{token}", *others), results, tasks.share_of_table, joined)
        for place, table in zip(places, tables, strict=False):
            shape = tuple(each[i] for each, i in zip(out_chunks, place, strict=True))
            graph[name, *place] = partial(tasks.block, job, place[axis] * block_length, shape), table
    layers = HighLevelGraph.from_collections(name, graph, [each for each in (data, weights, ids) if each is not None])
    return da.Array(layers, name, out_chunks, meta=np.empty((0,) * len(out_chunks), spec.dtype))


def _keeps_rows(call: Reduce) -> bool:
    """Tell whether a segment's terms may travel unfolded. Even a mean of integers may take sums of floats."""
    fold, ending, _ = call.reduction
    return bool(call.deterministic and (fold.exact or needs_order(fold) or ending.scaling != UNSCALED))


def _aligned(call: Reduce, data: Any, weights: Any, ids: Any) -> tuple[Any, Any, da.Array]:
    """Merge the ids' axes into one, and give all the chunks of the first Dask array along it."""
    axis, along, count = call.axis, call.by.shape, call.by.size

    def flat(array: Any, axis: int) -> Any:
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
    chunks = [tuple(filter(None, each)) or (0,) for each in chunks]
    if _keeps_rows(call):
        chunks = _narrowed(chunks, axis, count, call.reduction.fold.accumulator.itemsize)

    def chunked(array: Any, chunks: list[Any]) -> Any:
        if array is None:
            return None
        wanted = tuple(each if sum(each) == length else (1,) for each, length in zip(chunks, array.shape, strict=False))
        return array.rechunk(wanted) if isinstance(array, da.Array) else da.from_array(array, wanted)

    return chunked(data, chunks), chunked(weights, chunks), chunked(ids, chunks[axis:])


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


def _block_length(segments: int, rows: int, chunks: int, row_bytes: int) -> int:
    """Blocks are as long as the input's chunks, and no more in number, unless that would make them too large."""
    largest = max(1, _chunk_bytes() // row_bytes)
    length = min(max(rows, -(-segments // chunks)), largest, segments)
    if segments > length * _MOST_BLOCKS:
        raise MemoryError(
            f"{segments} segments need more than {_MOST_BLOCKS} chunks of {length * row_bytes:,} bytes; "
            "lower num_segments, or raise Dask's array.chunk-size"
        )
    return length


def _key_of(array: da.Array | None, place: tuple[int, ...]) -> Key | None:
    """Weights may lack the last axes, and have only one block along others."""
    if array is None:
        return None
    return array.name, *(min(i, blocks - 1) for i, blocks in zip(place, array.numblocks, strict=False))


def _add_groups(graph: Graph, token: str, by: Index, ids: da.Array) -> list[Key]:
    keys: list[Key] = [(f"group-{token}", i) for i in range(ids.npartitions)]
    for i, start in enumerate(itertools.accumulate(ids.chunks[0][:-1], initial=0)):
        graph[keys[i]] = partial(tasks.grouped, by, start), (ids.name, i)
        if i and by.ascending and by.validate:
            graph[f"last-{token}", i] = tasks.last_id, (ids.name, i - 1)
            graph[keys[i]] += ((f"last-{token}", i),)
    return keys


def _add_earlier_counts(graph: Graph, token: str, groups: list[Key], parts: int) -> list[Any]:
    """Give each chunk its segments' counts in the chunks before it: a prefix sum, up a tree and down again.

    With few segments, a chunk waits for no later one, so that the data can stream.
    """
    tree, up, down = Tree(len(groups), max(1, parts)), f"count-{token}", f"earlier-{token}"
    tree.build(graph, (up,), [(tasks.counts, key) for key in groups], tasks.share_of_table, tasks.merged_counts)
    for level in range(tree.height + 1):
        for node in tree.nodes(level):
            sources = [(down, *each) for each in tree.parents(node)] + [
                (up, *each) for each in tree.elder_siblings(node)
            ]
            graph[down, *node] = tasks.earlier_counts, sources, (up, *node) if tree.splits(level) else None
    return [(down, *node) for node in tree.nodes(0)]
