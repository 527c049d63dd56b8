"""Median time of a float32 sum, with deterministic=True and validation on."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

import segred
from bench.cases import HEADLINE, OTHERS, Case

ROUNDS = 21
PAUSE = 0.02  # seconds, so that one contestant's threads stop spinning before the next one starts


def contestants(case: Case) -> dict[str, Callable[[], Any]]:
    """Each peer gets its own kind of array, and is told all that it can use."""
    data, ids = case.build()
    jax_data, jax_ids = (jax.device_put(each, jax.devices("cpu")[0]) for each in (data, ids))
    jitted = jax.jit(lambda d, i: jax.ops.segment_sum(d, i, case.segments, indices_are_sorted=case.ids == "sorted"))
    torch_data, torch_ids = torch.from_numpy(data), torch.from_numpy(ids).long()
    return {
        "segred": lambda: getattr(segred, case.function)(data, ids, case.segments, deterministic=True),
        "JAX": lambda: jitted(jax_data, jax_ids).block_until_ready(),
        "PyTorch": lambda: torch.zeros(case.segments, *data.shape[1:]).index_add_(0, torch_ids, torch_data),
    }


def measure() -> Iterator[dict[str, str]]:
    for case in HEADLINE + OTHERS:
        calls = contestants(case)
        ours = calls["segred"]()
        for call in calls.values():
            np.testing.assert_allclose(np.asarray(call()), ours, atol=1e-4 * np.abs(ours).max())
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                time.sleep(PAUSE)
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(each) for name, each in times.items()}
        ratio = min(medians["JAX"], medians["PyTorch"]) / medians["segred"]
        cells = {name: f"{1000 * median:.1f} ms" for name, median in medians.items()}
        yield {"Case": str(case), **cells, "Best peer / segred": f"{ratio:.2f}"}
