"""Dask arrays give the bits of the same call in memory."""

import os
import time

import numpy as np
import pytest
from exact_oracle import hard_segments
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same_bits, bfloat16, ids_of_lengths, near_one, wild

import segred

dask, da, distributed = map(pytest.importorskip, ("dask", "dask.array", "distributed"))
from dask_chunks import assert_as_in_memory, chunked  # noqa: E402

MODES = pytest.mark.parametrize("mode", ["deterministic", "exact"])


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@MODES
@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 7, 255, 256, 257, 512, 1500]), min_size=1, max_size=12), st.integers(0, 2**32))
def test_random_chunks(mode, lengths, seed):
    rng = np.random.default_rng(seed)
    ids = ids_of_lengths(lengths, rng) - 1
    assert_as_in_memory(rng, "unsorted_segment_sum", wild(rng, (len(ids), 2)), ids, 11, most=40, **{mode: True})


@pytest.mark.parametrize("lengths", [[65_536], [65_537, 3, 131_072], [2] * 3000])
def test_three_levels_and_many_short_segments(rng, lengths):
    ids = ids_of_lengths(lengths, rng)
    assert_as_in_memory(
        rng, "unsorted_segment_sum", wild(rng, len(ids)), ids, len(lengths), most=30, deterministic=True
    )


@pytest.mark.parametrize(("rows", "is_carried"), [(119, False), (120, True), (40_959, True), (40_960, False)])
def test_open_runs_are_carried_through_chunks_that_have_few_rows_of_each(rng, rows, is_carried):
    ids = ids_of_lengths([0, 256, 257, 3, 65_537 if rows > 200 else 0, 512], rng)
    ids = np.concatenate([ids, np.full(max(0, 66_000 - len(ids)), -1)])
    data, weights = wild(rng, (len(ids), 2)), wild(rng, len(ids))
    lazy = segred.unsorted_segment_mean(da.from_array(data, (rows, 2)), ids, 40, weights=weights)
    assert any(key[0].startswith("carry-") for key in lazy.dask if isinstance(key, tuple)) == is_carried
    assert_same_bits(lazy.compute(), segred.unsorted_segment_mean(data, ids, 40, weights=weights))


def test_the_bits_are_those_in_memory_by_default(rng):
    assert_as_in_memory(rng, "unsorted_segment_sum", wild(rng, 3000), rng.integers(0, 3, 3000), 3)


@pytest.mark.parametrize(
    ("source", "dtype"), [(np.int8, None), (np.int8, np.int8), (np.int32, np.float32), ("f4", "f8"), ("f8", bfloat16)]
)
@pytest.mark.parametrize("operation", ["sum", "mean"])
@pytest.mark.sampled(3)
def test_dtypes(rng, operation, source, dtype):
    data, ids = wild(rng, (900, 2), np.float64).astype(source), rng.integers(0, 2, 900)
    for weights in (None, rng.integers(1, 300, 900)):
        assert_as_in_memory(rng, f"unsorted_segment_{operation}", data, ids, 2, weights=weights, dtype=dtype)


@pytest.mark.parametrize("dtype", [None, np.float32, bool])
def test_counts_of_bools(rng, dtype):
    assert_as_in_memory(rng, "bincount", rng.random(900) < 0.5, length=3, dtype=dtype)
    assert_as_in_memory(rng, "bincount", rng.random(900) < 0.5, length=3, dtype=dtype, exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.complex64])
def test_exact_sums_of_hard_terms(rng, dtype):
    assert_as_in_memory(rng, "unsorted_segment_sum", *hard_segments(rng, [0, 9, 400], (), dtype), exact=True)


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        *((operation, np.float32) for operation in ("mean", "sqrt_n", "prod", "min", "max")),
        *(("sum", dtype) for dtype in (np.float16, bool, ">f8")),
        *(("mean", dtype) for dtype in (np.float16, np.complex64, np.int64)),
        ("prod", np.complex64),
        ("min", np.int8),
    ],
)
@pytest.mark.sampled(2)
def test_every_operation(rng, operation, dtype):
    ids = ids_of_lengths([256, 0, 900, 3], rng)
    data = (near_one if operation == "prod" else wild)(rng, len(ids), dtype)
    if operation == "prod":
        data[ids == 0] = np.resize([np.inf, *[1] * 255], 256)
    assert_as_in_memory(rng, f"unsorted_segment_{operation}", data, ids, 5, deterministic=True)
    assert_as_in_memory(rng, f"segment_{operation}", data, np.sort(ids), 5, deterministic=True)


