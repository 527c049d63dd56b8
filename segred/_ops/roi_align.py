"""`roi_align` and its input's gradient, which are each other's transposes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from segred._core.arrays import Array, Shape
from segred._core.device import Check, Device, require_room
from segred._core.dtypes import FLOAT64, INT64, DType, native, position_type
from segred._core.layout import contiguous
from segred._core.records import Fold, terms_of
from segred._core.samples import COUNTS, TAPS, VALUES, Images, Regions
from segred._core.tracing import Symbol, maximum, value_of
from segred._ops.pointwise import fitted
from segred._ops.reduce.folds import COUNTING
from segred._ops.taps import (
    BoxRule,
    Taps,
    as_real,
    coordinate_type,
    fold_channels_first,
    images_of,
    sample_type,
    with_pixels,
)
from segred._runtime.adapters import Operand, Spec
from segred._runtime.arguments import (
    DEFERRED,
    Validate,
    as_count,
    as_integer,
    as_shape,
    as_validate,
    fill_bits,
    require_counts,
    require_rank,
)
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.operands import as_flag, require_together
from segred._runtime.primitive import Primitive, Record

MOST_RATIO = 1024
_EXPONENT = 0x7FF << 52


@entry
def roi_align(
    input: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Cut each box into bins and average bilinear samples in each, as `torchvision.ops.roi_align` does.

    Args:
        input: Real numbers of shape (batch, channels, height, width). The work runs where they live.
        boxes: Finite rows ``[image, x1, y1, x2, y2]``, or a list with the rows ``[x1, y1, x2, y2]`` of each image. An
            image outside the batch is an `IndexError`. Boxes get no gradient.
        output_size: The number of bins along y and along x, or one number for both.
        spatial_scale: What turns the boxes' coordinates into pixels.
        sampling_ratio: The number of samples along each side of a bin, up to 1,024. With 0 or less it is that side's
            length in pixels, rounded up; the gradient then waits for a GPU, to learn how many there are.
        aligned: Whether pixel i has its centre at i + 0.5, and not at i. If not, a box is at least a pixel each way.
        deterministic: The setting of the gradient, in which a pixel's shares are summed as a segment is, in the order
            of box, bin and sample. The result has the same bits on every device anyway.
        validate: If false, the boxes go unchecked, and a bad one gives zeros.

    Returns:
        An array of shape ``(number of boxes, channels, *output_size)``. It has the input's type, or float32 for
        integers. A sample more than a pixel outside the image counts as 0.

    >>> segred.roi_align(np.arange(16.0).reshape(1, 1, 4, 4), [[0, 0, 0, 4, 4]], 2, aligned=True)
    array([[[[ 2.5,  4.5],
             [10.5, 12.5]]]])
    """
    input = as_real(input, "input")
    require_rank(input, "input", 4, "batch, channels, height, width")
    named, size = _as_boxes(boxes, input.shape), _as_output_size(output_size)
    if not all(input.shape[2:]):
        raise ValueError(f"input has shape {input.shape}, but a height and a width must be at least 1")
    scale = fill_bits(spatial_scale, FLOAT64, "spatial_scale")
    if scale & _EXPONENT == _EXPONENT:
        raise ValueError("spatial_scale must be finite")
    if (ratio := int(as_integer(sampling_ratio, "sampling_ratio"))) > MOST_RATIO:
        raise ValueError(f"sampling_ratio must be at most {MOST_RATIO}, not {ratio}")
    require_together({"input": input, **named})
    aligned, dtype = as_flag(aligned, "aligned"), sample_type(input.dtype)
    pooling = Pooling(input.shape, size, scale, max(ratio, 0), aligned, dtype, as_validate(validate))
    setting = resolve_mode(deterministic, [input, *named.values()])
    return apply(RoiAlign(input, boxes=tuple(named.values()), pooling=pooling, deterministic=setting)).raw


def _as_output_size(value: Any) -> Shape:
    is_one = isinstance(value, Symbol) or not hasattr(value, "__len__") or getattr(value, "shape", None) == ()
    size = (as_count(value, "output_size"),) * 2 if is_one else as_shape(value, "output_size", 2)
    if not all(size):
        raise ValueError(f"output_size is {size}, but a height and a width must be at least 1")
    return size


