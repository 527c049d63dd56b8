"""How a kernel walks operands that broadcast, to apply an elementwise rule."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from segred._codegen.binding import Compiler, quotient_of, toolkit
from segred._codegen.element_rules import RULES
from segred._codegen.lanes import Lanes, Memory, Target
from segred._dtypes import DType
from segred._engine.records import Array, Pointer

_OPERANDS, _AXES = 3, 4
_Outer = tuple[int, int, int]


class Walk(NamedTuple):
    """A result as rows of `width`, numbered over three outer axes, and the operands' strides along those."""

    out: Pointer
    x: Pointer
    y: Pointer
    z: Pointer
    width: int
    rows: int
    lengths: _Outer  # innermost first
    x_strides: _Outer
    y_strides: _Outer
    z_strides: _Outer


class MapVariant(NamedTuple):
    rule: str
    out: DType
    operands: tuple[tuple[DType, bool], ...]  # each one's type, and whether it varies along a row
    lanes: int = 1


def plan_map(rule: str, out: Array, operands: Sequence[Array]) -> tuple[MapVariant, Walk]:
    """Merge the axes along which the same contiguous operands vary."""
    axes: list[tuple[int, list[bool]]] = []
    for axis in reversed(range(len(out.shape))):
        varies = [each.shape[axis] > 1 for each in operands]
        if axes and varies == axes[-1][1]:
            axes[-1] = axes[-1][0] * out.shape[axis], varies
        elif out.shape[axis] > 1:
            axes.append((out.shape[axis], varies))
    assert len(axes) <= _AXES, "no operation broadcasts in more ways"
    axes += [(1, [False] * len(operands))] * (_AXES - len(axes))

    def outer_strides(operand: int) -> Any:
        strides, stride = [], 1
        for length, varies in axes:
            moves = operand < len(operands) and varies[operand]
            strides.append(stride * moves)
            stride *= length if moves else 1
        return tuple(strides[1:])

    (width, varies), lengths = axes[0], tuple(length for length, _ in axes[1:])
    fields = (
        *(*operands, None, None)[:_OPERANDS],
        width,
        out.size // width,
        lengths,
        *map(outer_strides, range(_OPERANDS)),
    )
    return MapVariant(rule, out.dtype, tuple(zip((each.dtype for each in operands), varies, strict=True))), Walk._make(
        (out, *fields)
    )


@functools.cache
def map_toolkit(compiler: Compiler, variant: MapVariant) -> Any:
    lanes, quotient = variant.lanes, quotient_of(compiler)

    def row_starts(walk: Walk, row: int) -> tuple[int, int, int]:
        x = y = z = 0
        for axis in range(_AXES - 1):
            rest = quotient(row, walk.lengths[axis]) if row >= walk.lengths[axis] else 0
            index, row = row - rest * walk.lengths[axis], rest
            x += index * walk.x_strides[axis]
            y += index * walk.y_strides[axis]
            z += index * walk.z_strides[axis]
        return x, y, z

    @compiler.bind()
    def compute(target: Target, walk: Any, row: Lanes, x: Lanes, y: Lanes, z: Lanes, column: Lanes) -> None:
        def read(memory: Memory, start: Lanes, dtype: DType, varies: bool) -> Lanes:
            return memory.load(start + column, dtype, lanes) if varies else memory.load(start, dtype, 1).repeat(lanes)

        places = zip((walk.x, walk.y, walk.z), (x, y, z), variant.operands, strict=False)
        operands = (read(memory, start, *kind) for memory, start, kind in places)
        walk.out.store(row * walk.width + column, RULES[variant.rule](variant.out, *operands))

    return toolkit(compute, row_starts=compiler.function(row_starts))
