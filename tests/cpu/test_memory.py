"""A result that does not fit in the memory allowed is an error."""

import sys

import numpy as np
import pytest
from processes import python

import segred
from segred.cpu import _memory

ONES, IDS = np.ones((4, 2), np.float32), np.int32([0, 0, 1, 2])


def test_a_container_limit_counts_as_the_size_of_memory(monkeypatch, fresh_plans, tmp_path):
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(_memory, "_CONTAINER_LIMIT", tmp_path / "limit")
    monkeypatch.setattr(_memory, "capacity", _memory.capacity.__wrapped__)
    with pytest.raises(MemoryError, match="the device has 1,000,000"):
        segred.segment_sum(ONES, IDS, 10**6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_memory_cap_gives_an_error_and_the_process_lives_on():
    assert python("""
        import resource, numpy as np, segred
        data, ids = np.ones((100_000, 8)), np.arange(100_000) % 7
        calls = [
            lambda n: segred.unsorted_segment_sum(data, ids, n),
            lambda n: segred.unsorted_segment_sum(data, ids, n, exact=True),
            lambda n: segred.unsorted_segment_softmax(data, ids, n),
        ]
        before = [call(7).tobytes() for call in calls]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
        for call in calls:
            try:
                call(10**7)
            except MemoryError:
                print("MemoryError")
        print([call(7).tobytes() for call in calls] == before)
    """).split() == ["MemoryError"] * 3 + ["True"]
