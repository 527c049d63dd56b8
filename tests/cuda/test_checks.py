"""`validate=True` waits only for the check of the ids, and `validate="deferred"` not at all."""

import numpy as np
import pytest

import segred
from segred.cuda import to_device

pytestmark = pytest.mark.cuda
DEFERRED = {"validate": "deferred"}
IMAGE, BOXES = np.ones((1, 2, 2, 1), np.float32), np.float32([[0, 0, 1, 1]])


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    yield
    segred.cuda.synchronize()


@pytest.fixture
def driver_calls(monkeypatch):
    from segred.cuda._numba import driver

    calls = []
    for name in (
        "LaunchKernel EventRecord EventSynchronize StreamSynchronize CtxSynchronize MemsetD8Async MemAllocAsync".split()
    ):
        call = getattr(driver, f"cu{name}")
        monkeypatch.setattr(driver, f"cu{name}", lambda *args, name=name, call=call: calls.append(name) or call(*args))
    return calls


@pytest.mark.parametrize("function", ["unsorted_segment_sum", "segment_sum", "unsorted_segment_softmax", "gather"])
def test_only_the_first_kernel_is_awaited_and_only_after_all_are_queued(driver_calls, deterministic, function):
    arguments = (
        to_device(np.ones((3, 64), np.float32)),
        to_device(np.int32([0, 0, 2])),
        0 if function == "gather" else 3,
    )
    driver_calls.clear()
    getattr(segred, function)(*arguments, deterministic=deterministic)
    work = [name for name in driver_calls if not name.startswith("Mem")]
    assert work == ["LaunchKernel", "EventRecord", *["LaunchKernel"] * max(len(work) - 3, 1), "EventSynchronize"]
    assert driver_calls.count("MemsetD8Async") <= 1
    assert driver_calls.count("MemAllocAsync") <= 2


def crop(boxes, images):
    return segred.crop_and_resize(to_device(IMAGE), to_device(boxes), to_device(np.int32(images)), (1, 1), **DEFERRED)


def matrix(indptr):
    return segred.CSR(
        tuple(map(to_device, (np.float32([1, 2]), np.int32([0, 0]), np.int32(indptr)))), (1, 1), **DEFERRED
    )


FAULTS = {
    "id": (
        lambda x: segred.unsorted_segment_sum(x, to_device([1, 7, 9]), 2, **DEFERRED),
        [0, 1],
        IndexError,
        r"segred.unsorted_segment_sum .* segment_ids.flat\[1\] is 7, .* less than 2",
    ),
    "order": (
        lambda x: segred.segment_sum(x, to_device([0, 1, 0]), 2, **DEFERRED),
        None,
        ValueError,
        r"segment_sum .* sorted, but segment_ids.flat\[2\] is 0 and segment_ids.flat\[1\] is 1; unsorted_",
    ),
    "index": (lambda x: segred.gather(x, to_device([2, -1]), **DEFERRED), [4, 0], IndexError, r"gather .* is -1"),
    "bin": (
        lambda x: segred.bincount(to_device([5, -1, 1]), x, length=2, **DEFERRED),
        [0, 4],
        IndexError,
        "bincount .* -1",
    ),
    "box index": (lambda x: crop(BOXES, [1]), [[[[0]]]], IndexError, r"crop_and_resize .* box_indices.flat\[0\] is 1"),
    "box": (lambda x: crop(BOXES * np.nan, [0]), [[[[0]]]], ValueError, "crop_and_resize .* boxes .* not a finite"),
    "indptr": (
        lambda x: matrix([0, 1]),
        None,
        ValueError,
        r"CSR .* indptr must run from 0 to 2, but indptr.flat\[1\] is 1",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_deferred_fault_is_raised_once_and_names_its_call(name):
    call, want, error, message = FAULTS[name]
    with pytest.raises(error, match=message):
        out = call(to_device(np.float32([1, 2, 4])))
        assert want is None or out.copy_to_host().tolist() == want
        segred.cuda.synchronize()
    segred.cuda.synchronize()


def test_a_later_call_raises_a_deferred_fault_and_none_waits(driver_calls, deterministic):
    data, good, bad = to_device(np.float32([1, 2])), to_device([1, 0]), to_device([1, 5])
    driver_calls.clear()
    for ids in (good, good, bad):
        out = segred.unsorted_segment_sum(data, ids, 2, deterministic=deterministic, **DEFERRED)
    assert not [name for name in driver_calls if name.endswith("Synchronize")]
    assert out.copy_to_host().tolist() == [0, 1]
    with pytest.raises(IndexError, match=r"earlier call of segred\.unsorted_segment_sum"):
        segred.gather(data, good, validate=False)
    assert segred.to_numpy(segred.gather(data, good)).tolist() == [2, 1]


@pytest.mark.torch
def test_a_graph_checks_at_each_replay():
    import torch

    x, ids, graph = torch.ones(2, device="cuda"), torch.tensor([0, 1], device="cuda"), torch.cuda.CUDAGraph()
    segred.unsorted_segment_sum(x, ids, 2, **DEFERRED)
    with torch.cuda.graph(graph):
        out = segred.unsorted_segment_sum(x, ids, 2, **DEFERRED)
    graph.replay()
    segred.cuda.synchronize()
    ids.copy_(torch.tensor([0, 2]))
    graph.replay()
    with pytest.raises(IndexError, match="is 2"):
        segred.cuda.synchronize()
    assert out.tolist() == [1, 0]


def test_a_fault_whose_record_is_all_zeros():
    segred.crop_and_resize(to_device(IMAGE[:0]), to_device(BOXES), to_device(np.int32([0])), (1, 1), **DEFERRED)
    with pytest.raises(IndexError, match=r"box_indices.flat\[0\] is 0, .* less than 0"):
        segred.cuda.synchronize()
