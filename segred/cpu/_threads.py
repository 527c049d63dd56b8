"""Shares a kernel's tasks between threads, which take them from a job without the GIL.

The threads are a pool that any number of callers may use, after fork too; or the team of the caller's own library.
"""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from segred._codegen.vec import Memory, Target, Vec
from segred._core.arrays import address_of
from segred._core.device import Team
from segred._core.dtypes import INT64
from segred._core.records import Pointer
from segred.cpu._intrinsics import CPU, add_and_fetch, call_kernel
from segred.cpu._jit import MOST_WORDS, Kernel, c_function, call, kernel

# A job is int64s. After these come the kernel's arguments.
_NEXT, _DONE, _STOP, _SEATS, _FAULTS, _ERRORS, _KERNEL, _TASKS, _ARGUMENTS = range(9)
_MOST_ARGUMENTS = MOST_WORDS - 2
_TASKS_PER_ROUND = 16  # for each thread of a team. More would keep Ctrl-C waiting


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Pool:
    """Ctrl-C can leave a ThreadPoolExecutor's lock held for good. Callers of this pool take no lock."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads = 0

    def offer(self, job: Callable[[], None], helpers: int) -> None:
        # No thread starts while the interpreter shuts down. The caller then does more of the tasks.
        with contextlib.suppress(RuntimeError):
            while self._threads < helpers:
                threading.Thread(target=self._serve, name="segred", daemon=True).start()
                self._threads += 1
        for _ in range(min(helpers, self._threads)):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@CPU.bind(int64)
def _run_task(target: Target, job: Memory, task: Vec) -> Vec:
    words = (job.load(task.like(at), INT64, 1) for at in range(_KERNEL, _ARGUMENTS + _MOST_ARGUMENTS))
    return call_kernel(next(words), [task, *words])


@CPU.function
def _take_task(job: Pointer) -> bool:
    task = add_and_fetch(job, _NEXT, 1) - 1
    if task >= add_and_fetch(job, _STOP, 0):
        return False
    outcome = _run_task(job, task)
    if outcome:
        job[_FAULTS if outcome > 0 else _ERRORS] = 1
    add_and_fetch(job, _DONE, 1)
    return True


@CPU.function
def _take_tasks(job: Pointer) -> int:
    if add_and_fetch(job, _SEATS, -1) >= 0:
        while _take_task(job):
            pass
    return 0


@functools.cache
def _workers() -> tuple[Kernel, Kernel]:
    @kernel(job=INT64)
    def take_one(job: Pointer) -> int:
        return _take_task(job)

    @kernel(job=INT64)
    def take_all(job: Pointer) -> int:
        return _take_tasks(job)

    return take_one, take_all


@functools.cache
def _team_worker() -> int:
    def take_all_from_c(job: Pointer) -> int:
        return _take_tasks(job)

    return c_function(take_all_from_c, job=INT64)


def new_job(address: int, tasks: int, words: tuple[int, ...]) -> NDArray[Any]:
    """Describe ``kernel(task, tasks, *words)`` for each task."""
    job = np.zeros(_ARGUMENTS + _MOST_ARGUMENTS, INT64)
    job[_STOP : _ARGUMENTS + len(words)] = tasks, 0, 0, 0, address, tasks, *words
    return job


def take_task(job: NDArray[Any]) -> bool:
    """Run the next task on this thread, if any is left."""
    return bool(call(_workers()[0], job))


def run(job: NDArray[Any], threads: int, team: Team | None, owners: object) -> bool:
    """Run all tasks, and tell whether any returned true. `owners` keeps the memory behind the job's addresses alive."""
    tasks = int(job[_TASKS])
    if threads > 1 and team is not None and team.is_ready():
        for start in range(0, tasks, threads * _TASKS_PER_ROUND):
            job[_NEXT], job[_STOP], job[_SEATS] = start, min(start + threads * _TASKS_PER_ROUND, tasks), threads
            team.run(_team_worker(), address_of(job))
    else:
        finished: queue.SimpleQueue[object] = queue.SimpleQueue()
        job[_SEATS], take_all = threads, _workers()[1]
        try:
            _pool().offer(lambda owners=owners: finished.put(call(take_all, job)), min(threads, tasks) - 1)  # type: ignore[misc]
            while take_task(job):
                pass
            while job[_DONE] < tasks:
                finished.get()
        finally:
            job[_STOP] = 0  # after Ctrl-C, helpers finish the task in hand and no more. They hold the arrays until then
    if job[_ERRORS]:
        raise RuntimeError("a CPU kernel failed")
    return bool(job[_FAULTS])
