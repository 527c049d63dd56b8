"""`grid_sample` and its two gradients."""

from __future__ import annotations

import math
from dataclasses import field
from typing import Any

from segred._codegen.grid import LONGEST_SIDE
from segred._core.arrays import Array, Shape
from segred._core.device import Device, require_room
from segred._core.dtypes import DType, native
from segred._core.layout import contiguous, reshaped
from segred._core.records import Fold
from segred._core.samples import MODES, PADDINGS, SLOPES, TAPS, VALUES, Grids, Images, Interpolation
from segred._ops.taps import (
    Sampled,
    Taps,
    as_real,
    coordinate_type,
    fold_channels_first,
    images_of,
    made_of,
    sample_type,
    with_pixels,
)
from segred._runtime.adapters import Operand, Spec, array_of
from segred._runtime.arguments import Validate, as_choice, as_validate
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.operands import as_flag, require_together
from segred._runtime.primitive import Record

_FEWEST_CHANNELS_TO_COPY = 8


@entry
def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Sample each image of a batch at points of its own, as `torch.nn.functional.grid_sample` does.

    Args:
        input: Real numbers of shape (batch, channels, height, width), or with a depth before the height. The work runs
            where they live.
        grid: The points, of shape (batch, rows, columns, 2), or (batch, layers, rows, columns, 3). Each is (x, y) or
            (x, y, z), from -1 to 1 across the image. A point with a NaN coordinate reads no pixel, and gives 0.
        mode: "bilinear", "nearest", or for images "bicubic".
        padding_mode: What lies outside the image: "zeros", its "border" or its "reflection".
        align_corners: Whether -1 and 1 are the centres of the outermost pixels, and not their outer edges.
        deterministic: The setting of the input's gradient, in which a pixel's shares are summed as a segment is, in the
            order of the points. The samples and the grid's gradient have the same bits on every device anyway.
        validate: Has no effect, since every coordinate is valid.

    Returns:
        An array of shape ``(batch, channels, *grid.shape[1:-1])``. It has the input's type, or float32 for integers.

    >>> segred.grid_sample([[[[0.0, 4.0], [8.0, 12.0]]]], [[[[0, 0], [1, -1], [2, -1]]]], align_corners=True)
    array([[[[6., 4., 2.]]]])
    """
    input, grid = as_real(input, "input"), as_real(grid, "grid")
    as_validate(validate)
    mode, padding = as_choice(mode, "mode", MODES), as_choice(padding_mode, "padding_mode", PADDINGS)
    if fault := shape_fault(input.shape, grid.shape, mode):
        raise ValueError(fault)
    require_together({"input": input, "grid": grid})
    sampling = GridSampling(
        mode, padding, as_flag(align_corners, "align_corners"), input.shape, sample_type(input.dtype)
    )
    setting = resolve_mode(deterministic, [input, grid])
    return apply(GridSample(input, grid=grid, sampling=sampling, deterministic=setting)).raw


def shape_fault(input: Shape, grid: Shape, mode: str) -> str | None:
    rank = len(input) - 2
    if rank not in (2, 3):
        return f"input must be 4-D, (batch, channels, height, width), or 5-D with a depth, not of shape {input}"
    if len(grid) != len(input) or grid[0] != input[0] or grid[-1] != rank:
        wanted = f"({input[0]}, {'layers, ' * (rank == 3)}rows, columns, {rank})"
        return f"grid has shape {grid}, but input of shape {input} needs {wanted}"
    if mode == "bicubic" and rank == 3:
        return f"mode 'bicubic' needs 4-D input, not input of shape {input}"
    if not all(side > 0 and side <= LONGEST_SIDE for side in input[2:]):
        return f"input has shape {input}, but each side of an image must be from 1 to 2**30"
    return None


class GridSampling(Record, stored_as="grid sampling"):
    """What the three primitives share, apart from the arrays that have gradients; and the steps of each."""

    mode: str
    padding: str
    align_corners: bool
    input_shape: Shape
    dtype: DType  # of the samples

    sizes = ("input_shape",)

    @property
    def interpolation(self) -> Interpolation:
        return Interpolation(self.mode, len(self.input_shape) - 2)

    def samples_shape(self, grid: Shape) -> Shape:
        return *self.input_shape[:2], *grid[1:-1]

    def samples(self, device: Device, input: Array, grid: Array, *directions: Array | None) -> Array:
        shape = self.samples_shape(grid.shape)
        require_room(device, f"samples of shape {shape}", shape, self.dtype)
        out = device.empty(shape, device.sample.handled(self.dtype))
        if out.size:
            grids = self._grids(device, self._images(device, input, grid), grid, directions)
            device.sample.visit_grids(device, VALUES, grids._replace(out=out), self.interpolation)
        return contiguous(device, out, self.dtype)

    def input_gradient(self, device: Device, grads: Array, grid: Array, *directions: Array | None) -> Array:
        shape, wide, interpolation = self.input_shape, coordinate_type(self.dtype), self.interpolation
        require_room(device, f"the gradient of input of shape {shape}", shape, self.dtype)
        if not grads.size:
            return device.zeros(shape, self.dtype)
        grids = self._grids(device, images_of(shape), grid, directions)
        weights = None if self.mode == "nearest" else wide
        taps = Taps.allocate(
            device, shape[0] * grids.points, interpolation.tap_count, grids.images.pixel_count, weights
        )
        device.sample.visit_grids(device, TAPS, grids._replace(ids=taps.pixels.values, out=taps.weights), interpolation)
        return fold_channels_first(device, Fold("add", native(grads.dtype), wide, self.dtype), grads, taps, shape)

    def grid_gradient(
        self, device: Device, grads: Array, input: Array, grid: Array, *directions: Array | None
    ) -> Array:
        """Return it in the type of the coordinates."""
        wide = coordinate_type(self.dtype)
        if not grads.size or self.mode == "nearest":
            return device.zeros(grid.shape, wide)
        grids = self._grids(device, self._images(device, input, grid), grid, directions)
        grads = device.sample.as_pixels(device, reshaped(device, grads, (*grads.shape[:2], grids.points)), True)
        image, channel, point = (each // grads.dtype.itemsize for each in grads.strides)
        strides = {"grad_image_stride": image, "grad_channel_stride": channel, "grad_point_stride": point}
        grids = grids._replace(out=device.empty(grid.shape, wide), grads=grads, **strides)
        device.sample.visit_grids(device, SLOPES, grids, self.interpolation)
        return grids.out

    def _images(self, device: Device, input: Array, grid: Array) -> Images:
        # On a CPU, a copy with adjacent channels pays if most pixels are read several times.
        taps = math.prod(grid.shape[1:-1]) * self.interpolation.tap_count
        is_worth_copying = device.gpu is None and input.shape[1] % _FEWEST_CHANNELS_TO_COPY == 0
        return with_pixels(device, input, any_strides=not (is_worth_copying and taps >= 2 * math.prod(input.shape[2:])))

    def _grids(self, device: Device, images: Images, grid: Array, directions: tuple[Array | None, ...]) -> Grids:
        arrays: Any = (each and contiguous(device, each, coordinate_type(self.dtype)) for each in (grid, *directions))
        return Grids(images, math.prod(grid.shape[1:-1]), PADDINGS.index(self.padding), self.align_corners, *arrays)


class _OnGrid(Sampled):
    grid: Operand = field(kw_only=True)
    sampling: GridSampling = field(kw_only=True)

    places_are = "grid"

    def degree(self) -> int:
        return {"nearest": 0, "bilinear": 1, "bicubic": 3}[self.sampling.mode] * self.sampling.interpolation.rank

    def derivative_in(self, operand: str, known: dict[str, Any]) -> Sampled:
        return made_of({"grads": GridSample, "input": InputGradient}.get(operand, GridGradient), known)

    def _places(self) -> tuple[Any, ...]:
        return self.grid.array, array_of(self.first), array_of(self.second)


class GridSample(_OnGrid, stored_as="grid sample"):
    input: Operand

    operands, cotangent_is = ("input", "grid", "first", "second"), "grads"

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.samples_shape(self.grid.shape), self.sampling.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return [self.sampling.samples(device, self.input.array, *self._places())]


class InputGradient(_OnGrid, stored_as="grid sample's input gradient"):
    grads: Operand

    operands, cotangent_is = ("grads", "grid", "first", "second"), "input"

    def specs(self) -> list[Spec]:
        return [Spec(self.sampling.input_shape, self.sampling.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return [self.sampling.input_gradient(device, self.grads.array, *self._places())]


class GridGradient(_OnGrid, stored_as="grid gradient"):
    grads: Operand
    input: Operand

    operands, cotangent_is = ("grads", "input", "grid", "first"), "second"

    def specs(self) -> list[Spec]:
        return [Spec(self.grid.shape, coordinate_type(self.sampling.dtype))]

    def plan(self, device: Device) -> list[Array]:
        return [self.sampling.grid_gradient(device, self.grads.array, self.input.array, *self._places())]
