"""What a planner asks of the CPU or a GPU: memory, steps that run in order, and checks of ids.

Steps are only listed at first. They are traced when a planner reads a value, or when the call ends, and by then the
device knows all the memory that they need. That stretch of steps is a stage.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from segred._core.arrays import Array, Shape, Storage
from segred._core.dtypes import LARGEST_INT, DType
from segred._core.records import Ids
from segred._core.tracing import Symbol, Trace, is_same, value_of

_FEWEST_TO_ZERO_AGAIN = 4  # each reuse of zeros costs a fill of its own, so only a loop's arrays are worth it


class IndexOutOfRange(IndexError):
    """A step that must not be followed by others has found a bad index, and cannot say which."""


class DeferredRule(Protocol):
    """Words the error for a fault that a GPU found after its call had returned."""

    def deferred_error(self, position: int, value: int, previous: int, bound: int) -> Exception: ...

    def __hash__(self) -> int: ...


class Team(Protocol):
    """A library's own CPU threads."""

    def size(self) -> int: ...

    def is_ready(self) -> bool: ...

    def run(self, function: int, argument: int) -> None:
        """Have each, and this thread, call a C function of one pointer. Return when all have."""


class Caller(Protocol):
    """The arrays of the call that is being planned, and the library that its results belong to."""

    def allocate_result(self, array: Array) -> None:
        """Give an allocation its address, in memory that outlasts the call."""

    def pool_scratch(self, size: int) -> Symbol | None:
        """Return the address of GPU memory from the library's pool, if it has one."""

    def thread_team(self) -> Team | None:
        """Return the threads that the library computes on, if it lends them."""

    def streams(self) -> Sequence[Any]:
        """Return the streams of the arrays on the GPU. The work goes to the first."""

    def await_operands(self, stream: Any) -> None:
        """Make a stream wait for work on the arrays that their own streams do not show."""


@dataclass(eq=False)
class Check:
    """A test that the call fails or passes at its end. A kernel that reads the ids anyway may `claim` it."""

    ids: Ids | None  # None for a test that only one kernel knows
    explain: Callable[[], None]  # finds the fault, and raises its error
    deferred: DeferredRule | None = None
    step: Step | None = None  # that makes the test
    position: int = 0  # among the stage's steps, from which on the ids can be read


@dataclass(eq=False)
class Step:
    emit: Callable[..., Any]  # traces it, given the arguments
    arguments: tuple[Any, ...]  # records and tuples of arrays, sizes and constants
    result: Any = None


@dataclass(eq=False)
class Slot:
    """Room for allocations of one size, of which no two are needed at once."""

    size: int
    needs_zeros: bool
    last_use: int
    storages: list[Storage] = field(default_factory=list)


