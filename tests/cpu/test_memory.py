"""A job takes no memory that it does not need, and one that does not fit in the memory allowed is an error."""

import sys
import tracemalloc

import crop_oracle
import numpy as np
import pytest
import scipy.sparse
from oracle import assert_same_bits, reduce, wild
from processes import python

import segred
from segred.cpu import _memory

MB = 10**6
ONES, IDS = np.ones((4, 2), np.float32), np.int32([0, 0, 1, 2])


def test_a_container_limit_counts_as_the_size_of_memory(monkeypatch, fresh_plans, tmp_path):
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(_memory, "_CONTAINER_LIMIT", tmp_path / "limit")
    monkeypatch.setattr(_memory, "capacity", _memory.capacity.__wrapped__)
    with pytest.raises(MemoryError, match="the device has 1,000,000"):
        segred.segment_sum(ONES, IDS, 10**6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_memory_cap_gives_an_error_and_the_process_lives_on():
    assert python("""
        import resource, numpy as np, segred
        data, ids = np.ones((100_000, 8)), np.arange(100_000) % 7
        calls = [
            lambda n: segred.unsorted_segment_sum(data, ids, n),
            lambda n: segred.unsorted_segment_sum(data, ids, n, exact=True),
            lambda n: segred.unsorted_segment_softmax(data, ids, n),
        ]
        before = [call(7).tobytes() for call in calls]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
        for call in calls:
            try:
                call(10**7)
            except MemoryError:
                print("MemoryError")
        print([call(7).tobytes() for call in calls] == before)
    """).split() == ["MemoryError"] * 3 + ["True"]


@pytest.fixture
def small_memory(monkeypatch, fresh_plans):
    monkeypatch.setattr(_memory, "capacity", lambda: 20 * MB)


def test_jobs_that_fit_are_not_refused(small_memory):
    assert segred.unsorted_segment_sum(np.ones((4, 1000), np.float16), IDS, 8000).nbytes == 16 * MB
    grads, boxes = np.ones((100, 100, 100, 1), np.float32), [[0, 0, 1, 1]] * 100
    assert segred.crop_and_resize_grad_image(grads, boxes, [0] * 100, (1, 100, 100, 1)).sum() == pytest.approx(10**6)


def test_a_copy_counts_too(small_memory):
    with pytest.raises(MemoryError, match=r"3 segments .* at least 24,\d+,\d+ bytes \(6,000 of them for the result"):
        segred.segment_sum(np.ones((12_000, 500), ">f4"), np.zeros(12_000, np.int32), 3)


def test_a_product_that_cannot_fit_sorts_nothing(small_memory, monkeypatch):
    a = segred.COO(([1.0, 2.0], [70_000, 5], [0, 1]), (100_000, 2))
    monkeypatch.setattr("segred.cpu._group.by_id", None)
    with pytest.raises(MemoryError, match="the product's 100000 rows"):
        segred.sparse_dense_matmul(a, np.ones((2, 100)))


def scratch_of(call):
    call()
    tracemalloc.start()
    result, (_, peak) = call(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, peak - result.nbytes


@pytest.mark.parametrize("stored", [(64, 256, 14, 14), (1, 1, 1, 1), (64, 1, 14, 14)])
def test_the_image_gradient_reads_its_grads_where_they_lie(rng, stored):
    grads = np.broadcast_to(wild(rng, stored), (64, 256, 14, 14)).transpose(0, 2, 3, 1)
    others = *crop_oracle.random_boxes(rng, 64, 1), (1, 38, 50, 256)
    got, scratch = scratch_of(lambda: segred.crop_and_resize_grad_image(grads, *others))
    assert_same_bits(got, segred.crop_and_resize_grad_image(grads.copy(), *others))
    assert scratch < grads.nbytes / 8


def test_a_column_major_result_is_built_once(rng):
    data, ids = np.ones((2048, 1024), np.float32, "F"), rng.integers(0, 2048, 2048)
    got, scratch = scratch_of(lambda: segred.unsorted_segment_sum(data, ids, 2048))
    assert scratch < got.nbytes / 3


@pytest.mark.parametrize("stored", [(20_000, 1, 64), (20_000, 8, 1), (1, 1, 64), (1, 8, 1)])
def test_broadcast_data_is_not_expanded(rng, stored):
    data, ids = np.broadcast_to(wild(rng, stored), (20_000, 8, 64)), rng.integers(0, 9, 20_000)
    got, scratch = scratch_of(lambda: segred.unsorted_segment_sum(data, ids, 9))
    assert_same_bits(got, reduce("sum", data, ids, 9))
    assert scratch < data.nbytes / 10


def test_weights_may_vary_along_a_broadcast_axis(rng):
    data, ids, weights = np.broadcast_to(wild(rng, (600, 1, 1)), (600, 2, 4)), np.arange(600) % 2, wild(rng, (600, 2))
    assert_same_bits(segred.unsorted_segment_sum(data, ids, 2, weights=weights), reduce("sum", data, ids, 2, weights))


def test_only_the_rows_that_are_used_are_conjugated(rng):
    b, columns = wild(rng, (8, 100_000), np.complex64), rng.integers(0, 100_000, 10)
    a = segred.COO((wild(rng, 10, np.complex64), np.arange(10) % 3, columns), (4, 100_000))
    got, scratch = scratch_of(lambda: segred.sparse_dense_matmul(a, b, adjoint_b=True))
    assert_same_bits(got, segred.sparse_dense_matmul(a, b.conj().T.copy()))
    assert scratch < b.nbytes / 10


def test_a_matrix_of_diagonals(rng):
    a, b = scipy.sparse.dia_array((wild(rng, (50, 10_000), np.float64), range(-20, 30)), (10_000,) * 2), np.ones(10_000)
    got, scratch = scratch_of(lambda: segred.sparse_dense_matmul(a, b))
    np.testing.assert_allclose(got, a @ b, atol=1e-9)
    assert scratch < 2.5 * a.data.nbytes