def _as_boxes(boxes: Any, input_shape: Shape) -> dict[str, Operand]:
    """Return one table of five columns, or one of four for each image, by name."""
    is_list = isinstance(boxes, list | tuple) and len(boxes) > 0
    is_per_image = is_list and (len((first := as_real(boxes[0], "boxes[0]")).shape) > 1 or not first.size)
    if is_per_image and len(boxes) > input_shape[0]:
        raise IndexError(f"boxes is a list for {len(boxes)} images, but input has shape {input_shape}")
    given = {f"boxes[{i}]": each for i, each in enumerate(boxes)} if is_per_image else {"boxes": boxes}
    tables, (columns, row) = {}, (4, "[x1, y1, x2, y2]") if is_per_image else (5, "[image, x1, y1, x2, y2]")
    for name, each in given.items():
        table = as_real(each, name)
        tables[name] = table = table.reshape((0, columns)) if len(table.shape) == 1 and not table.size else table
        if table.shape[1:] != (columns,):
            raise ValueError(f"{name} must have one row of {row} for each box, not the shape {table.shape}")
    return tables


class Pooling(Record, stored_as="pooling"):
    """What the two primitives share, apart from their arrays; and the steps of each."""

    input_shape: Shape
    output_size: Shape
    scale: int  # the bits of a float64
    ratio: int  # 0 for about a sample to a pixel
    aligned: bool
    dtype: DType  # of the result
    validate: Validate = False

    sizes = "input_shape", "output_size", "scale"

    def without_checks(self) -> Pooling:
        return self.replace(validate=False)

    def waits(self) -> bool:
        return self.validate is True

    def pooled_shape(self, boxes: Sequence[Array | Operand]) -> Shape:
        return sum(each.shape[0] for each in boxes), self.input_shape[1], *self.output_size

    def pooled(self, device: Device, input: Array, boxes: Sequence[Array]) -> Array:
        shape = self.pooled_shape(boxes)
        require_counts(*self.output_size)
        require_room(device, f"pooled regions of shape {shape}", shape, self.dtype)
        out = device.empty(shape, device.sample.handled(self.dtype))
        regions = self._regions(device, images_of(self.input_shape), boxes)
        if out.size:
            # A copy with adjacent channels is quicker to read, which pays only if most pixels are read.
            taps = 4 * regions.bins * maximum(self.ratio, 2) * maximum(self.ratio, 2)
            images = with_pixels(device, input, any_strides=shape[1] <= 4 or taps < regions.images.pixel_count)
            device.sample.visit_regions(
                device, VALUES, regions._replace(images=images, out=out), self._check(device, boxes)
            )
        elif regions.count and self.validate:
            whole = regions._replace(bins_down=1, bins_across=1, out=device.empty((regions.count,), INT64))
            device.sample.visit_regions(device, COUNTS, whole, self._check(device, boxes))
        return contiguous(device, out, self.dtype)

    def input_gradient(self, device: Device, grads: Array, boxes: Sequence[Array]) -> Array:
        shape, wide = self.input_shape, coordinate_type(self.dtype)
        require_room(device, f"the gradient of input of shape {shape}", shape, self.dtype)
        if not (grads.size and shape[0]):
            return device.zeros(shape, self.dtype)
        regions = _with_samples_counted(device, self._regions(device, images_of(shape), boxes))
        if not regions.listed:
            return device.zeros(shape, self.dtype)
        taps = Taps.allocate(device, regions.listed, 4, regions.images.pixel_count, wide)
        taps = taps._replace(rows=device.empty((regions.listed,), position_type(regions.bins)))
        listing = regions._replace(ids=taps.pixels.values, out=taps.weights, rows=taps.rows)
        device.sample.visit_regions(device, TAPS, listing, None)
        return fold_channels_first(device, Fold("add", native(grads.dtype), wide, self.dtype), grads, taps, shape)

    def _regions(self, device: Device, images: Images, boxes: Sequence[Array]) -> Regions:
        table = _as_one_table(device, boxes, coordinate_type(self.dtype))
        down, across = self.output_size
        return Regions(images, table, table.shape[0], down, across, self.scale, self.ratio, self.aligned)

    def _check(self, device: Device, boxes: Sequence[Array]) -> Check | None:
        if not self.validate:
            return None
        is_deferred = self.validate == DEFERRED and device.gpu is not None
        rule = BoxRule("roi_align", "a value that is not finite, or an image that is out of range")
        return device.check(Check(None, functools.partial(self._explain, device, boxes), rule if is_deferred else None))

    def _explain(self, device: Device, boxes: Sequence[Array]) -> None:
        dtype, batch = coordinate_type(self.dtype), value_of(self.input_shape[0])
        for i, array in enumerate(boxes):
            table = device.download(array).value
            name, has_images = ("boxes", True) if table.shape[1] == 5 else (f"boxes[{i}]", False)
            with np.errstate(all="ignore"):
                values = table.astype(dtype)
            is_bad = ~np.isfinite(values)
            is_bad[:, 0] |= has_images & ((values[:, 0] <= -1) | (values[:, 0] >= batch))
            for box, column in np.argwhere(is_bad)[:1].tolist():
                fact = f"{name}[{box}, {column}] is {table[box, column]}"
                if np.isfinite(values[box, column]):
                    raise IndexError(
                        f"{fact}, which is out of range: an image must be at least 0 and less than {batch}"
                    )
                raise ValueError(f"{fact}, which is not a finite {dtype}")


