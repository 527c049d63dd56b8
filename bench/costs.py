"""What a case costs segred besides a warm call's time: memory, and a new process's first call."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

from . import peers
from .cases import Case

PEAK, SCRATCH = "Peak, with the result", "Scratch"
SIZES = "Peak", "With ten times the terms"
FIRST_CALLS = "Compiling", "From the disk cache"
_SCRIPT = """
import pickle, sys, time
from bench import peers
call = peers.prepare(*pickle.load(sys.stdin.buffer))
start = time.perf_counter()
call()
print(time.perf_counter() - start)
"""


def memory(case: Case, device: str) -> dict[str, float]:
    """Kernels allocate nothing themselves, and NumPy reports every array to tracemalloc."""
    call = peers.prepare(case, device, peers.OURS)
    call()
    tracemalloc.start()
    result, (_, peak) = call(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {PEAK: peak, SCRATCH: peak - result.nbytes}


def growth(case: Case, device: str) -> dict[str, float]:
    larger = dataclasses.replace(case, **{case.grows: 10 * getattr(case, case.grows)})
    return {name: memory(each, device)[PEAK] for name, each in zip(SIZES, (case, larger), strict=True)}


def first_call(case: Case, device: str) -> dict[str, float]:
    """The import is not counted."""
    return _cold_and_warm(["-c", _SCRIPT], pickle.dumps((case, device, peers.OURS)))


def notebook(case: Case, device: str) -> dict[str, float]:
    return _cold_and_warm(["-m", "bench.notebook"], b"")


def _cold_and_warm(arguments: list[str], job: bytes) -> dict[str, float]:
    """Two new processes share a cache that starts empty."""
    command, root = [sys.executable, *arguments], Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        return {
            name: float(subprocess.check_output(command, input=job, env=environment, cwd=root)) for name in FIRST_CALLS
        }
