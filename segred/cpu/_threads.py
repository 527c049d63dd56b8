"""Shares a kernel's tasks between the calling thread and a pool that any number of callers may use, after fork too."""

import contextlib
import functools
import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Work is counted in bytes of memory traffic, or their worth in time.
_WORK_PER_THREAD = 1 << 20  # less is done sooner than a thread wakes
_WORK_PER_TASK = 1 << 28  # more would keep Ctrl-C waiting
_TASKS_PER_THREAD = 4  # so that a slow core is left less to do


def thread_count(work: int) -> int:
    """Return how many threads are worth using."""
    worthwhile = work // _WORK_PER_THREAD
    if text := os.environ.get("SEGRED_NUM_THREADS"):
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"SEGRED_NUM_THREADS must be a positive integer or empty, not {text!r}")
        return max(1, min(worthwhile, int(text)))
    return 1 if worthwhile < 2 else min(worthwhile, _usable_cpus())


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # It starts a thread only when none is idle, so this is a ceiling and not a cost.
    return ThreadPoolExecutor(1024, thread_name_prefix="segred")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def spread(kernel: Callable[..., int], work: int, *arguments: object) -> bool:
    """Split `work` into tasks, and `run` them."""
    threads = thread_count(work)
    tasks = max(1 if threads == 1 else threads * _TASKS_PER_THREAD, work // _WORK_PER_TASK)
    return run(kernel, tasks, threads, *arguments)


def run(kernel: Callable[..., int], tasks: int, threads: int, *arguments: object) -> bool:
    """Call ``kernel(task, tasks, *arguments)`` for each task, and tell whether any call returned true."""
    if threads == 1 or tasks == 1:
        return sum([kernel(task, tasks, *arguments) for task in range(tasks)]) > 0

    unclaimed = iter(range(tasks))
    outcomes: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

    def work() -> None:
        for task in unclaimed:
            try:
                outcomes.put(kernel(task, tasks, *arguments))
            except Exception as error:
                outcomes.put(error)

    try:
        # No thread starts while the interpreter shuts down. The caller then does every task.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(threads, tasks) - 1):
                _pool().submit(work)
        work()
        results = [outcomes.get() for _ in range(tasks)]
    finally:
        # After Ctrl-C, helpers finish the task in hand and no more. They hold the arrays until then.
        for _ in unclaimed:
            pass
    for result in results:
        if isinstance(result, Exception):
            raise result
    return any(results)
