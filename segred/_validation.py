"""Checks of the values of ids and indices, which give the same errors on every device."""

from typing import NamedTuple

import numpy as np

from segred._dtypes import LARGEST_INT
from segred._engine import Array, Backend, Ids, Survey


class _Operand(NamedTuple):
    name: str
    given: Array
    ids: Ids
    advice: str  # for when they are not sorted


class Checks:
    """One call's checks. It waits for the device once: in `survey` if that is called, and else in `finish`."""

    def __init__(self, backend: Backend, validate: bool) -> None:
        self._backend, self._pending = backend, validate
        self._operands: list[_Operand] = []
        self._indices: Ids | None = None

    def add(
        self,
        name: str,
        given: Array,
        bound: int | None,
        *,
        may_drop: bool = False,
        ascending: bool = False,
        may_exceed: bool = False,
        advice: str = "",
    ) -> Ids:
        """Return integers as kernels take them. Grouping them, or folding by them, notices any fault."""
        limit = LARGEST_INT if bound is None else bound
        ids = Ids(self._backend.integers(given), given.size, limit, may_drop, ascending, may_exceed)
        self._operands.append(_Operand(name, given, ids, advice))
        return ids

    def add_indices(self, given: Array, rows: int) -> Array:
        self._indices = self.add("indices", given, rows)
        return self._indices.values

    def survey(self) -> list[Survey]:
        """Check everything now, and return what was found of each operand; without validation, of the first."""
        operands = self._operands if self._pending else self._operands[:1]
        surveys = self._backend.survey(*(each.ids for each in operands))
        for each, survey in zip(operands, surveys, strict=True):
            if self._pending and survey.first_fault is not None:
                raise self._error(each, survey.first_fault)
        self._pending = False
        return surveys

    def finish(self, kernels_ran: bool) -> None:
        if not (self._pending and self._operands):
            return
        if kernels_ran and self._indices is not None:
            self._backend.screen(self._indices)
        if not kernels_ran or self._backend.saw_fault():
            self.survey()

    def _error(self, faulty: _Operand, flat_position: int) -> Exception:
        def read(flat: int) -> tuple[str, int]:
            position = tuple(map(int, np.unravel_index(flat, faulty.given.shape)))
            return faulty.name + (str(list(position)) if position else ""), self._backend.element(
                faulty.given, position
            )

        (where, value), bound = read(flat_position), faulty.ids.bound
        if value >= bound:
            return IndexError(f"{where} is {value}, which is out of range: it must be less than {bound}")
        if value < 0 and not faulty.ids.may_drop:
            below = f" and less than {bound}" if bound < LARGEST_INT else ""
            return IndexError(f"{where} is {value}, which is out of range: it must be at least 0{below}")
        before, previous = read(flat_position - 1)
        order = f"{where} is {value} and {before} is {previous}"
        return ValueError(f"{faulty.name} must be sorted, but {order}{faulty.advice}")
