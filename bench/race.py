"""Times contestants against one another."""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Contestants: TypeAlias = dict[str, Callable[[], Any]]

ROUNDS = 21
PAUSE = 0.02  # seconds, so that one contestant's threads stop spinning before the next one starts


def race(case: object, calls: Contestants, outliers: float = 0) -> dict[str, str]:
    """Check each peer's result against segred's, let all take turns, and return a table's row of their medians.

    `outliers` is the share of a peer's elements that may be wrong.
    """
    ours = np.asarray(calls["segred"]())
    for name, call in calls.items():
        wrong = 1 - np.isclose(np.asarray(call()), ours, rtol=0, atol=1e-4 * np.abs(ours).max()).mean()
        assert wrong <= outliers, f"{name} differs from segred in {wrong:.2%} of the result of {case}"
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE)
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    ratio = min(median for name, median in medians.items() if not name.startswith("segred")) / medians["segred"]
    cells = {name: f"{1000 * median:.1f} ms" for name, median in medians.items()}
    return {"Case": str(case), **cells, "Best peer / segred": f"{ratio:.2f}"}
