"""A plan's steps on a GPU: where its scratch lies, and how a kernel gets its parameters."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segred._core.arrays import Array, Storage, as_ndarray
from segred._core.device import Caller, Check, Device, Slot, Step, flattened
from segred._core.dtypes import INT64, DType
from segred._core.tracing import Symbol, Trace, ceil_div
from segred.cuda._driver import checked, open_gpu
from segred.cuda._jit import Kernel, gated
from segred.cuda._numba import driver
from segred.cuda._queue import Queue, queue_on

_SLOT_ALIGNMENT = 256
_packer = functools.cache(lambda count: struct.Struct(f"{count}q").pack_into)


class Launcher(Device):
    """A GPU as its kernel modules see it."""

    def __init__(self, trace: Trace, caller: Caller, number: int) -> None:
        super().__init__(trace, caller)
        self.gpu, self.hardware = number, open_gpu(number)
        self.capacity = self.hardware.memory
        trace.guard(trace.lookup(self.hardware.is_open))  # a reset ends this path, whose kernels it destroys
        self._queue: Symbol | None = None
        self._stream: Any = 0
        self._gate: Array | None = None
        self._flag: Symbol | None = None
        self._traced_checks: set[Step] = set()

    def queue(self) -> Symbol:
        """Return the `Queue` of the running plan."""
        if self._queue is None:
            self._stream, *others = self._caller.streams() or [0]
            joins = any(other != self._stream for other in others)
            self._queue = self.trace.call(queue_on, self.hardware, self._stream)
            self.trace.enter(self._queue)
            if joins:
                self.trace.call(Queue.join, self._queue, *others)
            self._caller.await_operands(self._stream)
        return self._queue

    def launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        """A `Check` among the arguments stands for the flag that the kernel sets if it fails."""
        if self._gate is not None:
            kernel, arguments = gated(kernel), (self._gate, arguments)
        if blocks:
            step = self.add_step(functools.partial(self._emit_launch, kernel, blocks), *arguments)
            for check in flattened(arguments):
                if isinstance(check, Check):
                    check.step = step

    def cover(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        """Launch at least `threads` threads."""
        self.launch(kernel, ceil_div(threads, kernel.threads), *arguments)

    def with_fallback(self, attempt: Callable[[Array, Array], None], fallback: Callable[[], Array]) -> Array:
        """Have an attempt fill the fallback's result. Kernels of the fallback return at once, unless it sets a flag."""
        gave_up = self._gate = self.zeros((1,), INT64)
        earlier, self._steps = self._steps, []
        out = fallback()
        later, self._steps, self._gate = self._steps, earlier, None
        attempt(out, gave_up)
        self._steps += later
        return out

    def command(self, method: Callable[..., Any], *arguments: Any) -> Step:
        """Call a method of the `Queue`, with the address of each array on the GPU and an ndarray for each other."""

        def emit(*arguments: Any) -> Symbol:
            return self.trace.call(method, self.queue(), *map(self._word, arguments))

        return self.add_step(emit, *arguments)

    def integer(self, value: int, dtype: DType) -> Array:
        # Unlike an upload, fills can be captured in a CUDA graph.
        out = self.zeros((1, 1, 1), dtype)
        for place, byte in enumerate(np.array(int(value), dtype).tobytes()):
            if byte:
                self.command(Queue.fill, out.view((1,), None, place), byte, 1)
        return out

    def _word(self, argument: Any) -> Any:
        if isinstance(argument, Check):
            if self._flag is None:
                self._flag = self.trace.call(Queue.begin_checks, self.queue())
            return self._flag
        if isinstance(argument, Array):
            return (
                as_ndarray(self.trace, argument) if argument.is_on_host else argument.storage.address + argument.offset
            )
        return 0 if argument is None else argument

    def _emit_launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        queue, words = self.queue(), list(map(self._word, flattened(arguments)))
        self.trace.call(_packer(len(words)), queue.get(".parameters"), 0, *words)
        launch = kernel.handle(self.hardware), blocks, kernel.threads, self._stream, queue.get(".parameter_addresses")
        self.trace.run(
            "(reply := {}.cuLaunchKernel({}, {}, 1, 1, {}, 1, 1, 0, {}, {}, 0))[0] and {}(reply)",
            driver,
            *launch,
            checked,
        )

    def _begin_stage(self, slots: Sequence[Slot]) -> None:
        """Take one arena for all scratch, and clear the part that needs zeros with one fill."""
        queue, size, zeroed_size, offsets = self.queue(), 0, 0, {}
        for slot in sorted(slots, key=lambda slot: not slot.needs_zeros):
            offsets[slot], size = size, size + (slot.size + (_SLOT_ALIGNMENT - 1) & -_SLOT_ALIGNMENT)
            zeroed_size = size if slot.needs_zeros else zeroed_size
        arena: Any = 0
        if size:
            lent = self._caller.pool_scratch(size)
            arena = self.trace.call(Queue.scratch, queue, size) if lent is None else lent
        if zeroed_size:
            self.trace.call(Queue.fill, queue, arena, 0, zeroed_size)
        for slot, offset in offsets.items():
            slot.storages[0].needs_zeros = False
            for storage in slot.storages:
                storage.address = arena + offset

    def _fill_with_zeros(self, storage: Storage) -> None:
        if storage.size:
            self.trace.call(Queue.fill, self.queue(), storage.address, 0, storage.size)

    def _end_step(self, step: Step) -> None:
        awaited = {check.step for check in self._checks if check.step and not check.deferred}
        if step in awaited:
            self._traced_checks.add(step)
            if self._traced_checks >= awaited:
                self.trace.call(Queue.end_checks, self.queue())

    def _end_call(self) -> None:
        self.trace.leave()

    def _failed_checks(self) -> Sequence[Check]:
        saw_fault = self._flag is not None and self.trace.call(Queue.saw_fault, self.queue(), if_dry=False)
        return [check for check in self._checks if not check.deferred] if saw_fault else []
