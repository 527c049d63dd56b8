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


class CropCase(NamedTuple):
    image_shape: tuple[int, int, int, int]
    boxes: int
    crop_size: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.image_shape}, {self.boxes} boxes of {self.crop_size[0]} x {self.crop_size[1]}"

    def build(self) -> tuple[Any, Any, Any, Any]:
        """Return an image, boxes, their indices, and a gradient for the crops."""
        rng = np.random.default_rng(0)
        boxes = np.sort(rng.random((self.boxes, 2, 2), np.float32), axis=1).reshape(-1, 4)
        indices = rng.integers(0, self.image_shape[0], self.boxes, np.int32)
        grads = rng.standard_normal((self.boxes, *self.crop_size, self.image_shape[3]), np.float32)
        return rng.standard_normal(self.image_shape, np.float32), boxes, indices, grads


CROPS = [CropCase((2, 100, 152, 256), 512, (14, 14)), CropCase((8, 480, 640, 3), 64, (112, 112))]
