"""Ids that were checked and grouped once."""

from __future__ import annotations

from typing import Any

from segred._arguments import as_ids, as_segment_count, count_of_segments
from segred._determinism import as_flag
from segred._devices import backend_for, device_name, download
from segred._engine import Array
from segred._frozen import Frozen
from segred._partition import Partition, add_offsets, as_offsets, group
from segred._validation import Checks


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

    __slots__ = ("_partition", "_shape")
    __module__ = "segred"  # pickles name it, so it must not follow the file
    _partition: Partition
    _shape: tuple[int, ...]

    def __new__(cls, segment_ids: Any, num_segments: int | None = None, *, validate: bool = True) -> Segments:
        count, validate = as_segment_count(num_segments), as_flag(validate, "validate")
        if isinstance(segment_ids, Segments):
            require_count(segment_ids, count)
            return segment_ids
        given = as_ids(segment_ids, "segment_ids")
        with backend_for({"segment_ids": given}) as backend:
            checks = Checks(backend, validate)
            ids = checks.add("segment_ids", given, count, may_drop=True)
            if validate or count is None:
                survey = checks.survey()[0]
                ids = ids._replace(bound=survey.largest + 1 if count is None else count, ascending=survey.ascending)
            return cls._of(Partition(group(backend, ids, count_of_segments(ids.bound)), ids.count), given.shape)

    @classmethod
    def from_offsets(cls, offsets: Any) -> Segments:
        """Group consecutive rows: segment s holds rows ``offsets[s]:offsets[s + 1]``, as with a CSR `indptr`.

        The offsets start at 0, never decrease, and end at the number of rows.

        >>> segred.segment_sum([1, 2, 4], segred.Segments.from_offsets([0, 2, 2, 3]))
        array([3, 0, 4])
        """
        given = as_offsets(offsets, "offsets")
        with backend_for({"offsets": given}) as backend:
            checks = Checks(backend, validate=True)
            ids = add_offsets(checks, given, "offsets")
            partition = Partition.from_offsets(backend, ids, checks.survey()[0], "offsets")
        return cls._of(partition, (partition.count,))

    @classmethod
    def _of(cls, partition: Partition, shape: tuple[int, ...]) -> Segments:
        return cls._holding(_partition=partition, _shape=shape)

    @property
    def num_segments(self) -> int:
        return self._partition.segments

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids."""
        return self._shape

    def __repr__(self) -> str:
        device = device_name(self._partition.grouping.offsets)
        return f"Segments(shape={self.shape}, num_segments={self.num_segments}, device={device!r})"

    def __deepcopy__(self, memo: object) -> Segments:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how groups are held.
        return Segments, (download(self._partition.ids.values).reshape(self.shape), self.num_segments)


def require_count(segments: Segments, num_segments: int | None) -> None:
    if num_segments not in (None, segments.num_segments):
        raise ValueError(f"num_segments is {num_segments}, but segment_ids is a Segments of {segments.num_segments}")


def ids_from(value: Any, name: str) -> Array:
    """Return ids as an array. Those of a `Segments` are -1 where it drops a row."""
    return value._partition.ids.values.reshape(value.shape) if isinstance(value, Segments) else as_ids(value, name)
