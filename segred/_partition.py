"""Which segment each term belongs to, held from one call to the next."""

from __future__ import annotations

import functools
from typing import Any

from segred._arguments import as_ids, require_room
from segred._devices import backend_for
from segred._dtypes import INT64, position_type
from segred._engine import Array, Backend, Grouping, Ids, Survey, segment_count
from segred._validation import Checks


class Partition:
    """Ids or their grouping. The other form is made when it is first needed, where this one lives, and kept."""

    def __init__(self, given: Ids | Grouping, count: int) -> None:
        self.given, self.count, self.segments = given, count, segment_count(given)

    @classmethod
    def from_offsets(cls, backend: Backend, offsets: Ids, survey: Survey, name: str) -> Partition:
        """Finish the check that `add_offsets` began, and copy the offsets, since kernels trust a grouping."""
        if survey.first:
            raise ValueError(f"{name} must start at 0, not at {survey.first}")
        copied = backend.copy(offsets.values, position_type(survey.largest))
        return cls(Grouping(copied, None, offsets.count - 1), survey.largest)

    @functools.cached_property
    def ids(self) -> Ids:
        if isinstance(self.given, Ids):
            return self.given
        with backend_for({"offsets": self.given.offsets}) as backend:
            require_room(backend, f"the ids of {self.count} rows", (self.count,), position_type(self.segments))
            return Ids(
                backend.members(self.given, self.count), self.count, self.segments, may_drop=True, ascending=False
            )

    @functools.cached_property
    def grouping(self) -> Grouping:
        if isinstance(self.given, Grouping):
            return self.given
        with backend_for({"ids": self.given.values}) as backend:
            return group(backend, self.given, f"the offsets of {self.segments} rows")


def as_offsets(value: Any, name: str) -> Array:
    offsets = as_ids(value, name)
    if len(offsets.shape) != 1 or not offsets.size:
        raise ValueError(f"{name} must be 1-D with at least one entry, not of shape {offsets.shape}")
    return offsets


def add_offsets(checks: Checks, offsets: Array, name: str) -> Ids:
    return checks.add(name, offsets, None, may_drop=True, ascending=True)


def group(backend: Backend, ids: Ids, subject: str) -> Grouping:
    """Return a grouping that outlives the call."""
    require_room(backend, subject, (ids.bound,), INT64)
    return backend.group(ids, keep=True)
