"""The order in which a row's products are summed, which is the same for one CPU thread and for a GPU's team.

Column c goes to lane c % 32, and each lane adds its columns left to right. Then ``lane[i] += lane[i + h]`` for
h = 16, 8, 4, 2, 1. Lanes start at +0, so those that get no column can be left out.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from segred._codegen.lanes import Lanes

_LANES = 32


class Sharing(NamedTuple):
    """How a row's columns are shared out."""

    lanes: int  # adjacent columns that a thread handles as one value
    team: int = 1  # threads
    rest: int = 0  # columns at the end that fill no whole value; only a lone thread may have them


def dot_lanes(width: int) -> int:
    """Return what ``lanes * team`` must be."""
    return min(_LANES, 1 << (width - 1).bit_length())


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
