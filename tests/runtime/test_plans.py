"""One cache of plans serves every call. It holds no sizes, and hides no change from one call to the next."""

import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from operations import CASES, hard_arguments
from oracle import assert_same_bits, reduce, wild
from processes import python

import segred
from segred._runtime import plans


@pytest.fixture
def traces(monkeypatch, fresh_plans):
    """The function of each trace that is made."""
    seen, trace = [], plans._trace
    monkeypatch.setattr(plans, "_trace", lambda *args, **options: seen.append(args[0][0]) or trace(*args, **options))
    return seen


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CASES)
def test_a_plan_gives_what_its_trace_did(device, rng, traces, name):
    function, arguments = (
        CASES[name].bound(device.put),
        list(map(device.put, hard_arguments(CASES[name], np.float32, rng))),
    )
    first = device.take(function(*arguments))
    traces.clear()
    assert_same_bits(device.take(function(*arguments)), first)
    assert not traces


@pytest.mark.parametrize("width", [1, 64])
def test_new_counts_of_rows_and_segments_need_no_new_plan(device, rng, traces, fresh_plans, width):
    data = wild(rng, (900, width))
    for rows, segments in zip(range(700, 900, 23), range(40, 99, 3), strict=False):
        ids = rng.integers(-1, segments, rows)
        got = segred.unsorted_segment_sum(device.put(data[:rows]), device.put(ids), np.int64(segments))
        assert_same_bits(device.take(got), reduce("sum", data[:rows], ids, segments))
    assert [each.__name__ for each in traces].count("unsorted_segment_sum") == 1


def test_paths_on_both_sides_of_each_threshold_share_a_plan(device, rng, traces):
    data, sizes = wild(rng, (2000, 8)), [(0, 0), (0, 3), (1, 1), (256, 1), (257, 1), (2000, 511), (2000, 512), (9, 9)]
    for _ in range(2):
        traces.clear()
        for rows, segments in sizes:
            ids = np.arange(rows) * 7 % max(segments, 1)
            assert_same_bits(
                device.call("unsorted_segment_sum", data[:rows], ids, segments),
                reduce("sum", data[:rows], ids, segments),
            )
    assert not traces


def test_a_plan_hides_no_change_of_layout_or_alignment(device, rng, fresh_plans):
    table, ids = wild(rng, (40, 40)), rng.integers(0, 3, 16)
    there, flat = device.put(table), device.put(table.ravel())
    views = [
        lambda x, flat: x[:16, :16],
        lambda x, flat: x[1:17, 1:17],
        lambda x, flat: x[:32:2, :32:2],
        *(lambda x, flat, start=start: flat[start : start + 256].reshape(16, 16) for start in (0, 1, 2, 4)),
        lambda x, flat: flat[:256].reshape(16, 16) if device.name == "cuda" else x[:16, :16].T,
    ]
    for view in views * 2:
        got = segred.unsorted_segment_sum(view(there, flat), device.put(ids), 3)
        assert_same_bits(device.take(got), reduce("sum", view(table, table.ravel()), ids, 3))


def test_a_plan_hides_no_change_of_a_constant():
    data, ids = np.float32([1]), np.int32([0])
    for fill in [0.0, -0.0, 0, 1, True, np.nan, 2.5, np.float32(3), np.array(4.0)] * 2:
        assert_same_bits(segred.segment_max(data, ids, 2, fill_value=fill), np.float32([1, fill]))
    for name, good, bad in [
        ("axis", 0, False),
        ("axis", 0, 0.0),
        ("validate", True, 1.0),
        ("validate", 1, 2),
        ("dtype", int, 7),
    ]:
        segred.segment_sum(data, ids, 2, **{name: good})
        with pytest.raises(TypeError, match=name):
            segred.segment_sum(data, ids, 2, **{name: bad})


def test_a_plan_still_checks(device, fresh_plans):
    data = np.float32([1, 2, 4])
    for _ in range(2):
        assert device.call("segment_sum", data, np.int32([0, 0, 1]), 2).tolist() == [3, 4]
        for ids, count, error in [
            ([0, 0, 2], 2, IndexError),
            ([1, 0, 1], 2, ValueError),
            ([0, 1], 2, ValueError),
            ([0, 0, 1], -1, ValueError),
            ([0, 0, 1], 2**60, MemoryError),
        ]:
            with pytest.raises(error):
                device.call("segment_sum", data, np.int32(ids), count)


def test_a_plan_reads_the_variables_at_each_call(monkeypatch):
    data, ids = np.float32([1]), np.int32([0])
    for name in ("SEGRED_DETERMINISTIC", "TF_USE_ATOMIC_SEGMENT_REDUCTIONS", "SEGRED_NUM_THREADS"):
        segred.segment_sum(data, ids, 1)
        with monkeypatch.context() as patch:
            patch.setenv(name, "perhaps")
            with pytest.raises(ValueError, match=name):
                segred.segment_sum(data, ids, 1)


