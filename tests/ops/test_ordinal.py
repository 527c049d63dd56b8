"""Running sums, the first and the last row, counts, and scalars that stand for every row."""

import numpy as np
import oracle
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, wild

import segred


def sums_so_far(data, ids, rows):
    terms = data.astype(np.float32 if data.itemsize == 2 else data.dtype)
    return np.array([oracle.tree(terms[: i + 1][(ids[: i + 1] == ids[i]) & (ids[i] >= 0)]) for i in rows]).astype(
        data.dtype
    )


@pytest.mark.parametrize(
    ("dtype", "row"),
    [(np.float32, ()), (np.float32, (37,)), (np.float64, (3,)), (bfloat16, (24,)), (np.complex64, (2,))],
)
def test_each_row_has_the_bits_of_the_sum_so_far(device, rng, dtype, row):
    ids = ids_of_lengths([9, *AROUND_A_RUN[:9], 600], rng) - 1
    data = wild(rng, (len(ids), *row), dtype)
    want, order = sums_so_far(data, ids, range(len(ids))), np.argsort(ids, kind="stable")[9:]
    assert_same_bits(device.call("unsorted_segment_cumsum", data, ids), want)
    assert_same_bits(device.call("segment_cumsum", data[order], ids[order]), want[order])
    assert_same_bits(device.call("segment_cumsum", data, segred.Segments(device.put(ids))), want)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_three_levels_forwards_and_backwards(device, rng, is_sorted):
    ids = ids_of_lengths([3, 2 * 65_536 + 300, 65_536], None if is_sorted else rng)
    data, ranks = wild(rng, len(ids)), [0, 255, 256, 257, 65_279, 65_535, 65_536, 65_537, 65_792, 131_071, 131_072, -1]
    function = segred.segment_cumsum if is_sorted else segred.unsorted_segment_cumsum
    out, pullback = segred.vjp(lambda x: function(x, device.put(ids)), device.put(data))
    for got, step in ((out, 1), (pullback(device.put(data))[0], -1)):
        rows = [*np.flatnonzero(ids[::step] == 1)[ranks], np.flatnonzero(ids[::step] == 2)[-1]]
        assert_same_bits(segred.to_numpy(got)[::step][rows], sums_so_far(data[::step], ids[::step], rows))
    assert segred.to_numpy(out)[ids == 1][-1] != data[ids == 1].cumsum()[-1], "the data is too tame"


def test_four_levels(rng):
    data, ids = np.resize(wild(rng, 100_003), 2**24 + 70_000), np.zeros(2**24 + 70_000, np.int32)
    ends = [2**24 - 1, 2**24, 2**24 + 1, 2**24 + 65_537, len(ids)]
    want = [segred.segment_sum(data[:end], ids[:end])[0] for end in ends]
    assert_same_bits(segred.segment_cumsum(data, ids)[np.array(ends) - 1], want)
    data, ids = np.append(data, data[:1]), np.append(ids + 1, 0)
    assert_same_bits(segred.unsorted_segment_cumsum(data, ids)[np.array(ends) - 1], want)


def test_other_axes_types_and_ranks(device, rng):
    data, ids = rng.integers(-100, 100, (2, 3, 4, 5), np.int8), rng.integers(0, 2, (3, 4))
    flat = data.reshape(2, 12, 5)
    want = sum(np.cumsum(flat * (mask := ids.reshape(12, 1) == each), 1) * mask for each in (0, 1)).reshape(data.shape)
    assert_same_bits(device.call("unsorted_segment_cumsum", data, ids, axis=1), want)
    assert_same_bits(device.call("unsorted_segment_cumsum", data, ids, axis=1, dtype=np.int8), want.astype(np.int8))
    assert_same_bits(device.call("segment_cumsum", np.ones((0, 2), bool), ids[0, :0]), np.ones((0, 2), np.int64))


def test_a_missing_row_holds_the_sum_before_it(device):
    got = device.call(
        "unsorted_segment_cumsum", np.array([np.nan, 1, 5, np.nan, 2]), np.array([0, 0, 1, 0, 0]), skipna=True
    )
    assert got.tolist() == [0, 1, 5, 1, 3]


