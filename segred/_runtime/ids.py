"""Which segment, or which row, each term belongs to; and the checks of that, with the same errors everywhere."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Self, TypeAlias

import numpy as np

from segred._core.arrays import Array, Shape
from segred._core.device import Check, Device, require_room
from segred._core.dtypes import LARGEST_INT, position_type
from segred._core.layout import contiguous, flat_integers
from segred._core.records import Grouping, Ids, IdStats, grouping_rules
from segred._core.tracing import maximum, value_of
from segred._runtime.adapters import Operand
from segred._runtime.arguments import DEFERRED, Validate, require_counts
from segred._runtime.dispatch import as_direct
from segred._runtime.operands import wrap
from segred._runtime.plans import run_direct
from segred._runtime.primitive import Primitive, Record
from segred._runtime.signatures import Static
from segred._runtime.tracer import Placeholder, device_holding


class Rule(Record, stored_as="rule"):
    """What the ids of one argument should obey, apart from being less than their bound."""

    argument: str
    function: str = ""  # the public one that took it
    validate: Validate = False
    may_drop: bool = False  # whether ids may be negative
    may_exceed: bool = False  # whether they may reach the bound
    ascending: bool = False

    def without_checks(self) -> Rule:
        return self.replace(validate=False)

    def waits(self) -> bool:
        return self.validate is True

    def error(self, where: str, value: int, before: str, previous: int, bound: int) -> Exception:
        """Word the fault of the id at `where`, which follows the one at `before`."""
        if value >= bound and not self.may_exceed:
            return IndexError(f"{where} is {value}, which is out of range: it must be less than {bound}")
        if value < 0 and not self.may_drop:
            below = f" and less than {bound}" if bound < LARGEST_INT and not self.may_exceed else ""
            return IndexError(f"{where} is {value}, which is out of range: it must be at least 0{below}")
        if value >= previous:
            return ValueError(f"{self.argument} must run from 0 to {bound - 1}, but {where} is {value}")
        advice, (family, _, operation) = "", self.function.rpartition("segment_")
        if self.argument == "segment_ids":
            advice = f"; unsorted_segment_{operation} takes ids in any order"
        if self.argument == "segment_ids" and family:
            advice = f"; a Segments, or unsorted_segment_{operation} of data[indices], takes any order"
        return ValueError(f"{self.argument} must be sorted, but {where} is {value} and {before} is {previous}{advice}")

    def deferred_error(self, position: int, value: int, previous: int, bound: int) -> Exception:
        where, before = (f"{self.argument}.flat[{each}]" for each in (position, position - 1))
        return from_earlier_call(self.error(where, value, before, previous, bound), self.function)


def from_earlier_call(error: Exception, function: str) -> Exception:
    return type(error)(f"in an earlier call of segred.{function} with validate='deferred', {error}")


class PlainIds(Record, stored_as="ids"):
    values: Operand
    bound: int | None  # each id is less. None stands for the largest id + 1, or `least` if that is more
    rule: Rule
    least: int = 0

    sizes = "bound", "least"

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def given(self) -> Operand:
        """The array that the rule is about."""
        return self.values

    @property
    def known_bound(self) -> int:
        if self.bound is None:
            count = "length" if self.rule.function == "bincount" else "num_segments"
            raise ValueError(
                f"{count} must be given when {self.rule.argument} is traced or lazy: the result's shape depends on it"
            )
        return self.bound

    def with_bound(self, bound: int) -> PlainIds:
        return self.replace(bound=bound, least=0)

    def named_arrays(self) -> Iterator[tuple[str, Operand]]:
        yield self.rule.argument, self.values

    def waits(self) -> bool:
        return self.bound is None or self.rule.waits()


class GroupedIds(Record, stored_as="grouped ids"):
    """Segment s holds the terms ``order[offsets[s]:offsets[s + 1]]``, or without an order that stretch of the terms."""

    shape: Shape  # of the ids
    offsets: Operand
    rule: Rule
    order: Operand | None = None
    values: Operand | None = None  # the ids themselves, if they are at hand
    sorted_rows: Operand | None = None  # of a sparse matrix's entries in that order: their ids along its other axis
    trusted: bool = True  # whether the grouping is segred's own work

    sizes = ("shape",)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bound(self) -> int:
        return self.offsets.shape[0] - 1

    known_bound = bound

    @property
    def given(self) -> Operand:
        return self.offsets if self.values is None else self.values

    def with_bound(self, bound: int) -> GroupedIds:
        return self

    def named_arrays(self) -> Iterator[tuple[str, Operand]]:
        return ((self.rule.argument, array) for _, array in super().named_arrays())


AnyIds: TypeAlias = PlainIds | GroupedIds


class DeviceIds:
    """Ids in a primitive's plan, which become the records that kernels take as those are needed."""

    def __init__(self, device: Device, ids: AnyIds) -> None:
        self._device, self.ids, self.count = device, ids, ids.size
        self.bound, self.ascending = LARGEST_INT if ids.bound is None else ids.bound, ids.rule.ascending
        self._grouped = ids if isinstance(ids, GroupedIds) else None
        self._is_sound = self._grouped is None or self._grouped.trusted
        self._is_shuffled = self._grouped is not None and self._grouped.order is not None
        self._values: Array | None = None

    @property
    def is_grouped(self) -> bool:
        # A matrix's kept sort is only a shortcut for the ordered kernels.
        return self._grouped is not None and (self._grouped.sorted_rows is None or self._device.is_ordered)

    def flat(self) -> Ids:
        if self._values is None:
            given = self.ids.values
            self._values = self.from_grouping() if given is None else flat_integers(self._device, given.array)
        return Ids(
            self._values, self.count, self.bound, self.ids.rule.may_drop, self.ascending, self.ids.rule.may_exceed
        )

    def from_grouping(self) -> Array:
        """Return new ids, with -1 for each term that the grouping drops."""
        require_room(self._device, f"the ids of {self.count} rows", (self.count,), position_type(self.bound))
        return self._device.group.offsets_to_ids(self._device, self.grouping(), self.count)

    def grouping(self) -> Grouping:
        device, grouped, position = self._device, self._grouped, position_type(self.count)
        if grouped is None:
            return device.group.by_id(device, self.flat())
        order = contiguous(device, grouped.order.array, position) if grouped.order and self._is_shuffled else None
        grouping = Grouping(contiguous(device, grouped.offsets.array, position), order, self.bound)
        return grouping if self._is_sound else device.group.guarded(device, grouping, self.count)

    def for_fold(self, row_bytes: int | None = None) -> Ids | Grouping:
        """Return the form to fold by. Given the size of rows that are read in turn, that may be a `Segments`' ids."""
        has_both = self._is_shuffled and self.ids.values is not None and row_bytes is not None
        is_direct = not self.is_grouped or (
            has_both and self._device.fold.prefers_ids(self._device, self.count, row_bytes)
        )
        return self.flat() if is_direct else self.grouping()

    def tests(self) -> list[Ids]:
        """Return what the rule asks of the given array, and then of a grouping from outside that stands beside it."""
        device, grouped, rule = self._device, self._grouped, self.ids.rule
        if self.ids.values is None:
            offsets = flat_integers(device, self.ids.given.array)
            return [Ids(offsets, offsets.size, LARGEST_INT, may_drop=True, ascending=True)]
        own = self.flat()._replace(ascending=rule.ascending)
        if grouped is None:
            return [own]
        offsets = flat_integers(device, grouped.offsets.array)
        order = grouped.order and flat_integers(device, grouped.order.array)
        return [own, *grouping_rules(Grouping(offsets, order, self.bound), self.count)]

    def learn(self, stats: IdStats, *of_grouping: IdStats) -> None:
        """Raise the error for a fault that the stats of the `tests` show, or else make use of them."""
        ids, name = self.ids, self.ids.rule.argument
        if of_grouping:
            self._require_whole(*of_grouping)
        if ids.rule.validate and stats.first_fault >= 0:
            raise self.error(int(stats.first_fault))
        if ids.values is not None:
            self.ascending = self.ascending or bool(stats.ascending)
            self.bound = (
                maximum(ids.least, stats.largest + 1) if isinstance(ids, PlainIds) and ids.bound is None else self.bound
            )
        elif stats.first:
            raise ValueError(f"{name} must start at 0, not at {stats.first}")
        elif ids.shape and stats.largest != self.count:
            raise ValueError(f"{name} ends at {stats.largest}, but there are {self.count} entries")
        else:  # offsets with no shape to match may end anywhere
            self._is_sound, self.count = True, stats.largest

    def _require_whole(self, offsets: IdStats, order: IdStats | None = None) -> None:
        """Arithmetic on a grouping may leave it in range, but moves its ends."""
        may_drop = self.ids.rule.may_drop
        is_whole = offsets.first_fault < 0 and (may_drop or not offsets.first)
        if order is None or not may_drop:
            is_whole &= offsets.largest == self.count
        if order is not None:
            is_whole &= order.first_fault < 0 and order.largest == self.count - 1
        if not is_whole:
            raise ValueError(
                f"{self.ids.rule.argument} was rebuilt from index arrays that have been changed, as by jax.tree.map; "
                "change only a matrix's values, with its with_values"
            )
        self._is_sound = True
        if order is not None and order.ascending and offsets.largest == self.count:
            self._is_shuffled = False  # a pytree has an order even if its ids were sorted

    def error(self, position: int, start: int = 0, shape: Shape | None = None) -> Exception:
        """Word the fault at a flat position. A chunk of ids begins at `start` of all, which have this `shape`."""
        given, rule = self.ids.given.array, self.ids.rule

        def read(flat: int) -> tuple[str, int]:
            index = np.unravel_index(start + flat, shape or value_of(given.shape))
            place = map(int, np.unravel_index(flat, value_of(given.shape)))
            element = given.view((), None, sum(map(operator.mul, place, given.strides)))
            return rule.argument + str(list(map(int, index))) * bool(index), int(self._device.download(element).value)

        if self.ids.values is None:
            return rule.replace(may_drop=True).error(*read(position), *read(position - 1), LARGEST_INT)
        return rule.error(*read(position), *read(max(position - 1, 0)), value_of(self.bound))


