import numpy as np
import pytest
from oracle import assert_same_bits, reduce, wild

import segred

X = np.int32([3, 0, 3, 1])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [1, 1, 0, 2]),
        ({"minlength": 2}, [1, 1, 0, 2]),
        ({"minlength": 5}, [1, 1, 0, 2, 0]),
        ({"length": 5}, [1, 1, 0, 2, 0]),
        ({"length": 2, "minlength": 5}, [1, 1]),
        ({"length": 0}, []),
    ],
)
def test_the_number_of_bins(device, deterministic, options, want):
    assert_same_bits(device.call("bincount", X, deterministic=deterministic, **options), np.int64(want))
    got = device.call("bincount", X, np.full(4, 0.5, np.float32), deterministic=deterministic, **options)
    assert_same_bits(got, np.float32(want) / 2)


def test_length_drops_even_the_largest_integers(device, deterministic):
    for x in (np.uint64([1, 2**64 - 1]), np.int64([1, 2**63 - 1])):
        assert device.call("bincount", x, length=2, deterministic=deterministic).tolist() == [0, 1]


def test_no_values(device, deterministic):
    assert_same_bits(device.call("bincount", X[:0], deterministic=deterministic), np.int64([]))
    assert_same_bits(device.call("bincount", X[:0], minlength=2, deterministic=deterministic), np.int64([0, 0]))


def test_weights_have_the_bits_of_a_segment_sum(device, rng):
    x, weights = (rng.zipf(1.3, 20_000) % 700).astype(np.uint16), wild(rng, 20_000)
    assert_same_bits(device.call("bincount", x, weights, length=600), reduce("sum", weights, x, 600))
    assert_same_bits(device.call("bincount", x), np.bincount(x))


def test_either_array_decides_the_device(device):
    for x, weights in ((X, [1, 2, 4, 8]), (X.tolist(), np.int64([1, 2, 4, 8]))):
        assert device.call("bincount", x, weights).tolist() == [2, 8, 0, 5]


@pytest.mark.parametrize("length", [None, 2, 0])
def test_a_negative_value_is_an_error_or_unchecked_is_dropped(device, deterministic, length):
    x, settings = np.int32([1, 2, -4]), {"length": length, "deterministic": deterministic}
    with pytest.raises(IndexError, match=r"x\[2\] is -4"):
        device.call("bincount", x, **settings)
    assert device.call("bincount", x, validate=False, **settings).tolist() == [0, 1, 1][:length]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, np.float32([])), ValueError, r"weights has shape \(0,\), but x has shape \(4,\)"),
        ((X + 0.5,), TypeError, "x must be integers"),
        ((X.reshape(2, 2),), ValueError, "x must be 1-D"),
        ((X, None, -1), ValueError, "minlength must be from 0"),
        ((np.int64([2**55]),), MemoryError, f"{2**55 + 1} bins"),
    ],
)
def test_bad_arguments(device, arguments, error, message):
    with pytest.raises(error, match=message):
        device.call("bincount", *arguments)


def test_lists():
    assert_same_bits(segred.bincount([1, 1], [True, True]), np.int64([0, 2]))
