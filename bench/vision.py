"""Forward and backward passes of PyTorch's vision operators, with `segred.torch.enable` and without."""

import importlib
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .cases import Case
from .peers import PEERS, Call


@dataclass(frozen=True)
class Layer(Case):
    operation: str
    shape: tuple[int, int, int, int]
    size: int  # points in an image, a factor, a side, or boxes
    channels_last: bool = False
    grows = "size"

    @property
    def name(self) -> str:
        what = {"grid_sample": "at {:,} points", "upsampling": "by {}", "adaptive_avg_pool2d": "to {}"}
        detail = what.get(self.operation, "in {} boxes").format(self.size)
        return f"{self.operation} of {self.shape} {detail}{', channels last' * self.channels_last}"

    def scaled(self, factor: float) -> Self:
        batch, channels, height, width = self.shape
        shape = batch, channels, *(max(6, round(side * factor**0.5)) for side in (height, width))
        size = math.ceil(self.size * factor) if self.operation in ("grid_sample", "roi_align") else self.size
        return replace(self, shape=shape, size=size)  # type: ignore[arg-type]

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        images, (batch, _, height, width) = rng.standard_normal(self.shape, np.float32), self.shape
        if self.operation == "grid_sample":
            return images, rng.uniform(-1, 1, (batch, 1, self.size, 2)).astype(np.float32)
        if self.operation != "roi_align":
            return (images,)
        corners = np.sort(rng.random((self.size, 2, 2)), 1) * (width, height)
        return images, np.column_stack([rng.integers(0, batch, self.size), corners.reshape(-1, 4)]).astype(np.float32)


CASES = [
    Layer("grid_sample", (16, 32, 64, 64), 8000),
    Layer("upsampling", (4, 64, 64, 64), 2),
    Layer("adaptive_avg_pool2d", (4, 256, 64, 64), 6),
    Layer("roi_align", (2, 256, 100, 152), 512),
]
OTHER_SHAPES = [*(replace(case, channels_last=True) for case in CASES), Layer("grid_sample", (4, 3, 512, 512), 512**2)]


def passes_per_turn(case: Layer) -> int:
    """A lone short pass would mostly time the page faults of memory that the other contestant gave back."""
    return 1 if case.operation == "roi_align" else 5


def prepare(case: Layer, device: str, name: str) -> Call:
    if name not in PEERS[device]:
        raise NotImplementedError("this mode does not apply")
    try:
        return importlib.import_module(".libraries.with_vision", __package__).both_passes(case, PEERS[device][name])
    except ImportError as error:
        raise NotImplementedError(error) from None
