"""A chain of tasks that pass the segments' open runs from chunk to chunk, in place of the rows that would travel.

A scheduler would load chunks faster than one chain can take them, and spill them. So each chunk is loaded by a copy of
its task, which waits for an earlier link.
"""

from typing import Any

import dask
import dask.array as da
from dask.core import flatten, get_dependencies

from segred._core.records import RUN
from segred._interop.dask.chunks import UNKNOWN
from segred._interop.dask.partials import levels_for, needs_order
from segred._interop.dask.tree import Graph, Key
from segred._ops.reduce.primitives import Reduce

_MOST_RUNS = 4  # of an average segment in a chunk. With more, few rows travel
_CHUNKS_AHEAD = 8


def suits(call: Reduce, rows: int) -> bool:
    """Tell whether chunks of this many rows are larger than the open runs, and hold few whole ones."""
    bound, is_ordered = call.by.known_bound, bool(call.deterministic) and needs_order(call.reduction.fold)
    fits = bound * levels_for(call.by.size) <= rows < bound * _MOST_RUNS * RUN
    return is_ordered and fits and not call.by.rule.ascending and UNKNOWN not in call.by.shape


def loaders(*arrays: da.Array | None) -> Graph | None:
    """Return the task of each chunk; or None if some need tasks of their own, which could not be held back."""
    found = Graph()
    for array in (each for each in arrays if each is not None):
        keys = list(flatten(array.__dask_keys__()))
        with dask.config.set({"optimization.fuse.active": False}):  # blockwise steps are fused all the same
            graph = dict(array.__dask_optimize__(array.__dask_graph__(), keys))
        if len({frozenset(get_dependencies(graph, key)) for key in keys}) > 1:
            return None
        found |= {key: graph[key] for key in keys}
    return found


def add_chain(graph: Graph, name: Key, links: list[Any], chunk_tasks: Graph) -> Any:
    """Give each link the one before as its second argument, hold its chunks back, and return the last."""
    for i, (start, groups, _, *operands) in enumerate(links):
        graph[_link(name, "gate", i)] = _nothing, (*name, i)

        def held(key: Any, i: int = i) -> Any:
            if i < _CHUNKS_AHEAD or key not in chunk_tasks:
                return key
            own = _link(name, key[0], i)
            graph[own] = _first, chunk_tasks[key], _link(name, "gate", i - _CHUNKS_AHEAD)
            return own

        group, ids = graph[groups]
        graph[own_groups := _link(name, "group", i)] = group, held(ids)
        graph[*name, i] = start, own_groups, (*name, i - 1) if i else None, *map(held, operands)
    return _first, (*name, len(links) - 1)


def _link(name: Key, step: str, number: int) -> Key:
    return f"{step}-{name[0]}", *name[1:], number


def _nothing(state: object) -> None:
    """Stands for a link, so that its state does not travel to where a chunk is loaded."""


def _first(value: Any, gate: None = None) -> Any:
    return value
