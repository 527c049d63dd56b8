"""What the public functions ask of a backend: group, then fold.

    out[panel, s] = finish(fold(weights[panel, i] * data[panel, indices[i]] for i in order[offsets[s]:offsets[s + 1]]))

The records here go to kernels as they are, each array arriving as a pointer to its first element.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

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

# How a sum is rounded: at each step, or exactly and once. A half type is reached by way of an odd float32.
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


# What `Backend.sample` writes for each sample of each crop.
CROPS = "crops"  # out: its value in each channel
TAPS = "taps"  # ids: the pixels that it reads, or -1; out: their weights, if it is bilinear
BOX_TERMS = "box terms"  # ids: its box; out: its share of that box's gradient


class Crops(NamedTuple):
    """Grids of samples in a batch of images, and the arrays that `Backend.sample` reads and writes for them."""

    boxes: Pointer  # contiguous (count, 4) float32
    box_indices: Pointer
    count: int  # type: ignore[assignment]
    crop_height: int
    crop_width: int
    batch: int
    height: int
    width: int
    depth: int
    out: Pointer = None  # float32
    ids: Pointer = None
    fill: int = 0  # the bits of a sample outside the image
    pixels: Pointer = None  # from `Backend.readable`, as are the grads
    image_stride: int = 0  # in elements, as are the next
    row_stride: int = 0
    pixel_stride: int = 0
    channel_stride: int = 1
    grads: Pointer = None  # (samples, depth)
    grad_stride: int = 0
    # Contiguous (count, 4) float32. With one or both, each sample stands for its derivative as the boxes move that way.
    first_direction: Pointer = None
    second_direction: Pointer = None

    @property
    def samples(self) -> int:
        return self.count * self.crop_height * self.crop_width


class Backend(Protocol):
    """One call's access to the device that holds its data. It is entered for the length of the call."""

    is_ordered: bool  # whether it folds by ids in the fixed order

    def __enter__(self) -> "Backend": ...

    def __exit__(self, *exception: object) -> None: ...

    def scope(self) -> AbstractContextManager[None]:
        """Return a context that ends the life of the arrays made in it that last for this call only."""

    def wait(self) -> None: ...

    def capacity(self) -> int:
        """Return the size of the device's memory in bytes."""

    def empty(self, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        """Allocate an array. Without `keep` it lasts for this call only."""

    def zeros(self, shape: Shape, dtype: DType, keep: bool = True) -> Array: ...

    def integer(self, value: int, dtype: DType) -> Array:
        """Return an array of one integer that is not negative, for this call only."""

    def assign(self, out: Array, source: Array) -> None:
        """Copy one contiguous array to another, converting it."""

    def contiguous(self, array: Array, dtype: DType, shape: Shape) -> Array:
        """Return a host or device array on this device: converted, broadcast to `shape`, and in C order."""

    def copy(self, array: Array, dtype: DType) -> Array:
        """Return a converted copy in C order, which may outlive the call."""

    def readable(self, array: Array, any_strides: bool = False) -> Array:
        """Return a host or device array as kernels read it: aligned, native, and by default with adjacent columns."""

    def columns(self, array: Array, start: int, stop: int) -> Array:
        """Return ``array[..., start:stop]`` as a view."""

    def join(self, arrays: Sequence[Array]) -> Array:
        """Concatenate arrays along their last axis, into one that may outlive the call."""

    def download(self, array: Array) -> Array:
        """Return the values as an ndarray."""

    def integers(self, array: Array) -> Array:
        """Return integers as contiguous int32 or int64. Those too large become the largest int64."""

    def panels(self, array: Array, shape: tuple[int, int, int]) -> Array:
        """Return `array` reshaped to be the data of `Terms`, if possible as a view."""

    def narrowed(self, array: Array, axis: int, indices: Array) -> tuple[Array, Array]:
        """Return an array and flat indices that select the same rows, but spare `panels` from copying unused ones."""

    def element(self, array: Array, position: Shape) -> int:
        """Read one integer."""

    def survey(self, *ids: Ids) -> list[Survey]:
        """Look at all the ids, and wait for the answers."""

    def screen(self, ids: Ids) -> None:
        """Check ids that no other step checks, for `saw_fault`."""

    def saw_fault(self) -> bool:
        """Wait, and tell whether any ids, gathered indices or boxes broke their rule in this call."""

    def group(self, ids: Ids, keep: bool = False) -> Grouping:
        """Group terms by id, dropping those out of range. With `keep` the result may outlive the call."""

    def members(self, grouping: Grouping, count: int) -> Array:
        """Undo `group`: return each term's id, or -1 if it was dropped. The result may outlive the call."""

    def unique(self, ids: Ids) -> tuple[Array, Ids | Grouping, bool]:
        """Wait, and return the ids in range that are present, ascending; the terms' segments among those; and whether
        any id broke its rule."""

    def guarded(self, grouping: Grouping, count: int) -> Grouping:
        """Return a grouping from outside, or if it breaks `grouping_rules` one of empty segments. It does not wait."""

    def prefers_ids(self, row_bytes: int) -> bool:
        """Tell whether to fold rows of this size by their ids, even though a grouping with an order is at hand."""

    def for_several_folds(self, ids: Ids) -> Ids | Grouping:
        """Return the best form of `ids` for several folds."""

    def fold(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending, keep: bool = True) -> Array:
        """Return the (panels, segments, width) results. Without `keep` they last for this call only."""

    def gather(self, terms: Terms, dtype: DType, keep: bool = True, rule: str | None = None) -> Array:
        """Return the (panels, count, width) terms themselves. One whose index is out of range is 0.

        An elementwise `rule` takes the place of the multiplication. There is then a weight of any type for each
        element, as the rule's first operand, and an index out of range is no fault.
        """

    def row_dot(self, left: Terms, right: Terms, groups: int, dtype: DType, exact: int) -> Array:
        """Return the (panels, count, groups) dots of equal shares of two rows, computed in `dtype`."""

    def others(self, values: Array, tangents: Array | None, grouping: Grouping) -> Array:
        """For contiguous (panels, count, width) values, return the product of the others in each one's segment.

        With tangents, return its derivative in their direction. A dropped term gets 0.
        """

    def map(self, rule: str, operands: Sequence[Array], shape: Shape, dtype: DType, keep: bool = True) -> Array:
        """Apply an elementwise rule to host or device arrays of the result's rank, whose axes of length 1 repeat."""

    def spread(self, crops: Crops, grads: Array, nearest: bool) -> Array | None:
        """Return the image gradient, if there is a quicker way to it than folding taps and every box is sound."""

    def sample(self, job: str, crops: Crops, nearest: bool) -> None:
        """Write `CROPS`, `TAPS` or `BOX_TERMS`. A box that is not finite or has no image lies outside."""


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
