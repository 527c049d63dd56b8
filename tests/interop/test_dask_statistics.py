"""Missing values, variances and chunks of unknown size give the bits of the call in memory."""

import weakref

import numpy as np
import pytest
from oracle import assert_same_bits, ids_of_lengths, near_one, wild, with_gaps

import segred

dask, da = map(pytest.importorskip, ("dask", "dask.array"))
from dask_chunks import assert_as_in_memory  # noqa: E402

LENGTHS = [0, 255, 256, 257, 1, 700, 3]


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("name", "sum mean sqrt_n prod min max first last count var std".split())
@pytest.mark.parametrize("skipna", [True, False])
def test_each_operation(rng, name, skipna):
    ids = ids_of_lengths(LENGTHS, rng)
    data = (near_one if name == "prod" else wild)(rng, (len(ids), 2))
    data, options = (
        with_gaps(rng, data) if skipna else data,
        {} if name in ("sum", "sqrt_n", "prod", "count") else {"fill_value": -4},
    )
    data[ids == 6] = np.nan
    assert_as_in_memory(rng, f"unsorted_segment_{name}", data, ids - (ids == 1) * 2, 8, skipna=skipna, **options)


@pytest.mark.parametrize("options", [{}, {"exact": True}])
@pytest.mark.parametrize("name", ["sum", "mean", "sqrt_n"])
def test_a_missing_elements_weight_is_left_out(rng, name, options):
    ids = ids_of_lengths(LENGTHS)
    data, weights = with_gaps(rng, wild(rng, (len(ids), 2))), wild(rng, len(ids))
    weights[np.isnan(data).all(1)] = np.inf
    options = options | ({"fill_value": np.nan} if name == "mean" else {})
    assert_as_in_memory(rng, f"segment_{name}", data, ids, 8, weights=weights, skipna=True, **options)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float64, 1e200), (np.float16, 1), (np.int32, 100), (np.complex64, 1)])
def test_variances_of_other_types_along_other_axes(rng, dtype, scale):
    data, ids = (
        (wild(rng, (2, 30, 20, 3), np.result_type(dtype, np.float64)) * scale).astype(dtype),
        rng.integers(0, 2, (30, 20)),
    )
    assert_as_in_memory(rng, "unsorted_segment_std", data, ids, 3, most=3, axis=1, ddof=1)


def test_a_variance_of_three_levels(rng):
    ids = ids_of_lengths([65_535, 65_536, 65_537], rng)
    assert_as_in_memory(rng, "unsorted_segment_var", with_gaps(rng, wild(rng, len(ids))), ids, 3, skipna=True)


@pytest.mark.parametrize("skipna", [True, False])
def test_a_variance_loads_its_chunks_again_for_each_pass(skipna):
    alive, most = set(), []

    def load(block_id):
        chunk = np.arange(100.0) + block_id[0]
        alive.add(id(chunk))
        weakref.finalize(chunk, alive.discard, id(chunk))
        most.append(len(alive))
        return chunk

    data = da.map_blocks(load, chunks=((100,) * 64,), meta=np.empty(0))
    got = segred.segment_var(data, np.zeros(6400, int), skipna=skipna).compute()
    assert max(most) < 32
    assert_same_bits(got, segred.segment_var(data.compute(), np.zeros(6400, int)))


def never(*args, **kwargs):
    raise AssertionError("building the graph computed something")


@pytest.mark.parametrize("name", "unsorted_segment_sum segment_mean unsorted_segment_std segment_first".split())
def test_chunks_of_unknown_size(rng, name):
    ids = ids_of_lengths([1000, 0, 600, 300], rng if "unsorted" in name else None)
    data, weights, is_kept = wild(rng, (1900, 2)), wild(rng, 1900), rng.random(1900) < 0.8
    is_kept[200:600] = False
    kept = da.from_array(is_kept, 200)

    def call(select):
        options = {"weights": select(weights)} if name == "segment_mean" else {}
        return getattr(segred, name)(select(data), select(ids), 5, **options)

    with dask.config.set(scheduler=never):
        lazy = call(lambda array: da.from_array(array, (200, 1)[: array.ndim])[kept])
    assert_same_bits(lazy.compute(), call(lambda array: array[is_kept]))


def test_counts_of_a_filtered_array(rng):
    x = da.from_array(values := rng.integers(-3, 5, 1000), 300)
    want = np.bincount(values[values >= 0])
    assert_same_bits(segred.bincount(x[x >= 0], length=5).compute(), want)
    assert_same_bits(segred.unsorted_segment_sum(1, x[x >= 0], 5).compute(), want)


def test_a_fault_in_chunks_of_unknown_size_has_its_position():
    x = da.from_array(np.array([0, -1, 3, -1, -1, -1, 2, 9]), 2)
    with pytest.raises(ValueError, match=r"segment_ids\[2\] is 2 and segment_ids\[1\] is 3"):
        segred.segment_sum(1, x[x >= 0], 10).compute()
    with pytest.raises(IndexError, match=r"segment_ids\[3\] is 9"):
        segred.unsorted_segment_sum(1, x[x >= 0], 4).compute()


def test_chunks_of_unknown_size_must_line_up():
    x, y = da.arange(8, chunks=4), da.arange(8, chunks=2)
    with pytest.raises(ValueError, match="data has 4 chunks of unknown size, but the ids have 2"):
        segred.segment_sum(y[y > 0], x[x > 0], 8)
    for function in (segred.segment_sum, segred.segment_count):
        with pytest.raises(ValueError, match="data has a chunk of 4 rows, where the ids have one of 3"):
            function(x[x >= 0], x[x > 0], 8).compute()
    with pytest.raises(ValueError, match="only the axis of 1-D ids may have chunks of unknown size"):
        segred.segment_sum(da.ones((8, 8))[:, x > 0], x, 8)


def test_the_weights_chunks_must_have_the_declared_dtype():
    weights = da.ones(4, chunks=2).map_blocks(lambda chunk: chunk / 2, meta=np.empty(0, int))
    with pytest.raises(TypeError, match="weights has a chunk of dtype float64, but its Dask array declares int64"):
        segred.segment_sum(da.ones(4, dtype=int), [0, 0, 1, 1], weights=weights).compute()
