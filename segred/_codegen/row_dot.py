"""The order in which a row's products are summed, which is the same for one CPU thread and for a GPU's subwarp.

Column c goes to lane c % 32, and each lane adds its columns left to right. Then ``lane[i] += lane[i + h]`` for
h = 16, 8, 4, 2, 1. Lanes start at +0, so those that get no column can be left out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from segred._codegen import exact
from segred._codegen.binding import Compiler, Function
from segred._codegen.fold import Variant, fold_arithmetic, variant_for
from segred._codegen.limbs import Limbs
from segred._codegen.vec import Memory, Target, Vec
from segred._core.dtypes import DType
from segred._core.records import Fold, Terms

_LANES = 32


class Sharing(NamedTuple):
    """How a row's columns are shared out."""

    vector_width: int  # adjacent columns that a thread handles as one value
    subwarp: int = 1  # threads
    rest: int = 0  # columns at the end that fill no whole value; only a lone thread may have them


def lone_sharing(width: int) -> Sharing:
    vector_width = _LANES if width > _LANES else 1 << int((width - 1).bit_length())
    return Sharing(vector_width, rest=int(width % vector_width))


def subwarp_sharing(width: int, vector_width: int) -> Sharing:
    """`vector_width` must divide the width."""
    return Sharing(vector_width, lone_sharing(width).vector_width // vector_width)


def row_dots(
    sharing: Sharing, lane: Vec, width: Vec, zeros: Sequence[Vec], products: Callable[[Vec, int], list[Vec]]
) -> list[Vec]:
    """Sum each of ``products(column, count)`` over a row. All the subwarp's lanes get the sums."""
    (vector_width, subwarp, rest), target = sharing, width.target

    def add(column: Vec, *totals: Vec, count: int = vector_width) -> list[Vec]:
        return [total + term.padded(vector_width) for total, term in zip(totals, products(column, count), strict=True)]

    def merged(total: Vec) -> Vec:
        for halving in range(1, subwarp.bit_length()):
            total += target.shuffle_xor(total, subwarp >> halving, subwarp)
        while len(total) > 1:
            total = Vec.__add__(*total.split(2))
        return total

    totals = target.loop(
        lane * vector_width, width - rest, vector_width * subwarp, add, *(zero.repeat(vector_width) for zero in zeros)
    )
    return [merged(total) for total in (add(width - rest, *totals, count=rest) if rest else totals)]


def _exact_dot(fold: Fold, total: Vec, width: Vec, products: Callable[[Vec, int], list[Vec]]) -> Vec:
    """One thread takes the whole row."""
    target, zero = width.target, width.like(0)

    def by_limbs() -> Vec:
        limbs = Limbs.local(target, fold.accumulator)
        target.loop(zero, width, 1, lambda column: limbs.add(*products(column, 1)))
        return limbs.rounded(fold)

    (total,) = target.loop(zero, width, 1, lambda at, total: [exact.combine(fold, total, *products(at, 1))], total)
    result, needs_fallback = exact.rounded(fold, total)
    return target.choose(needs_fallback, by_limbs, lambda: result, likely=False)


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
        at: Vec,
        outer_index: Vec,
        item: Vec,
        first: Vec,
        width: Vec,
        lane: Vec,
    ) -> None:
        """Dot `width` columns of a term's two rows, from `first` on. If either row is missing, that gives 0."""
        rows = [
            fold_arithmetic(compiler, side).find_row.rule(target, terms, item)
            for side, terms in zip(sides, (left, right), strict=True)
        ]
        zero = target.zeros(out_type, 1)

        def products(column: Vec, count: int) -> list[Vec]:
            x, y = (
                terms.data.load(
                    outer_index * terms.outer_stride + row * terms.row_stride + first + column, side.fold.data, count
                )
                for side, terms, row in zip(sides, (left, right), rows, strict=True)
            )
            return [x.astype(out_type) * y.astype(out_type)]

        def summed() -> Vec:
            if variant.left.fold.exact:
                nothing = fold_arithmetic(compiler, variant.left).identity.rule(target)
                return _exact_dot(variant.left.fold, nothing, width, products)
            return row_dots(variant.sharing, lane, width, [zero], products)[0]

        total = target.choose((rows[0] | rows[1]) < 0, lambda: zero, summed)
        with target.when(lane.equals(0)):
            out.store(at, total)

    step: Function = dot
    return step
