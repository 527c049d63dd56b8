"""Brings each `Index` to the device and checks its values, with the same errors everywhere."""

import itertools

import numpy as np

from segred._dtypes import LARGEST_INT, position_type
from segred._engine.backend import Backend
from segred._engine.records import Array, Grouping, Ids, Survey, grouping_rules
from segred._operands.arguments import require_room
from segred._primitives.index import Index


class Resolved:
    """An `Index` as kernels take it."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self.index, self.count, self.bound = backend, index, index.size, index.limit
        self.ascending, self.trusted, self._ids = index.ascending, index.trusted, None

    @property
    def ids(self) -> Ids:
        if self._ids is None and self.index.ids is not None:
            self._ids = self._backend.integers(self.index.ids).reshape((self.count,))
        elif self._ids is None:
            self._ids = self.grouped_ids()
        return Ids(self._ids, self.count, self.bound, self.index.may_drop, self.ascending)

    def grouped_ids(self) -> Array:
        """Return new ids from the grouping, with -1 for each term that it drops."""
        require_room(self._backend, f"the ids of {self.count} rows", (self.count,), position_type(self.bound))
        return self._backend.members(self.grouping, self.count)

    @property
    def grouping(self) -> Grouping:
        index, backend = self.index, self._backend
        if index.offsets is None:
            return backend.group(self.ids)
        offsets, order = (
            None if each is None else backend.contiguous(each, position_type(self.count), each.shape)
            for each in (index.offsets, index.order)
        )
        grouping = Grouping(offsets, order, self.bound)
        return grouping if self.trusted else backend.guarded(grouping, self.count)

    @property
    def is_grouped(self) -> bool:
        # A matrix's kept sort is only a shortcut for the ordered kernels.
        return self.index.offsets is not None and (self.index.partners is None or self._backend.is_ordered)

    @property
    def by(self) -> Ids | Grouping:
        return self.grouping if self.is_grouped else self.ids

    @property
    def rule(self) -> Ids:
        if self.index.ids is None:
            return Ids(self._backend.integers(self.index.given), self.index.given.size, LARGEST_INT, True, True)
        bound = LARGEST_INT if self.index.may_exceed else self.index.limit
        return self.ids._replace(bound=bound, ascending=self.index.ascending, may_exceed=self.index.may_exceed)

    @property
    def rules(self) -> list[Ids]:
        if not self.index.checks_grouping:
            return [self.rule]
        offsets, order = (None if each is None else self._backend.integers(each) for each in self.index.arrays[1:3])
        return [self.rule, *grouping_rules(Grouping(offsets, order, self.bound), self.count)]

    def learn(self, survey: Survey, *of_grouping: Survey) -> None:
        """Raise the error for a fault that the surveys of the rules found, or else make use of what they found."""
        index = self.index
        if of_grouping:
            self._require_whole(*of_grouping)
        if index.validate and survey.first_fault is not None:
            raise self._error(survey.first_fault)
        if index.ids is not None:
            self.ascending |= survey.ascending
            self.bound = max(index.least, survey.largest + 1) if index.bound is None else self.bound
        elif survey.first:
            raise ValueError(f"{index.name} must start at 0, not at {survey.first}")
        elif index.shape and survey.largest != self.count:
            raise ValueError(f"{index.name} ends at {survey.largest}, but there are {self.count} entries")
        else:
            self.trusted, self.count = True, survey.largest

    def _require_whole(self, offsets: Survey, order: Survey | None = None) -> None:
        """Arithmetic on a grouping may leave it in range, but moves its ends."""
        is_whole = offsets.first_fault is None and (self.index.may_drop or not offsets.first)
        if order is None or not self.index.may_drop:
            is_whole &= offsets.largest == self.count
        if order is not None:
            is_whole &= order.first_fault is None and order.largest == self.count - 1
        if not is_whole:
            raise ValueError(
                f"{self.index.name} was rebuilt from index arrays that have been changed, as by jax.tree.map; "
                "change only a matrix's values, with its with_values"
            )
        self.trusted = True

    def _error(self, flat_position: int) -> Exception:
        name, (_, _, bound, may_drop, _, may_exceed) = self.index.name, self.rule

        def read(flat: int) -> tuple[str, int]:
            given = self.index.given
            start, shape = self.index.origin or (0, given.shape)
            position, place = (
                tuple(map(int, np.unravel_index(*at))) for at in ((start + flat, shape), (flat, given.shape))
            )
            return name + (str(list(position)) if position else ""), self._backend.element(given, place)

        where, value = read(flat_position)
        if value >= bound and not may_exceed:
            return IndexError(f"{where} is {value}, which is out of range: it must be less than {bound}")
        if value < 0 and not may_drop:
            below = f" and less than {bound}" if bound < LARGEST_INT else ""
            return IndexError(f"{where} is {value}, which is out of range: it must be at least 0{below}")
        before, previous = read(flat_position - 1)
        return ValueError(
            f"{name} must be sorted, but {where} is {value} and {before} is {previous}{self.index.advice}"
        )


class Checks:
    """One call's indexes. It waits for the device once: at the start if it must, and else in `finish`."""

    def __init__(self, backend: Backend, *indexes: Index | None, at_once: bool = False) -> None:
        self._backend, self.resolved = backend, [Resolved(backend, each) for each in indexes if each]
        self._pending = [each for each in self.resolved if each.index.validate or each.index.bound is None]
        # Kernels neither find a bound nor check offsets, and they object to every id that reaches the bound.
        if at_once or any(
            each.index.bound is None or each.index.offsets is not None or each.index.may_exceed
            for each in self._pending
        ):
            self.survey()

    def survey(self) -> None:
        if self._pending:
            rules = [each.rules for each in self._pending]
            surveys = iter(self._backend.survey(*itertools.chain(*rules)))
            for each, own in zip(self._pending, rules, strict=True):
                each.learn(*itertools.islice(surveys, len(own)))
            self._pending = []

    def finish(self, watched: Resolved | None = None) -> None:
        """Complete the checks. The kernels that ran have noticed any fault in `watched`."""
        if watched not in self._pending:
            return self.survey()
        for each in self._pending:
            if each is not watched:
                self._backend.screen(each.rule)
        if self._backend.saw_fault():
            self.survey()
