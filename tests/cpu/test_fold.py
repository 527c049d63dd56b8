"""Each of the CPU's ways to fold gives the oracle's bits, on any number of threads."""

import numpy as np
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, ids_of_lengths, reduce, wild

import segred


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("operation", "width", "dtype"),
    [
        ("sum", 3, np.float32),
        ("sum", 64, np.float32),
        ("max", 32, np.float32),
        ("mean", 150, np.float16),
        ("sum", 20, np.complex64),
    ],
)
def test_any_thread_count(rng, monkeypatch, operation, width, dtype, skewed):
    rows = 3_000_000 // width
    ids = ((rng.zipf(1.3, rows) if skewed else rng.integers(0, 1001, rows)) % 1001 - 1).astype(np.int32)
    data, order = wild(rng, (rows, width), dtype), np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    want, fill = reduce(operation, data, ids, 1003), {"fill_value": 0} if operation == "max" else {}
    for threads in (1, 2, 3, 5, 16):
        monkeypatch.setenv("SEGRED_NUM_THREADS", str(threads))
        assert_same_bits(getattr(segred, f"unsorted_segment_{operation}")(data, ids, 1003, **fill), want)
        assert_same_bits(getattr(segred, f"segment_{operation}")(data[order], ids[order], 1003), want)


def test_weighted_rows_of_long_segments(rng):
    ids = ids_of_lengths([30_000, *AROUND_A_RUN], rng)
    data, weights = wild(rng, (len(ids), 64)), wild(rng, len(ids))
    assert_same_bits(segred.unsorted_segment_sum(data, ids, 16, weights=weights), reduce("sum", data, ids, 16, weights))


@pytest.mark.parametrize("threads", ["1", "2", "5"])
@pytest.mark.parametrize("shape", [(), (3,), (16,)], ids=str)
def test_narrow_rows_counted_by_another_thread(rng, monkeypatch, threads, shape):
    monkeypatch.setenv("SEGRED_NUM_THREADS", threads)
    ids = ids_of_lengths([70_000, 256, 0, 65_536, 512, 257, 3, 20_000], rng) * 20_000
    ids[::97] = -1
    data = wild(rng, (3, len(ids), *shape))
    for operation in ("sum", "mean"):
        got = getattr(segred, f"unsorted_segment_{operation}")(data, ids, 140_001, axis=1)
        assert_same_bits(got, np.stack([reduce(operation, panel, ids, 140_001) for panel in data]))


@pytest.mark.parametrize("swapped", [None, 50_001])
def test_ids_that_only_look_sorted(rng, swapped):
    ids = ids_of_lengths([30_000, 0, 40_000, 30_000]) - 1
    if swapped:
        ids[swapped] = 0
    data = wild(rng, len(ids))
    assert_same_bits(segred.unsorted_segment_sum(data, ids, 3), reduce("sum", data, ids, 3))
    with pytest.raises(IndexError, match=r"segment_ids\[70000\] is 2"):
        segred.unsorted_segment_sum(data, ids, 2)


def test_panels_that_share_a_thread(rng, monkeypatch):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    ids = ids_of_lengths([66_000, 0, 256, 300, 7], rng)
    data = wild(rng, (7, len(ids)))
    assert_same_bits(segred.unsorted_segment_mean(data, ids, axis=1), reduce("mean", data.T, ids, 5).T)


def test_float16_on_a_processor_without_its_instructions(rng, monkeypatch, fresh_plans):
    monkeypatch.setattr("segred.cpu._layout.converts_float16", lambda: False)
    data, ids, weights = wild(rng, (900, 2), np.float16), ids_of_lengths([600, 0, 300]), wild(rng, 900)
    assert_same_bits(segred.segment_mean(data, ids, weights=weights), reduce("mean", data, ids, 3, weights))
    assert_same_bits(segred.segment_max(data, ids, fill_value=-2.5)[1], np.float16([-2.5, -2.5]))
