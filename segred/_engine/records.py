"""Terms, their grouping, and the arithmetic of their fold."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from segred._dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Array: TypeAlias = Any  # an ndarray, or a device array with the same shape, dtype and strides attributes
Pointer: TypeAlias = Any  # an Array or None on the host, and its address in a kernel

# Lends a backend a contiguous array for (shape, dtype, keep) from the caller's library, or declines with None.
Allocator: TypeAlias = Callable[[Shape, DType, bool], Array | None]

# Terms are folded left to right in runs of this length, and so are the runs' results. It fixes every result's bits.
RUN = 256

# What a finished fold is divided by.
UNSCALED, BY_COUNT, BY_ROOT = range(3)

# How a sum is rounded: at each step, or exactly and once. A narrower type is reached by way of an odd value.
STEPWISE, TO_NEAREST, TO_ODD = range(3)


class Fold(NamedTuple):
    """The arithmetic of a fold."""

    combine: str  # add, multiply, min or max
    data: DType
    accumulator: DType
    out: DType
    exact: int = STEPWISE

    @property
    def total_bytes(self) -> int:
        """The size of one column's running total."""
        return self.accumulator.itemsize * (4 if self.exact else 1)

    @property
    def has_exact_identity(self) -> bool:
        """Whether a total may meet the identity again. Multiplying by 1 + 0j changes infinities and signed zeros."""
        return self.combine != "multiply" or self.accumulator.kind != "c"


class Ending(NamedTuple):
    """What turns a segment's fold into its result."""

    scaling: int = UNSCALED
    fill: int = 0  # the bits of an empty segment's min or max
    doubts: Pointer = None  # a byte that an exact fold sets if any result needs mending


class Terms(NamedTuple):
    """The values to fold: for each of `panels`, `count` rows of `width` adjacent elements."""

    data: Pointer
    indices: Pointer  # the row of data behind each term; without them, term i is row i
    weights: Pointer  # contiguous (panels or 1, count, weight_groups), of the accumulator's type
    panels: int  # the axes before the segment axis, merged
    count: int  # type: ignore[assignment]
    width: int  # the axes after it, merged
    data_rows: int
    panel_stride: int  # in elements, as is the next
    row_stride: int
    weight_panel_stride: int
    weight_groups: int  # a row has this many weights, each for an equal share of its columns
    row_shift: int = 0  # without indices, 2 ** row_shift consecutive terms share a row

    @property
    def is_indirect(self) -> bool:
        return self.indices is not None or self.row_shift > 0


def terms_of(data: Array, indices: Array | None, count: int, weights: Array | None = None) -> Terms:
    """Describe a result of `Backend.panels`, with weights of shape (panels or 1, count, groups)."""
    panels, rows, width = data.shape
    panel_stride, row_stride, _ = data.strides
    size = data.dtype.itemsize
    weight_panels, _, groups = (1, count, 1) if weights is None else weights.shape
    weight_panel_stride = count * groups if weight_panels > 1 else 0
    strides = panel_stride // size, row_stride // size, weight_panel_stride
    return Terms(data, indices, weights, panels, count, width, rows, *strides, groups)


class Ids(NamedTuple):
    """Flat int32 or int64 ids, with the rule that they should obey."""

    values: Pointer
    count: int  # type: ignore[assignment]
    bound: int  # each is less than this
    may_drop: int  # whether they may be negative
    ascending: int  # whether they should be sorted
    may_exceed: int = False  # whether a survey lets them reach the bound


class Grouping(NamedTuple):
    """Segment s holds the terms ``order[offsets[s]:offsets[s + 1]]``. The offsets never decrease."""

    offsets: Pointer
    order: Pointer  # None if the terms are in order already
    segments: int


class Survey(NamedTuple):
    """What one look at all of some `Ids` found."""

    first: int  # 0 if there are none
    largest: int  # -1 if none is positive or zero
    ascending: bool
    first_fault: int | None  # the first position that breaks their rule


def segment_count(by: Ids | Grouping) -> int:
    return by.bound if isinstance(by, Ids) else by.segments


def grouping_rules(grouping: Grouping, count: int) -> list[Ids]:
    """Return what a grouping of `count` terms must obey for kernels to stay within their arrays."""
    offsets = Ids(grouping.offsets, grouping.segments + 1, count + 1, may_drop=False, ascending=True)
    return [offsets] if grouping.order is None else [offsets, Ids(grouping.order, count, count, False, False)]


def c_strides(shape: Shape, dtype: DType) -> Shape:
    strides, stride = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))
