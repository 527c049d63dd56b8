"""What kernels take. Every reduction is a grouping and then a fold:

    out[o, s] = finish(fold(weights[o, i] * data[o, indices[i]] for i in order[offsets[s]:offsets[s + 1]]))

The records go to kernels as they are, each array arriving as a pointer to its first element.
"""

from typing import Any, NamedTuple, TypeAlias

from segred._core.arrays import Array
from segred._core.dtypes import DType, component, is_integral, native

Pointer: TypeAlias = Any  # an Array or None in a planner, and its address in a kernel


# Terms are folded left to right in runs of this length, and so are the runs' results. It fixes every result's bits.
RUN = 256

# What a finished fold is divided by.
UNSCALED, BY_COUNT, BY_ROOT = range(3)

# How a sum is rounded: at each step, or exactly and once. A narrower type is reached by way of an odd value.
STEPWISE, TO_NEAREST, TO_ODD = range(3)

# What becomes of an element that is NaN.
KEPT = 0
SKIPPED = 1  # it counts as the identity, whatever its weight
COUNTED = 2  # the same, and any other element counts as 1
TALLIED = 3  # as if skipped, in an unweighted real sum whose total also counts the others, for the epilogue
ENDS = "first", "last"


class Fold(NamedTuple):
    """The arithmetic of a fold."""

    combine: str  # add, multiply, min or max; or where NaN is skipped, one of the `ENDS`
    data: DType
    accumulator: DType
    out: DType
    exact: int = STEPWISE
    missing: int = KEPT

    @property
    def selects(self) -> bool:
        """Whether a result is one of the terms. If NaN is skipped, that is then the identity."""
        return self.combine in ("min", "max", *ENDS)

    @property
    def total_bytes(self) -> int:
        """The size of one column's running total."""
        return self.accumulator.itemsize * (4 if self.exact else 2 if self.missing == TALLIED else 1)

    @property
    def has_exact_identity(self) -> bool:
        """Whether a total may meet the identity again. Multiplying by 1 + 0j changes infinities and signed zeros."""
        return self.combine != "multiply" or self.accumulator.kind != "c"


class Epilogue(NamedTuple):
    """What turns a segment's fold into its result."""

    scaling: int = UNSCALED
    fill: int = 0  # the bits of an empty segment's result, if it selects or is scaled. A complex one is real
    needs_fallback: Pointer = None  # a byte that an exact fold sets if any result needs the fallback


class Terms(NamedTuple):
    """The values to fold: `outer` times `count` rows of `width` adjacent elements."""

    data: Pointer
    indices: Pointer  # the row of data behind each term; without them, term i is row i
    weights: Pointer  # contiguous (outer or 1, count, weight_groups), of the accumulator's type
    outer: int  # the axes before the segment axis, merged
    count: int  # type: ignore[assignment]
    width: int  # the axes after it, merged
    data_rows: int
    outer_stride: int  # in elements, as is the next
    row_stride: int
    weight_outer_stride: int
    weight_groups: int  # a row has this many weights, each for an equal share of its columns
    row_shift: int = 0  # 2 ** row_shift consecutive terms share a row, or an index
    head: Pointer = None  # contiguous (outer, head_rows, width): the first terms, which the rows of data follow
    head_rows: int = 0

    @property
    def is_indirect(self) -> bool:
        return self.indices is not None or self.row_shift > 0


def terms_of(data: Array, indices: Array | None, count: int, weights: Array | None = None) -> Terms:
    """Describe (outer, rows, width) data, with weights of shape (outer or 1, count, groups)."""
    outer, rows, width = data.shape
    outer_stride, row_stride, _ = data.strides
    size = data.dtype.itemsize
    weight_outer, _, groups = (1, count, 1) if weights is None else weights.shape
    weight_outer_stride = count * groups if weight_outer > 1 else 0
    strides = outer_stride // size, row_stride // size, weight_outer_stride
    return Terms(data, indices, weights, outer, count, width, rows, *strides, groups)


