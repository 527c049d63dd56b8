"""Shares a kernel's tasks between the calling thread and a pool that any number of callers may use, after fork too."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable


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


def run(kernel: Callable[..., int], tasks: int, threads: int, arguments: tuple[object, ...], owners: object) -> bool:
    """Call ``kernel(task, tasks, *arguments)`` for each task, and tell whether any call returned true.

    The arguments may be bare addresses, of memory that `owners` keeps alive.
    """
    if threads == 1 or tasks == 1:
        return sum([kernel(task, tasks, *arguments) for task in range(tasks)]) > 0

    unclaimed = iter(range(tasks))
    outcomes: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

    def work(owners: object = owners) -> None:
        for task in unclaimed:
            try:
                outcomes.put(kernel(task, tasks, *arguments))
            except Exception as error:
                outcomes.put(error)

    try:
        _pool().offer(work, min(threads, tasks) - 1)
        # Here an error leaves at once, since a later task may be waiting for this one.
        for task in unclaimed:
            outcomes.put(kernel(task, tasks, *arguments))
        results = [outcomes.get() for _ in range(tasks)]
    finally:
        # After Ctrl-C, helpers finish the task in hand and no more. They hold the arrays until then.
        for _ in unclaimed:
            pass
    for result in results:
        if isinstance(result, Exception):
            raise result
    return any(results)