class Device:
    gpu: int | None
    capacity: int  # of its memory, in bytes
    # The kernel modules, whose public functions take the device first and are the same in both backends.
    elementwise: ModuleType
    group: ModuleType
    fold: ModuleType
    gather: ModuleType
    scatter: ModuleType
    scan: ModuleType
    sample: ModuleType
    softmax: ModuleType | None = None  # without it, the family is made of folds and elementwise rules
    variance: ModuleType | None = None  # likewise

    def __init__(self, trace: Trace, caller: Caller) -> None:
        self.trace, self._caller = trace, caller
        self.deterministic = True  # the setting of the primitive in hand
        self.wanted = "this call's arrays", 0  # what an error calls the latest result, and its size
        self._allocated = 0
        self._expected: list[Array] = []
        self._steps: list[Step] = []
        self._checks: list[Check] = []

    @property
    def is_ordered(self) -> bool:
        """Whether it folds plain ids in the fixed order."""
        return self.gpu is None or self.deterministic

    @property
    def team(self) -> Team | None:
        return self._caller.thread_team()

    def holds(self, array: Array) -> bool:
        return array.is_on_host == (self.gpu is None)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return Array(Storage(self.gpu, size=math.prod(shape) * dtype.itemsize), shape, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        return Array(Storage(self.gpu, size=math.prod(shape) * dtype.itemsize, needs_zeros=True), shape, dtype)

    def integer(self, value: int, dtype: DType) -> Array:
        """Return a (1, 1, 1) array of one integer that is not negative."""
        raise NotImplementedError

    def download(self, array: Array) -> Symbol:
        """Wait, and return an array's values as an ndarray."""
        raise NotImplementedError

    def expect_result(self, array: Array) -> Array:
        """If a stage ends before the call does, have the caller's library allocate this. Scratch would be copied."""
        self._expected.append(array)
        return array

    def read(self, step: Step) -> Any:
        """End the stage, and return what a step gave."""
        self._trace_stage(self._expected, is_last=False)
        return step.result

    def check(self, check: Check) -> Check:
        check.position = len(self._steps)
        self._checks.append(check)
        return check

    def claim(self, rule: Ids) -> Check | None:
        """Return the check, if there is one, that a kernel makes by holding ids to this rule."""
        for check in self._checks:
            is_open = check.step is None and not (check.deferred and self.gpu is not None)
            if (
                is_open
                and check.ids
                and check.ids.values.storage is rule.values.storage
                and check.ids._replace(values=None) == rule._replace(values=None)
            ):
                return check
        return None

    def finish(self, results: Sequence[Array]) -> None:
        """End the call, whose results are whole allocations, and raise the error of a check that fails."""
        for check in reversed(self._checks):
            if check.step is None and check.ids is not None:
                later, self._steps = self._steps[check.position :], self._steps[: check.position]
                self.group.check_ids(self, check)
                self._steps += later
        self.require_zeros(*results)
        self._trace_stage(results, is_last=True)
        for check in self._failed_checks():
            self.trace.is_repeatable = False  # if another thread has since mended the ids
            check.explain()
        self._end_call()

    def require_zeros(self, *results: Array) -> None:
        """Give results any zeros that they need, even if no kernel uses them."""
        self.add_step(lambda *results: None, *results)

    def add_step(self, emit: Callable[..., Any], *arguments: Any) -> Step:
        self._steps.append(Step(emit, arguments))
        return self._steps[-1]

    def _trace_stage(self, results: Sequence[Array], is_last: bool) -> None:
        steps, self._steps = self._steps, []
        uses: dict[Storage, list[int]] = {}
        for position, step in enumerate(steps):
            for array in _arrays_in(step.arguments):
                if array.storage.address is None or array.storage.needs_zeros:
                    uses.setdefault(array.storage, []).append(position)
        # A later stage may use any array of this one again.
        lives = {storage: (at[0], at[-1] if is_last else len(steps)) for storage, at in uses.items()}
        new = {each.storage: each for each in results if each.storage.address is None}
        slots = _slots({each: life for each, life in lives.items() if each.address is None and each not in new})
        self._allocated += sum([each.size for each in new] + [slot.size for slot in slots])
        _refuse_beyond_capacity(self, self._allocated)
        for result in new.values():
            self._caller.allocate_result(result)
        self._begin_stage(slots)
        for check in self._checks:
            check.position = 0
        for step in steps:
            for array in _arrays_in(step.arguments):
                if array.storage.needs_zeros:
                    self._fill_with_zeros(array.storage)
                    array.storage.needs_zeros = False
            step.result = step.emit(*step.arguments)
            self._end_step(step)

    def _begin_stage(self, slots: Sequence[Slot]) -> None:
        """Give each slot's storages their address, and the first of them any zeros that it needs."""
        raise NotImplementedError

    def _fill_with_zeros(self, storage: Storage) -> None:
        raise NotImplementedError

    def _end_step(self, step: Step) -> None:
        pass

    def _end_call(self) -> None:
        pass

    def _failed_checks(self) -> Sequence[Check]:
        """Return the checks of which one or more has found a fault."""
        raise NotImplementedError


def flattened(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from flattened(argument) if isinstance(argument, tuple) else [argument]


def _arrays_in(arguments: tuple[Any, ...]) -> Iterator[Array]:
    return (each for each in flattened(arguments) if isinstance(each, Array))


def _slots(lives: Mapping[Storage, tuple[int, int]]) -> list[Slot]:
    """Let each allocation, in the order of first use, take the place of a dead one of its size."""
    slots: list[Slot] = []
    for storage, (first, last) in lives.items():
        dead = [
            slot
            for slot in slots
            if slot.last_use < first and slot.needs_zeros == storage.needs_zeros and is_same(slot.size, storage.size)
        ]
        if len(dead) < (_FEWEST_TO_ZERO_AGAIN if storage.needs_zeros else 1):
            slots.append(Slot(storage.size, storage.needs_zeros, last))
            dead = slots[-1:]
        dead[0].last_use = last
        dead[0].storages.append(storage)
    return slots


def require_room(device: Device, subject: str, shape: Shape, dtype: DType) -> None:
    """Refuse a result that cannot fit. Its scratch is counted once it is known, and refused under the same name."""
    result_bytes = math.prod(shape) * dtype.itemsize
    device.wanted = subject, result_bytes
    _refuse_beyond_capacity(device, result_bytes)
    if not result_bytes and math.prod(filter(None, shape)) * dtype.itemsize > LARGEST_INT:
        raise ValueError(f"a result of shape {shape} is too large to describe, for {subject}")


def _refuse_beyond_capacity(device: Device, size: int) -> None:
    """Allocating may not refuse: a system that overcommits kills the process later."""
    if size > device.capacity:
        (subject, result_bytes), size = value_of(device.wanted), value_of(size)
        share = f" ({result_bytes:,} of them for the result)" if result_bytes else ""
        raise MemoryError(f"{subject} need at least {size:,} bytes{share}, and the device has {device.capacity:,}")
