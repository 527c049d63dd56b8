"""Ids that were checked and grouped once."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from segred._arguments import as_ids, as_segment_count, require_room
from segred._determinism import as_flag
from segred._devices import backend_for, download, on_host
from segred._dtypes import position_type
from segred._engine import Grouping
from segred._validation import Checks


class Segments:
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

    __slots__ = ("__weakref__", "_grouping", "_shape")
    __module__ = "segred"  # pickles name it, so it must not follow the file
    _grouping: Grouping
    _shape: tuple[int, ...]

    def __new__(cls, segment_ids: Any, num_segments: int | None = None, *, validate: bool = True) -> Segments:
        count, validate = as_segment_count(num_segments), as_flag(validate, "validate")
        if isinstance(segment_ids, Segments):
            require_count(segment_ids, count)
            return segment_ids
        given = as_ids(segment_ids, "segment_ids")
        with backend_for({"segment_ids": given}) as backend:
            checks = Checks(backend, validate)
            ids = checks.add("segment_ids", given, count, may_drop=True, ascending=False)
            if validate or count is None:
                survey = checks.survey()
                ids = ids._replace(bound=survey.largest + 1 if count is None else count, ascending=survey.ascending)
            require_room(backend, ids.bound)
            return cls._of(backend.group(ids, keep=True), given.shape)

    @classmethod
    def from_offsets(cls, offsets: Any) -> Segments:
        """Group consecutive rows: segment s holds rows ``offsets[s]:offsets[s + 1]``, as with a CSR `indptr`.

        The offsets start at 0, never decrease, and end at the number of rows.

        >>> segred.segment_sum([1, 2, 4], segred.Segments.from_offsets([0, 2, 2, 3]))
        array([3, 0, 4])
        """
        given = as_ids(offsets, "offsets")
        if len(given.shape) != 1 or not given.size:
            raise ValueError(f"offsets must be 1-D with at least one entry, not of shape {given.shape}")
        with backend_for({"offsets": given}) as backend:
            if first := backend.element(given, (0,)):
                raise ValueError(f"offsets must start at 0, not at {first}")
            checks = Checks(backend, validate=True)
            checks.add("offsets", given, None, may_drop=True, ascending=True)
            rows = checks.survey().largest
            return cls._of(Grouping(backend.copy(given, position_type(rows)), None, given.size - 1), (rows,))

    @classmethod
    def _of(cls, grouping: Grouping, shape: tuple[int, ...]) -> Segments:
        segments = object.__new__(cls)
        object.__setattr__(segments, "_grouping", grouping)
        object.__setattr__(segments, "_shape", shape)
        return segments

    @property
    def num_segments(self) -> int:
        return self._grouping.segments

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids."""
        return self._shape

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Segments cannot be changed")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        device = "cpu" if on_host(self._grouping.offsets) else "cuda"
        return f"Segments(shape={self.shape}, num_segments={self.num_segments}, device={device!r})"

    def __copy__(self, memo: object = None) -> Segments:
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how groups are held.
        offsets, order = download(self._grouping.offsets), self._grouping.order
        kept = slice(offsets[0], offsets[-1])
        ids = np.full(math.prod(self.shape), -1, position_type(self.num_segments))
        members = np.repeat(np.arange(self.num_segments, dtype=ids.dtype), np.diff(offsets))
        ids[kept if order is None else download(order)[kept]] = members
        return Segments, (ids.reshape(self.shape), self.num_segments)


def require_count(segments: Segments, num_segments: int | None) -> None:
    if num_segments not in (None, segments.num_segments):
        raise ValueError(f"num_segments is {num_segments}, but segment_ids is a Segments of {segments.num_segments}")
