"""A tree that merges neighbouring inputs while it deals their rows out to parts, in n log n tasks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Key: TypeAlias = tuple[Any, ...]
Graph: TypeAlias = dict[Key, Any]
Node: TypeAlias = tuple[int, int, int]  # a level, a group of neighbouring inputs, and a range of parts

_FAN_BITS = 2
_FAN = 1 << _FAN_BITS


class Tree(NamedTuple):
    """Level 0 has a node for each input, and the last one for each part."""

    inputs: int
    parts: int
    segments_per_part: int = 0  # or 0 to deal segments out by a hash, which spreads any range of ids evenly

    @property
    def height(self) -> int:
        return -(-(max(self.inputs, self.parts) - 1).bit_length() // _FAN_BITS)

    def _shift(self, level: int) -> int:
        """A node holds the parts that agree but for this many bits."""
        return max(0, (self.parts - 1).bit_length() - _FAN_BITS * level)

    def _groups(self, level: int) -> int:
        return -(-self.inputs // _FAN**level)

    def _ranges(self, level: int) -> int:
        return ((self.parts - 1) >> self._shift(level)) + 1

    def nodes(self, level: int) -> Iterator[Node]:
        return ((level, group, part) for group in range(self._groups(level)) for part in range(self._ranges(level)))

    def splits(self, level: int) -> int:
        """Return how many bits of the parts' numbers the step up from a level tells apart."""
        return self._shift(level) - self._shift(level + 1)

    def children(self, node: Node) -> list[Node]:
        level, group, part = node
        groups = range(group * _FAN, min((group + 1) * _FAN, self._groups(level - 1)))
        return [(level - 1, each, part >> self.splits(level - 1)) for each in groups]

    def parents(self, node: Node) -> list[Node]:
        level, group, part = node
        parts = range(part << self.splits(level), min(part + 1 << self.splits(level), self._ranges(level + 1)))
        return [(level + 1, group // _FAN, each) for each in parts] if level < self.height else []

    def elder_siblings(self, node: Node) -> list[Node]:
        level, group, part = node
        return [(level, each, part) for each in range(group - group % _FAN, group)]

    def rows_for(self, node: Node, segments: NDArray[Any]) -> NDArray[Any]:
        """Return the positions of those of a child's segments that go to this node."""
        if self.segments_per_part:
            parts = segments // np.int64(self.segments_per_part)
        else:
            parts = (segments.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % np.uint64(
                self.parts
            )
        return np.flatnonzero(parts >> self._shift(node[0]) == node[2])

    def build(
        self, graph: Graph, name: Key, leaves: Sequence[Any], select: Callable[..., Any], merge: Callable[..., Any]
    ) -> list[Key]:
        """Add tasks under the keys ``(*name, *node)``, and return those of the parts.

        ``select(rows_for, value)`` cuts a node's share from a child, so that only that travels. `merge` takes a list.
        """
        graph.update({(*name, *node): task for node, task in zip(self.nodes(0), leaves, strict=True)})
        for level in range(1, self.height + 1):
            for node in self.nodes(level):
                shares = [(*name, *child) for child in self.children(node)]
                for i, child in enumerate(shares if self.splits(level - 1) else ()):
                    shares[i] = f"share-{name[0]}", *name[1:], *node, i
                    graph[shares[i]] = partial(select, partial(self.rows_for, node)), child
                graph[*name, *node] = merge, shares
        return [(*name, *node) for node in self.nodes(self.height)]
