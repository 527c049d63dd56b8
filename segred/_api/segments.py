"""Ids that were checked and grouped once."""

from __future__ import annotations

from typing import Any

from segred._api.entry import entry
from segred._api.frozen import Frozen
from segred._determinism import as_flag
from segred._dispatch import apply, apply_all, kept, may_keep
from segred._operands.arguments import as_ids, as_offsets, as_segment_count
from segred._operands.arrays import device_name, exported, to_numpy
from segred._primitives.calls import Operand
from segred._primitives.index import Index
from segred._primitives.structure import Group, Keep, Members


class Segments(Frozen):
    """Segment ids, checked and grouped once, to stand for `segment_ids` in any number of calls.

    The ids may have any order and rank, and a negative id drops its row. `num_segments` defaults to the largest
    id + 1. The object lives where the ids do, keeps no reference to them, and cannot be changed. Calls that take it
    skip the check and the sort, and are deterministic on every device. A pickled one comes back on the host.

    >>> segments = segred.Segments([2, 0, 2], 4)
    >>> segments
    Segments(shape=(3,), num_segments=4, device='cpu')
    >>> segred.unsorted_segment_sum([1.0, 2.0, 4.0], segments)
    array([2., 0., 5., 0.])
    """

    __slots__ = ("_arrays", "_count", "_shape", "_trusted", "_validated")
    __module__ = "segred"  # pickles name it, so it must not follow the file
    _arrays: tuple[Any, Any, Any]  # ids, offsets and order, of the ids' own kind
    _count: int
    _shape: tuple[int, ...]
    _trusted: bool  # whether the arrays are known to be those that segred made
    _validated: bool  # whether the ids were checked, so that a fault in them must have come later

    def __new__(cls, segment_ids: Any, num_segments: int | None = None, *, validate: bool = True) -> Segments:
        if isinstance(segment_ids, Segments):
            index_of(segment_ids, "segment_ids", as_segment_count(num_segments), as_flag(validate, "validate"))
            return segment_ids
        ids, offsets, order = group_ids(segment_ids, num_segments, validate)
        arrays = ids, offsets, order if order.shape[0] else None
        return cls._of(arrays, tuple(ids.shape), offsets.shape[0] - 1, True, bool(validate))

    @classmethod
    def from_offsets(cls, offsets: Any) -> Segments:
        """Group consecutive rows: segment s holds rows ``offsets[s]:offsets[s + 1]``, as with a CSR `indptr`.

        The offsets start at 0, never decrease, and end at the number of rows.

        >>> segred.segment_sum([1, 2, 4], segred.Segments.from_offsets([0, 2, 2, 3]))
        array([3, 0, 4])
        """
        given = as_offsets(offsets, "offsets")
        if not may_keep(given):
            raise ValueError("offsets cannot be traced, since their last value is a shape; pass in a Segments instead")
        # With no shape to match, the offsets may end anywhere.
        offsets = kept(apply(Keep((Index("offsets", (), given.size - 1, offsets=given, validate=True),))))
        return cls._of((None, offsets, None), (int(to_numpy(offsets[-1:])[0]),), given.size - 1, True, True)

    @classmethod
    def _of(
        cls, arrays: tuple[Any, Any, Any], shape: tuple[int, ...], count: int, trusted: bool, validated: bool
    ) -> Segments:
        return cls._holding(_arrays=arrays, _shape=shape, _count=count, _trusted=trusted, _validated=validated)

    def _index(self, name: str, validate: bool) -> Index:
        index = Index(name, self._shape, self._count, may_drop=True)
        return index.holding(*self._arrays, None, trusted=self._trusted, validate=validate and self._validated)

    @property
    def num_segments(self) -> int:
        return self._count

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids."""
        return self._shape

    def __repr__(self) -> str:
        device = device_name(self._arrays[1])
        return f"Segments(shape={self.shape}, num_segments={self.num_segments}, device={device!r})"

    def __deepcopy__(self, memo: object) -> Segments:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how groups are held.
        ids = to_numpy(exported(kept_ids(self._index("segments", validate=True))))
        return Segments, (ids, self.num_segments)


@entry
def group_ids(segment_ids: Any, num_segments: int | None, validate: bool) -> tuple[Any, ...]:
    by = index_of(
        segment_ids, "segment_ids", as_segment_count(num_segments), as_flag(validate, "validate"), may_drop=True
    )
    return tuple(map(kept, apply_all(Group(by, may_skip_order=may_keep(by.ids)))))


def index_of(value: Any, name: str, bound: int | None, validate: bool, lazy: bool = False, **rule: Any) -> Index:
    """Take in ids that should obey a rule, or a `Segments`."""
    if not isinstance(value, Segments):
        ids = as_ids(value, name, lazy)
        return Index(name, ids.shape, bound, ids, validate=validate, **rule)
    if bound is not None and bound != value.num_segments:
        raise ValueError(f"num_segments is {bound}, but {name} is a Segments of {value.num_segments}")
    return value._index(name, validate)


def kept_ids(index: Index) -> Operand:
    """Return the ids of a `Segments`, with -1 for each row that it drops."""
    return apply(Members(index))
