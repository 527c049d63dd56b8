"""Time of an unsorted sum of 100 x 8 float32 values through each front end, as the best of several batches of calls."""

import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

import segred
from bench.cases import Case

CALLS, BATCHES = 200, 15


def front_ends() -> dict[str, Callable[[], Any]]:
    data, ids = Case(100, 8, 10, "uniform").build()
    tensors, arrays = tuple(map(torch.from_numpy, (data, ids))), jax.device_put((data, ids), jax.devices("cpu")[0])
    leaf, cotangent = tensors[0].clone().requires_grad_(), torch.ones(10, 8)

    def total(data: Any, ids: Any) -> Any:
        return segred.unsorted_segment_sum(data, ids, 10, deterministic=True)

    compiled, jitted = torch.compile(total, fullgraph=True), jax.jit(total)
    return {
        "np.add.at": lambda: np.add.at(np.zeros((10, 8), np.float32), ids, data),
        "NumPy": lambda: total(data, ids),
        "NumPy, with segred.vjp and its pullback": lambda: segred.vjp(lambda x: total(x, ids), data)[1](data[:10]),
        "PyTorch": lambda: total(*tensors),
        "PyTorch, forward and backward": lambda: torch.autograd.grad(total(leaf, tensors[1]), leaf, cotangent),
        "PyTorch, compiled": lambda: compiled(*tensors),
        "JAX": lambda: total(*arrays).block_until_ready(),
        "JAX, jitted": lambda: jitted(*arrays).block_until_ready(),
    }


def measure() -> Iterator[dict[str, str]]:
    calls = front_ends()
    batches = [[timeit.timeit(call, number=CALLS) / CALLS for call in calls.values()] for _ in range(BATCHES)]
    best = np.min(batches, axis=0)
    for name, seconds in zip(calls, best, strict=True):
        yield {"Front end": name, "Time": f"{1e6 * seconds:.0f} µs", "Time / np.add.at": f"{seconds / best[0]:.1f}"}
