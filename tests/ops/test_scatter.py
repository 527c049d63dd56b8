import math
import tracemalloc
from fractions import Fraction

import numpy as np
import oracle
import pytest
from layouts import LAYOUTS, placed
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, near_one, wild

import segred
from segred.testing import check_grads

REDUCTIONS = "sum", "prod", "mean", "min", "max"
# With the base as their first term, these end on both sides of a run too.
LENGTHS = [*AROUND_A_RUN, 254, 510]


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize(
    ("reduce", "dtype", "width"),
    [
        ("sum", np.float32, 1),
        ("sum", np.float32, 70),
        ("mean", bfloat16, 24),
        ("prod", np.float64, 3),
        ("max", np.float32, 1),
        ("sum", np.complex64, 5),
    ],
)
def test_the_base_is_the_first_term_of_the_fold(device, rng, reduce, dtype, width, include_self):
    ids, draw = ids_of_lengths(LENGTHS, rng), near_one if reduce == "prod" else wild
    base, values = draw(rng, (len(LENGTHS), width), dtype), draw(rng, (len(ids), width), dtype)
    got = device.call("scatter_reduce", base, ids, values, 0, reduce, include_self=include_self)
    assert_same_bits(got, oracle.scatter_reduce(base, ids[:, None], values, 0, reduce, include_self))


def test_the_data_would_show_a_base_that_is_added_last(rng):
    ids = ids_of_lengths(LENGTHS, rng)
    base, values = wild(rng, len(LENGTHS)), wild(rng, len(ids))
    assert (segred.scatter_reduce(base, ids, values) != base + segred.unsorted_segment_sum(values, ids)).sum() > 3


def test_up_to_255_updates_have_the_bits_of_add_at(device, rng):
    ids = ids_of_lengths([255, 0, 1, 200], rng)
    base, values = wild(rng, 4), wild(rng, len(ids))
    got = device.call("scatter_reduce", base, ids, values)
    np.add.at(base, ids, values)
    assert_same_bits(got, base)


@pytest.mark.parametrize(("width", "spread"), [(1, 3000), (1, 0), (70, 0)])
@pytest.mark.parametrize("threads", ["2", "16"])
def test_every_path_of_the_cpu_takes_the_base_first(rng, monkeypatch, width, spread, threads):
    monkeypatch.setenv("SEGRED_NUM_THREADS", threads)
    count = 700_000 // width + 20_000
    ids = rng.integers(0, spread, count) if spread else rng.zipf(1.3, count) % 3000
    base, values = wild(rng, (3000, width)), wild(rng, (count, width))
    want = segred.unsorted_segment_sum(np.concatenate([base, values]), np.concatenate([np.arange(3000), ids]))
    assert_same_bits(segred.scatter_reduce(base, ids, values), want)


