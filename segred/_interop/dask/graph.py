"""Builds a reduction's graph. Blocks of the other axes share the work on the ids, and are otherwise independent."""

import itertools
import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from segred._core.dtypes import native
from segred._core.records import RUN
from segred._interop.dask import chain, tasks
from segred._interop.dask.chunks import aligned, keeps_rows, rows_per_chunk, segments_per_block
from segred._interop.dask.tables import joined
from segred._interop.dask.tree import Graph, Key, Tree
from segred._ops.reduce.primitives import Reduce
from segred._runtime.adapters import Spec
from segred._runtime.ids import AnyIds


def lazy_reduction(call: Reduce, data: Any, weights: Any, ids: Any) -> da.Array:
    """The three arrays, each a Dask array, an ndarray or None, stand for those of the call."""
    (spec,), axis, count, bound = call.specs(), call.axis, int(call.by.size), call.by.known_bound
    if not spec.size:
        return _only_checking(call, spec, aligned(call.replace(axis=0), None, None, ids)[2])
    data, weights, ids = aligned(call, data, weights, ids)
    chunks = ids.chunks if data is None else data.chunks
    row_bytes = spec.dtype.itemsize * math.prod(max(each) for i, each in enumerate(chunks) if i != axis)
    rows = rows_per_chunk(ids, row_bytes)
    block_length = segments_per_block(bound, rows, ids.npartitions, row_bytes)
    lengths = (block_length,) * (bound // block_length) + (bound % block_length,) * (bound % block_length > 0)
    out_chunks = *chunks[:axis], lengths, *chunks[axis + 1 :]

    if call.operation == "count" and not call.skipna:  # the data is loaded only if its chunks' sizes must be checked
        ones = partial(tasks.full_like, np.ones((), spec.dtype))
        data = data.map_blocks(ones, meta=np.empty((0,) * data.ndim, spec.dtype)) if math.isnan(data.size) else None
    loaders = chain.loaders(data, weights, ids) if chain.suits(call, rows) else None
    data_type, weights_type = (None if each is None else native(each.dtype) for each in (data, weights))
    job = tasks.Job(
        call.reduction, bool(call.deterministic), count, axis, data_type, weights_type, bound if loaders else 0
    )
    count = min(count, rows * ids.npartitions)  # a guess, if it is unknown
    token, graph = tokenize(repr((job, tasks.IdRule.of(call.by), out_chunks)), data, weights, ids), Graph()
    name, groups = f"segment-{call.operation}-{token}", _add_groups(graph, token, call.by, ids)
    earlier: list[Any] = [None] * len(groups)
    if keeps_rows(call) and not (job.reduction.exact or job.carried_segments):
        earlier = _add_earlier_counts(graph, token, groups, -(-min(bound, count) // rows))

    # A segment shrinks to about a run's worth of rows, or to one.
    parts = -(-min(count, bound * (RUN if keeps_rows(call) else 1)) // rows)
    merging = Tree(1, 1) if job.carried_segments else Tree(len(groups), max(1, min(parts, bound)))
    sorting = Tree(merging.parts, len(lengths), block_length)
    for others in itertools.product(*(range(len(each)) for i, each in enumerate(chunks) if i != axis)):
        places = [(*others[:axis], i, *others[axis:]) for i in range(max(len(groups), len(lengths)))]
        leaves = [
            (partial(tasks.started, job), *of_ids, _key_of(data, place), _key_of(weights, place))
            for place, *of_ids in zip(places, groups, earlier, strict=False)
        ]
        if loaders:
            leaves = [chain.add_chain(graph, (f"carry-{token}", *others), leaves, loaders)]
        states = merging.build(graph, (f"merge-{token}", *others), leaves, tasks.share_of_state, tasks.merged_states)
        results = [(partial(tasks.finished, job), state) for state in states]
        tables = sorting.build(graph, (f"results-{token}", *others), results, tasks.share_of_table, joined)
        for place, table in zip(places, tables, strict=False):
            shape = tuple(each[i] for each, i in zip(out_chunks, place, strict=True))
            graph[name, *place] = partial(tasks.block, job, place[axis] * block_length, shape), table
    layers = HighLevelGraph.from_collections(name, graph, [each for each in (data, weights, ids) if each is not None])
    return da.Array(layers, name, out_chunks, meta=np.empty((0,) * len(out_chunks), spec.dtype))


def _only_checking(call: Reduce, spec: Spec, ids: da.Array) -> da.Array:
    token, graph = tokenize(repr((tasks.IdRule.of(call.by), spec.shape, spec.dtype)), ids), Graph()
    name, groups = f"segment-{call.operation}-{token}", _add_groups(graph, token, call.by, ids)
    graph[name, *[0] * len(spec.shape)] = partial(tasks.nothing, spec.shape, spec.dtype), [(len, key) for key in groups]
    layers = HighLevelGraph.from_collections(name, graph, [ids])
    return da.Array(layers, name, tuple(zip(spec.shape)), meta=np.empty((0,) * len(spec.shape), spec.dtype))


def _key_of(array: da.Array | None, place: tuple[int, ...]) -> Key | None:
    """Weights may lack the last axes, and have only one block along others."""
    if array is None:
        return None
    return array.name, *(min(i, blocks - 1) for i, blocks in zip(place, array.numblocks, strict=False))


def _add_groups(graph: Graph, token: str, by: AnyIds, ids: da.Array) -> list[Key]:
    keys: list[Key] = [(f"group-{token}", i) for i in range(ids.npartitions)]
    rule, sizes = tasks.IdRule.of(by), ids.chunks[0]
    starts = list(itertools.accumulate(sizes, initial=0))
    for i, key in enumerate(keys):
        before, earlier = (f"before-{token}", i), (ids.name, i - 1)
        if not (i and by.rule.validate and (by.rule.ascending or math.isnan(starts[i]))):
            graph[key] = partial(tasks.grouped, rule, tasks.Before(starts[i] if by.rule.validate else 0)), (ids.name, i)
            continue
        if math.isnan(starts[i - 1]):  # only the chunks themselves tell where this one starts
            graph[before] = tasks.after, (before[0], i - 1), earlier
        else:
            graph[before] = partial(tasks.after, tasks.Before(starts[i - 1])), earlier
        graph[key] = partial(tasks.grouped, rule), before, (ids.name, i)
    return keys


def _add_earlier_counts(graph: Graph, token: str, groups: list[Key], parts: int) -> list[Any]:
    """Give each chunk its segments' counts in the chunks before it: a prefix sum, up a tree and down again.

    With few segments, a chunk waits for no later one, so that the data can stream.
    """
    tree, up, down = Tree(len(groups), max(1, parts)), f"count-{token}", f"earlier-{token}"
    tree.build(graph, (up,), [(tasks.counts, key) for key in groups], tasks.share_of_table, tasks.merged_counts)
    for level in range(tree.height + 1):
        for node in tree.nodes(level):
            sources = [(down, *each) for each in tree.parents(node)]
            sources += [(up, *each) for each in tree.elder_siblings(node)]
            graph[down, *node] = tasks.earlier_counts, sources, (up, *node) if tree.splits(level) else None
    return [(down, *node) for node in tree.nodes(0)]
