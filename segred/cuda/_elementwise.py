"""Applies an elementwise rule, with a thread for each aligned vector."""

import functools
import math
from collections.abc import Sequence

from segred._codegen.elementwise import MapVariant, Walk, map_toolkit, plan_map
from segred.cuda._arrays import DeviceArray, aligned_lanes
from segred.cuda._intrinsics import GPU, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

_THREADS = 256


def apply_rule(queue: Queue, rule: str, out: DeviceArray, operands: Sequence[DeviceArray]) -> None:
    variant, walk = plan_map(rule, out, operands)
    lanes = math.gcd(walk.width, aligned_lanes(out, *operands))
    queue.cover(map_kernel(variant._replace(lanes=lanes)), out.size // lanes, walk)


@functools.cache
def map_kernel(variant: MapVariant) -> Kernel:
    steps, lanes = map_toolkit(GPU, variant), variant.lanes

    @kernel(_THREADS, variant)
    def map_vectors(walk: Walk) -> None:
        at = cuda.grid(1) * lanes
        row = quotient(at, walk.width) if at >= walk.width else 0
        if row < walk.rows:
            x, y, z = steps.row_starts(walk, row)
            steps.compute(walk, row, x, y, z, at - row * walk.width)

    return map_vectors
