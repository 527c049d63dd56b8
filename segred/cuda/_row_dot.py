"""Dots pairs of selected rows, each with a team of threads."""

import functools
import math

from segred._codegen.row_dot import DotVariant, Sharing, dot_step, dot_variant, team_sharing
from segred._engine.records import Pointer, Terms
from segred.cuda._arrays import DeviceArray, aligned_lanes
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 128


def row_dot(queue: Queue, left: Terms, right: Terms, out: DeviceArray, exact: int) -> None:
    groups = out.shape[2]
    width, strides = left.width // groups, (left.panel_stride, left.row_stride, right.panel_stride, right.row_stride)
    lanes = math.gcd(width, aligned_lanes(left.data, right.data), *strides)
    sharing = Sharing(1) if exact else team_sharing(width, lanes)
    compiled = dot_kernel(dot_variant(left, right, out.dtype, exact, sharing))
    queue.cover(compiled, out.size * sharing.team, left, right, out, out.size, groups, width)


@functools.cache
def dot_kernel(variant: DotVariant) -> Kernel:
    step, team = dot_step(GPU, variant), variant.sharing.team

    @kernel(_THREADS, variant)
    def dot_rows(left: Terms, right: Terms, out: Pointer, size: int, groups: int, width: int) -> None:
        at = quotient(cuda.grid(1), team)
        if at < size:
            row = quotient(at, groups) if groups > 1 else at
            panel = quotient(row, left.count) if left.panels > 1 else 0
            item, member = row - panel * left.count, cuda.threadIdx.x & (team - 1)
            step(left, right, out, at, panel, item, (at - row * groups) * width, width, member)

    return dot_rows