def inspect_ids(device: Device, all_ids: Sequence[DeviceIds]) -> None:
    """Wait for the stats of some ids, and have each learn from them."""
    tests = [each.tests() for each in all_ids]
    stats = iter(device.group.id_stats(device, *itertools.chain(*tests)) if tests else ())
    for each, own in zip(all_ids, tests, strict=True):
        each.learn(*itertools.islice(stats, len(own)))


def checked_ids(device: Device, *all_ids: AnyIds, looks_first: bool = False) -> list[DeviceIds]:
    """Bring ids to a device and check them: at once if the plan depends on their values, else at the call's end."""
    resolved = [DeviceIds(device, each) for each in all_ids]
    require_counts(*(count for each in all_ids if isinstance(each, PlainIds) for count in (each.bound, each.least)))
    pending = [each for each in resolved if each.ids.rule.validate or each.ids.bound is None]
    is_deferred = device.gpu is not None and any(each.ids.rule.validate == DEFERRED for each in pending)
    needs_stats = looks_first or any(isinstance(each.ids, GroupedIds) for each in pending)
    if any(each.ids.bound is None for each in pending) or (needs_stats and not is_deferred):
        inspect_ids(device, pending)
        return resolved
    for each in pending:
        explain = functools.partial(explain_ids, device, each.ids)
        for test, rule in _deferred_tests(each) if is_deferred else [(each.tests()[0], None)]:
            device.check(Check(test, explain, rule))
    return resolved


