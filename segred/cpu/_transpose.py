"""Copies matrices whose columns are adjacent to ones whose rows are, a tile at a time and on all threads."""

import functools
from typing import NamedTuple

from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import DType, unsigned
from segred._core.records import Pointer
from segred.cpu import _launch
from segred.cpu._intrinsics import CPU, clamp, share
from segred.cpu._jit import Kernel, kernel

_LEAST_BYTES = 1 << 20  # less is not worth compiling for
_TILE, _VECTOR = 64, 8


class _Matrices(NamedTuple):
    """The strides are in elements."""

    count: int  # type: ignore[assignment]
    rows: int
    columns: int
    source_strides: tuple[int, int, int]
    out_strides: tuple[int, int, int]


def _as_matrices(array: Array, like: Array) -> Array | None:
    (columns, _), (rows, _), (count, _) = (*like.merged_axes(), (1, 0))[:3]
    return array.try_reshape((count, rows, columns))


def suits(out: Array, source: Array) -> bool:
    if source.given_strides is None or source.dtype != out.dtype or source.dtype.itemsize > 8:
        return False
    if source.nbytes < _LEAST_BYTES or not source.is_readable() or len(axes := source.merged_axes()) not in (2, 3):
        return False
    return axes[1][1] == source.dtype.itemsize and _as_matrices(out, source) is not None


def copy(device: Device, out: Array, source: Array) -> None:
    views, size = [_as_matrices(each, source) for each in (source, out)], source.dtype.itemsize
    strides = [tuple(stride // size for stride in each.strides) for each in views if each]
    assert views[0] is not None
    matrices = _Matrices._make((*views[0].shape, *strides))
    _launch.spread(device, _transpose_kernel(unsigned(source.dtype)), 4 * source.nbytes, out, source, matrices)


@functools.cache
def _transpose_kernel(dtype: DType) -> Kernel:
    @CPU.bind()
    def move_vector(target: Target, out: Memory, at: Vec, source: Memory, source_at: Vec, stride: Vec) -> None:
        out.store(at, source.load_strided(source_at, stride, dtype, _VECTOR))

    @kernel(out=dtype, source=dtype)
    def transpose(task: int, tasks: int, out: Pointer, source: Pointer, shape: _Matrices) -> int:
        down, across = (shape.rows + _TILE - 1) // _TILE, (shape.columns + _TILE - 1) // _TILE
        tiles, stride, out_stride = shape.count * down * across, shape.source_strides[2], shape.out_strides[2]
        for tile in range(share(tiles, task, tasks), share(tiles, task + 1, tasks)):
            matrix, top, column = tile // (down * across), tile // across % down * _TILE, tile % across * _TILE
            first, out_first = matrix * shape.source_strides[0], matrix * shape.out_strides[0]
            bottom, stop = clamp(top + _TILE, 0, shape.rows), clamp(column + _TILE, 0, shape.columns)
            # A few columns at a time, since those that lie a power of two apart share a set of the cache.
            while column + _VECTOR <= stop and out_stride == 1:
                for row in range(top, bottom):
                    at = out_first + row * shape.out_strides[1] + column
                    move_vector(out, at, source, first + row + column * stride, stride)
                column += _VECTOR
            for rest in range(column, stop):
                for row in range(top, bottom):
                    out[out_first + row * shape.out_strides[1] + rest * out_stride] = source[
                        first + row + rest * stride
                    ]
        return 0

    return transpose
