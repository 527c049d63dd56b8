"""Bad input gets the same clear error on every device, and unchecked input never strays."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same_bits, reduce, wild

import segred

ONES, IDS = np.ones((4, 2), np.float32), np.int32([0, 0, 1, 2])
SUM, UNSORTED, SPARSE = "segment_sum", "unsorted_segment_sum", "sparse_segment_sum"
OVER = np.uint64([0, 2**64 - 1, 1, 1])

ERRORS = [
    (UNSORTED, (ONES, np.int32([0, 7, -1, 9]), 3), {}, IndexError, r"segment_ids\[1\] is 7.* less than 3"),
    (UNSORTED, (ONES, np.int64([0, 0, 1, 2**32]), 3), {}, IndexError, r"segment_ids\[3\] is 4294967296"),
    (UNSORTED, (ONES, OVER, 3), {}, IndexError, r"segment_ids\[1\] is 18446744073709551615"),
    (UNSORTED, (ONES, OVER), {}, IndexError, r"segment_ids\[1\] is 18446744073709551615"),
    (UNSORTED, (ONES, np.int32([[0, 0], [0, 0], [0, 3], [4, 0]]), 3), {}, IndexError, r"segment_ids\[2, 1\] is 3"),
    (UNSORTED, (np.ones((4, 64), np.float32), IDS, 2), {}, IndexError, r"segment_ids\[3\] is 2"),
    (UNSORTED, (ONES[:, :0], IDS, 2), {}, IndexError, r"segment_ids\[3\] is 2"),
    (UNSORTED, (ONES, IDS, 0), {}, IndexError, r"segment_ids\[0\] is 0.* less than 0"),
    (SUM, (ONES, IDS, 2), {}, IndexError, r"segment_ids\[3\] is 2.* less than 2"),
    (SUM, (ONES, np.int32([-1, 0, 0, 0]), 2), {}, IndexError, r"segment_ids\[0\] is -1.* at least 0 and less than 2"),
    (SUM, (ONES, np.int32([-2, -2, -1, -1])), {}, IndexError, r"segment_ids\[0\] is -2.* at least 0$"),
    (SUM, (ONES, np.int32([0, 5, 1, 1])), {}, ValueError, r"segment_ids\[2\] is 1 .*unsorted_segment_sum"),
    ("segment_max", (ONES, np.int32([0, 1, 1, 0]), 2), {}, ValueError, r"\[3\] is 0 .*unsorted_segment_max"),
    (SPARSE, (ONES, np.int32([0, 4, 1, 1]), IDS, 3), {}, IndexError, r"indices\[1\] is 4.* less than 4"),
    (SPARSE, (ONES, np.int32([0, 1, -1, 1]), IDS), {}, IndexError, r"indices\[2\] is -1"),
    (SPARSE, (ONES[:0], IDS, IDS, 3), {}, IndexError, r"indices\[0\] is 0"),
    (SPARSE, (ONES, IDS, IDS[::-1], 3), {}, ValueError, r"must be sorted.*segment_ids\[1\] is 1"),
    (SPARSE, (ONES, IDS[:3], IDS), {}, ValueError, r"indices has shape \(3,\)"),
    (SPARSE, (ONES, ONES[:, 0], IDS), {}, TypeError, "indices must be integers"),
    (SPARSE, (np.array(1.0), IDS, IDS), {}, ValueError, "data must have at least one axis"),
    (SUM, (ONES, IDS[:3]), {}, ValueError, r"segment_ids has shape \(3,\).*\(4, 2\)"),
    (SUM, (ONES, np.zeros((4, 2), np.int32)), {}, ValueError, "segment_ids must be 1-D"),
    (SUM, (ONES, IDS.astype(float)), {}, TypeError, "segment_ids must be integers of up to 64 bits, not float64$"),
    (SUM, (ONES, IDS > 0), {}, TypeError, "segment_ids must be integers .*, not bool"),
    (SUM, (ONES, None), {}, TypeError, "segment_ids must be integers.* NoneType"),
    (SUM, (ONES, [0, 1, 1, 2**63]), {}, TypeError, "float64, which is how NumPy reads this list"),
    (SUM, (ONES[:, :0], IDS, 2**62), {}, ValueError, r"shape \(4611686018427387904, 0\) is too large"),
    (UNSORTED, (ONES, OVER), {"validate": False}, MemoryError, "9223372036854775807 segments"),
    ("segment_mean", (IDS, IDS, 2**50), {"weights": IDS}, MemoryError, f"need at least {4 * 2**50:,} bytes"),
    (SUM, (ONES, [[0], [0, 1]]), {}, ValueError, "segment_ids cannot be read as an array"),
    (SUM, (ONES, IDS, -1), {}, ValueError, "num_segments must be from 0"),
    (SUM, (ONES, IDS, 3.0), {}, TypeError, "num_segments must be an integer"),
    (SUM, (ONES, IDS, np.timedelta64(3)), {}, TypeError, "num_segments must be an integer"),
    (SUM, (ONES, IDS, True), {}, TypeError, "num_segments must be an integer"),
    (SUM, (ONES, IDS, 2**50), {}, MemoryError, "9,007,199,254,740,992 of them for the result"),
    (UNSORTED, (ONES, np.int64([0, 0, 0, 2**62])), {}, MemoryError, "4611686018427387905 segments"),
    (SUM, (ONES, IDS), {"axis": 2}, np.exceptions.AxisError, "axis 2 is out of range"),
    (SUM, (ONES, IDS), {"axis": None}, TypeError, "axis must be an integer"),
    (SUM, (ONES, IDS), {"weights": np.ones(2)}, ValueError, r"weights has shape \(2,\)"),
    (SUM, (ONES, IDS), {"weights": np.ones(4, complex)}, TypeError, "weights of dtype complex128"),
    (SUM, (IDS, IDS), {"weights": np.ones(4)}, TypeError, "weights of dtype float64 cannot apply to .* int32"),
    (SUM, (ONES, IDS), {"validate": "no"}, TypeError, "validate must be True or False"),
    ("segment_max", (ONES.astype(np.complex64), IDS), {}, TypeError, "complex64 has no max"),
    ("segment_max", (IDS, IDS), {"fill_value": -np.inf}, ValueError, "fill_value -inf is not a value of int32"),
    ("segment_max", (IDS.astype(np.int64), IDS), {"fill_value": -(2**63) - 1}, ValueError, "not a value of int64"),
    ("segment_max", (IDS, IDS), {"fill_value": 0.5}, ValueError, "fill_value 0.5"),
    ("segment_max", (ONES.astype(np.float16), IDS), {"fill_value": -1e9}, ValueError, "not a value of float16"),
    ("segment_max", (ONES, IDS), {"fill_value": [0, 1]}, TypeError, "fill_value must be one real number"),
]


@pytest.mark.parametrize(("function", "args", "kwargs", "error", "message"), ERRORS, ids=[case[-1] for case in ERRORS])
def test_errors(device, deterministic, function, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        device.call(function, *args, deterministic=deterministic, **kwargs)


class Variable:
    """Like netCDF's."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.array([1, 9e36], mask=[False, True])

    def __repr__(self):
        return "Variable()"