def _as_one_table(device: Device, boxes: Sequence[Array], dtype: DType) -> Array:
    if boxes[0].shape[1] == 5:
        return contiguous(device, boxes[0], dtype)
    table, start = device.empty((sum(each.shape[0] for each in boxes), 5), dtype), 0
    for image, each in enumerate(boxes):
        rows, start = table.along(0, start, each.shape[0]), start + each.shape[0]
        images = device.integer(image, dtype).view((each.shape[0], 1), (0, 0))
        device.elementwise.assign(device, rows.along(1, 0, 1), images)
        device.elementwise.assign(device, rows.along(1, 1, 4), each)
    return table


def _with_samples_counted(device: Device, regions: Regions) -> Regions:
    if regions.ratio:
        return regions._replace(listed=regions.bins * regions.ratio * regions.ratio)
    counts, ends = (device.empty((1, regions.bins, 1), INT64) for _ in range(2))
    device.sample.visit_regions(device, COUNTS, regions._replace(out=counts), None)
    terms, whole = terms_of(counts, None, regions.bins), device.group.whole(device, regions.bins)
    device.scan.running_sums(device, COUNTING, terms, whole, False, ends)
    last = ends.view((1,), None, (regions.bins - 1) * INT64.itemsize)
    return regions._replace(ends=ends, listed=device.download(last).get(".item()"))


class _OfRegions(Primitive):
    boxes: tuple[Operand, ...] = field(kw_only=True)
    pooling: Pooling = field(kw_only=True)

    def _shared(self) -> dict[str, Any]:
        return {"boxes": self.boxes, "pooling": self.pooling.without_checks(), "deterministic": self.deterministic}

    def _tables(self) -> list[Array]:
        return [each.array for each in self.boxes]


class RoiAlign(_OfRegions, stored_as="roi align"):
    input: Operand

    operands = ("input",)

    def specs(self) -> list[Spec]:
        return [Spec(self.pooling.pooled_shape(self.boxes), self.pooling.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return [self.pooling.pooled(device, self.input.array, self._tables())]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return fitted(apply(RoiGradient(cotangent, **self._shared())), self.input)


class RoiGradient(_OfRegions, stored_as="roi align's gradient"):
    grads: Operand

    operands = ("grads",)

    def waits(self) -> bool:
        return not self.pooling.ratio

    def specs(self) -> list[Spec]:
        return [Spec(self.pooling.input_shape, self.pooling.dtype)]

    def plan(self, device: Device) -> list[Array]:
        return [self.pooling.input_gradient(device, self.grads.array, self._tables())]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        return fitted(apply(RoiAlign(cotangent, **self._shared())), self.grads)
