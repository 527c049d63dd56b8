import numpy as np
import pytest
from oracle import assert_same_bits, reduce, wild

import segred

UNIQUE = "unique_segment_sum"


@pytest.mark.parametrize(
    ("dtype", "largest"), [(np.int64, 2**62), (np.int32, 2**31 - 1), (np.uint64, 2**63 - 2), (np.int8, 127)]
)
@pytest.mark.parametrize("row", [(), (64,)])
def test_it_has_the_bits_of_the_dense_sum(device, rng, dtype, largest, row):
    present = np.unique(np.append(rng.integers(0, largest, 600), [0, largest])).astype(dtype)
    ranks = np.append(np.arange(len(present)), rng.zipf(1.5, 3000) % len(present))
    rng.shuffle(ranks)
    data = wild(rng, (len(ranks), *row))
    ids, sums = device.call(UNIQUE, data, present[ranks], deterministic=False)
    assert_same_bits(ids, present)
    assert_same_bits(sums, reduce("sum", data, ranks, len(present)))


@pytest.mark.parametrize(
    ("ids", "present", "sums"),
    [
        ([[9, -1], [4, 9]], [4, 9], [4, 9]),
        ([[-1, -7], [-1, -1]], [], []),
        ([5, 5], [5], [[5, 10]]),
        (7, [7], [[[1, 2], [4, 8]]]),
    ],
    ids=str,
)
def test_shapes_and_dropped_rows(device, ids, present, sums):
    data, ids = np.float32([[1, 2], [4, 8]]), np.array(ids)
    for given in (ids, segred.Segments(device.put(ids))):
        assert [each.tolist() for each in device.call(UNIQUE, data, given)] == [present, sums]


def test_no_rows_or_no_columns(device):
    assert [each.shape for each in device.call(UNIQUE, np.ones((0, 3)), [])] == [(0,), (0, 3)]
    assert [each.shape for each in device.call(UNIQUE, np.ones((3, 0)), [5, 1, 5])] == [(2,), (2, 0)]


def test_ids_that_share_their_low_bits(rng):
    ids = np.arange(200_000) << 40
    present, counts = segred.unique_segment_sum(np.ones(400_000, np.int32), rng.permutation(np.tile(ids, 2)))
    assert (present == ids).all() and (counts == 2).all()


def test_bad_ids(device):
    ids = np.uint64([3, 2**64 - 1])
    with pytest.raises(IndexError, match=rf"segment_ids\[1\] is {2**64 - 1}"):
        device.call(UNIQUE, np.ones(2, np.float32), ids)
    assert [each.tolist() for each in device.call(UNIQUE, np.ones(2, np.float32), ids, validate=False)] == [[3], [1]]
    with pytest.raises(ValueError, match=r"segment_ids has shape \(2,\)"):
        device.call(UNIQUE, np.ones(3), ids)


@pytest.mark.cuda
def test_ids_on_the_host_beside_data_on_a_gpu(gpu):
    present, sums = segred.unique_segment_sum(gpu.put(np.float32([1, 2, 4, 8])), np.array([9, 3, 9, 3]))
    assert (gpu.take(present).tolist(), gpu.take(sums).tolist()) == ([3, 9], [10, 5])
