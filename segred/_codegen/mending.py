"""Works out in limbs the results that an exact fold left in doubt, which are among those that are NaN.

It takes two steps, so that a long segment is shared out too: first each aligned tile of positions that lies within one
such segment, and then each result, from its tiles and the terms at its two ends.
"""

import functools
from typing import Any, NamedTuple

from segred._codegen import rules
from segred._codegen.binding import Compiler, Function
from segred._codegen.lanes import Lanes, Target, where
from segred._codegen.limbs import Limbs, words_of
from segred._codegen.toolkits import Variant, fold_toolkit
from segred._dtypes import INT64, DType, component, widened
from segred._engine.backend import Backend
from segred._engine.records import Array, Ending, Fold, Grouping, Pointer, Terms

_TILE_BITS = 10
_TILE = 1 << _TILE_BITS
_TILES, _RESULTS = range(2)


class Mending(NamedTuple):
    terms: Terms
    grouping: Grouping
    permuted: int
    ending: Ending
    out: Pointer
    tiles: Pointer  # (tiles, panels, width, words)


def plan_mending(
    backend: Backend, fold: Fold, terms: Terms, grouping: Grouping, ending: Ending, out: Array
) -> tuple[Mending, list[tuple[int, int]]]:
    """Return also each step, with how many tiles or segments it visits."""
    shape = terms.count // _TILE, terms.panels, terms.width, words_of(fold.accumulator)
    mending = Mending(terms, grouping, grouping.order is not None, ending, out, backend.empty(shape, INT64, keep=False))
    return mending, [(_TILES, shape[0]), (_RESULTS, grouping.segments)]


@functools.cache
def mender(compiler: Compiler, variant: Variant, position: DType) -> Function:
    fold, ops, words = variant.fold, fold_toolkit(compiler, variant), words_of(variant.fold.accumulator)

    def sum_up(work: Any, panel: Lanes, column: Lanes, start: Lanes, stop: Lanes, reads_tiles: Lanes) -> Limbs:
        target, terms = start.target, work.terms
        limbs, group = Limbs.local(target, fold.accumulator), ops.weight_group.rule(target, terms, column)
        first, last = (start + (_TILE - 1)) >> _TILE_BITS, stop >> _TILE_BITS
        last = where(reads_tiles & (last > first), last, first)
        skipped = (last - first) << _TILE_BITS

        def add(i: Lanes) -> None:
            at = where(i < first << _TILE_BITS, i, i + skipped)
            order = work.grouping.order
            item = target.choose(work.permuted > 0, lambda: order.load(at, position, 1).astype(INT64), lambda: at)
            limbs.add(ops.term.rule(target, terms, panel, item, column, group))

        target.loop(start, stop - skipped, 1, add)
        target.loop(first, last, 1, lambda tile: limbs.merge(limbs_of(work, tile, panel, column)))
        return limbs

    def limbs_of(work: Any, tile: Lanes, panel: Lanes, column: Lanes) -> Limbs:
        cell = (tile * work.terms.panels + panel) * work.terms.width + column
        return Limbs(work.tiles, cell * words, fold.accumulator)

    @compiler.bind()
    def mend_cell(target: Target, work: Any, segment: Lanes, tile: Lanes, panel: Lanes, column: Lanes) -> None:
        """Sum a tile, or if that is negative the segment."""
        at, offsets = (panel * work.grouping.segments + segment) * work.terms.width + column, work.grouping.offsets
        result = work.out.load(at, fold.out, 1).astype(widened(fold.out)).view(component(widened(fold.out)))
        with target.when(functools.reduce(Lanes.__or__, result.differs(result).split()), likely=False):
            origin, end = (offsets.load(each, position, 1).astype(INT64) for each in (segment, segment + 1))
            start, stop = where(tile < 0, origin, tile * _TILE), where(tile < 0, end, (tile + 1) * _TILE)
            limbs = sum_up(work, panel, column, start, stop, tile < 0)
            with target.either(tile < 0) as (whole, part):
                with whole:
                    work.out.store(at, rules.finish(fold, limbs.rounded(fold), end - origin, work.ending))
                with part:
                    limbs.carry()
                    limbs_of(work, tile, panel, column).merge(limbs, replaces=True)

    def mend(work: Mending, step: int, number: int, panel: int, start: int, stop: int) -> None:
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
            mend_cell(work, segment, tile, panel, column)

    step: Function = compiler.function(mend)
    return step