@pytest.mark.parametrize("name", ["cumsum", "first", "last", "count"])
def test_a_bad_id_is_an_error_or_is_dropped(device, name):
    data, ids = np.array([1.0, 2.0, 4.0]), np.array([1, 7, 1])
    with pytest.raises(IndexError, match=r"segment_ids\[1\] is 7"):
        device.call(f"unsorted_segment_{name}", data, ids, 2)
    with pytest.raises(ValueError, match=f"unsorted_segment_{name} takes ids in any order"):
        device.call(f"segment_{name}", data, ids, 9)
    want = {"cumsum": [1, 0, 5], "first": [0, 1], "last": [0, 4], "count": [0, 2]}[name]
    assert device.call(f"unsorted_segment_{name}", data, ids, 2, validate=False).tolist() == want


@pytest.mark.parametrize(
    ("dtype", "row"), [(np.float64, ()), (np.float16, (40,)), (np.complex64, (2,)), (np.int8, (3,))]
)
@pytest.mark.parametrize("skipna", [False, True])
def test_the_first_the_last_and_the_count(device, rng, dtype, row, skipna):
    ids = ids_of_lengths(AROUND_A_RUN, rng) - 1
    data = wild(rng, (len(ids), *row), dtype)
    if dtype != np.int8:
        data[rng.random(data.shape) < 0.99] = np.nan
    firsts, lasts, counts = (
        np.full((14, *row), -3, dtype),
        np.full((14, *row), -3, dtype),
        np.zeros((14, *row), np.int64),
    )
    for place in np.ndindex(counts.shape):
        values = data[(ids == place[0], *place[1:])]
        values = values[~np.isnan(values)] if skipna else values
        counts[place] = len(values)
        if len(values):
            firsts[place], lasts[place] = values[0], values[-1]
    order = np.argsort(ids, kind="stable")
    for prefix, rows in (("unsorted_", slice(None)), ("", order)):
        arguments = data[rows], ids[rows], 14
        assert_same_bits(device.call(f"{prefix}segment_first", *arguments, fill_value=-3, skipna=skipna), firsts)
        assert_same_bits(device.call(f"{prefix}segment_last", *arguments, fill_value=-3, skipna=skipna), lasts)
        assert_same_bits(device.call(f"{prefix}segment_count", *arguments, skipna=skipna), counts)


@pytest.mark.parametrize("name", ["first", "last", "count"])
def test_no_rows(device, name):
    assert device.call(f"segment_{name}", np.ones((0, 2)), np.ones(0, int), 1).tolist() == [[0, 0]]


def test_a_scalar_stands_for_every_row(device):
    ids = device.put(np.array([[2, 0], [2, -1]]))
    assert_same_bits(device.take(segred.unsorted_segment_sum(1, ids)), [1, 0, 2])
    assert_same_bits(
        device.take(segred.unsorted_segment_mean(np.float32(3), segred.Segments(ids))), np.float32([3, 0, 3])
    )
    assert_same_bits(device.take(segred.unsorted_segment_cumsum(0.5, ids)), [[0.5, 0.5], [1, 0]])
    assert_same_bits(device.take(segred.unsorted_segment_var(2.0, ids)), np.zeros(3))
    out, pullback = segred.vjp(lambda x: segred.unsorted_segment_sum(x, ids), device.put(np.array(2.0)))
    assert_same_bits(device.take(pullback(out)[0]), 10.0)


def test_segments_from_lengths_and_their_counts(device, rng):
    lengths = rng.integers(0, 4, 700, np.uint8)
    segments = segred.Segments.from_lengths(device.put(lengths))
    assert (segments.shape, segments.num_segments) == ((int(lengths.sum()),), 700)
    assert_same_bits(device.take(segments.counts), np.int64(lengths))
    assert_same_bits(device.take(segred.segment_sum(1, segments)), np.int64(lengths))
    assert_same_bits(device.take(segred.Segments(device.put(np.array([[2, -1], [0, 2]])), 4).counts), [1, 0, 2, 0])
    assert segred.Segments.from_lengths([]).counts.shape == (0,)


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([1, -2], ValueError, r"lengths\[1\] is -2, .* at least 0$"),
        ([2**62] * 4, ValueError, "lengths add up to more than"),
        ([[1]], ValueError, "lengths must be 1-D"),
        ([1.0], TypeError, "lengths must be integers"),
    ],
)
def test_bad_lengths(lengths, error, message):
    with pytest.raises(error, match=message):
        segred.Segments.from_lengths(lengths)
