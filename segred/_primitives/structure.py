"""Primitives of integers alone, whose results say where terms belong. They have no gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

from segred._dtypes import INT64, DType, position_type
from segred._engine.backend import Backend
from segred._engine.records import Array, Grouping, terms_of
from segred._operands.arguments import count_of_segments, require_room
from segred._primitives.calls import Spec, record
from segred._primitives.checks import Checks, Resolved
from segred._primitives.index import Index


@record
class Keep(NamedTuple):
    """Check ids or offsets, and return copies that nobody else can change."""

    indexes: tuple[Index, ...]

    def specs(self) -> list[Spec]:
        return [
            Spec(each.offsets.shape, position_type(each.size)) if each.ids is None else _ids_spec(each)
            for each in self.indexes
        ]

    def run(self, backend: Backend) -> list[Array]:
        return [_copied(backend, each) for each in Checks(backend, *self.indexes, at_once=True).resolved]


@record
class Group(NamedTuple):
    """Check and group ids. Return a copy of them, the offsets, and the order."""

    by: Index
    may_skip_order: bool  # if so, an empty order stands for ids that proved to be ascending

    def specs(self) -> list[Spec]:
        return [_ids_spec(self.by), *_grouping_specs(self.by)]

    def run(self, backend: Backend) -> list[Array]:
        (by,) = Checks(backend, self.by, at_once=True).resolved
        by.ascending &= self.may_skip_order
        offsets, order, _ = _group(backend, by, count_of_segments(by.bound))
        return [_copied(backend, by), offsets, backend.empty((0,), offsets.dtype) if order is None else order]


@record
class Sort(NamedTuple):
    """Sort a matrix's entries along one axis. Return the offsets, the order, and the other axis's ids in that order."""

    by: Index
    other: Index

    def specs(self) -> list[Spec]:
        return [*_grouping_specs(self.by), _ids_spec(self.other)]

    def run(self, backend: Backend) -> list[Array]:
        by, other = Resolved(backend, self.by), Resolved(backend, self.other)
        offsets, order, _ = _group(backend, by, f"the offsets of {by.bound} rows")
        terms = terms_of(other.ids.values.reshape((1, by.count, 1)), order, by.count)
        return [offsets, order, backend.gather(terms, terms.data.dtype).reshape(order.shape)]


@record
class Members(NamedTuple):
    """Return the ids behind a grouping."""

    by: Index

    def specs(self) -> list[Spec]:
        return [_ids_spec(self.by)]

    def run(self, backend: Backend) -> list[Array]:
        (by,) = Checks(backend, self.by, at_once=True).resolved
        return [by.grouped_ids().reshape(self.by.shape)]


@record
class Unique(NamedTuple):
    """Return the ids that are present, and then either each term's rank among them or the offsets and the order."""

    by: Index
    grouped: bool  # which a GPU's way of finding them gives
    dtype: DType

    def specs(self, present: int | None = None) -> list[Spec]:
        if present is None:
            raise ValueError(f"{self.by.name} cannot be traced here, since the result's shape depends on its values")
        ranks = [Spec(self.by.shape, position_type(self.by.size))]
        return [
            Spec((present,), self.dtype),
            *(_grouping_specs(self.by._replace(bound=present)) if self.grouped else ranks),
        ]

    def run(self, backend: Backend) -> list[Array]:
        checks = Checks(backend, self.by)
        present, by, faulty = backend.unique(checks.resolved[0].ids)
        if faulty:
            checks.survey()
        parts = (by.offsets, by.order) if isinstance(by, Grouping) else (by.values.reshape(self.by.shape),)
        return [backend.copy(present, self.dtype), *parts]


STRUCTURAL = Keep, Group, Sort, Members, Unique


def waits(form: Any) -> bool:
    """Tell whether a call, as `take_apart` describes it, reads the values of ids: on a GPU it then waits for them."""
    if not isinstance(form, tuple):
        return False
    if form[0] == Index.__name__:
        index = Index(*form[1:])
        return index.validate or index.bound is None
    return form[0] == Unique.__name__ or any(map(waits, form[1:]))


def _ids_spec(index: Index) -> Spec:
    return Spec(index.shape, position_type(index.known_bound))


def _grouping_specs(index: Index) -> list[Spec]:
    return [Spec((length,), position_type(index.size)) for length in (index.known_bound + 1, index.size)]


def _group(backend: Backend, by: Resolved, subject: str) -> Grouping:
    require_room(backend, subject, (by.bound,), INT64)
    return backend.group(by.ids, keep=True)


def _copied(backend: Backend, each: Resolved) -> Array:
    # An id out of range stays so in the narrower type.
    dtype = position_type(each.count if each.index.ids is None else each.bound)
    values = each.rule.values
    return backend.map("saturate", [values], values.shape, dtype).reshape(each.index.given.shape)
