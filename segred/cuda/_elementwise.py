"""Copies arrays of any layout, and applies elementwise rules with a thread for each aligned vector."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import uint8

from segred._codegen.binding import Function
from segred._codegen.elementwise import MapVariant, Walk, map_vector, plan_map, row_starts
from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array, Shape
from segred._core.dtypes import UINT8, DType, component, native
from segred._core.layout import contiguous
from segred._core.records import Pointer
from segred._core.tracing import ceil_div, common_power_of_two
from segred.cuda._intrinsics import GPU, WARP, pointer, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._tuning import tuning

_AXES = 6
_SHORTEST_SIDE, _TRANSPOSING_WARPS = 8, 8
_PerAxis = tuple[int, int, int, int, int, int]


def apply(device: Launcher, rule: str, operands: Sequence[Array], shape: Shape, dtype: DType) -> Array:
    """Apply an elementwise rule to arrays of the result's rank, whose axes of length 1 repeat."""
    out = device.empty(shape, dtype)
    if out.size:
        operands = [contiguous(device, each) for each in operands]
        variant, walk = plan_map(rule, out, operands)
        vector_width = common_power_of_two(min(each.aligned_width(4) for each in operands), walk.width)
        device.cover(map_kernel(variant._replace(vector_width=vector_width)), out.size // vector_width, walk)
    return out


@functools.cache
def map_kernel(variant: MapVariant) -> Kernel:
    vector_width = variant.vector_width

    @GPU.bind()
    def compute(target: Target, walk: Any, row: Vec, column: Vec) -> None:
        map_vector(variant, walk, row, row_starts(walk, row), column)

    @kernel(tuning.map_threads, variant)
    def map_vectors(walk: Walk) -> None:
        at = cuda.grid(1) * vector_width
        row = quotient(at, walk.width) if at >= walk.width else 0
        if row < walk.rows:
            compute(walk, row, at - row * walk.width)

    return map_vectors


def assign(device: Launcher, out: Array, source: Array) -> None:
    """Copy an array of any layout and place, converting it. `out` is contiguous, or some columns of such an array."""
    if not source.size:
        return
    if out.given_strides is None and source.is_on_host:
        device.command(Queue.upload, out, source, out.dtype)
    elif out.given_strides is not None:
        source = contiguous(device, source)
        _copy(device, out, source, out.strides[-2] // out.dtype.itemsize - out.shape[-1])
    elif source.is_readable():
        _copy(device, out, source)
    else:
        plain = device.empty(source.shape, native(source.dtype))
        _copy(device, plain.view(plain.shape, None, dtype=UINT8), _bytes_in_native_order(source))
        _copy(device, out, plain)


def _bytes_in_native_order(array: Array) -> Array:
    part = component(native(array.dtype)).itemsize
    first, step = (0, 1) if array.dtype.isnative else (part - 1, -1)
    shape, strides = (*array.shape, array.dtype.itemsize // part, part), (*array.strides, part, step)
    return array.view(shape, strides, first, UINT8)


def _copy(device: Launcher, out: Array, source: Array, gap: int = 0) -> None:
    """Leave `gap` elements after each row of a contiguous source."""
    axes = source.merged_axes()
    if _is_transposed(axes, source.dtype):
        return _transpose(device, out, source, axes)
    lengths, strides = zip(*(axes + [(1, 0)] * _AXES)[:_AXES], strict=True)
    count, strides = math.prod(lengths), tuple(stride // source.dtype.itemsize for stride in strides)
    compiled, row = copy_kernel(source.dtype, out.dtype), source.shape[-1] if source.shape else 0
    # Axes beyond the kernel's are rare enough to walk from here.
    beyond = ([i * stride for i in range(length)] for length, stride in reversed(axes[_AXES:]))
    for i, steps in enumerate(itertools.product(*beyond)):
        starts = out.view((), None, i * count * out.dtype.itemsize), source.view((), None, sum(steps))
        device.cover(compiled, count, *starts, count, lengths, strides, row, gap)


@functools.cache
def _converter(source_type: DType, out_type: DType) -> Function:
    @GPU.bind()
    def convert(target: Target, out: Memory, at: Vec, source: Memory, source_at: Vec) -> None:
        out.store(at, source.load(source_at, source_type, 1).astype(out_type))

    bound: Function = convert
    return bound


@functools.cache
def copy_kernel(source_type: DType, out_type: DType) -> Kernel:
    convert = _converter(source_type, out_type)

    @kernel(tuning.map_threads, (source_type, out_type))
    def copy_strided(
        out: Pointer, source: Pointer, count: int, lengths: _PerAxis, strides: _PerAxis, row: int, gap: int
    ) -> None:
        at = cuda.grid(1)
        if at < count:
            left, source_at = at, 0
            for axis in range(_AXES):
                rest = quotient(left, lengths[axis]) if left >= lengths[axis] else 0
                source_at += (left - rest * lengths[axis]) * strides[axis]
                left = rest
            convert(out, at + quotient(at, row) * gap if gap else at, source, source_at)

    return copy_strided


class _Matrices(NamedTuple):
    """Column-major matrices, whose strides are in elements."""

    rows: int
    columns: int
    column_stride: int
    matrix_stride: int


def _is_transposed(axes: list[tuple[int, int]], dtype: DType) -> bool:
    if len(axes) not in (2, 3):
        return False
    (columns, _), (rows, row_stride) = axes[:2]
    return row_stride == dtype.itemsize and rows >= _SHORTEST_SIDE and columns >= _SHORTEST_SIDE


def _transpose(device: Launcher, out: Array, source: Array, axes: list[tuple[int, int]]) -> None:
    (columns, column_stride), (rows, _), (count, matrix_stride) = (*axes, (1, 0))[:3]
    matrices = _Matrices(rows, columns, column_stride // source.dtype.itemsize, matrix_stride // source.dtype.itemsize)
    tiles = count * ceil_div(rows, WARP) * ceil_div(columns, WARP)
    device.launch(transpose_kernel(source.dtype, out.dtype), tiles, out, source, matrices)


@functools.cache
def transpose_kernel(source_type: DType, out_type: DType) -> Kernel:
    stage, convert = _converter(source_type, source_type), _converter(source_type, out_type)
    staged_bytes = WARP * (WARP + 1) * source_type.itemsize  # padded, so that a column lies in all banks

    @kernel(_TRANSPOSING_WARPS * WARP, (source_type, out_type))
    def copy_transposed(out: Pointer, source: Pointer, shape: _Matrices) -> None:
        """Read a square tile down its columns, and write it along its rows."""
        staged = pointer(cuda.shared.array(staged_bytes, uint8, alignment=16))
        across, down = (shape.columns + WARP - 1) // WARP, (shape.rows + WARP - 1) // WARP
        band, warp, lane = quotient(cuda.blockIdx.x, across), cuda.threadIdx.x >> 5, cuda.threadIdx.x & (WARP - 1)
        matrix = quotient(band, down)
        top, left = (band - matrix * down) * WARP, (cuda.blockIdx.x - band * across) * WARP
        first = matrix * shape.matrix_stride + min(top + lane, shape.rows - 1)
        for k in range(WARP // _TRANSPOSING_WARPS):
            column = k * _TRANSPOSING_WARPS + warp
            at = first + min(left + column, shape.columns - 1) * shape.column_stride
            stage(staged, column * (WARP + 1) + lane, source, at)
        cuda.syncthreads()
        for k in range(WARP // _TRANSPOSING_WARPS):
            row = k * _TRANSPOSING_WARPS + warp
            if top + row < shape.rows and left + lane < shape.columns:
                at = (matrix * shape.rows + top + row) * shape.columns + left + lane
                convert(out, at, staged, lane * (WARP + 1) + row)

    return copy_transposed
