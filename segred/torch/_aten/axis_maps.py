"""The linear maps along one axis that interpolation, average pools and padding are made of.

Each takes PyTorch's own steps, in the type that PyTorch takes them in, so that it reads the same pixels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segred._core.dtypes import DType


class AxisMap(NamedTuple):
    """Entry i adds ``weights[i]`` of the pixel ``inputs[i]`` to the pixel ``outputs[i]``. Outputs never decrease."""

    outputs: NDArray[Any]
    inputs: NDArray[Any]
    weights: NDArray[Any] | None = None


def _spacing(dtype: DType, inputs: int, outputs: int, align_corners: bool, scale: float | None) -> Any:
    if align_corners:
        return dtype.type(inputs - 1) / dtype.type(outputs - 1) if outputs > 1 else dtype.type(0)
    return dtype.type(1 / scale) if scale and scale > 0 else dtype.type(inputs) / dtype.type(outputs)


def _places(dtype: DType, inputs: int, outputs: int, align_corners: bool, scale: float | None) -> NDArray[Any]:
    spacing, numbers = _spacing(dtype, inputs, outputs, align_corners, scale), np.arange(outputs, dtype=dtype)
    return spacing * numbers if align_corners else spacing * (numbers + 0.5) - 0.5


def _around(places: NDArray[Any], inputs: int, steps: list[int], filter: Callable[..., NDArray[Any]]) -> AxisMap:
    """Read the pixels that lie some steps from the one below each place. The edge stands for those outside."""
    low = np.minimum(np.floor(places), inputs - 1)[:, None]
    distances = np.clip(places[:, None] - low, 0, 1) - np.array(steps, places.dtype)
    pixels = np.clip(low.astype(np.int64) + steps, 0, inputs - 1)
    return AxisMap(np.arange(len(places)).repeat(len(steps)), pixels.ravel(), filter(distances).ravel())


def _triangle(distances: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(1 - abs(distances), 0)


def _keys_cubic(distances: NDArray[Any], a: float = -0.75) -> NDArray[Any]:
    x = abs(distances)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def linear(dtype: DType, inputs: int, outputs: int, *spacing: Any) -> AxisMap:
    return _around(np.maximum(_places(dtype, inputs, outputs, *spacing), 0), inputs, [0, 1], _triangle)


def cubic(dtype: DType, inputs: int, outputs: int, *spacing: Any) -> AxisMap:
    return _around(_places(dtype, inputs, outputs, *spacing), inputs, [-1, 0, 1, 2], _keys_cubic)


def _windows(starts: NDArray[Any], stops: NDArray[Any]) -> AxisMap:
    lengths = np.maximum(stops - starts, 0)
    outputs = np.arange(len(starts)).repeat(lengths)
    return AxisMap(outputs, np.arange(len(outputs)) + (starts - (lengths.cumsum() - lengths))[outputs])


def _antialiased(
    radius: int, filter: Callable[..., NDArray[Any]], dtype: DType, inputs: int, outputs: int, *how: Any
) -> AxisMap:
    spacing = _spacing(dtype, inputs, outputs, *how)
    stretch, centres = max(spacing, dtype.type(1)), spacing * (np.arange(outputs, dtype=dtype) + 0.5)
    starts, stops = (np.clip(centres + side * stretch + 0.5, 0, inputs).astype(np.int64) for side in (-radius, radius))
    entries = _windows(starts, stops)
    weights = filter((entries.inputs.astype(dtype) - centres[entries.outputs] + 0.5) / stretch)
    totals = np.bincount(entries.outputs, weights, outputs)
    return entries._replace(weights=weights / np.where(totals, totals, 1)[entries.outputs])


def antialiased_linear(*arguments: Any) -> AxisMap:
    return _antialiased(1, _triangle, *arguments)


def antialiased_cubic(*arguments: Any) -> AxisMap:
    return _antialiased(2, lambda distances: _keys_cubic(distances, -0.5), *arguments)


def adaptive_average(dtype: DType, inputs: int, outputs: int) -> AxisMap:
    edges = np.arange(outputs + 1) * inputs
    starts, stops = edges[:-1] // outputs, -(-edges[1:] // outputs)
    entries = _windows(starts, stops)
    return entries._replace(weights=1 / (stops - starts)[entries.outputs])


def average(
    dtype: DType,
    inputs: int,
    outputs: int,
    size: int,
    stride: int,
    padding: int,
    counts_padding: bool,
    divisor: int | None,
) -> AxisMap:
    starts = np.arange(outputs) * stride - padding
    stops = np.minimum(starts + size, inputs + padding)
    entries = _windows(np.maximum(starts, 0), np.minimum(stops, inputs))
    counts = stops - starts if counts_padding else np.bincount(entries.outputs, minlength=outputs)
    return entries._replace(weights=1 / (np.full(outputs, divisor) if divisor else counts)[entries.outputs])


def reflection(dtype: DType, inputs: int, outputs: int, before: int) -> AxisMap:
    last = inputs - 1
    return AxisMap(np.arange(outputs), last - abs(last - abs(np.arange(outputs) - before)))


def replication(dtype: DType, inputs: int, outputs: int, before: int) -> AxisMap:
    return AxisMap(np.arange(outputs), np.clip(np.arange(outputs) - before, 0, inputs - 1))
