"""Applies an elementwise rule, a vector at a time."""

import functools
from collections.abc import Sequence

from segred._codegen.binding import Function
from segred._codegen.elementwise import MapVariant, Walk, map_toolkit, plan_map
from segred._engine.records import Array
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, clamp, keep_subnormals, lanes_within, restore_modes, share
from segred.cpu._jit import kernel

_MOST_LANES = 16  # two AVX2 registers of float32, whose chains of steps overlap
_WORK_PER_ELEMENT = 12


def apply_rule(rule: str, out: Array, operands: Sequence[Array]) -> None:
    variant, walk = plan_map(rule, out, operands)
    compiled = _map_kernel(variant._replace(lanes=lanes_within(min(walk.width, _MOST_LANES))))
    _threads.spread(compiled, out.size * _WORK_PER_ELEMENT, walk)


@functools.cache
def _map_kernel(variant: MapVariant) -> Function:
    steps, lanes = map_toolkit(CPU, variant), variant.lanes

    @kernel(variant)
    def map_rows(task: int, tasks: int, walk: Walk) -> int:
        modes, blocks = keep_subnormals(), (walk.width + lanes - 1) // lanes
        low, high = share(walk.rows * blocks, task, tasks), share(walk.rows * blocks, task + 1, tasks)
        for row in range(low // blocks, (high + blocks - 1) // blocks):
            x, y, z = steps.row_starts(walk, row)
            for block in range(clamp(low - row * blocks, 0, blocks), clamp(high - row * blocks, 0, blocks)):
                steps.compute(walk, row, x, y, z, clamp(block * lanes, 0, walk.width - lanes))
        restore_modes(modes)
        return 0

    return map_rows
