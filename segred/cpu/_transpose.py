"""Copies matrices whose columns are adjacent to ones whose rows are, a tile at a time and on all threads."""

import functools
from typing import NamedTuple

from segred._codegen.vec import Memory, Target, Vec, joined
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import DType, unsigned
from segred._core.records import Pointer
from segred.cpu import _launch
from segred.cpu._intrinsics import CPU, clamp, register_bytes, share
from segred.cpu._jit import Kernel, kernel

_LEAST_BYTES = 1 << 20  # less is not worth compiling for
_TILE, _LONGEST_SIDE = 64, 16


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
    side = min(register_bytes() // 8 // size, _LONGEST_SIDE)  # of a square, which has a register for each row
    compiled = _transpose_kernel(unsigned(source.dtype), side)
    _launch.spread(device, compiled, 4 * source.nbytes, out, source, matrices)


@functools.cache
def _transpose_kernel(dtype: DType, side: int) -> Kernel:
    @CPU.bind()
    def move_square(
        target: Target, out: Memory, at: Vec, row_stride: Vec, source: Memory, source_at: Vec, stride: Vec
    ) -> None:
        """Each round interleaves the first half of the vectors with the second."""
        vectors = [source.load(source_at + stride * k, dtype, side) for k in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [half for pair in pairs for half in joined(*pair).transposed(side).split(2)]
        for k, row in enumerate(vectors):
            out.store(at + row_stride * k, row)

    @kernel(side, out=dtype, source=dtype)
    def transpose(task: int, tasks: int, out: Pointer, source: Pointer, shape: _Matrices) -> int:
        down, across = (shape.rows + _TILE - 1) // _TILE, (shape.columns + _TILE - 1) // _TILE
        tiles, stride, out_stride = shape.count * down * across, shape.source_strides[2], shape.out_strides[2]
        for tile in range(share(tiles, task, tasks), share(tiles, task + 1, tasks)):
            matrix, top, column = tile // (down * across), tile // across % down * _TILE, tile % across * _TILE
            first, out_first = matrix * shape.source_strides[0], matrix * shape.out_strides[0]
            bottom, stop = clamp(top + _TILE, 0, shape.rows), clamp(column + _TILE, 0, shape.columns)
            # A few columns at a time, since those that lie a power of two apart share a set of the cache.
            while column + side <= stop and out_stride == 1 and shape.rows >= side:
                for start in range(top, bottom, side):
                    row = clamp(start, 0, shape.rows - side)  # the last square overlaps the one before
                    at = out_first + row * shape.out_strides[1] + column
                    move_square(out, at, shape.out_strides[1], source, first + row + column * stride, stride)
                column += side
            for rest in range(column, stop):
                for row in range(top, bottom):
                    out[out_first + row * shape.out_strides[1] + rest * out_stride] = source[
                        first + row + rest * stride
                    ]
        return 0

    return transpose