@MODES
@pytest.mark.parametrize(("operation", "weights"), [("sum", (30, 20)), ("mean", (2, 30, 20, 2)), ("sqrt_n", (2,))])
def test_weights_an_axis_and_ids_of_rank_two(rng, mode, operation, weights):
    data, ids, options = wild(rng, (2, 30, 20, 2, 2)), rng.integers(-1, 2, (30, 20)), {"weights": wild(rng, weights)}
    assert_as_in_memory(rng, f"unsorted_segment_{operation}", data, ids, 3, axis=1, **options, **{mode: True})


def test_weighted_integers_and_a_fill_value(rng):
    data, ids, weights = rng.integers(-(2**62), 2**62, 700), rng.integers(0, 2, 700), rng.integers(0, 2**30, 700)
    assert_as_in_memory(rng, "unsorted_segment_sqrt_n", data, ids, 3, weights=weights, deterministic=True)
    assert_as_in_memory(rng, "unsorted_segment_max", data, ids, 3, fill_value=-7)


@MODES
def test_bincount(rng, mode):
    x = rng.integers(0, 4, 2000)
    assert_as_in_memory(rng, "bincount", x, length=3, **{mode: True})
    assert_as_in_memory(rng, "bincount", x, wild(rng, 2000), length=6, **{mode: True})


def test_any_operand_may_be_in_memory(rng):
    data, ids = wild(rng, 900), np.sort(rng.integers(0, 3, 900))
    want, offsets = segred.segment_sum(data, ids), np.searchsorted(ids, range(4))
    with segred.deterministic_mode(True):
        results = [
            segred.segment_sum(data, chunked(rng, ids), 3),
            segred.segment_sum(chunked(rng, data), ids.tolist()),
            segred.segment_sum(chunked(rng, data), segred.Segments(ids)),
            segred.segment_sum(chunked(rng, data), segred.Segments.from_offsets(offsets)),
            segred.segment_sum(data, ids, weights=da.ones(900, dtype=np.float32, chunks=100)),
            segred.bincount(chunked(rng, ids), data, length=3),
            segred.bincount(ids, chunked(rng, data)),
        ]
    # The setting was captured, and any scheduler will do.
    for result in dask.compute(*results, scheduler="threads"):
        assert_same_bits(result, want)
    np.testing.assert_allclose(segred.segment_sum(chunked(rng, data), ids).compute(), want, rtol=1e-4)


def test_empty_chunks_where_axes_are_merged_or_added():
    data, weights = da.ones((3, 2), chunks=((2, 0, 1), (2,))), da.ones(1, chunks=((0, 1),))
    assert segred.unsorted_segment_sum(data, np.zeros((3, 2), int), 1).compute().tolist() == [6]
    assert segred.segment_sum(np.ones((2, 1)), [0], axis=1, weights=weights).compute().tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("data", "ids", "message"),
    [
        (np.ma.masked_equal([1, 2], 2), np.zeros(2, int), "data is a masked"),
        (np.ones(2), np.zeros(2, int), "data has a chunk of dtype float64"),
        (np.ones(2, int), np.zeros(2), "segment_ids must be integers"),
    ],
)
def test_chunks_that_are_not_what_their_array_declares(data, ids, message):
    data, ids = (da.from_delayed(dask.delayed(each), (2,), int) for each in (data, ids))
    with pytest.raises(TypeError, match=message):
        segred.segment_sum(data, ids, 1).compute()


def test_nothing_to_reduce(rng):
    assert_as_in_memory(rng, "segment_prod", np.ones((0, 3)), np.zeros(0, int), 2, deterministic=True)
    assert_as_in_memory(rng, "unsorted_segment_mean", np.ones(3), np.full(3, -1), 2, exact=True)
    assert_as_in_memory(rng, "segment_sum", np.ones((3, 0)), np.zeros(3, int), 2)


