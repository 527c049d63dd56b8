"""Median time of a float32 sum, with deterministic=True and validation on."""

from collections.abc import Iterator

import jax
import torch

import segred
from bench.cases import HEADLINE, OTHERS, Case
from bench.race import Contestants, race


def contestants(case: Case) -> Contestants:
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
        yield race(case, contestants(case))
