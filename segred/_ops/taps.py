"""What crops, grids and regions share. A sample's taps are the pixels that it reads, with their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import field
from typing import Any, ClassVar, NamedTuple

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import FLOAT32, FLOAT64, DType, is_integral, native, position_type
from segred._core.layout import contiguous, reshaped
from segred._core.records import RUN, Epilogue, Fold, Grouping, Ids, terms_of
from segred._core.samples import Images
from segred._core.tracing import minimum
from segred._ops.pointwise import fitted
from segred._ops.reduce.folds import for_several_folds
from segred._runtime.adapters import Operand, Spec
from segred._runtime.dispatch import apply
from segred._runtime.ids import from_earlier_call
from segred._runtime.operands import as_operand
from segred._runtime.primitive import Chain, Primitive

_CROWDED_SLAB = 256  # channels
_COPIED_BYTES, _COPIED_BYTES_ON_A_GPU = 32, 16  # of each sample. A GPU's sort takes more scratch
_COPIED_RESULTS = 2


def as_real(value: Any, name: str) -> Operand:
    array = as_operand(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def sample_type(pixels: DType) -> DType:
    return FLOAT32 if is_integral(pixels) else native(pixels)


def coordinate_type(samples: DType) -> DType:
    return FLOAT64 if samples == FLOAT64 else FLOAT32


class BoxRule(NamedTuple):
    function: str
    fault: str

    def deferred_error(self, position: int, value: int, previous: int, bound: int) -> Exception:
        return from_earlier_call(ValueError(f"boxes has {self.fault}"), self.function)


def images_of(shape: Shape) -> Images:
    """Describe a batch that has its channels first."""
    return Images(*shape[:2], *(1, *shape[2:])[-3:])


def _channels_last(array: Array) -> Array:
    return array.transpose(0, *range(2, len(array.shape)), 1)


def with_pixels(device: Device, array: Array, any_strides: bool) -> Images:
    """Like `images_of`, for kernels that read the pixels. Unless any strides will do, the channels are adjacent."""
    images, last = images_of(array.shape), _channels_last(array)
    pixels = device.sample.as_pixels(device, last, any_strides)
    shape, strides = pixels.shape, pixels.strides
    return images.holding(
        pixels if len(shape) == 5 else pixels.view((shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:]))
    )


class Taps(NamedTuple):
    """Those of all samples, in the samples' order."""

    pixels: Ids  # -1 for a tap that is not used
    weights: Array | None  # (1, taps, 1)
    per_sample: int  # a power of two
    rows: Array | None = None  # of the gradient, for each sample; without them each sample has its own

    @classmethod
    def allocate(cls, device: Device, samples: int, per_sample: int, pixels: int, weights: DType | None) -> Taps:
        count = samples * per_sample
        ids = Ids(device.empty((count,), position_type(pixels)), count, pixels, may_drop=True, ascending=False)
        return cls(ids, None if weights is None else device.empty((1, count, 1), weights), per_sample)


def fold_channels_last(device: Device, fold: Fold, grads: Array, taps: Taps) -> Array:
    """Return the (1, pixels, channels) sums of each pixel's taps, for gradients whose last axis is the channels."""
    channels = grads.shape[-1]
    return _assembled(device, _slabs(device, fold, grads, taps), (1, taps.pixels.bound, channels), 1, lambda sums: sums)


def fold_channels_first(device: Device, fold: Fold, grads: Array, taps: Taps, shape: Shape) -> Array:
    """Like `fold_channels_last`, for gradients and a result of this shape whose second axis is the channels."""
    batch, channels, area = shape[0], shape[1], math.prod(shape[2:])

    def planes(sums: Array) -> Array:
        count = sums.shape[2]
        return contiguous(device, sums.reshape((batch, area, count)).matrix_transpose()).reshape((batch, count * area))

    slabs = _slabs(device, fold, _channels_last(grads), taps)
    return _assembled(device, slabs, (batch, channels * area), area, planes).reshape(shape)


