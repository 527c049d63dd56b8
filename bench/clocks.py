"""How a call is timed on each device, and what that device is."""

import functools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import segred


class HostClock:
    _PAUSE = 0.02  # seconds, so that one contestant's threads stop spinning before the next one starts

    def wait(self) -> None:
        pass

    def time(self, call: Callable[[], Any]) -> float:
        time.sleep(self._PAUSE)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def hardware(self) -> str:
        details = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
        return f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs"

    def copier(self, size: int) -> Callable[[], Any]:
        threads = os.cpu_count() or 1
        sources, targets = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
        pool = ThreadPoolExecutor(threads)
        return lambda: list(pool.map(np.copyto, targets, sources))


class DeviceClock:
    """Events on the default stream. A contestant that uses another stream waits for it before it returns."""

    def __init__(self) -> None:
        # This must come first: with NumPy 2.5, numba.cuda can be imported only after segred has loaded it.
        if not segred.cuda.is_available():
            raise NotImplementedError("there is no GPU")
        from numba import cuda

        self._cuda, self._eviction = cuda, None

    def wait(self) -> None:
        self._cuda.synchronize()

    def time(self, call: Callable[[], Any]) -> float:
        # No input stays in L2 from the turn before.
        self._eviction = self._eviction or self.copier(self._cuda.get_current_device().L2_CACHE_SIZE)
        start, end = self._cuda.event(), self._cuda.event()
        self._eviction()
        self.wait()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def hardware(self) -> str:
        return self._cuda.get_current_device().name

    def copier(self, size: int) -> Any:
        source, target = (self._cuda.device_array(size, np.uint8) for _ in range(2))
        return lambda: target.copy_to_device(source)


CLOCKS: dict[str, Callable[[], HostClock | DeviceClock]] = {"cpu": HostClock, "cuda": functools.cache(DeviceClock)}


def copy_bandwidth(device: str, size: int) -> float:
    """Return the bytes read and written in a second by a plain copy."""
    clock = CLOCKS[device]()
    copy = clock.copier(size)
    return 2 * size / statistics.median(clock.time(copy) for _ in range(7))
