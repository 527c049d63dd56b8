"""Copies device arrays of any layout into C order, converting their type."""

import functools
import itertools
import math
from collections.abc import Sequence

from segred._codegen.lanes import Lanes, Memory, Target
from segred._dtypes import UINT8, DType, component, native
from segred._engine.records import Pointer
from segred.cuda._arrays import DeviceArray
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 256
_AXES = 6
_PerAxis = tuple[int, int, int, int, int, int]


def copy(queue: Queue, source: DeviceArray, dtype: DType, keep: bool = False) -> DeviceArray:
    if not source.is_plain:
        plain = queue.empty(source.shape, native(source.dtype))
        _copy_into(queue, plain.address, UINT8, _bytes_in_native_order(source))
        source = plain
    result = queue.empty(source.shape, dtype, keep)
    _copy_into(queue, result.address, dtype, source)
    return result


def assign(queue: Queue, out: DeviceArray, source: DeviceArray) -> None:
    _copy_into(queue, out.address, out.dtype, source)


def join(queue: Queue, sources: Sequence[DeviceArray]) -> DeviceArray:
    """Concatenate contiguous arrays along their last axis."""
    width, dtype = sum(each.shape[-1] for each in sources), sources[0].dtype
    result = queue.empty((*sources[0].shape[:-1], width), dtype, keep=True)
    address = result.address
    for source in sources:
        _copy_into(queue, address, dtype, source, width - source.shape[-1])
        address += source.shape[-1] * dtype.itemsize
    return result


def _bytes_in_native_order(array: DeviceArray) -> DeviceArray:
    part = component(native(array.dtype)).itemsize
    first, step = (0, 1) if array.dtype.isnative else (part - 1, -1)
    shape, strides = (*array.shape, array.dtype.itemsize // part, part), (*array.strides, part, step)
    return array._replace(address=array.address + first, shape=shape, strides=strides, dtype=UINT8)


def _copy_into(queue: Queue, out: int, dtype: DType, source: DeviceArray, gap: int = 0) -> None:
    """Leave `gap` elements after each row of a contiguous source."""
    if not source.size:
        return
    axes = source.merged_axes()
    lengths, strides = zip(*(axes + [(1, 0)] * _AXES)[:_AXES], strict=True)
    count, strides = math.prod(lengths), tuple(stride // source.dtype.itemsize for stride in strides)
    compiled = copy_kernel(source.dtype, dtype)
    # Axes beyond the kernel's are rare enough to walk from here.
    outer = ([i * stride for i in range(length)] for length, stride in reversed(axes[_AXES:]))
    for i, steps in enumerate(itertools.product(*outer)):
        addresses = out + i * count * dtype.itemsize, source.address + sum(steps)
        queue.cover(compiled, count, *addresses, count, lengths, strides, source.shape[-1] if gap else 0, gap)


@functools.cache
def copy_kernel(source_type: DType, out_type: DType) -> Kernel:
    @GPU.bind()
    def convert(target: Target, out: Memory, at: Lanes, source: Memory, source_at: Lanes) -> None:
        out.store(at, source.load(source_at, source_type, 1).astype(out_type))

    @kernel(_THREADS, (source_type, out_type))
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
