"""Threads that each take a chunk of the rows give the bits of one that takes them all."""

import numpy as np
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, reduce, wild
from processes import python

import segred
from segred.cpu import _chunks

LENGTHS = [300_000, 65_536, 0, 65_537, 131_072, *AROUND_A_RUN]
SEGMENTS = len(LENGTHS) + 1


@pytest.fixture
def in_chunks(monkeypatch, fresh_plans):
    """Makes a call on some threads, and shows that it took chunks."""
    counts, allocate = [], _chunks.allocate
    monkeypatch.setattr(_chunks, "allocate", lambda *args: counts.append(args[2]) or allocate(*args))

    def call(function, threads):
        monkeypatch.setenv("SEGRED_NUM_THREADS", str(threads))
        result = function()
        assert bool(counts) == (threads > 1)
        return result

    return call


@pytest.fixture(params=["shuffled", "descending"])
def ids(request, rng):
    """In descending order, most segments are missing from most chunks."""
    ids = ids_of_lengths([5000, *LENGTHS], rng) - 1
    return ids if request.param == "shuffled" else np.sort(ids)[::-1].copy()


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize(
    ("operation", "row", "dtype"),
    [("sum", (), np.float32), ("mean", (3,), bfloat16), ("sum", (2,), np.complex64), ("sqrt_n", (4,), np.float64)],
)
def test_sums_have_the_fold_order(in_chunks, rng, ids, threads, operation, row, dtype):
    data, function = wild(rng, (len(ids), *row), dtype), getattr(segred, f"unsorted_segment_{operation}")
    assert_same_bits(in_chunks(lambda: function(data, ids, SEGMENTS), threads), reduce(operation, data, ids, SEGMENTS))


@pytest.mark.parametrize(
    ("operation", "dtype", "options"),
    [
        ("sum", np.float32, {"exact": True}),
        ("sum", np.int8, {}),
        ("prod", np.float64, {}),
        ("max", np.float32, {}),
        ("mean", np.float32, {"skipna": True, "fill_value": 7}),
        ("min", np.float64, {"skipna": True}),
        ("first", np.float64, {"skipna": True}),
        ("last", np.float64, {"skipna": True}),
        ("var", np.float32, {}),
        ("var", np.int64, {"ddof": 1}),
        ("std", np.float64, {"skipna": True, "fill_value": 7}),
        ("std", np.float16, {"skipna": True}),
    ],
    ids=str,
)
def test_other_reductions(in_chunks, rng, ids, operation, dtype, options):
    data = wild(rng, len(ids), dtype) if operation != "prod" else 1 + rng.normal(0, 1e-3, len(ids))
    if options.get("skipna"):
        data[(rng.random(len(ids)) < 0.3) | (ids == 1) | (np.arange(len(ids)) < 100_000)] = np.nan

    def call():
        return getattr(segred, f"unsorted_segment_{operation}")(data, ids, SEGMENTS, **options)

    want = in_chunks(call, 1)
    assert_same_bits(in_chunks(call, 3), want)


def test_a_column_of_a_table_with_weights(in_chunks, rng, ids):
    column, weights = wild(rng, (len(ids), 3))[:, 1], wild(rng, len(ids))
    want = in_chunks(lambda: segred.unsorted_segment_var(column, ids, SEGMENTS), 1)
    assert_same_bits(in_chunks(lambda: segred.unsorted_segment_var(column, ids, SEGMENTS), 3), want)
    got = segred.unsorted_segment_sum(column, ids, SEGMENTS, weights=weights)
    assert_same_bits(got, reduce("sum", column, ids, SEGMENTS, weights))


@pytest.mark.parametrize("row", [0, 300_000, -1])
def test_an_extreme_value_is_found_in_any_chunk(in_chunks, row):
    data, ids = np.zeros(600_000), np.arange(600_000) % 3
    data[row] = 1e300
    got = in_chunks(lambda: segred.unsorted_segment_std(data, ids, 3), 3)
    assert got[ids[row]] == pytest.approx(1e300 * 199_999**0.5 / 200_000)


@pytest.mark.parametrize("function", [segred.unsorted_segment_sum, segred.unsorted_segment_var])
@pytest.mark.parametrize("row", [0, 599_999])
def test_a_bad_id_is_found_in_any_chunk(in_chunks, rng, function, row):
    data, ids = wild(rng, 600_000), np.arange(600_000) % 3
    ids[row] = -1
    want = in_chunks(lambda: function(data, ids, 3), 3)
    ids[row] = 2**40
    assert_same_bits(function(data, ids, 3, validate=False), want)
    with pytest.raises(IndexError, match=rf"segment_ids\[{row}\] is {2**40}"):
        function(data, ids, 3)


def test_a_log_that_is_as_full_as_can_be(in_chunks, rng):
    """The second chunk begins one row into every segment's run."""
    ids = np.tile(np.arange(300), 2 * 1025)
    data = wild(rng, len(ids))
    assert_same_bits(in_chunks(lambda: segred.unsorted_segment_sum(data, ids, 300), 2), reduce("sum", data, ids, 300))


def test_ids_that_change_between_the_passes_crash_nothing():
    assert python("""
        import os, threading, numpy as np, segred
        os.environ["SEGRED_NUM_THREADS"] = "2"
        versions = np.arange(600_000) % 250, np.full(600_000, 249), np.full(600_000, -1)
        data, ids = np.ones(600_000), versions[0].copy()
        def refill():
            while True:
                for version in versions:
                    ids[:] = version
        threading.Thread(target=refill, daemon=True).start()
        print({f(data, ids, 250).size for f in [segred.unsorted_segment_sum, segred.unsorted_segment_var] * 50})
    """).split() == ["{250}"]
