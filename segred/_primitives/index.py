"""Which segment, or which row, each term belongs to."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from segred._dtypes import LARGEST_INT
from segred._engine.records import Shape
from segred._operands.arguments import as_ids
from segred._primitives.calls import Operand, record


def held_ids(value: Any, name: str) -> Operand:
    """Take in one of the arrays of a `Segments` or a matrix."""
    if getattr(getattr(value, "dtype", None), "itemsize", None) == 0:
        raise TypeError(f"{name} is a gradient from JAX, which has no indices; use matrix.with_values(gradient.values)")
    return as_ids(value, name)


@record
class Index(NamedTuple):
    """Ids, their grouping, or both; and the rule that they should obey."""

    name: str  # of the argument, for errors
    shape: Shape  # of the ids
    bound: int | None  # each id is less. None stands for the largest id + 1, or `least` if that is more
    ids: Operand = None
    offsets: Operand = None
    order: Operand = None
    partners: Operand = None  # of a sparse matrix's sorted entries: their ids along its other axis
    trusted: bool = True  # whether the grouping is segred's own work
    validate: bool = False
    may_drop: bool = False  # whether ids may be negative
    may_exceed: bool = False  # whether they may reach the bound
    ascending: bool = False
    advice: str = ""  # for ids that should be ascending and are not
    least: int = 0
    bound_name: str = "num_segments"
    origin: tuple[int, Shape] | None = None  # of flat ids that are a chunk: where they start, and the shape of all

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return self.ids, self.offsets, self.order, self.partners

    @property
    def given(self) -> Operand:
        """The array that the rule is about."""
        return self.offsets if self.ids is None else self.ids

    @property
    def checks_grouping(self) -> bool:
        """Whether it holds a grouping from outside beside its ids, which are then not all that is to be checked."""
        return self.validate and not self.trusted and self.ids is not None and self.offsets is not None

    def holding(self, *arrays: Any, trusted: bool, validate: bool) -> Index:
        """Add the `arrays` that a `Segments` or a matrix held, which JAX may have replaced with anything."""
        ids, offsets, order, partners = (None if each is None else held_ids(each, self.name) for each in arrays)
        shapes = self.shape, (self.limit + 1,), (self.size,), (self.size,)
        for array, shape in zip((ids, offsets, order, partners), shapes, strict=True):
            if array is not None and array.shape != shape:
                raise ValueError(f"{self.name} was rebuilt with an array of shape {array.shape} in place of {shape}")
        held = self._replace(ids=ids, offsets=offsets, order=order, partners=partners)
        return held._replace(trusted=trusted, validate=validate and not trusted)

    @property
    def limit(self) -> int:
        return LARGEST_INT if self.bound is None else self.bound

    @property
    def known_bound(self) -> int:
        if self.bound is None:
            raise ValueError(
                f"{self.bound_name} must be given when {self.name} is traced or lazy: the result's shape depends on it"
            )
        return self.bound
