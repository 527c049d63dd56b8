"""The fold order: every path gives the oracle's bits."""

import hashlib

import numpy as np
import pytest
from oracle import (
    AROUND_A_RUN,
    COMPLEX,
    FLOATS,
    assert_same_bits,
    bfloat16,
    ids_of_lengths,
    near_one,
    reduce,
    tree,
    wild,
)

import segred

AROUND_A_LEVEL = [65_535, 2, 65_536, 65_537, 0, 65_793, 131_073]


def check_every_form(device, operation, data, ids, count, **kwargs):
    want, order = reduce(operation, data, ids, count, **kwargs), np.argsort(ids, kind="stable")
    in_order = {name: value[order] for name, value in kwargs.items()}
    fill = {"fill_value": 0} if operation in ("min", "max") else {}
    assert_same_bits(device.call(f"unsorted_segment_{operation}", data, ids, count, **kwargs, **fill), want)
    assert_same_bits(device.call(f"segment_{operation}", data[order], ids[order], count, **in_order), want)
    assert_same_bits(device.call(f"segment_{operation}", data, segred.Segments(device.put(ids), count), **kwargs), want)


def test_the_data_shows_a_change_of_order(rng):
    terms = wild(rng, (1300, 16))
    for other_order in (tree(terms[::-1]), terms.cumsum(0)[-1], terms.sum(0, dtype=np.float64).astype(np.float32)):
        assert np.count_nonzero(tree(terms) != other_order) > 8


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 20, 64, 100, 131, 520])
def test_lengths_around_a_run(device, rng, width):
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    check_every_form(device, "sum", wild(rng, (len(ids), width)), ids, len(AROUND_A_RUN))


@pytest.mark.parametrize("width", [1, 8, 32])
def test_lengths_around_a_level(device, rng, width):
    lengths = AROUND_A_LEVEL if width < 32 or device.name == "cpu" else AROUND_A_LEVEL[3:5]
    ids = ids_of_lengths(lengths, rng)
    check_every_form(device, "mean", wild(rng, (len(ids), width)), ids, len(lengths))


def test_a_segment_of_four_levels(rng):
    data = wild(rng, 2**24 + 2**16 + 300)
    runs = np.pad(data, (0, -len(data) % 256)).reshape(-1, 256).cumsum(1)[:, -1]
    for function in (segred.segment_sum, segred.unsorted_segment_sum):
        assert_same_bits(function(data, np.zeros(len(data), np.int32)), [tree(runs)])


@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS + COMPLEX if dtype is not np.float32])
@pytest.mark.sampled(3)
def test_every_float_type(device, rng, dtype, width):
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    for operation in ("sum", "mean", "sqrt_n"):
        check_every_form(device, operation, wild(rng, (len(ids), width), dtype), ids, len(AROUND_A_RUN))


@pytest.mark.parametrize("width", [2, 32])
@pytest.mark.parametrize(
    ("operation", "dtype"), [("prod", np.float32), ("prod", np.complex64), ("min", np.float64), ("max", np.float32)]
)
@pytest.mark.sampled(3)
def test_products_and_extremes(device, rng, operation, dtype, width):
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    check_every_form(device, operation, near_one(rng, (len(ids), width), dtype), ids, len(AROUND_A_RUN))


@pytest.mark.parametrize(
    ("row", "weight", "dtype"),
    [
        ((), (), np.float32),
        ((64,), (), np.float32),
        ((64,), (), bfloat16),
        ((16,), (), np.complex64),
        ((3, 20), (3,), np.float32),
        ((2, 3), (2,), np.float64),
        ((4, 8), (4, 8), np.float32),
    ],
)
@pytest.mark.sampled(2)
def test_weights(device, rng, row, weight, dtype):
    ids = ids_of_lengths(AROUND_A_RUN, rng)
    data, weights = wild(rng, (len(ids), *row), dtype), wild(rng, (len(ids), *weight), np.float64)
    for operation in ("sum", "mean", "sqrt_n"):
        check_every_form(device, operation, data, ids, len(AROUND_A_RUN), weights=weights)


