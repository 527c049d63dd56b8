"""The contestants. A module in libraries/ prepares a case in its best way: compiled, with inputs already converted.

That folder has no __init__.py, so that asv does not import libraries that may be missing.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from .cases import Case

OURS = "segred"
Call = Callable[[], Any]


class Peer(NamedTuple):
    module: str
    needs: str  # the package that must be installed
    device: str
    deterministic: bool = False


PEERS = {
    "cpu": {
        OURS: Peer("ours", "segred", "cpu", True),
        "NumPy": Peer("with_numpy", "numpy", "cpu"),
        "SciPy": Peer("with_scipy", "scipy", "cpu"),
        "numpy-groupies": Peer("with_groupies", "numpy_groupies", "cpu"),
        "PyTorch": Peer("with_torch", "torch", "cpu"),
        "PyTorch, embedding_bag": Peer("with_bags", "torch", "cpu"),
        "JAX": Peer("with_jax", "jax", "cpu"),
        "TensorFlow": Peer("with_tensorflow", "tensorflow", "cpu"),
    },
    "cuda": {
        OURS: Peer("ours", "segred", "cuda", True),
        "segred, atomic": Peer("ours", "segred", "cuda"),
        "PyTorch": Peer("with_torch", "torch", "cuda"),
        "PyTorch, deterministic": Peer("with_torch", "torch", "cuda", True),
        "PyTorch, embedding_bag": Peer("with_bags", "torch", "cuda"),
        "JAX": Peer("with_jax", "jax", "cuda"),
        "JAX, deterministic": Peer("with_jax", "jax", "cuda", True),
        "cuSPARSE": Peer("with_scipy", "cupy", "cuda"),
    },
}
NAMES = list(dict.fromkeys(name for on_device in PEERS.values() for name in on_device))


def prepare(case: Case, device: str, name: str) -> Call:
    """Return a contestant's call. A `NotImplementedError` means that it cannot take part."""
    peer = PEERS[device].get(name)
    if peer is None or not importlib.util.find_spec(peer.needs):
        raise NotImplementedError(f"{name} is not available on {device}")
    library = importlib.import_module(f".libraries.{peer.module}", __package__)
    builder = getattr(library, type(case).__name__.lower(), None)
    if builder is None:
        raise NotImplementedError(f"{name} has no such operation")
    return builder(case, peer)