def test_bad_ids_are_named_by_their_place_in_the_whole():
    data, ids = da.ones(6, chunks=2), da.from_array(np.array([0, 0, 1, 1, 0, 7]), 3)
    with pytest.raises(IndexError, match=r"segment_ids\[1, 2\] is 7"):
        segred.unsorted_segment_sum(data.reshape(2, 3), ids.reshape(2, 3), 2).compute()
    with pytest.raises(ValueError, match=r"segment_ids\[4\] is 0 and segment_ids\[3\] is 1"):
        segred.segment_sum(data, ids, 8).compute()
    with pytest.raises(IndexError, match=r"must be less than 0"):
        segred.unsorted_segment_sum(data, ids, 0).compute()
    assert segred.unsorted_segment_sum(data, ids, 2, validate=False).compute().tolist() == [3, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, ids: segred.segment_sum(x, ids), ValueError, "num_segments must be given"),
        (lambda x, ids: segred.bincount(ids), ValueError, "length must be given"),
        (lambda x, ids: segred.segment_sum(x, ids, 2**60), MemoryError, "segments need"),
        (lambda x, ids: segred.segment_sum(x[x > 0], ids, 2), ValueError, r"data of shape \(nan,\)"),
        (lambda x, ids: segred.segment_sum(da.ma.masked_array(x), ids, 2), TypeError, "data must have chunks"),
        (lambda x, ids: segred.segment_sum(x, ids, ids.max() + 1), TypeError, "num_segments is a lazy"),
        (lambda x, ids: segred.segment_max(x, ids, 2, fill_value=x[0]), TypeError, "fill_value is a lazy"),
        (lambda x, ids: segred.segment_sum([x, x], [0, 0]), TypeError, "data is a lazy"),
        (lambda x, ids: segred.segment_sum(dask.delayed(x), [0] * 4), TypeError, "data is a lazy"),
        (lambda x, ids: segred.segment_softmax(x, [0] * 4), TypeError, "data is a lazy"),
        (lambda x, ids: segred.sparse_segment_sum(x, [0], [0]), TypeError, "data is a lazy"),
        (lambda x, ids: segred.unique_segment_sum(x, [0] * 4), TypeError, "data is a lazy"),
        (lambda x, ids: segred.gather([1.0], ids), TypeError, "indices is a lazy"),
        (lambda x, ids: segred.Segments(ids), TypeError, "segment_ids is a lazy"),
        (lambda x, ids: segred.to_numpy(x), TypeError, "array is a lazy"),
        (lambda x, ids: segred.vjp(lambda y: segred.segment_sum(y, ids, 2), np.ones(4)), TypeError, "data is traced"),
    ],
)
def test_nothing_else_is_computed_in_silence(call, error, message):
    with (
        dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")),
        pytest.raises(error, match=message),
    ):
        call(da.ones(4, chunks=2), da.zeros(4, dtype=int, chunks=2))


def test_the_graph_is_far_from_square_and_the_result_is_chunked():
    def result(chunks):
        data, ids = da.ones(chunks * 1000, chunks=1000), da.zeros(chunks * 1000, dtype=int, chunks=1000)
        return segred.unsorted_segment_sum(data, ids, chunks * 1000, deterministic=True)

    assert result(16).numblocks == (16,)
    assert len(result(256).dask) < 40 * len(result(16).dask)


@MODES
@pytest.mark.parametrize(
    ("shape", "used", "segments"),
    [((128_000, 16), 1, 1), ((128_000, 16), 20_000, 10**5), ((250, 1024), 1, 1)],
    ids=["hot", "crowded into few blocks", "few wide rows"],
)
def test_no_task_holds_much_of_the_input(rng, mode, shape, used, segments):
    data, ids, sizes = wild(rng, shape), rng.integers(0, used, shape[0]), []
    with dask.config.set({"array.chunk-size": "512 KiB"}):
        lazy = da.from_array(data, (shape[0] // 50, -1))
        result = segred.unsorted_segment_sum(lazy, ids, segments, **{mode: True})

    def size(value):
        return sum(map(size, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)

    def record(key, value, *others):
        sizes.append(0 if key[0] == result.name else size(value))

    with dask.callbacks.Callback(posttask=record):
        dask.get(dict(result.dask), result.__dask_keys__())
    assert 0 < max(sizes) < data.nbytes / 4
    assert_same_bits(result.compute(), segred.unsorted_segment_sum(data, ids, segments, **{mode: True}))


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def dies_once(chunk, marker, block_id=None):
    if block_id[0] == 12 and not marker.exists():
        marker.touch()
        time.sleep(0.5)
        os._exit(1)
    return chunk


@MODES
def test_a_cluster_whose_worker_is_restarted(client, rng, tmp_path, mode):
    ids = (rng.zipf(1.3, 20_000) % 3000).astype(np.int32)
    data = wild(rng, (20_000, 2))
    want = segred.unsorted_segment_sum(data, ids, 3000, **{mode: True})
    lazy = segred.unsorted_segment_sum(chunked(rng, data, 20), chunked(rng, ids), 3000, **{mode: True})
    assert_same_bits(client.compute(lazy).result(), want)

    before, marker = set(client.run(os.getpid).values()), tmp_path / "died"
    fragile = da.from_array(data, (1000, 2)).map_blocks(dies_once, marker, meta=data[:0])
    lazy = segred.unsorted_segment_sum(fragile, chunked(rng, ids), 3000, **{mode: True})
    assert_same_bits(client.compute(lazy).result(), want)
    client.wait_for_workers(2)
    assert len(set(client.run(os.getpid).values()) - before) == 1
