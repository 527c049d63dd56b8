"""Untidy input gives the result of tidy input."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, placed
from oracle import INTEGERS, assert_same_bits, ids_of_lengths, reduce, wild

import segred


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row", [(2,), (64,)])
def test_any_layout(device, rng, layout, row):
    ids = ids_of_lengths([300, 0, 5, 40], rng)
    data, weights = wild(rng, (len(ids), *row)), wild(rng, len(ids))
    want, before = reduce("sum", data, ids, 4, weights), data.copy()
    data, ids, weights = (placed(device, LAYOUTS[layout](each)) for each in (data, ids, weights))
    assert_same_bits(segred.to_numpy(segred.unsorted_segment_sum(data, ids, weights=weights, deterministic=True)), want)
    assert_same_bits(segred.to_numpy(data).astype(np.float32), before)


def test_byte_swapped_complex_and_broadcast_data(device, rng):
    data, ids = wild(rng, (30, 2), np.complex64), ids_of_lengths([10, 20])
    assert_same_bits(device.call("segment_sum", placed(device, data.astype(">c8")), ids), reduce("sum", data, ids, 2))
    same = np.broadcast_to(data[0], data.shape)
    assert_same_bits(device.call("segment_sum", placed(device, same), ids), reduce("sum", same, ids, 2))


@pytest.mark.parametrize("layout", ["fortran", "every other column", "byte-swapped"])
def test_a_few_rows_of_an_untidy_table(rng, layout):
    table, indices, ids = wild(rng, (50, 2)), np.int32([49, 3, 50, -1, 3]), np.int32([0, 0, 0, 1, 1])
    got = segred.sparse_segment_sum(LAYOUTS[layout](table), indices, ids, validate=False)
    assert_same_bits(got, np.stack([table[49] + table[3], table[3]]))


def test_many_axes_that_do_not_merge(device, rng):
    data, ids = wild(rng, (2, 3, 2, 2, 2, 2, 2, 3)).T, np.int32([0, 0, 1])
    assert_same_bits(device.call("segment_sum", placed(device, data), ids), reduce("sum", data, ids, 2))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ids_and_indices_of_any_integer_type(device, dtype):
    data, ids = np.float32([1, 2, 4]), np.array([0, 0, 127], dtype)
    assert device.call("unsorted_segment_sum", data, ids[::-1])[[0, 127]].tolist() == [6, 1]
    assert device.call("sparse_segment_sum", data, np.array([2, 1, 2], dtype), ids)[[0, 127]].tolist() == [6, 4]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.float64])
def test_weights_of_any_type(device, dtype):
    got = device.call("segment_sum", np.float32([1, 2, 4]), np.int32([0, 0, 0]), weights=np.array([1, 0, 1], dtype))
    assert_same_bits(got, np.float32([5]))


def test_lists_and_pandas_are_positional():
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [8.0, 16.0, 32.0], "id": [1, 0, 1]}, index=[2, 0, 1])
    want = np.array([[2.0, 16.0], [5.0, 40.0]])
    assert_same_bits(segred.unsorted_segment_sum(frame[["a", "b"]], frame["id"]), want)
    assert_same_bits(segred.unsorted_segment_sum([[1.0, 8], [2, 16], [4, 32]], (1, 0, 1), np.int8(2)), want)


def test_host_operands_beside_device_data(device):
    got = device.call("sparse_segment_mean", np.float32([1, 2, 4]), [2, 0, 1], range(3), weights=[1.0, 2.0, 0.0])
    assert_same_bits(got, np.float32([4, 1, 0]))


def test_one_weight_for_each_id_means_that_whatever_the_other_lengths():
    assert segred.segment_sum(np.ones((2, 2)), [0, 0], axis=1, weights=[1, 10]).tolist() == [[11], [11]]
    with pytest.raises(ValueError, match=r"weights has shape \(3,\), but needs that of segment_ids"):
        segred.segment_sum(np.ones((3, 2)), [0, 0], axis=1, weights=[1, 10, 100])


def test_nothing_to_reduce(device, deterministic):
    def call(function, shape, *args):
        return device.call(function, np.ones(shape, np.float32), *args, deterministic=deterministic)

    assert call("segment_sum", (0, 2), []).shape == (0, 2)
    assert call("unsorted_segment_prod", (0, 2), [], 2).tolist() == [[1, 1], [1, 1]]
    assert call("unsorted_segment_mean", (0, 64), [], 2).tolist() == [[0] * 64] * 2
    assert call("sparse_segment_mean", (0, 2), [], [], 1).tolist() == [[0, 0]]
    assert call("unsorted_segment_sum", (2, 0), [0, 2**40]).shape == (2**40 + 1, 0)
    assert call("unsorted_segment_sum", (2, 2), [-1, -5]).shape == (0, 2)
    assert device.call("segment_mean", np.ones(0, np.int32), [], 1, weights=[]).tolist() == [0]


def test_a_result_never_aliases_the_data():
    data = np.ones((3, 2), np.float32)
    assert not np.shares_memory(segred.segment_sum(data, [0, 1, 2]), data)


def test_a_table_of_more_than_two_billion_elements(device, deterministic):
    table = np.zeros((2**25 + 1, 64), np.int8)
    table[-1] = 3
    got = device.call("sparse_segment_sum", table, np.int32([2**25, 0, 2**25]), [0, 0, 0], deterministic=deterministic)
    assert (got == 6).all()


def test_more_than_two_billion_terms():
    ones = np.broadcast_to(np.int8(1), (2**16, 2**15 + 64))
    assert (segred.segment_sum(ones, ids_of_lengths([2**16 - 3, 3])) == [[2**16 - 3], [3]]).all()


@settings(max_examples=20)
@given(st.data())
def test_any_axis_rank_and_weights(device, deterministic, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 100)))
    before = data.draw(st.sampled_from([(), (3,), (2, 3), (1,)]))
    ids_shape = data.draw(st.sampled_from([(), (5,), (700,), (4, 7)]))
    after = data.draw(st.sampled_from([(), (2,), (4, 8)]))
    shape, axis = before + ids_shape + after, len(before)
    prefixes = [shape[:rank] for rank in range(len(shape) + 1) if rank != len(ids_shape)]
    weights_shape = data.draw(st.sampled_from([None, ids_shape, *prefixes]))
    operation = data.draw(st.sampled_from(["sum", "mean"]))
    values, ids = wild(rng, shape), rng.integers(-1, 2, ids_shape, np.int32)
    weights = None if weights_shape is None else np.asarray(1 + abs(wild(rng, weights_shape)))

    def flat(array):
        return np.moveaxis(array.reshape(*before, -1, *after), axis, 0)

    spread = None
    if weights is not None:
        leading = (1,) * axis * (weights_shape == ids_shape) + weights_shape
        spread = flat(np.broadcast_to(weights.reshape(leading + (1,) * (len(shape) - len(leading))), shape))
    want = np.moveaxis(reduce(operation, flat(values), ids.ravel(), 3, spread), 0, axis)
    axis -= len(shape) * (axis < len(shape) and data.draw(st.booleans()))
    arguments = {"axis": axis, "weights": weights, "deterministic": deterministic}
    got = device.call(f"unsorted_segment_{operation}", np.asarray(values), np.asarray(ids), 3, **arguments)
    if deterministic:
        assert_same_bits(got, want)
    else:
        np.testing.assert_allclose(got, want, atol=0.02)
