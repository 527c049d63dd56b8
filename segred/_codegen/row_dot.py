"""The order in which a row's products are summed, which is the same for one CPU thread and for a GPU's team.

Column c goes to lane c % 32, and each lane adds its columns left to right. Then ``lane[i] += lane[i + h]`` for
h = 16, 8, 4, 2, 1. Lanes start at +0, so those that get no column can be left out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from segred._codegen import exact
from segred._codegen.binding import Compiler, Function
from segred._codegen.lanes import Lanes, Memory, Target
from segred._codegen.limbs import Limbs
from segred._codegen.toolkits import Variant, fold_toolkit, variant_for
from segred._dtypes import DType
from segred._engine.records import Fold, Terms

_LANES = 32


class Sharing(NamedTuple):
    """How a row's columns are shared out."""

    lanes: int  # adjacent columns that a thread handles as one value
    team: int = 1  # threads
    rest: int = 0  # columns at the end that fill no whole value; only a lone thread may have them


def lone_sharing(width: int) -> Sharing:
    lanes = min(_LANES, 1 << (width - 1).bit_length())
    return Sharing(lanes, rest=width % lanes)


def team_sharing(width: int, lanes: int) -> Sharing:
    """`lanes` must divide the width."""
    return Sharing(lanes, lone_sharing(width).lanes // lanes)


def row_dots(
    sharing: Sharing, member: Lanes, width: Lanes, zeros: Sequence[Lanes], products: Callable[[Lanes, int], list[Lanes]]
) -> list[Lanes]:
    """Sum each of ``products(column, count)`` over a row. All the team's members get the sums."""
    (lanes, team, rest), target = sharing, width.target

    def add(column: Lanes, *totals: Lanes, count: int = lanes) -> list[Lanes]:
        return [total + term.padded(lanes) for total, term in zip(totals, products(column, count), strict=True)]

    def merged(total: Lanes) -> Lanes:
        for halving in range(1, team.bit_length()):
            total += target.from_teammate(total, team >> halving, team)
        while len(total) > 1:
            total = Lanes.__add__(*total.split(2))
        return total

    totals = target.loop(member * lanes, width - rest, lanes * team, add, *(zero.repeat(lanes) for zero in zeros))
    return [merged(total) for total in (add(width - rest, *totals, count=rest) if rest else totals)]


def _exact_dot(fold: Fold, total: Lanes, width: Lanes, products: Callable[[Lanes, int], list[Lanes]]) -> Lanes:
    """One thread takes the whole row."""
    target, zero = width.target, width.like(0)

    def by_limbs() -> Lanes:
        limbs = Limbs.local(target, fold.accumulator)
        target.loop(zero, width, 1, lambda column: limbs.add(*products(column, 1)))
        return limbs.rounded(fold)

    (total,) = target.loop(zero, width, 1, lambda at, total: [exact.combine(fold, total, *products(at, 1))], total)
    result, is_in_doubt = exact.rounded(fold, total)
    return target.choose(is_in_doubt, by_limbs, lambda: result, likely=False)


class DotVariant(NamedTuple):
    left: Variant
    right: Variant
    sharing: Sharing


def dot_variant(left: Terms, right: Terms, out: DType, exact: int, sharing: Sharing) -> DotVariant:
    left_variant, right_variant = (
        variant_for(Fold("add", each.data.dtype, out, out, exact), each, 1) for each in (left, right)
    )
    return DotVariant(left_variant, right_variant, sharing)


@functools.cache
def dot_step(compiler: Compiler, variant: DotVariant) -> Function:
    sides, out_type = (variant.left, variant.right), variant.left.fold.out

    @compiler.bind()
    def dot(
        target: Target,
        left: Any,
        right: Any,
        out: Memory,
        at: Lanes,
        panel: Lanes,
        item: Lanes,
        first: Lanes,
        width: Lanes,
        member: Lanes,
    ) -> None:
        """Dot `width` columns of a term's two rows, from `first` on. If either row is missing, that gives 0."""
        rows = [
            fold_toolkit(compiler, side).find_row.rule(target, terms, item)
            for side, terms in zip(sides, (left, right), strict=True)
        ]
        zero = target.zeros(out_type, 1)

        def products(column: Lanes, count: int) -> list[Lanes]:
            x, y = (
                terms.data.load(
                    panel * terms.panel_stride + row * terms.row_stride + first + column, side.fold.data, count
                )
                for side, terms, row in zip(sides, (left, right), rows, strict=True)
            )
            return [x.astype(out_type) * y.astype(out_type)]

        def summed() -> Lanes:
            if variant.left.fold.exact:
                nothing = fold_toolkit(compiler, variant.left).identity.rule(target)
                return _exact_dot(variant.left.fold, nothing, width, products)
            return row_dots(variant.sharing, member, width, [zero], products)[0]

        total = target.choose((rows[0] | rows[1]) < 0, lambda: zero, summed)
        with target.when(member.equals(0)):
            out.store(at, total)

    step: Function = dot
    return step
