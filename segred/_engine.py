"""What the public functions ask of a backend: group, then fold.

    out[panel, s] = finish(fold(weights[panel, i] * data[panel, indices[i]] for i in order[offsets[s]:offsets[s + 1]]))

The records here go to kernels as they are, each array arriving as a pointer to its first element.
"""

from typing import Any, NamedTuple, Protocol, TypeAlias

from segred._dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Array: TypeAlias = Any  # an ndarray, or a device array with the same shape, dtype and strides attributes
Pointer: TypeAlias = Any  # an Array or None on the host, and its address in a kernel

# Terms are folded left to right in runs of this length, and so are the runs' results. It fixes every result's bits.
RUN = 256

# What a finished fold is divided by.
UNSCALED, BY_COUNT, BY_ROOT = range(3)


class Fold(NamedTuple):
    """The arithmetic of a fold."""

    combine: str  # add, multiply, min or max
    data: DType
    accumulator: DType
    out: DType

    @property
    def has_exact_identity(self) -> bool:
        """Whether a total may meet the identity again. Multiplying by 1 + 0j changes infinities and signed zeros."""
        return self.combine != "multiply" or self.accumulator.kind != "c"


class Ending(NamedTuple):
    """What turns a segment's fold into its result."""

    scaling: int = UNSCALED
    fill: int = 0  # the bits of an empty segment's min or max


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


class Ids(NamedTuple):
    """Flat int32 or int64 ids, with the rule that they should obey."""

    values: Pointer
    count: int  # type: ignore[assignment]
    bound: int  # each is less than this
    may_drop: int  # whether they may be negative
    ascending: int  # whether they should be sorted


class Grouping(NamedTuple):
    """Segment s holds the terms ``order[offsets[s]:offsets[s + 1]]``. The offsets never decrease."""

    offsets: Pointer
    order: Pointer  # None if the terms are in order already
    segments: int


class Survey(NamedTuple):
    """What one look at all of some `Ids` found."""

    largest: int  # -1 if none is positive or zero
    ascending: bool
    first_fault: int | None  # the first position that breaks their rule


class Backend(Protocol):
    """One call's access to the device that holds its data. It is entered for the length of the call."""

    def __enter__(self) -> "Backend": ...

    def __exit__(self, *exception: object) -> None: ...

    def capacity(self) -> int:
        """Return the size of the device's memory in bytes."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Allocate an array that may outlive the call."""

    def export(self, array: Array, shape: Shape) -> Any:
        """Return an array from `empty`, `fold` or `divide` as the caller's kind of array."""

    def contiguous(self, array: Array, dtype: DType, shape: Shape) -> Array:
        """Return a host or device array on this device: converted, broadcast to `shape`, and in C order."""

    def copy(self, array: Array, dtype: DType) -> Array:
        """Return a converted copy in C order, which may outlive the call."""

    def download(self, array: Array) -> Array:
        """Return the values as an ndarray."""

    def integers(self, array: Array) -> Array:
        """Return integers as contiguous int32 or int64. Those too large become the largest int64."""

    def panels(self, array: Array, shape: tuple[int, int, int]) -> Array:
        """Return `array` reshaped to be the data of `Terms`, if possible as a view."""

    def element(self, array: Array, position: Shape) -> int:
        """Read one integer."""

    def survey(self, *ids: Ids) -> list[Survey]:
        """Look at all the ids, and wait for the answers."""

    def screen(self, ids: Ids) -> None:
        """Check ids that no other step checks, for `saw_fault`."""

    def saw_fault(self) -> bool:
        """Wait, and tell whether any ids given to `screen`, `group` or `fold` broke their rule."""

    def group(self, ids: Ids, keep: bool = False) -> Grouping:
        """Group terms by id, dropping those out of range. With `keep` the result may outlive the call."""

    def adopt(self, grouping: Grouping) -> Grouping:
        """Return a grouping that an earlier call made, ready for use here."""

    def for_several_folds(self, ids: Ids) -> Ids | Grouping:
        """Return the best form of `ids` for several folds."""

    def fold(self, fold: Fold, terms: Terms, by: Ids | Grouping, ending: Ending, keep: bool = True) -> Array:
        """Return the (panels, segments, width) results. Without `keep` they last for this call only."""

    def divide(self, totals: Array, estimates: Array | None, divisors: Array, scaling: int, out: DType) -> Array:
        """Divide results of `fold` by others, of shape (panels or 1, segments, weight groups).

        `estimates` are the same totals in float64, for integer totals that may have wrapped.
        """


def segment_count(by: Ids | Grouping) -> int:
    return by.bound if isinstance(by, Ids) else by.segments