def explain_ids(device: Device, ids: AnyIds) -> None:
    """Raise the error for any fault of ids. Copies that were made of them may be gone, so it starts anew."""
    inspect_ids(device, [DeviceIds(device, ids)])


def _deferred_tests(ids: DeviceIds) -> list[tuple[Ids, Rule | None]]:
    rule, (first, *others) = ids.ids.rule, ids.tests()
    plain = Rule(rule.argument, rule.function)
    if ids.ids.values is None:
        return [(first._replace(bound=ids.count + 1, may_drop=False, spans=True), plain)]
    parts = (plain.replace(argument=f"{rule.argument}'s {part}") for part in ("offsets", "order"))
    return [(first, rule), *zip(others, parts, strict=False)]


class Segmented(Primitive):
    """A primitive over the segments of `by`, whose terms' axes begin at `axis`."""

    by: AnyIds = field(kw_only=True)
    axis: int = field(kw_only=True)

    can_batch = True

    def is_per_term(self) -> bool:
        """Tell whether its result has a row for each term, and not for each segment."""
        return False

    def as_rows(self, shape: Shape) -> Shape:
        """Return the shape of terms as (outer, count, width)."""
        return math.prod(shape[: self.axis]), self.by.size, math.prod(shape[self.axis + len(self.by.shape) :])

    def batched(self, size: int) -> Self:
        return self.replace(axis=self.axis + 1)

    def has_open_shape(self) -> bool:
        return self.by.bound is None and not self.is_per_term()

    def with_bound(self, bound: int) -> Self:
        return self.replace(by=self.by.with_bound(bound))

    def after_running(self, result: Operand) -> Self:
        return (self.with_bound(result.shape[self.axis]) if self.has_open_shape() else self).without_checks()


def count_of_segments(by: DeviceIds) -> str:
    """Return what an error about a result's size calls its segments."""
    if by.ids.rule.function == "bincount":
        return f"{by.bound} bins (length, minlength, or the largest of x + 1)"
    if by.ids.rule.function == "sparse_dense_matmul":
        return f"the product's {by.bound} rows"
    return f"{by.bound} segments (num_segments, or else the largest id + 1)"


def with_known_bound(call: Primitive) -> Primitive:
    """Check ids and find their bound now, if they have values, for a library that needs shapes in advance."""
    if not (
        isinstance(call, Segmented)
        and isinstance(by := call.by, PlainIds)
        and by.bound is None
        and by.values.may_keep()
    ):
        return call
    bound = run_direct(_find_bound, as_direct(by.values), by.least, Static(by.rule))
    return call.replace(by=by.with_bound(bound).without_checks())


def _find_bound(values: Placeholder, least: int, rule: Rule) -> int:
    device = device_holding(values)
    return checked_ids(device, PlainIds(wrap(values), None, rule, least))[0].bound
