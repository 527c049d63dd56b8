"""Works out in limbs the results that an exact fold left in doubt, which are among those that are NaN.

It takes two steps, so that a long segment is shared out too: first each aligned tile of positions that lies within one
such segment, and then each result, from its tiles and the terms at its two ends.
"""

import functools
from typing import Any, NamedTuple

from segred._codegen import rules
from segred._codegen.binding import Compiler, Function
from segred._codegen.fold import Variant, fold_arithmetic
from segred._codegen.limbs import Limbs, words_of
from segred._codegen.vec import Target, Vec, where
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, component, widened
from segred._core.records import Epilogue, Fold, Grouping, Pointer, Terms

_TILE_BITS = 10
_TILE = 1 << _TILE_BITS
_TILES, _RESULTS = range(2)


class Fallback(NamedTuple):
    terms: Terms
    grouping: Grouping
    permuted: int
    epilogue: Epilogue
    out: Pointer
    tiles: Pointer  # (tiles, outer, width, words)


def plan_exact_fallback(
    device: Device, fold: Fold, terms: Terms, grouping: Grouping, epilogue: Epilogue, out: Array
) -> tuple[Fallback, list[tuple[int, int]]]:
    """Return also each step, with how many tiles or segments it visits."""
    shape = terms.count // _TILE, terms.outer, terms.width, words_of(fold.accumulator)
    fallback = Fallback(terms, grouping, grouping.order is not None, epilogue, out, device.empty(shape, INT64))
    return fallback, [(_TILES, shape[0]), (_RESULTS, grouping.segments)]


@functools.cache
def exact_fallback_step(compiler: Compiler, variant: Variant, position: DType) -> Function:
    fold, ops, words = variant.fold, fold_arithmetic(compiler, variant), words_of(variant.fold.accumulator)

    def sum_up(work: Any, outer_index: Vec, column: Vec, start: Vec, stop: Vec, reads_tiles: Vec) -> Limbs:
        target, terms = start.target, work.terms
        limbs, group = Limbs.local(target, fold.accumulator), ops.weight_group.rule(target, terms, column)
        first, last = (start + (_TILE - 1)) >> _TILE_BITS, stop >> _TILE_BITS
        last = where(reads_tiles & (last > first), last, first)
        skipped = (last - first) << _TILE_BITS

        def add(i: Vec) -> None:
            at = where(i < first << _TILE_BITS, i, i + skipped)
            order = work.grouping.order
            item = target.choose(work.permuted > 0, lambda: order.load(at, position, 1).astype(INT64), lambda: at)
            limbs.add(ops.term.rule(target, terms, outer_index, item, column, group))

        target.loop(start, stop - skipped, 1, add)
        target.loop(first, last, 1, lambda tile: limbs.merge(limbs_of(work, tile, outer_index, column)))
        return limbs

    def limbs_of(work: Any, tile: Vec, outer_index: Vec, column: Vec) -> Limbs:
        cell = (tile * work.terms.outer + outer_index) * work.terms.width + column
        return Limbs(work.tiles, cell * words, fold.accumulator)

    @compiler.bind()
    def recompute_cell(target: Target, work: Any, segment: Vec, tile: Vec, outer_index: Vec, column: Vec) -> None:
        """Sum a tile, or if that is negative the segment."""
        at = (outer_index * work.grouping.segments + segment) * work.terms.width + column
        offsets = work.grouping.offsets
        result = work.out.load(at, fold.out, 1).astype(widened(fold.out)).view(component(widened(fold.out)))
        with target.when(functools.reduce(Vec.__or__, result.differs(result).split()), likely=False):
            origin, end = (offsets.load(each, position, 1).astype(INT64) for each in (segment, segment + 1))
            start, stop = where(tile < 0, origin, tile * _TILE), where(tile < 0, end, (tile + 1) * _TILE)
            limbs = sum_up(work, outer_index, column, start, stop, tile < 0)
            with target.either(tile < 0) as (whole, part):
                with whole:
                    work.out.store(at, rules.finish(fold, limbs.rounded(fold), end - origin, work.epilogue))
                with part:
                    limbs.carry()
                    limbs_of(work, tile, outer_index, column).merge(limbs, replaces=True)

    def recompute(work: Fallback, step: int, number: int, outer_index: int, start: int, stop: int) -> None:
        """Take one step for some columns of a tile or a segment."""
        offsets, segment, tile = work.grouping.offsets, number, -1
        if step == _TILES:
            tile, segment, high = number, 0, work.grouping.segments - 1
            while segment < high:
                middle = (segment + high + 1) >> 1
                segment, high = (middle, high) if offsets[middle] <= tile * _TILE else (segment, middle - 1)
            if offsets[segment] > tile * _TILE or offsets[segment + 1] < (tile + 1) * _TILE:
                return
        for column in range(start, stop):
            recompute_cell(work, segment, tile, outer_index, column)

    step: Function = compiler.function(recompute)
    return step