def with_head(terms: Terms, head: Array | None) -> Terms:
    """Put some rows ahead of terms that have no indices and no weights."""
    return (
        terms if head is None else terms._replace(head=head, head_rows=head.shape[1], count=head.shape[1] + terms.count)
    )


class Ids(NamedTuple):
    """Flat int32 or int64 ids, with the rule that they should obey."""

    values: Pointer
    count: int  # type: ignore[assignment]
    bound: int  # each is less than this
    may_drop: int  # whether they may be negative
    ascending: int  # whether they should be sorted
    may_exceed: int = False  # whether they may reach the bound, and are then dropped
    spans: int = False  # whether they run from 0 to bound - 1, as offsets do


class Grouping(NamedTuple):
    """Segment s holds the terms ``order[offsets[s]:offsets[s + 1]]``. The offsets never decrease."""

    offsets: Pointer
    order: Pointer  # None if the terms are in order already
    segments: int


class IdStats(NamedTuple):
    """What one look at all of some `Ids` found."""

    first: int  # 0 if there are none
    largest: int  # -1 if none is positive or zero
    ascending: bool
    first_fault: int  # the first position that breaks their rule, or -1


def segment_count(by: Ids | Grouping) -> int:
    return by.bound if isinstance(by, Ids) else by.segments


def with_data(terms: Terms, data: Array) -> Terms:
    outer_stride, row_stride, _ = (stride // data.dtype.itemsize for stride in data.strides)
    return terms._replace(data=data, data_rows=data.shape[1], outer_stride=outer_stride, row_stride=row_stride)


def grouping_rules(grouping: Grouping, count: int) -> list[Ids]:
    """Return what a grouping of `count` terms must obey for kernels to stay within their arrays."""
    offsets = Ids(grouping.offsets, grouping.segments + 1, count + 1, may_drop=False, ascending=True)
    return [offsets] if grouping.order is None else [offsets, Ids(grouping.order, count, count, False, False)]


CELL_AXES = 6
_PerAxis = tuple[int, int, int, int, int]


class Cells(NamedTuple):
    """Indices along one axis of an array, and where to write the cell of that array which each one names."""

    indices: Pointer
    earlier: Pointer  # the cells by the indices of other axes, which take the place of the terms' positions
    out: Pointer  # the numbers up to `head`, and then the cells
    named: Pointer  # (copies, named_stride): a spare byte, and one for each cell that is set if an index names it
    named_stride: int
    head: int
    count: int  # type: ignore[assignment]
    length: int  # of the axis
    stride: int  # in cells, as are `strides`
    wrap: int  # what is added to a negative index
    skipped: int  # an index that names no cell, but is no fault
    width: int  # the length of the terms' last axis, and then its stride
    step: int
    lengths: _PerAxis  # of their other axes, innermost first
    strides: _PerAxis


def kernel_rule(ids: Ids) -> Ids:
    """Return what the kernels that group or scatter hold ids to. If those are unsorted, a negative one is no fault."""
    return Ids(ids.values, ids.count, ids.bound, ids.may_drop if ids.ascending else True, ids.ascending)


def index_rule(terms: Terms) -> Ids:
    """Return what a gather holds its indices to."""
    return Ids(terms.indices, terms.count, terms.data_rows, may_drop=False, ascending=False)


def rounding(exact: bool, accumulator: DType, out: DType) -> int:
    """Return `Fold.exact` for a sum that will be converted to `out`. Integers need no rounding."""
    if not exact or is_integral(accumulator):
        return STEPWISE
    return TO_ODD if component(out).itemsize < component(accumulator).itemsize else TO_NEAREST


def summing(data: DType, accumulator: DType, exact: bool = False, out: DType | None = None) -> Fold:
    """Return a sum whose result stays in the accumulator's type, even if that will be converted to `out`."""
    once = rounding(exact, accumulator, accumulator if out is None else out)
    return Fold("add", native(data), accumulator, accumulator, once)
