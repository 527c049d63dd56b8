"""Peak memory beyond the result, against an allowance of 16 bytes a row, the result's size and 1% of the input."""

import tracemalloc
from collections.abc import Iterator

import segred
from bench.cases import HEADLINE, OTHERS, Case

EXTREMES = [Case(100_000, 2048, 1, "uniform", "float16"), Case(1000, 64, 1_000_000, "uniform")]


def measure() -> Iterator[dict[str, str]]:
    for case in HEADLINE + OTHERS + EXTREMES:
        (data, ids), function = case.build(), getattr(segred, case.function)
        function(data, ids, case.segments, deterministic=True)
        # Kernels allocate nothing themselves, and NumPy reports every array.
        tracemalloc.start()
        out = function(data, ids, case.segments, deterministic=True)
        scratch = tracemalloc.get_traced_memory()[1] - out.nbytes
        tracemalloc.stop()
        allowance = 16 * case.rows + out.nbytes + data.nbytes // 100
        yield {
            "Case": f"{case}, {case.dtype}",
            "Scratch": f"{scratch / 1e6:.2f} MB",
            "Scratch / allowance": f"{scratch / allowance:.2f}",
        }
