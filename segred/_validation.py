"""Checks of the values of ids and indices, with one wait for the device and the same errors on all of them."""

from typing import NamedTuple

import numpy as np

from segred._dtypes import LARGEST_INT
from segred._engine import Array, Backend, Ids, Survey


class Operand(NamedTuple):
    """Ids with what an error says about them."""

    name: str
    given: Array
    ids: Ids
    advice: str = ""  # for when they are not sorted


def operand(
    backend: Backend, name: str, given: Array, bound: int, *, may_drop: bool, ascending: bool, advice: str = ""
) -> Operand:
    return Operand(name, given, Ids(backend.integers(given), given.size, bound, may_drop, ascending), advice)


def inspect(backend: Backend, operands: list[Operand], validate: bool = True) -> list[Survey]:
    """Survey the operands, and with `validate` raise the error of the first fault."""
    surveys = backend.survey(*(each.ids for each in operands))
    for each, survey in zip(operands, surveys, strict=True):
        if validate and survey.first_fault is not None:
            raise _error(backend, each, survey.first_fault)
    return surveys


def _error(backend: Backend, faulty: Operand, flat_position: int) -> Exception:
    def read(flat: int) -> tuple[str, int]:
        position = tuple(map(int, np.unravel_index(flat, faulty.given.shape)))
        return faulty.name + (str(list(position)) if position else ""), backend.element(faulty.given, position)

    where, value = read(flat_position)
    if value >= faulty.ids.bound:
        return IndexError(f"{where} is {value}, which is out of range: it must be less than {faulty.ids.bound}")
    if value < 0 and not faulty.ids.may_drop:
        below = f" and less than {faulty.ids.bound}" if faulty.ids.bound < LARGEST_INT else ""
        return IndexError(f"{where} is {value}, which is out of range: it must be at least 0{below}")
    before, previous = read(flat_position - 1)
    return ValueError(f"{faulty.name} must be sorted, but {where} is {value} and {before} is {previous}{faulty.advice}")
