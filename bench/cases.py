"""The inputs that are measured."""

from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    rows: int
    width: int
    segments: int
    ids: str  # uniform, Zipf or sorted
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width} into {self.segments:,}, {self.ids}"

    def build(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        data = rng.standard_normal((self.rows, self.width), np.float32).astype(self.dtype, copy=False)
        ids = rng.zipf(1.2, self.rows) - 1 if self.ids == "Zipf" else rng.integers(0, self.segments, self.rows)
        ids = (ids % self.segments).astype(np.int32)
        return data[:, 0] if self.width == 1 else data, np.sort(ids) if self.ids == "sorted" else ids

    @property
    def function(self) -> str:
        return "segment_sum" if self.ids == "sorted" else "unsorted_segment_sum"


HEADLINE = [Case(1_000_000, 64, 100_000, ids) for ids in ("uniform", "Zipf", "sorted")]
OTHERS = [
    Case(100_000, 512, 10_000, "uniform"),
    Case(1_000_000, 16, 100_000, "uniform"),
    Case(10_000_000, 3, 1_000_000, "uniform"),
    Case(10_000_000, 1, 1_000_000, "uniform"),
    Case(10_000_000, 1, 1000, "uniform"),
    Case(10_000_000, 1, 1000, "sorted"),
]