@pytest.mark.parametrize("length", [3, 4000], ids=["all named", "few named"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("varies", ["", "0", "1", "2", "012"])
def test_indices_broadcast_against_values(device, rng, length, axis, varies):
    shape, base_shape = [2, 3, 4], [2, 3, 4]
    shape[axis], base_shape[axis] = 9, length
    indices = rng.integers(0, 3, [shape[i] if str(i) in varies else 1 for i in range(3)]) * (length // 3)
    base, values = wild(rng, base_shape), wild(rng, shape)
    want = oracle.scatter_reduce(base, indices, values, axis)
    assert_same_bits(device.call("scatter_reduce", base, indices, values, axis), want)
    expanded = placed(device, np.broadcast_to(indices, shape))
    assert_same_bits(device.call("scatter_reduce", base, expanded, values, axis), want)


@pytest.mark.cuda
def test_an_expanded_index_moves_whole_rows(gpu, rng):
    vgpu = pytest.importorskip("vgpu")
    base, values = gpu.put(wild(rng, (100, 64))), gpu.put(wild(rng, (1000, 64)))
    expanded = placed(gpu, np.broadcast_to(rng.integers(0, 100, (1000, 1)), values.shape))
    with vgpu.profile() as profile:
        segred.scatter_reduce(base, expanded, values)
    assert profile.peak_bytes < values.nbytes / 2


def test_broadcast_values_are_not_expanded(rng):
    base, ids = np.zeros((100, 512), np.float32), rng.integers(0, 100, 20_000)
    segred.scatter_reduce(base, ids, 1.0)
    tracemalloc.start()
    got = segred.scatter_reduce(base, ids, 1.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(ids) * 200
    assert got[:, -1].tolist() == np.bincount(ids).tolist()


@pytest.mark.parametrize("reduce", ["mean", "prod", "max"])
def test_the_gradient_of_broadcast_values(rng, reduce):
    arguments = rng.standard_normal((3, 4)), rng.standard_normal((1, 4))
    check_grads(lambda base, row: segred.scatter_reduce(base, [2, 0, 2], row, reduce=reduce), arguments, order=2)


def test_a_number_that_the_base_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="values"):
        segred.scatter_reduce(np.zeros(2, np.uint8), [0], 300, reduce="max")


def test_any_number_of_axes(device, rng):
    data, indices = wild(rng, (2, 1) * 6), rng.integers(0, 2, (2,) * 12)
    assert_same_bits(device.call("take_along_axis", data, indices, 0), np.take_along_axis(data, indices, 0))


def test_values_broadcast_and_convert(device):
    base = np.zeros((2, 2), np.float32)
    assert device.call("scatter_reduce", base, [[1, 0], [1, 1]], [[1], [2]]).tolist() == [[0, 1], [3, 2]]
    assert_same_bits(device.call("scatter_reduce", base, [1, 1], 2.5), np.float32([[0, 0], [5, 5]]))
    assert_same_bits(device.call("scatter_reduce", base[0], [], []), base[0])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("count", [3, 3000], ids=["all named", "few named"])
def test_an_element_that_no_index_names_keeps_its_bits(device, reduce, count):
    base = np.resize(np.uint32([0x80000000, 0x7FA00001, 0x3F800000]), count).view(np.float32)
    for include_self in (True, False):
        got = device.call("scatter_reduce", base, [2, 2], np.float32([2, 3]), 0, reduce, include_self=include_self)
        assert got[2] != 1 or (reduce, include_self) == ("min", True)
        assert np.delete(got, 2).tobytes() == np.delete(base, 2).tobytes()


def test_integers_and_bools_keep_their_type(device):
    def scattered(base, values, reduce, **options):
        got = device.call("scatter_reduce", base, [0, 0], np.array(values, base.dtype), 0, reduce, **options)
        assert got.dtype == base.dtype
        return got.tolist()

    assert scattered(np.int8([100, 7]), [100, 1], "sum") == [-55, 7]
    assert scattered(np.int8([-100, -7]), [-100, -99], "mean") == [-100, -7]
    assert scattered(np.int8([100, 7]), [-4, 1], "mean", include_self=False) == [-2, 7]
    assert scattered(np.int64([2**63 - 1, 7]), [2**63 - 1, 2**63 - 2], "mean") == [2**63 - 2, 7]
    assert scattered(np.array([True, False]), [True, False], "sum") == [True, False]
    assert scattered(np.array([True, True]), [True, False], "prod") == [False, True]


def test_an_exact_sum_includes_the_base(device, rng):
    values, base = (
        wild(rng, 3000) * np.float32(2.0) ** rng.integers(-40, 40, 3000).astype(np.float32),
        np.float32([1e-30]),
    )
    values = rng.permutation(np.concatenate([values, -values]))
    assert sum(map(Fraction, values.tolist())) == 0
    assert_same_bits(device.call("scatter_reduce", base, np.zeros(6000, int), values, exact=True), base)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [1, 8])
def test_the_atomic_kernels_take_the_base_too(gpu, rng, width):
    base, ids, values = wild(rng, (9, width)), rng.integers(0, 8, 500), wild(rng, (500, width))
    got = gpu.call("scatter_reduce", base, ids, values, 0, "mean", deterministic=False)
    np.testing.assert_allclose(got, segred.scatter_reduce(base, ids, values, 0, "mean"), atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, rng, layout):
    for width in (1, 4):
        arrays = wild(rng, (5, 4)), rng.integers(0, 4, (9, width)), wild(rng, (9, 4))
        untidy = [placed(device, LAYOUTS[layout](each.copy())) for each in arrays]
        assert_same_bits(device.call("scatter_reduce", *untidy), oracle.scatter_reduce(*arrays))
        assert_same_bits(device.call("take_along_axis", *untidy[:2], 0), np.take_along_axis(*arrays[:2], 0))
        taken = device.call("take_along_axis", untidy[0], arrays[1].tolist(), 0)
        assert_same_bits(taken, np.take_along_axis(*arrays[:2], 0))


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_an_index_is_checked_against_its_own_axis(device, bad):
    base, indices, values = np.zeros((2, 3), np.float32), np.array([[0, bad], [1, 1]]), np.ones((2, 2), np.float32)
    message = rf"indices\[0, 1\] is {bad}, which is out of range.* less than 3"
    with pytest.raises(IndexError, match=message):
        device.call("scatter_reduce", base, indices, values, 1)
    with pytest.raises(IndexError, match=message):
        device.call("take_along_axis", base, indices)
    with pytest.raises(IndexError, match=rf"indices\[1\] is {bad}"):
        device.call("scatter_reduce", base, indices[0], values, 1)
    assert device.call("scatter_reduce", base, indices, values, 1, validate=False).tolist() == [[1, 0, 0], [0, 2, 0]]
    assert device.call("take_along_axis", base + 1, indices, validate=False).tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("length", [0, 5000])
def test_a_scatter_whose_indices_are_all_bad_changes_nothing(device, rng, length):
    base, indices, values = wild(rng, length), np.array([-1, 5000]), wild(rng, 2)
    assert_same_bits(device.call("scatter_reduce", base, indices, values, validate=False), base)
    with pytest.raises(IndexError, match=r"indices\[0\] is -1"):
        device.call("scatter_reduce", base, indices, values)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1.0], [0], [1.0], 0, "amax"), {}, ValueError, "reduce must be one of 'sum'"),
        (([1j], [0], [1j], 0, "max"), {}, TypeError, "base of dtype complex128 has no max"),
        (([1], [0], [0.5]), {}, TypeError, "values of dtype float64 cannot apply to base of dtype int64"),
        (([1.0], [0.0], [1.0]), {}, TypeError, "indices must be integers"),
        (([1.0], [0, 0], [1.0, 2.0, 3.0]), {}, ValueError, r"indices has shape \(2,\) and values \(3,\)"),
        (([[1.0, 2.0]], [[0]], [[1.0]]), {}, ValueError, r"need that of base, \(1, 2\)"),
        ((1.0, [0], [1.0]), {}, ValueError, "axis 0 is out of range for base"),
        (([1.0], [0], [1.0], 0, "prod"), {"exact": True}, ValueError, "exact=True is for sums and means"),
        (([1.0], [0], [1.0]), {"include_self": "no"}, TypeError, "include_self must be True or False"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        segred.scatter_reduce(*arguments, **options)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_agree_with_differences(rng, reduce, include_self):
    indices = rng.integers(0, 3, (2, 5, 1))

    def scattered(base, values):
        return segred.scatter_reduce(base, indices, values, 1, reduce, include_self=include_self)

    check_grads(scattered, (rng.uniform(0.5, 2, (2, 4, 3)), rng.uniform(0.5, 2, (2, 5, 3))), order=2)


@pytest.mark.parametrize(("include_self", "of_base", "of_values"), [(True, 2, 2), (False, 0, 3)])
def test_a_tie_is_shared_with_the_base_only_if_that_is_included(device, include_self, of_base, of_values):
    def largest(base, values):
        return segred.scatter_reduce(base, [0, 0, 0], values, 0, "max", include_self=include_self)

    _, pullback = segred.vjp(largest, device.put(np.float32([5, math.nan])), device.put(np.float32([5, 1, 5])))
    gradients = [segred.to_numpy(each).tolist() for each in pullback([6, 7])]
    assert gradients == [[of_base, 7], [of_values, 0, of_values]]


@pytest.mark.parametrize(
    ("data", "indices", "axis"),
    [
        ((5,), (9,), 0),
        ((4, 5), (4, 2), 1),
        ((4, 5), (9, 1), 0),
        ((1, 5), (6, 2), -1),
        ((3, 1, 5, 2), (1, 4, 7, 2), 2),
        ((4, 5), (7,), None),
        ((4, 5), (4, 0), 1),
        ((0, 5), (1, 3), 1),
    ],
)
def test_take_along_axis_is_numpys(device, rng, data, indices, axis):
    data = wild(rng, data)
    indices = rng.integers(0, data.size if axis is None else data.shape[axis], indices)
    assert_same_bits(device.call("take_along_axis", data, indices, axis), np.take_along_axis(data, indices, axis))


def test_take_along_axis_and_the_scatter_are_each_others_transposes(device, rng):
    indices, zeros, values = rng.integers(0, 2, (700, 3)), np.zeros((2, 3), np.float32), wild(rng, (700, 3))
    _, pullback = segred.vjp(lambda x: segred.take_along_axis(x, indices, 0), device.put(zeros))
    total = device.call("scatter_reduce", zeros, indices, values, include_self=False)
    assert_same_bits(device.take(pullback(values)[0]), total)
    _, pullback = segred.vjp(lambda x: segred.scatter_reduce(device.put(zeros), indices, x), device.put(values))
    assert_same_bits(device.take(pullback(total)[0]), np.take_along_axis(total, indices, 0))


@pytest.mark.parametrize("indices", [[0], [[0]] * 3])
def test_take_along_axis_refuses_indices_that_do_not_line_up(indices):
    with pytest.raises(ValueError, match=r"indices has shape .* of shape \(2, 2\)"):
        segred.take_along_axis(np.ones((2, 2)), indices)
