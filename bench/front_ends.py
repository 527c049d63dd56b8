"""One tiny call through each front end, beside `np.add.at`."""

import functools
import importlib.util
from typing import Any

import numpy as np

import segred

from .cases import Reduction
from .peers import Call

CASE = Reduction(100, 8, 10)
_LIBRARIES = {
    **dict.fromkeys(["np.add.at", "NumPy", "vjp and pullback"], "numpy"),
    **dict.fromkeys(["PyTorch", "PyTorch, with backward", "PyTorch, compiled"], "torch"),
    **dict.fromkeys(["JAX", "JAX, jitted"], "jax"),
}
NAMES = list(_LIBRARIES)


def _total(data: Any, ids: Any) -> Any:
    return segred.unsorted_segment_sum(data, ids, 10, deterministic=True)


def prepare(case: Reduction, device: str, name: str) -> Call:
    (data, ids), library = case.inputs(), _LIBRARIES[name]
    if not importlib.util.find_spec(library):
        raise NotImplementedError(f"{library} is not installed")
    if library == "torch":
        import torch

        data, ids = torch.tensor(data, requires_grad="backward" in name), torch.tensor(ids)
        if data.requires_grad:
            cotangent = torch.ones(10, 8)
            return lambda: torch.autograd.grad(_total(data, ids), data, cotangent)
        return functools.partial(torch.compile(_total, fullgraph=True) if "compiled" in name else _total, data, ids)
    if library == "jax":
        import jax

        arrays = jax.device_put((data, ids), jax.devices("cpu")[0])
        function = jax.jit(_total) if "jitted" in name else _total
        return lambda: function(*arrays).block_until_ready()
    calls: dict[str, Call] = {
        "np.add.at": lambda: np.add.at(np.zeros((10, 8), np.float32), ids, data),
        "NumPy": functools.partial(_total, data, ids),
        "vjp and pullback": lambda: segred.vjp(lambda x: _total(x, ids), data)[1](data[:10]),
    }
    return calls[name]
