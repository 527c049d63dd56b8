"""A plan's steps on the CPU. Each may make a check, and then gives whether it found a fault."""

from typing import Any

import numpy as np

from segred._codegen.binding import Function
from segred._core.arrays import Array, as_ndarray
from segred._core.device import Check, Device, Step, flattened
from segred._core.settings import thread_limit
from segred._core.tracing import Symbol, is_same, maximum, minimum
from segred.cpu import _threads
from segred.cpu._jit import MOST_WORDS, Kernel, caller

# Work is counted in bytes of memory traffic, or their worth in time.
_WORK_PER_THREAD = 1 << 20  # less is done sooner than a thread wakes
_WORK_PER_MEMBER = 1 << 18  # of a team, which is seldom asleep
_MOST_WORK_PER_TASK = 1 << 28  # more would keep Ctrl-C waiting
# More tasks leave a slow core less to finish alone, but each begins with a search and a cold cache.
_FINE_TASK, _FEWEST_TASKS, _MOST_TASKS = 1 << 23, 4, 16


def thread_count(device: Device, work: int) -> int:
    """Return how many threads are worth using."""
    limit = device.trace.lookup(thread_limit)
    is_limited = limit > 0  # asked first, since a bad variable is an error in a small call too
    share, cpus = (
        (_WORK_PER_THREAD, _threads.usable_cpus) if device.team is None else (_WORK_PER_MEMBER, device.team.size)
    )
    if work < 2 * share:
        return 1
    return minimum(work // share, limit if is_limited else device.trace.lookup(cpus))


def spread(device: Device, kernel: Kernel, work: int, *arguments: Any, check: Check | None = None) -> Step:
    """Split `work` into tasks, and `run` them."""
    threads = tasks = thread_count(device, work)
    if not is_same(threads, 1):
        each = minimum(maximum(work // threads // _FINE_TASK, _FEWEST_TASKS), _MOST_TASKS) if threads > 1 else 1
        tasks = maximum(threads * each, work // _MOST_WORK_PER_TASK)
    return run(device, kernel, tasks, threads, *arguments, check=check)


def run(device: Device, kernel: Kernel, tasks: int, threads: int, *arguments: Any, check: Check | None = None) -> Step:
    """Call ``kernel(task, tasks, *arguments)`` for each task."""
    if is_same(tasks, 1):
        return call(device, kernel, 0, 1, *arguments, check=check)

    def emit(*arguments: Any) -> Symbol:
        words = list(flattened(arguments))
        owners = tuple(each.storage.owner for each in words if isinstance(each, Array))
        job = device.trace.call(_threads.new_job, kernel, tasks, tuple(map(_word, words)))
        return device.trace.call(_threads.run, job, threads, device.team, owners, if_dry=False)

    return _step(device, emit, arguments, check)


def call(device: Device, kernel: Kernel, *arguments: Any, check: Check | None = None) -> Step:
    """Call a kernel once, on the caller's thread."""

    def emit(*arguments: Any) -> Symbol:
        words = tuple(map(_word_or_ndarray, flattened(arguments)))
        assert len(words) <= MOST_WORDS
        return device.trace.call(caller(), (np.ndarray, kernel, *words), if_dry=False)

    return _step(device, emit, arguments, check)


def numpy(device: Device, function: Function, *arguments: Any, check: Check | None = None) -> Step:
    """Call a function that takes ndarrays."""

    def emit(*arguments: Any) -> Symbol:
        views = (as_ndarray(device.trace, each) if isinstance(each, Array) else each for each in arguments)
        return device.trace.call(function, *views, **({"if_dry": False} if check else {}))

    return _step(device, emit, arguments, check)


def _step(device: Device, emit: Function, arguments: tuple[Any, ...], check: Check | None) -> Step:
    step = device.add_step(emit, *arguments)
    if check:
        check.step = step
    return step


def _word_or_ndarray(argument: Any) -> Any:
    is_whole = isinstance(argument, Array) and argument.storage.ndarray is not None and is_same(argument.offset, 0)
    return argument.storage.ndarray if is_whole else _word(argument)


def _word(argument: Any) -> Any:
    if isinstance(argument, Array):
        return argument.storage.address + argument.offset
    return 0 if argument is None else argument