@pytest.mark.parametrize(
    "data",
    [
        ["a", "b"],
        [None, 1],
        {1, 2},
        np.array([1, 2], "m8[s]"),
        np.ma.array([1, 2]),
        [[np.ma.array([1])], [np.ma.array([2])]],
        [1.0, np.ma.masked],
        deque([np.ma.array([1]), np.ma.array([2])]),
        Variable(),
        [Variable(), Variable()],
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:.*masked element")
def test_data_that_is_not_plain_numbers(data):
    with pytest.raises(TypeError, match=r"^data"):
        segred.segment_sum(data, [0, 0])


@pytest.mark.parametrize("position", [1, 31, 32, 256, 2048, 2999])
def test_a_fault_is_found_anywhere(device, deterministic, position):
    data, ids = np.ones(3000, np.float32), np.ones(3000, np.int32)
    ids[position:] = 0
    with pytest.raises(ValueError, match=rf"segment_ids\[{position}\] is 0"):
        device.call(SUM, data, ids, 2, deterministic=deterministic)
    ids[position] = 2
    with pytest.raises(IndexError, match=rf"segment_ids\[{position}\] is 2"):
        device.call(UNSORTED, data, ids, 2, deterministic=deterministic)


def test_disorder_between_the_shares_of_threads(monkeypatch):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "2")
    with pytest.raises(ValueError, match=r"segment_ids\[524288\] is 0"):
        segred.segment_sum(np.ones(2**20, np.float32), np.repeat(np.int32([1, 0]), 2**19), 2)


@pytest.mark.parametrize("width", [2, 64])
def test_unchecked_rows_out_of_range_are_dropped_and_not_counted(device, deterministic, width):
    data, ids = np.arange(6, dtype=np.float32).repeat(width).reshape(6, -1), np.int32([-3, 0, 0, 1, 2, 2**31 - 1])
    options = {"validate": False, "deterministic": deterministic}
    assert device.call("segment_mean", data, ids, 2, **options)[:, 0].tolist() == [1.5, 3]
    assert device.call("unsorted_segment_mean", data[::-1], ids[::-1], 2, **options)[:, 0].tolist() == [1.5, 3]
    assert device.call(SPARSE, data + 1, ids, np.zeros(6, np.int32), 1, **options)[:, 0].tolist() == [7]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([1, 40, 700, 5000]),
    count=st.sampled_from([1, 3, 600]),
    width=st.sampled_from([1, 64]),
)
def test_garbage_ids_never_stray(device, deterministic, seed, rows, count, width):
    """A stray access would show as a NaN from around the data, a crash, or a memory checker's fault."""
    rng = np.random.default_rng(seed)
    pool = np.append(rng.integers(-2, count + 2, 8), [-(2**63), 2**63 - 1, 2**32, -(2**32)])
    ids, indices = rng.choice(pool, (2, rows)).repeat(rng.integers(1, 300), axis=1)[:, :rows]
    data = np.full((rows + 2, width), np.nan, np.float32)[1:-1]
    data[:] = wild(rng, data.shape)
    options = {"validate": False, "deterministic": deterministic}
    assert np.isfinite(device.call("segment_mean", data, ids, count, **options)).all()
    assert np.isfinite(device.call(SPARSE, data, indices, ids, count, **options)).all()
    got = device.call(UNSORTED, data, ids, count, **options)
    if deterministic:
        assert_same_bits(got, reduce("sum", data, ids, count))


def test_on_the_cpu_a_deferred_check_is_made_at_once():
    with pytest.raises(IndexError, match=r"^segment_ids\[1\] is 5"):
        segred.unsorted_segment_sum([1.0, 2.0], [0, 5], 2, validate="deferred")
    with pytest.raises(ValueError, match=r"^indptr ends at 0"):
        segred.CSR(([1.0], [0], [0, 0]), (1, 1), validate="deferred")
    with pytest.raises(TypeError, match="validate must be True or False, or 'deferred', not 'later'"):
        segred.unsorted_segment_sum([1.0], [0], validate="later")
