"""Median time of a float32 sparse matmul, with deterministic=True. Every contestant has the same stored entries."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import segred
from bench.race import Contestants, race


class Case(NamedTuple):
    height: int
    inner: int
    columns: int
    entries: int
    spread: str  # of the entries: "2% of rows", "Zipf rows" or "Zipf rows and columns"

    def __str__(self) -> str:
        return f"{self.height:,} x {self.inner:,} x {self.columns}, {self.entries:,} entries in {self.spread}"

    def build(self) -> Any:
        rng = np.random.default_rng(0)

        def zipf(bound: int) -> Any:
            return (rng.zipf(1.2, self.entries) - 1) % bound

        if "Zipf" in self.spread:
            rows = zipf(self.height)
        else:
            rows = rng.choice(rng.choice(self.height, self.height // 50, replace=False), self.entries)
        columns = zipf(self.inner) if "columns" in self.spread else rng.integers(0, self.inner, self.entries)
        indptr = np.searchsorted(np.sort(rows), np.arange(self.height + 1))
        arrays = rng.standard_normal(self.entries, np.float32), columns.astype(np.int32), indptr.astype(np.int32)
        return scipy.sparse.csr_array(arrays, (self.height, self.inner))


CASES = [
    Case(2430, 615, 857, 65_779, "2% of rows"),
    Case(100_000, 100_000, 64, 2_000_000, "Zipf rows"),
    Case(100_000, 100_000, 64, 2_000_000, "Zipf rows and columns"),
]


def contestants(a: Any, columns: int, adjoint: bool) -> Contestants:
    """The peers get an adjoint that is already transposed into CSR, their quickest form."""
    ours, theirs = segred.CSR((a.data, a.indices, a.indptr), a.shape), a.T.tocsr() if adjoint else a
    b = np.random.default_rng(1).standard_normal((theirs.shape[1], columns), np.float32)
    with warnings.catch_warnings(action="ignore"):
        arrays = map(torch.from_numpy, (theirs.indptr, theirs.indices, theirs.data))
        torch_a, torch_b = torch.sparse_csr_tensor(*arrays, theirs.shape), torch.from_numpy(b)
    product = functools.partial(segred.sparse_dense_matmul, b=b, adjoint_a=adjoint, deterministic=True)
    return {
        "segred": lambda: product(ours),
        "segred, given SciPy's matrix": lambda: product(a),
        "SciPy": lambda: theirs @ b,
        "PyTorch": lambda: torch_a @ torch_b,
    }


def measure() -> Iterator[dict[str, str]]:
    for case in CASES:
        a = case.build()
        for adjoint in (False, True):
            yield race(f"{case}{', adjoint' * adjoint}", contestants(a, case.columns, adjoint))
