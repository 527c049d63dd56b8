"""How a call's work depends on the number of threads, which a machine with few cores can show too."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from segred._runtime import plans
from segred.cpu import _threads

from . import peers
from .cases import Case

_COUNTS, _MANY, _ROUNDS = (1, 2, 16, 64), 16, 5
CPU_TIMES = [f"CPU time, {count} thread{'s' * (count > 1)}" for count in _COUNTS]
SERIAL = f"Longest serial phase, of {_MANY}"
NAMES = [*CPU_TIMES, SERIAL]


def _median(figure: Callable[[], float], threads: int) -> float:
    with mock.patch.dict(os.environ, SEGRED_NUM_THREADS=str(threads)):
        figure()
        return statistics.median(figure() for _ in range(_ROUNDS))


def _cpu_time(call: peers.Call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def _longest_serial_phase(call: peers.Call) -> float:
    """Run the tasks in turn, and return the longest of them, or of the stretches between them."""
    marks: list[float] = []
    run = _threads.run

    def in_turn(job: Any, threads: int, *others: Any) -> bool:
        has_more = True
        while has_more:
            marks.extend([time.perf_counter()] * (threads > 1))
            has_more = _threads.take_task(job)
        return run(job, 1, *others)

    def figure() -> float:
        marks[:] = [time.perf_counter()]
        call()
        return max(map(float.__sub__, [*marks[1:], time.perf_counter()], marks))

    with mock.patch("segred.cpu._threads.run", in_turn):
        plans.forget()
        longest = _median(figure, _MANY)
    plans.forget()
    return longest


def costs(case: Case, device: str) -> dict[str, float]:
    call = peers.prepare(case, device, peers.OURS)
    times = {name: _median(lambda: _cpu_time(call), count) for name, count in zip(CPU_TIMES, _COUNTS, strict=True)}
    return times | {SERIAL: _longest_serial_phase(call)}
