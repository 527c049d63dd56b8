"""Whole training steps of unchanged PyTorch models, with `segred.torch.enable` and without; and sparse gradients."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cases import Case
from .peers import OURS, PEERS, Call

NAMES = OURS, "PyTorch", "PyTorch, deterministic"


@dataclass(frozen=True)
class GraphNetwork(Case):
    """Two of PyG's layers, a cross-entropy over the nodes, and Adam."""

    layer: str
    nodes: int
    edges: int
    features: int
    hidden: int
    sizes = ("nodes", "edges")
    grows = "edges"

    @property
    def name(self) -> str:
        return f"{self.layer}, {self.nodes:,} nodes, {self.edges:,} edges, {self.features} to {self.hidden} features"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        features = rng.standard_normal((self.nodes, self.features), np.float32)
        return features, rng.integers(0, self.nodes, (2, self.edges)), rng.integers(0, 7, self.nodes)


@dataclass(frozen=True)
class Table(Case):
    """Bags of an embedding table's rows, with a sparse gradient, and SGD."""

    rows: int
    width: int
    lookups: int
    bags: int
    sizes = ("rows", "lookups", "bags")
    grows = "lookups"

    @property
    def name(self) -> str:
        return f"table of {self.rows:,} x {self.width}, {self.lookups:,} lookups in {self.bags:,} bags"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        ids, table = np.sort(rng.integers(0, self.bags, self.lookups)), rng.random((self.rows, self.width), np.float32)
        return table, rng.integers(0, self.rows, self.lookups), ids, np.searchsorted(ids, np.arange(self.bags))


@dataclass(frozen=True)
class Uncoalesced(Case):
    """A product with a COO tensor that has duplicates, and its gradient. PyTorch coalesces the tensor for segred."""

    side: int
    entries: int
    sizes = ("side", "entries")
    grows = "entries"

    @property
    def name(self) -> str:
        return f"gradient of an uncoalesced tensor of {self.entries:,} entries"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        indices = rng.integers(0, self.side, (2, self.entries))
        return indices, rng.random(self.entries, np.float32), rng.random((self.side, 16), np.float32)


_GRAPH_SIZES = (2708, 10_556, 1433, 64), (30_000, 300_000, 64, 64)  # the first is Cora's
CASES = [
    *(GraphNetwork(layer, *sizes) for sizes in _GRAPH_SIZES for layer in ("GCN", "GAT", "SAGE")),
    Table(10_000_000, 16, 100_000, 4096),
]
SPARSE_CASES = [Table(500_000, 32, 5000, 256), Table(10_000_000, 16, 100_000, 4096), Uncoalesced(10_000, 200_000)]


def steps_per_turn(case: Case) -> int:
    """A lone small step would find threads asleep."""
    return min(20, 1 + 100_000 // getattr(case, case.grows))


@contextlib.contextmanager
def context(name: str) -> Iterator[None]:
    import torch

    import segred.torch

    torch.use_deterministic_algorithms(name == "PyTorch, deterministic")
    try:
        with segred.torch.enable() if name == OURS else contextlib.nullcontext():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def _steps(device: str, name: str) -> Any:
    if name not in PEERS[device] or not importlib.util.find_spec("torch_geometric"):
        raise NotImplementedError("this mode does not apply, or PyG is not installed")
    return importlib.import_module(".libraries.with_models", __package__)


def prepare(case: Case, device: str, name: str) -> Call:
    steps = _steps(device, name)
    return (steps.graph_network if isinstance(case, GraphNetwork) else steps.embedding_bag)(case, PEERS[device][name])


def prepare_sparse(case: Case, device: str, name: str) -> Call:
    steps, peer = _steps(device, name), PEERS[device][name]
    if isinstance(case, Uncoalesced):
        return steps.coo_gradient(case, peer, coalesces=name != OURS)
    return (steps.sparse_segment_sum if name == OURS else steps.embedding_bag)(case, peer)
