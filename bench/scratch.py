"""Peak memory beyond the result, against an allowance of 16 bytes a row, the result's size and 1% of the input."""

import functools
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import segred
from bench.cases import HEADLINE, OTHERS, Case

EXTREMES = [Case(100_000, 2048, 1, "uniform", "float16"), Case(1000, 64, 1_000_000, "uniform")]


def scratch_of(call: Callable[[], Any]) -> tuple[Any, int]:
    call()
    # Kernels allocate nothing themselves, and NumPy reports every array.
    tracemalloc.start()
    out = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return out, peak - out.nbytes


def measure() -> Iterator[dict[str, str]]:
    for case in HEADLINE + OTHERS + EXTREMES:
        (data, ids), function = case.build(), getattr(segred, case.function)
        out, scratch = scratch_of(functools.partial(function, data, ids, case.segments, deterministic=True))
        allowance = 16 * case.rows + out.nbytes + data.nbytes // 100
        yield {
            "Case": f"{case}, {case.dtype}",
            "Scratch": f"{scratch / 1e6:.2f} MB",
            "Scratch / allowance": f"{scratch / allowance:.2f}",
        }
