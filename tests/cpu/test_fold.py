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


@pytest.mark.parametrize("segments", [292, 293, 1000, 2**21 + 1])
@pytest.mark.parametrize("crowd", [0.3, 0.6])
def test_narrow_rows_partitioned_into_ranges(rng, monkeypatch, segments, crowd):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "9")
    ids = rng.choice([-1, segments, 2**40, 0, *rng.integers(0, segments, 900)], 600_000)
    ids[rng.random(len(ids)) < crowd] = segments - 1
    data, weights = wild(rng, len(ids)), wild(rng, len(ids))
    for operation, options in [("mean", {}), ("sum", {"weights": weights})]:
        got = getattr(segred, f"unsorted_segment_{operation}")(data, ids, segments, validate=False, **options)
        assert_same_bits(got, reduce(operation, data, ids, segments, **options))
    with pytest.raises(IndexError, match="segment_ids"):
        segred.unsorted_segment_sum(data, ids, segments)


def test_other_folds_of_partitioned_rows(rng, monkeypatch):
    ids, data = rng.integers(-1, 700, 530_000), wild(rng, (530_000, 2), np.float16)
    calls = [
        lambda: segred.unsorted_segment_sum(data, ids, 701, exact=True),
        lambda: segred.unsorted_segment_max(data, ids, 701),
        lambda: segred.bincount(ids + 1),
    ]
    for call in calls:
        monkeypatch.setenv("SEGRED_NUM_THREADS", "1")
        want = call()
        monkeypatch.setenv("SEGRED_NUM_THREADS", "8")
        assert_same_bits(call(), want)


@pytest.mark.parametrize(("shape", "segments"), [((70, 5), 9), ((900, 333), 3300), ((2000, 3), 400_000)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_column_major_and_transposed_data(rng, shape, segments, is_sorted):
    data, ids, weights = wild(rng, shape), rng.integers(0, 7, shape[0]) * (segments // 7), wild(rng, shape[0])
    ids = np.sort(ids) if is_sorted else ids
    function, want = (
        segred.segment_sum if is_sorted else segred.unsorted_segment_sum,
        reduce("sum", data, ids, segments),
    )
    assert_same_bits(function(np.asfortranarray(data), ids, segments), want)
    assert_same_bits(function(data.T, ids, segments, axis=1), want.T)
    got = function(data.T, ids, segments, axis=1, weights=weights)
    assert_same_bits(got, reduce("sum", data, ids, segments, weights).T)


def test_a_large_transposed_copy(rng):
    stored, ids = wild(rng, (3, 333, 301)), rng.integers(0, 5, 301)
    got = segred.unsorted_segment_sum(stored.transpose(0, 2, 1), ids, 5, axis=1)
    assert_same_bits(got, np.stack([reduce("sum", each.T, ids, 5) for each in stored]))


@pytest.mark.parametrize(("rows", "segments"), [(500, 9), (500, 700), (900, 9)])
def test_a_small_table_is_taken_a_few_columns_at_a_time(rng, monkeypatch, rows, segments):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    table, indices = wild(rng, (rows, 203)), rng.integers(0, rows, 10_000)
    ids = np.sort(np.minimum(rng.zipf(1.2, len(indices)), segments) - 1)
    assert_same_bits(
        segred.sparse_segment_sum(table, indices, ids, segments), reduce("sum", table[indices], ids, segments)
    )


@pytest.mark.parametrize("width", [63, 64, 65, 129, 2047, 2048, 2049, 4100])
def test_wide_rows_in_order(rng, monkeypatch, width):
    """Both sides of the limits for reading a whole row at a time: its width, and the segments' mean length."""
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    ids = ids_of_lengths([3, 0, 700, 1, 256, 257, 0, 9])
    data, weights = wild(rng, (2, len(ids), width)), wild(rng, len(ids))
    for segments in (8, len(ids) // 4, len(ids) // 4 + 1, 9):
        got = segred.segment_sum(data, ids, segments, axis=1)
        assert_same_bits(got, np.stack([reduce("sum", panel, ids, segments) for panel in data]))
    assert_same_bits(segred.segment_mean(data[0], ids, weights=weights), reduce("mean", data[0], ids, 8, weights))


@pytest.mark.parametrize(
    ("operation", "dtype"), [("max", np.float32), ("prod", np.float64), ("sum", np.complex64), ("sum", np.int64)]
)
def test_other_folds_of_wide_rows_in_order(rng, operation, dtype):
    ids = ids_of_lengths([3, 0, 700, 1, 256, 257, 0, 9])
    data = wild(rng, (len(ids), 203), dtype)
    assert_same_bits(getattr(segred, f"segment_{operation}")(data, ids), reduce(operation, data, ids, 8))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64, np.int8])
def test_many_short_segments_of_scalars(rng, dtype):
    """Their loops run on past a segment's end, and must neither add what lies there nor leave the array."""
    lengths = [*rng.integers(0, 35, 31_000), *AROUND_A_RUN[:6], 700, 0, 17, 1]
    ids = ids_of_lengths(lengths)
    data = wild(rng, len(ids), dtype)
    if dtype != np.int8:
        data[::1001], data[ids == 5] = np.inf, -0.0
    assert 2**19 <= len(ids) <= 32 * len(lengths)
    want = reduce("sum", data.astype(np.int64) if dtype == np.int8 else data, ids, len(lengths))
    assert_same_bits(segred.segment_sum(data, ids), want)


@pytest.mark.parametrize("position", [1, 2047, 2048, 2049, 4999])
def test_disorder_is_found_at_the_ends_of_a_block(position):
    ids = np.arange(5000) + 1
    ids[position] = 0
    with pytest.raises(ValueError, match=rf"segment_ids\[{position}\] is 0"):
        segred.segment_sum(np.ones(5000), ids, 5001)
