"""Picks the backend where arrays live."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._engine.backend import Backend
from segred._engine.records import Allocator, Array
from segred.cpu._backend import CpuBackend


def on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def backend_for(
    operands: Mapping[str, Array], deterministic: bool = True, allocator: Allocator | None = None
) -> Backend:
    """Return the GPU's backend if any operand is on a GPU."""
    if all(map(on_host, operands.values())):
        return CpuBackend(allocator)
    from segred.cuda._backend import CudaBackend

    return CudaBackend(operands, deterministic, allocator)


def download(array: Array) -> NDArray[Any]:
    with backend_for({"array": array}) as backend:
        return backend.download(array)
