"""Copies arrays, and applies elementwise rules a vector at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._codegen.elementwise import MapVariant, Walk, map_vector, plan_map, row_starts
from segred._codegen.vec import Target, Vec, lesser
from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import DType
from segred._core.layout import contiguous
from segred.cpu import _launch, _transpose
from segred.cpu._intrinsics import over_share, vector_width_for
from segred.cpu._jit import Kernel
from segred.cpu._layout import handled
from segred.cpu._routine import routine

_WIDEST_VECTOR = 16  # two AVX2 registers of float32, whose chains of steps overlap
_WORK_PER_ELEMENT = 12


def assign(device: Device, out: Array, source: Array) -> None:
    """Copy an array of any layout to another of its shape, converting it."""
    if not _transpose.suits(out, source):
        _launch.numpy(device, _convert, out, source)
    else:
        _transpose.copy(device, out, source)


def _convert(out: NDArray[Any], source: NDArray[Any]) -> None:
    with np.errstate(all="ignore"):
        np.copyto(out, source, "unsafe")


def apply(device: Device, rule: str, operands: Sequence[Array], shape: Shape, dtype: DType) -> Array:
    """Apply an elementwise rule to arrays of the result's rank, whose axes of length 1 repeat."""
    out = device.empty(shape, handled(dtype))
    if out.size:
        variant, walk = plan_map(rule, out, [contiguous(device, each, handled(each.dtype)) for each in operands])
        compiled = _map_kernel(variant._replace(vector_width=vector_width_for(walk.width, _WIDEST_VECTOR)))
        _launch.spread(device, compiled, out.size * _WORK_PER_ELEMENT, walk)
    return contiguous(device, out, dtype)


@functools.cache
def _map_kernel(variant: MapVariant) -> Kernel:
    vector_width = variant.vector_width

    @routine(variant, walk=Walk)
    def map_rows(target: Target, task: Vec, tasks: Vec, walk: Any) -> None:
        def map_blocks(row: Vec, start: Vec, stop: Vec) -> None:
            starts = row_starts(walk, row)
            with target.counting(start, stop) as block:
                map_vector(variant, walk, row, starts, lesser(block * vector_width, walk.width - vector_width))

        over_share(walk.rows, (walk.width + (vector_width - 1)) / vector_width, task, tasks, map_blocks)

    return map_rows
