"""A Dask sum over generated data that is four times the workers' combined memory limit, beside flox."""

import dataclasses
import functools
import importlib.util
from typing import Any

import numpy as np

import segred

from .cases import Reduction
from .peers import Call

_WORKERS, _WORKER_BYTES, _CHUNK_BYTES = 2, 10**9, 32 * 10**6
CASES = [
    Reduction(4 * _WORKERS * _WORKER_BYTES // (4 * 64), 64, segments, spread)
    for segments, spread in ((1000, "uniform"), (10_000, "Zipf"))
]
NAMES = "deterministic", "exact", "nondeterministic", "flox"


@functools.cache
def _client() -> Any:
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "ERROR"}
    return Client(n_workers=_WORKERS, threads_per_worker=1, memory_limit=_WORKER_BYTES, set_as_default=False, **options)


def _chunk(case: Reduction, which: int, block_id: tuple[int, ...]) -> Any:
    """Drawing new values for every chunk would take longer than summing them."""
    return np.roll(case.inputs()[which], block_id[0] * (which + 1), 0)


def _lazy_sum(case: Reduction, name: str) -> Any:
    import dask.array as da

    chunks = max(4, case.rows * case.width * 4 // _CHUNK_BYTES)
    one = Reduction(case.rows // chunks, case.width, case.segments, case.spread)
    rows = (one.rows,) * chunks
    data = da.map_blocks(_chunk, one, 0, chunks=(rows, (case.width,)), meta=np.empty((0, 0), np.float32))
    ids = da.map_blocks(_chunk, one, 1, chunks=(rows,), meta=np.empty(0, np.int32))
    if name != "flox":
        options = {"deterministic": name == "deterministic", "exact": name == "exact"}
        return segred.unsorted_segment_sum(data, ids, case.segments, **options)
    import flox

    return flox.groupby_reduce(data.T, ids, func="sum", expected_groups=np.arange(case.segments), fill_value=0)[0].T


@functools.cache
def _expected(case: Reduction) -> Any:
    return _client().compute(_lazy_sum(case, "nondeterministic")).result()


def _checked_sum(case: Reduction, name: str, want: Any) -> None:
    got = _client().compute(_lazy_sum(case, name)).result()
    np.testing.assert_allclose(got, want, rtol=1e-2, atol=1e-4 * abs(want).max())


def prepare(case: Reduction, device: str, name: str) -> Call:
    if not all(map(importlib.util.find_spec, ["distributed", *["flox"] * (name == "flox")])):
        raise NotImplementedError("distributed, or flox, is not installed")
    smaller = dataclasses.replace(case, rows=case.rows // 16)  # enough to warm the workers up
    _checked_sum(smaller, name, _expected(smaller))
    return functools.partial(_checked_sum, case, name, _expected(case))
