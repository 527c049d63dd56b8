"""Device arrays, streams and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import assert_same_bits, bfloat16, reduce, wild
from processes import python

import segred
from segred.cuda import to_device

pytestmark = pytest.mark.cuda
DATA, IDS = np.float32([1, 2, 4]), np.int32([1, 0, 1])


@pytest.fixture
def numba_cuda():
    return pytest.importorskip("numba.cuda")


def foreign(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, keeps=array)


@pytest.mark.parametrize(
    "array",
    [np.array(2.5), np.ones((0, 3)), np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.ones(2, bfloat16)],
    ids=repr,
)
def test_a_round_trip(array):
    on_device = to_device(array)
    assert segred.cuda.is_available()
    assert to_device(on_device) is on_device
    assert_same_bits(segred.to_numpy(on_device), array.astype(array.dtype.type))


def test_results_are_numba_arrays(numba_cuda):
    result = segred.unsorted_segment_sum(numba_cuda.to_device(DATA), numba_cuda.to_device(IDS))
    last = result[1:]
    assert result.copy_to_host().tolist() == [2, 5]
    del result
    gc.collect()
    assert last.copy_to_host().tolist() == [5]


@pytest.mark.parametrize("wrap", [lambda array: array, foreign], ids=["numba", "foreign"])
def test_work_goes_to_the_stream_of_the_data(numba_cuda, launch_streams, deterministic, wrap):
    stream, other = numba_cuda.stream(), numba_cuda.stream()
    data, ids = numba_cuda.to_device(DATA, stream), numba_cuda.to_device(IDS, other)
    result = segred.unsorted_segment_sum(wrap(data), wrap(ids), deterministic=deterministic)
    assert launch_streams == {int(stream)}
    assert result.__cuda_array_interface__["stream"] == int(stream)
    assert segred.to_numpy(result).tolist() == [2, 5]


@pytest.mark.parametrize("stream", [None, 1])
def test_a_result_on_the_default_stream_names_it(numba_cuda, stream):
    result = segred.unsorted_segment_sum(foreign(to_device(DATA), stream=stream), IDS, 2, validate=False)
    assert result.__cuda_array_interface__["stream"] == result[1:].__cuda_array_interface__["stream"] == 1
    assert result.copy_to_host(numba_cuda.pinned_array(2, np.float32)).tolist() == [2, 5]


def test_a_count_may_be_a_device_scalar_with_no_index_method():
    assert segred.unsorted_segment_sum(to_device(DATA), IDS, to_device(np.array(3))).shape == (3,)
    for count in (np.array(3.0), np.array(True), np.array([3])):
        with pytest.raises(TypeError, match="num_segments must be an integer"):
            segred.unsorted_segment_sum(to_device(DATA), IDS, to_device(count))


def test_running_out_of_memory_first_frees_what_numba_has_dropped(numba_cuda, monkeypatch):
    from segred.cuda._numba import driver

    data, ids, allocate = to_device(DATA), to_device(IDS), driver.cuMemAllocAsync
    pending, full = numba_cuda.current_context().memory_manager.deallocations, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(driver, "cuMemAllocAsync", lambda *args: (full, 0) if len(pending) else allocate(*args))
    pending.clear()
    numba_cuda.device_array(9)
    assert len(pending) == 1
    assert segred.to_numpy(segred.unsorted_segment_sum(data, ids, 2)).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("compiler", "linker", "capability", "message"),
    [
        ((13, 0), (13, 0), (7, 0), r"is 7\.0, and with CUDA 13 that must be at least 7\.5; segred\[cu12\]"),
        ((13, 5), (13, 0), (9, 0), r"nvJitLink 13\.0 cannot link .* pip install 'nvidia-nvvm==13\.0\.\*'"),
    ],
)
def test_a_gpu_that_the_toolchain_cannot_serve_is_unavailable(
    monkeypatch, fresh_plans, compiler, linker, capability, message
):
    from segred.cuda import _driver, _toolchain

    assert _toolchain._releases()[2] == ((7, 5) if _toolchain._releases()[0] >= (13,) else (7, 0))
    context = SimpleNamespace(device=SimpleNamespace(name="GPU", compute_capability=capability))
    monkeypatch.setattr(_toolchain, "_releases", lambda: (compiler, linker, (7, 5)))
    monkeypatch.setattr(_driver, "_primary_context", lambda number: context)
    monkeypatch.setattr(_driver, "opened", {})
    assert not segred.cuda.is_available()
    with pytest.raises(RuntimeError, match=message):
        to_device(DATA)


def test_pinned_operands_are_not_read_after_the_call(numba_cuda, monkeypatch):
    from segred.cuda._numba import driver

    data, ids, sources, upload = to_device(DATA), numba_cuda.pinned_array_like(IDS), [], driver.cuMemcpyHtoDAsync
    ids[:] = IDS
    monkeypatch.setattr(driver, "cuMemcpyHtoDAsync", lambda *args: sources.append(args[1]) or upload(*args))
    assert segred.to_numpy(segred.unsorted_segment_sum(data, ids, 2, validate=False)).tolist() == [2, 5]
    assert sources
    assert ids.ctypes.data not in sources


def test_a_rebuilt_matrix_is_checked_on_the_device(deterministic):
    tree, b = pytest.importorskip("jax").tree, to_device(np.float32([1, 10]))
    a = segred.COO((to_device(DATA), [1, 0, 1], [0, 1, 1]), (2, 2))
    for adjoint in (False, True):
        segred.sparse_dense_matmul(a, b, adjoint)
    same, doubled = (tree.map(lambda x, by=by: to_device(segred.to_numpy(x) * by), a) for by in (1, 2))
    assert segred.to_numpy(segred.sparse_dense_matmul(same, b, deterministic=deterministic)).tolist() == [20, 41]
    with pytest.raises(ValueError, match="a was rebuilt from index arrays that have been changed"):
        segred.sparse_dense_matmul(doubled, b, deterministic=deterministic)


def test_device_operands_beside_host_data():
    for ids in (to_device(IDS), segred.Segments(to_device(IDS))):
        with pytest.raises(ValueError, match="segment_ids is on a GPU but data is on the host"):
            segred.unsorted_segment_sum(DATA, ids)


def test_interfaces_that_cannot_be_used():
    data = to_device(DATA)
    with pytest.raises(TypeError, match="data is a masked array"):
        segred.unsorted_segment_sum(foreign(data, mask=data), IDS)
    with pytest.raises(ValueError, match="data does not point to device memory"):
        segred.unsorted_segment_sum(foreign(data, data=(4096, False)), IDS)


def test_calls_free_all_that_they_allocate(monkeypatch):
    from segred.cuda._numba import driver

    data, ids = to_device(DATA), to_device(IDS)
    live, allocate, free = set(), driver.cuMemAllocAsync, driver.cuMemFreeAsync

    def allocating(*args):
        reply = allocate(*args)
        live.add(int(reply[1]))
        return reply

    monkeypatch.setattr(driver, "cuMemAllocAsync", allocating)
    monkeypatch.setattr(driver, "cuMemFreeAsync", lambda address, on: live.discard(int(address)) or free(address, on))
    result = segred.unsorted_segment_mean(data, ids, weights=data, deterministic=True)
    with pytest.raises(IndexError):
        segred.unsorted_segment_sum(data, ids, 1)
    gc.collect()
    assert len(live) == 1
    del result
    assert not live


def test_concurrent_callers(rng):
    data, ids = wild(rng, 2000), rng.integers(0, 5, 2000)

    def call(_):
        return segred.to_numpy(segred.unsorted_segment_sum(to_device(data), ids, deterministic=True))

    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(call, range(6)):
            assert_same_bits(got, reduce("sum", data, ids, 5))


@pytest.mark.parametrize("adjoint", [False, True])
def test_a_product_waits_for_the_sort_on_its_matrixs_stream(numba_cuda, monkeypatch, deterministic, adjoint):
    from cuda.bindings import driver

    own, other, log = numba_cuda.stream(), numba_cuda.stream(), []
    values, b = numba_cuda.to_device(np.float32([1, 2]), own), numba_cuda.to_device(np.float32([1, 10]), other)
    matrices = segred.COO((values, [1, 0], [0, 1]), (2, 2)), segred.CSR((values, [1, 0], [0, 1, 2]), (2, 2))
    launch, wait = driver.cuLaunchKernel, driver.cuStreamWaitEvent
    monkeypatch.setattr(driver, "cuLaunchKernel", lambda *args: log.append(("launch", args[8])) or launch(*args))
    monkeypatch.setattr(driver, "cuStreamWaitEvent", lambda *args: log.append(("wait", args[0])) or wait(*args))
    for a in matrices:
        log.clear()
        segred.sparse_dense_matmul(a, b, adjoint, deterministic=deterministic)
        assert ("launch", int(own)) not in log[log.index(("wait", int(other))) :]


@pytest.mark.cuda
def test_cuda_works_again_after_numba_closes_it():
    assert python("""
        import segred
        for _ in range(2):
            print(segred.to_numpy(segred.segment_sum(segred.cuda.to_device([1.0, 2.0]), [0, 0], 1)))
            from numba import cuda
            cuda.close()
    """).split() == ["[3.]", "[3.]"]