@pytest.mark.cuda
def test_a_plan_hides_no_change_of_the_setting_or_the_stream(monkeypatch, fresh_plans):
    from segred.cuda._numba import cuda, driver

    launches, launch = [], driver.cuLaunchKernel
    monkeypatch.setattr(driver, "cuLaunchKernel", lambda *args: launches.append(args[8]) or launch(*args))
    for stream, flag in [(0, "1"), (cuda.stream(), "1"), (cuda.stream(), "0"), (0, "0")] * 2:
        data, ids = cuda.to_device(np.float32([1, 2]), stream), cuda.to_device(np.int32([1, 0]), stream)
        monkeypatch.setenv("SEGRED_DETERMINISTIC", flag)
        launches.clear()
        assert segred.to_numpy(segred.unsorted_segment_sum(data, ids, 2)).tolist() == [2, 1]
        assert launches == [int(stream)] * (2 if flag == "1" else 1)


@pytest.mark.cuda
def test_a_plan_hides_no_change_of_the_gpu(fresh_plans):
    from segred.cuda._driver import gpu_holding
    from segred.cuda._numba import cuda

    if len(cuda.gpus) < 2:
        pytest.skip("there is one GPU")
    for number in (0, 1, 0, 1):
        with cuda.gpus[number]:
            data, nothing = segred.cuda.to_device([1.0, 2.0]), segred.cuda.to_device(np.ones(0))
            of_nothing = segred.segment_sum(nothing, np.int32([]), 1)
        for out in (segred.unsorted_segment_sum(data, np.int32([1, 0]), 2), of_nothing):
            assert gpu_holding(out.device_ctypes_pointer.value) == number


def test_the_cache_is_bounded(monkeypatch, fresh_plans):
    monkeypatch.setattr(plans, "_MOST_PLANS", 5)
    for rank in range(1, 20):
        assert segred.segment_sum(np.ones((1,) * rank, np.float32), np.int32([0]), 1).item() == 1
    assert len(fresh_plans) == 5


@pytest.mark.parametrize("ids", [[0, 1], [0, 5]], ids=["good", "bad"])
def test_neither_a_trace_nor_a_plan_keeps_an_array_alive(no_collector, fresh_plans, ids):
    for _ in range(2):
        data = np.float32([1, 2])
        alive = weakref.ref(data)
        try:
            segred.unsorted_segment_softmax(data, np.int32(ids), 2)
        except IndexError:
            assert ids == [0, 5]
        del data
        assert alive() is None


def test_callers_may_trace_run_and_evict_at_once(device, rng, monkeypatch, fresh_plans):
    monkeypatch.setattr(plans, "_MOST_PLANS", 2)
    data = wild(rng, (600, 8))

    def call(rows):
        ids, operation = np.arange(rows) % 5, ("sum", "mean")[rows % 2]
        assert_same_bits(
            device.call(f"unsorted_segment_{operation}", data[:rows], ids, 5), reduce(operation, data[:rows], ids, 5)
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, rng.integers(200, 600, 200 if device.name == "cpu" else 24).tolist()))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_uses_its_parents_plans():
    assert python("""
        import os, numpy as np, segred
        from segred._runtime import plans
        data, ids = np.ones((1 << 18, 8), np.float32), np.arange(1 << 18) % 4
        segred.unsorted_segment_sum(data, ids, 4)
        plans._trace = None
        if not os.fork():
            print(segred.unsorted_segment_sum(data, ids, 4)[0, 0], flush=True)
            os._exit(0)
        os.wait()
    """).split() == ["65536.0"]


def test_a_fill_value_that_changes_needs_no_new_plan(traces):
    data, ids = np.float32([1]), np.int32([0])
    for kind, given in itertools.product((int, float, np.float32), (ids, [0])):
        for fill in range(1, 99):
            assert segred.segment_max(data, given, 2, fill_value=kind(fill)).tolist() == [1, fill]
    assert len(traces) <= 8


def test_tuples_are_arrays_too():
    for _ in range(2):
        assert segred.stack(((1.0, 2.0), (3, 4.0))).tolist() == [[1, 2], [3, 4]]
        assert segred.segment_sum((1, 2), (0, 0)).tolist() == [3]
        assert segred.segment_sum((), ()).shape == segred.bincount(()).shape == segred.Segments(()).shape == (0,)


def test_a_call_that_no_plan_can_stand_for_does_its_work_once(monkeypatch, fresh_plans):
    from segred.cpu import _check

    looks, stats, ids = [], _check._stats, np.int32([0, 1])
    monkeypatch.setattr(_check, "_stats", lambda *args: looks.append(args) or stats(*args))
    for _ in range(2):
        looks.clear()
        segred.COO((np.ones(2), ids, ids), (2, 2))
    assert len(looks) == 2