@pytest.mark.parametrize(("row", "weight", "ones"), [((8,), (), (1,)), ((2, 3), (), (1, 1)), ((2, 3), (2,), (1,))])
def test_weights_may_end_in_axes_of_one(device, rng, row, weight, ones):
    ids, count = ids_of_lengths(AROUND_A_RUN, rng), len(AROUND_A_RUN)
    data, weights = wild(rng, (len(ids), *row)), wild(rng, (len(ids), *weight))
    got = device.call("unsorted_segment_mean", data, ids, count, weights=weights.reshape(weights.shape + ones))
    assert_same_bits(got, reduce("mean", data, ids, count, weights))


@pytest.mark.parametrize(("width", "index_type"), [(1, np.int32), (64, np.int64)])
def test_sparse(device, rng, width, index_type):
    table, count = wild(rng, (50, width)), len(AROUND_A_RUN)
    ids, shuffled = ids_of_lengths(AROUND_A_RUN), ids_of_lengths(AROUND_A_RUN, rng)
    indices, weights = rng.integers(0, 50, len(ids), index_type), wild(rng, len(ids))
    got = device.call("sparse_segment_mean", table, indices, ids, count)
    assert_same_bits(got, reduce("mean", table[indices], ids, count))
    got = device.call("sparse_segment_sum", table, indices, segred.Segments(shuffled, count), weights=weights)
    assert_same_bits(got, reduce("sum", table[indices], shuffled, count, weights))
    for extreme in ("min", "max"):
        got = device.call(f"sparse_segment_{extreme}", table, indices, ids, count)
        assert_same_bits(got, reduce(extreme, table[indices], ids, count))


@pytest.mark.parametrize("count", [1, 511, 512, 70_000, 300_000])
@pytest.mark.parametrize("width", [1, 2])
def test_any_number_of_sort_passes(device, rng, count, width):
    ids = rng.choice(np.append(rng.integers(-1, count, 200), count - 1), 9000)
    data = wild(rng, (9000, width))
    assert_same_bits(device.call("unsorted_segment_sum", data, ids, count), reduce("sum", data, ids, count))


@pytest.mark.parametrize("width", [1, 64])
def test_positions_of_64_bits(device, rng, monkeypatch, fresh_plans, width):
    monkeypatch.setattr("segred._core.dtypes._INT32_LIMIT", 0)
    lengths = AROUND_A_RUN + [20_000] * (device.name == "cpu")
    ids = ids_of_lengths(lengths, rng)
    check_every_form(device, "sum", wild(rng, (len(ids), width)), ids, len(lengths))


def scrambled(count):
    """Fixed numbers that owe nothing to NumPy's generators, which may change."""
    return np.frombuffer(hashlib.shake_128(b"segred").digest(4 * count), "<i4").astype(np.int64)


# These bits are promised for every release. A test that fails here has found a bug: do not update the hash.
PINNED = {
    ("sum", np.float32, False): "c42cc9d50709ad89",
    ("sum", np.float32, True): "ab0cc704ab7ab8e5",
    ("sum", np.float64, False): "6753a0ff2b45dcb2",
    ("sum", np.float16, False): "a49df49aa3a984c1",
    ("sum", bfloat16, False): "99ec6d43dc786989",
    ("prod", np.float32, False): "2023a6599ff62f37",
    ("prod", np.complex64, False): "a5c77c5efeed244b",
    ("mean", np.float32, False): "f5ac77e9c581b0f2",
    ("mean", np.float32, True): "7efce69626ad6a62",
    ("sqrt_n", np.float32, False): "e2fa5577bd2dfead",
    ("sqrt_n", np.float32, True): "46f6a1c4810da0cb",
}


def pinned_input(operation, dtype, weighted):
    numbers = scrambled(4 * 80_000).reshape(4, -1)
    ids = np.where(numbers[0] % 8, 0, numbers[0] // 8 % 40).astype(np.int32)
    values = np.ldexp(numbers[1:] / 3, numbers[1:] % 13 - 40)
    data = values[0] + 1j * values[1] if dtype in COMPLEX else values[0]
    data = (1 + data / 2048 if operation == "prod" else data).astype(dtype)
    return data, ids, {"weights": values[2]} if weighted else {}


@pytest.mark.parametrize(("operation", "dtype", "weighted"), PINNED)
def test_pinned_hashes(device, operation, dtype, weighted):
    data, ids, weights = pinned_input(operation, dtype, weighted)
    got = device.call(f"unsorted_segment_{operation}", data, ids, 41, **weights)
    assert hashlib.sha256(got.tobytes()).hexdigest()[:16] == PINNED[operation, dtype, weighted]
