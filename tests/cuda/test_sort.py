"""The radix sort that groups unsorted ids, on both sides of each choice that it makes."""

import numpy as np
import pytest
from oracle import assert_same_bits, reduce, wild

import segred
from segred.cuda._tuning import tuning

pytestmark = pytest.mark.cuda
TILE = tuning.sort_threads * tuning.sort_ids_per_thread
UNSCANNED = TILE * tuning.sort_most_unscanned
ONE_PASS, TWO_PASSES = 1055, 1055 * 1024 - 1  # the most segments


def check(gpu, rng, ids, segments, dtype=np.float32, width=()):
    data = wild(rng, (len(ids), *width), dtype)
    got = gpu.call("unsorted_segment_sum", data, ids, segments, validate=False)
    assert_same_bits(got, reduce("sum", data, ids, segments))


def some_ids(rng, count, segments):
    """Few enough for their order to show, with both ends of the range and garbage."""
    garbage = [-1, -(2**31), segments, segments + 256, 2**31 - 1]
    return rng.choice(np.int32([0, segments - 1, *garbage, *rng.integers(0, segments, 300)]), count)


@pytest.mark.parametrize(
    ("count", "segments", "launches"),
    [
        (TILE, ONE_PASS, 2),
        (TILE - 31, ONE_PASS + 1, 3),
        (TILE, 2000, 3),
        (TILE + 1, ONE_PASS, 3),
        (TILE + 1, ONE_PASS + 1, 5),
        (UNSCANNED, ONE_PASS, 3),
        (UNSCANNED + 1, ONE_PASS, 4),
        (UNSCANNED + 1, ONE_PASS + 1, 7),
        (3000, TWO_PASSES, 3),
        (3000, TWO_PASSES + 1, 6),
        (TILE + 1, TWO_PASSES + 1, 9),
    ],
)
def test_each_size_takes_the_fewest_passes(gpu, rng, kernels, count, segments, launches):
    check(gpu, rng, some_ids(rng, count, segments), segments)
    assert len(kernels) == launches


@pytest.mark.parametrize("crowd", [TILE - 32, TILE - 31, TILE, TILE + 1, 2 * TILE, 3 * TILE + 5])
@pytest.mark.parametrize("unscanned", [1, 16])
def test_a_bucket_may_outgrow_a_tile(gpu, rng, monkeypatch, fresh_plans, crowd, unscanned):
    monkeypatch.setattr(tuning, "sort_most_unscanned", unscanned)
    ids = np.concatenate([rng.integers(0, 1000, 77), rng.integers(2048, 2052, crowd), rng.integers(4096, 4098, crowd)])
    check(gpu, rng, rng.permutation(ids), 5000)


@pytest.mark.parametrize("segments", [700, 3000])
def test_a_block_may_take_several_tiles(gpu, rng, monkeypatch, fresh_plans, segments):
    monkeypatch.setattr(tuning, "sort_most_blocks", 2)
    check(gpu, rng, np.minimum(rng.zipf(1.3, 5 * TILE + 9), segments) - 2, segments)


@pytest.mark.parametrize(("dtype", "width"), [(np.float16, ()), (np.float64, ()), (np.float32, (3,))])
def test_values_of_each_size_and_positions_travel(gpu, rng, dtype, width):
    check(gpu, rng, some_ids(rng, TILE + 700, 70_000), 70_000, dtype, width)


def test_the_high_bits_of_an_id_count(gpu, rng):
    check(gpu, rng, rng.choice([5, 2**32 + 5, -(2**32) + 5, 2**63 - 1, 1999], 500), 2000)


@pytest.mark.parametrize("count", [100, TILE + 100])
@pytest.mark.parametrize(("bad", "message"), [(2000, "less than 2000"), (2**40, "less than 2000")])
def test_the_sort_checks_every_id(gpu, count, bad, message):
    for position in (0, count - 1):
        ids = np.zeros(count, np.int64)
        ids[position] = bad
        with pytest.raises(IndexError, match=rf"segment_ids\[{position}\].*{message}"):
            gpu.call("unsorted_segment_sum", np.ones(count, np.float32), ids, 2000)


def test_a_weighted_bincount_refuses_negative_values_and_drops_large_ones(gpu):
    assert gpu.call("bincount", np.int32([1, 9, 1]), np.float32([1, 2, 4]), length=2).tolist() == [0, 5]
    with pytest.raises(IndexError, match=r"x\[1\] is -1"):
        gpu.call("bincount", np.int32([1, -1, 1]), np.float32([1, 2, 4]), length=2)


def test_segments_grouped_on_the_host_keep_their_dropped_rows(rng):
    ids, data = np.int32([1, -1, 0, 1, -1]), wild(rng, (5, 2))
    got = segred.unsorted_segment_softmax(segred.cuda.to_device(data), segred.Segments(ids, 2))
    assert_same_bits(segred.to_numpy(got), segred.unsorted_segment_softmax(data, ids, 2))
