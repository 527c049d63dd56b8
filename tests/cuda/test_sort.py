"""The radix sort that groups unsorted ids."""

import pytest
from oracle import assert_same_bits, reduce, wild

import segred


@pytest.mark.cuda
def test_sort_blocks_of_several_tiles(rng, monkeypatch, fresh_plans):
    monkeypatch.setattr("segred.cuda._sort._MOST_BLOCKS", 2)
    data, ids = wild(rng, 21_000), rng.integers(-1, 700, 21_000)
    got = segred.unsorted_segment_sum(segred.cuda.to_device(data), ids, 700, deterministic=True)
    assert_same_bits(segred.to_numpy(got), reduce("sum", data, ids, 700))