def _assembled(
    device: Device, slabs: Iterator[tuple[int, Array]], shape: Shape, stride: int, arrange: Callable[[Array], Array]
) -> Array:
    """Put each slab's arranged sums in their columns of a result, in which a channel has `stride` of those."""
    out = None
    for start, sums in slabs:
        piece = arrange(sums)
        if out is None and piece.shape == shape:
            return piece
        out = out or device.empty(shape, piece.dtype)
        device.elementwise.assign(device, out.along(-1, start * stride, piece.shape[-1]), piece)
    assert out is not None
    return out


def _slabs(device: Device, fold: Fold, grads: Array, taps: Taps) -> Iterator[tuple[int, Array]]:
    """Yield the first channel of each slab of them, and its (1, pixels, channels) sums."""
    channels, count, slab = grads.shape[-1], taps.pixels.count, _slab_width(device, grads, taps.pixels)

    def total(some: Array, by: Ids | Grouping) -> Array:
        rows = reshaped(device, some, (1, math.prod(some.shape[:-1]), some.shape[-1]))
        terms = terms_of(rows, taps.rows, count, taps.weights)._replace(row_shift=taps.per_sample.bit_length() - 1)
        return device.fold.reduce(device, fold, terms, by, Epilogue())

    if slab >= channels:
        yield 0, total(grads, taps.pixels)
        return
    grouped = for_several_folds(device, taps.pixels)
    for start in range(0, channels, slab):
        yield start, total(grads.along(-1, start, minimum(slab, channels - start)), grouped)


def _slab_width(device: Device, grads: Array, pixels: Ids) -> int:
    """Return how many channels to fold at a time, so that the scratch for each sample stays bounded."""
    count, channels = math.prod(grads.shape[:-1]), grads.shape[-1]
    # The results of very many runs would outgrow the image.
    most = _CROWDED_SLAB if pixels.count > RUN * pixels.bound else channels
    rows = grads.try_reshape((count, channels))
    if (rows and rows.has_readable_rows()) or not any(grads.strides[:-1]):
        return most
    # The gradients are copied, a few times as many as there are results, or a few bytes of each sample.
    least = (_COPIED_BYTES if device.gpu is None else _COPIED_BYTES_ON_A_GPU) // grads.dtype.itemsize
    affordable = _COPIED_RESULTS * pixels.bound * channels // count
    if affordable >= channels:
        return most
    return least if affordable < 2 * least else minimum(1 << int(affordable.bit_length() - 1), most)


class Sampled(Primitive):
    """One of three derivatives of a single sum: that over the products of gradients and the samples of an image."""

    # Each direction in which the samples' places move turns a primitive into its derivative that way.
    first: Operand | None = field(default=None, kw_only=True)
    second: Operand | None = field(default=None, kw_only=True)

    places_are: ClassVar[str]  # the operand that says where the samples lie
    cotangent_is: ClassVar[str]  # the operand of the sum that the result is the derivative in

    def degree(self) -> int:
        """Return that of a sample as a polynomial in its place, between pixels."""
        raise NotImplementedError

    def derivative_in(self, operand: str, known: dict[str, Any]) -> Sampled:
        """Return the one of the three that is the derivative in an operand, from the fields that it needs."""
        raise NotImplementedError

    def needs_operand(self, operand: str) -> bool:
        return operand == self.places_are

    def derivative(self, operand: str, result: Operand) -> Chain:
        if operand != self.places_are:
            return self.as_step(operand)
        free = [name for name in ("first", "second") if getattr(self, name) is None and name != self.cotangent_is]
        if 2 - len(free) >= self.degree():
            return None
        if not free:
            raise NotImplementedError(f"the derivatives in {operand} are available up to the second")
        return [(self.replace(**{free[0]: Spec.of(getattr(self, operand))}), free[0])]

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        # Each transpose is another of the three primitives, with the cotangent as its operand.
        known = dict(self.items()) | {self.cotangent_is: cotangent, operand: None}
        directions = [each for name in ("first", "second") if (each := known.pop(name)) is not None]
        known |= dict(zip(("first", "second"), directions, strict=False))
        return fitted(apply(self.derivative_in(operand, known)), getattr(self, operand))


def made_of(kind: type[Sampled], known: dict[str, Any]) -> Sampled:
    return kind(**{name: known[name] for name in kind.defaults if name in known})
