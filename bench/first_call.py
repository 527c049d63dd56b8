"""Time of a process's first call, with an empty kernel cache and in a later process. The import comes before it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from bench.cases import HEADLINE, OTHERS

SCRIPT = """
import time
start = time.perf_counter()
import segred
imported = time.perf_counter() - start
from bench.cases import Case
case = {case!r}
data, ids = case.build()
start = time.perf_counter()
getattr(segred, case.function)(data, ids, case.segments, deterministic=True)
print(imported, time.perf_counter() - start)
"""


def seconds(script: str, cache: str) -> list[str]:
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return [f"{float(word):.2f} s" for word in printed.split()]


def measure() -> Iterator[dict[str, str]]:
    for case in HEADLINE + OTHERS[-2:]:
        with tempfile.TemporaryDirectory() as cache:
            (_, cold), (imported, warm) = (seconds(SCRIPT.format(case=case), cache) for _ in range(2))
        yield {"Case": str(case), "Import": imported, "Cold": cold, "From the disk cache": warm}
