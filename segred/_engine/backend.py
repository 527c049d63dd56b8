"""The methods that each backend provides."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from segred._dtypes import DType
from segred._engine.crops import Crops
from segred._engine.records import Array, Ending, Fold, Grouping, Ids, Shape, Survey, Terms

HOST_IN_CAPTURE = "a CUDA graph cannot hold an operand that is on the host; move the ids and weights to the GPU"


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

    def splat(self, crops: Crops, grads: Array, nearest: bool) -> Array | None:
        """Return the image gradient, if there is a quicker way to it than folding taps and every box is sound."""

    def sample(self, job: str, crops: Crops, nearest: bool) -> None:
        """Write `CROPS`, `TAPS` or `BOX_TERMS`. A box that is not finite or has no image lies outside."""
