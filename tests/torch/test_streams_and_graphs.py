"""PyTorch's streams, devices, graphs and memory. Races show on a busy GPU, or with the simulator's --async-streams."""

import gc

import numpy as np
import pytest
import torch
from operations import COLS, INDPTR, ROWS
from oracle import assert_same_bits, bfloat16, reduce, wild

import segred

pytestmark = [pytest.mark.cuda, pytest.mark.torch]
B = [1.0, 10.0, 100.0]
ROUNDS = 8  # of a race


@pytest.fixture
def numba_cuda():
    from segred.cuda._numba import cuda

    return cuda


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    return torch.device("cuda", 1)


def gpu(values, device="cuda"):
    return torch.tensor(values, device=device)


def stall():
    torch.cuda._sleep(10**7)


def capture(step):
    """Return the graph of a step, and its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        return graph, step()


def test_numba_ids_are_awaited_and_may_be_dropped_at_once(numba_cuda):
    data, theirs, own = gpu([1.0, 2.0, 4.0]), torch.cuda.Stream(), torch.cuda.Stream()
    for turn in range(ROUNDS):
        wanted = numba_cuda.to_device(np.int32([turn % 2, 1, 0]), numba_cuda.external_stream(theirs.cuda_stream))
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs):
            stall()
        ids = segred.gather(wanted, [0, 1, 2], validate=False)
        with torch.cuda.stream(own):
            out = segred.unsorted_segment_sum(data, ids, 2, validate=False)
            ids.copy_to_device(numba_cuda.to_device(np.int32([9, 9, 9])), wanted.stream)
            del ids
            assert out.tolist() == ([4, 3] if turn % 2 else [5, 2])


def test_a_gradient_outlives_numba_ids():
    x, ids = gpu([1.0, 2.0]).requires_grad_(), segred.cuda.to_device([1, 0])
    out = segred.unsorted_segment_sum(x, ids, 2)
    del ids
    assert torch.autograd.grad(out, x, gpu([1.0, 10.0]))[0].tolist() == [10, 1]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, bool])
def test_numba_weights_of_any_type_and_layout(dtype):
    weights = segred.cuda.to_device(np.array([1, 7, 0, 7, 1], dtype))[::2]
    assert segred.segment_sum(gpu([1.0, 2.0, 4.0]), [0, 0, 0], weights=weights).tolist() == [5]


def test_numba_ids_beside_a_tensor_on_the_second_gpu(numba_cuda, second_gpu):
    with numba_cuda.gpus[1]:
        ids, no_ids = segred.cuda.to_device([1, 0, 1]), segred.cuda.to_device(np.int32([]))
    data = gpu([1.0, 2.0, 4.0], second_gpu)
    for out, want in (segred.unsorted_segment_sum(data, ids), [2, 5]), (segred.segment_sum(data[:0], no_ids, 1), [0]):
        assert (out.device, out.tolist()) == (second_gpu, want)
    with pytest.raises(ValueError, match="data is on GPU 0, segment_ids is on GPU 1"):
        segred.unsorted_segment_sum(data.to("cuda:0"), ids)


def test_what_a_matrix_and_a_segments_keep_is_ready_on_any_stream():
    values, b, rows, cols = gpu([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), gpu(B), gpu(ROWS), gpu(COLS)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(ROUNDS):
        a = segred.COO((values, rows, cols), (4, 3))
        with torch.cuda.stream(first):
            torch.full((1 << 10,), -1, device="cuda")  # stale memory must not hold the last round's sort
            stall()
            segred.sparse_dense_matmul(a, b)
            segments = segred.Segments(rows, 4, validate=False)
        with torch.cuda.stream(second):
            stall()
            results = segred.sparse_dense_matmul(a, b), segred.unsorted_segment_sum(values, segments)
        del a, segments
        with torch.cuda.stream(first):
            reused = [torch.zeros(8, device="cuda") for _ in range(16)]
        torch.cuda.synchronize()
        assert [each.tolist() for each in results] == [[402, 0, 45, 600], [6, 0, 9, 6]]
        del reused


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.values = torch.nn.Parameter(torch.arange(1.0, 7.0))
        self.a = segred.CSR((self.values, COLS, INDPTR), (4, 3))


@pytest.mark.parametrize("passes_values", [False, True])
@pytest.mark.parametrize("route", [("cuda", "cpu"), ("cuda:0", "cuda:1", "cpu")], ids="-".join)
def test_a_matrix_follows_its_parameter(request, route, passes_values):
    if "cuda:1" in route:
        request.getfixturevalue("second_gpu")
    layer = Layer()
    for device in route:
        layer.to(device).zero_grad()
        a, b = layer.a.with_values(layer.values) if passes_values else layer.a, gpu(B, device).requires_grad_()
        out = segred.sparse_dense_matmul(a, b)
        out.sum().backward()
        assert (out.tolist(), b.grad.tolist(), layer.values.grad.tolist()) == (
            [12, 0, 435, 600],
            [7, 4, 10],
            [10, 1, 10, 100, 1, 100],
        )
        assert {each.device for side in layer.a._sides for each in side.arrays if each is not None} == {b.device}
    assert not layer.a._moved_sides


def test_a_matrix_from_the_host_can_be_captured_with_values_on_the_gpu():
    a, values, b = segred.COO((np.ones(6), ROWS, COLS), (4, 3)), torch.zeros(6, device="cuda"), gpu(B)
    graph, out = capture(lambda: segred.sparse_dense_matmul(a.with_values(values), b))
    values.fill_(2)
    graph.replay()
    assert out.tolist() == [202, 0, 42, 200]


@pytest.mark.parametrize("kind", [segred.COO, segred.CSR])
@pytest.mark.parametrize("adjoint", [False, True])
def test_an_empty_matrix_on_the_second_gpu(second_gpu, kind, adjoint):
    values, none = gpu([], second_gpu).requires_grad_(), gpu([], second_gpu).long()
    a = kind((values, none, none if kind is segred.COO else gpu([0, 0, 0], second_gpu)), (2, 2))
    b = gpu([1.0, 2.0], second_gpu).requires_grad_()
    out = segred.sparse_dense_matmul(a, b, adjoint)
    out.sum().backward()
    assert (out.device, out.tolist(), b.grad.tolist(), values.grad.shape) == (second_gpu, [0, 0], [0, 0], (0,))
    assert segred.Segments(none, 2).num_segments == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, ids: segred.segment_sum(x, [0, 0], 1, validate=False), "host"),
        (lambda x, ids: segred.segment_sum(x, ids, 1, weights=np.ones(2, bool), validate=False), "host"),
        (lambda x, ids: segred.bincount(ids, np.ones(2), length=1, validate=False), "host"),
        (lambda x, ids: segred.COO((x, [0, 0], [0, 0]), (1, 1), validate=False), "host"),
        (lambda x, ids: segred.stack([x, np.ones(2, np.float32)]), "host"),
        (lambda x, ids: segred.segment_sum(x, ids, 1), "validate=False"),
        (lambda x, ids: segred.segment_sum(x, ids, validate=False), "num_segments"),
        (lambda x, ids: segred.gather(x, ids), "validate=False"),
        (lambda x, ids: segred.Segments(ids, 1), "validate=False"),
        (lambda x, ids: segred.unique_segment_sum(x, ids, validate=False), "unique_segment_sum"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(call, message):
    x, ids, graph = gpu([1.0, 2.0]), gpu([0, 0]), torch.cuda.CUDAGraph()
    call(x, ids)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match=message):
            call(x, ids)
        doubled = x * 2
    graph.replay()
    assert doubled.tolist() == [2, 4]


def test_a_graph_reads_numba_ids_at_each_replay():
    x, ids = gpu([1.0, 2.0]), segred.cuda.to_device([0, 0])
    graph, out = capture(lambda: segred.unsorted_segment_sum(x, ids, 2, validate=False))
    ids.copy_to_device(np.array([1, 0]))
    torch.cuda.synchronize()
    graph.replay()
    assert out.tolist() == [2, 1]


def test_work_and_memory_are_pytorchs(rng):
    data, ids, stream = wild(rng, (50_000, 64)), rng.integers(0, 9, 50_000), torch.cuda.Stream()
    gc.collect()  # or earlier tests' tensors could be freed on the way
    with torch.cuda.stream(stream):
        tensor, tensor_ids = torch.zeros(data.shape, device="cuda"), torch.from_numpy(ids).cuda()
        source, before = torch.from_numpy(data).cuda(), torch.cuda.memory_allocated()
        stall()
        out = segred.unsorted_segment_sum(tensor.copy_(source), tensor_ids, 9, validate=False)
        assert 0 < torch.cuda.memory_allocated() - before <= 4096
        assert_same_bits(out.cpu().numpy(), reduce("sum", data, ids, 9))


def test_a_training_step_can_be_captured(rng, deterministic):
    x, ids = torch.zeros(4, 64, device="cuda", requires_grad=True), gpu([2, 0, 2, 3])
    options = {"deterministic": deterministic, "validate": False}

    def step():
        out = segred.unsorted_segment_mean(segred.gather(x, ids, **options), ids, 4, **options)
        return out, torch.autograd.grad(out, x, out)[0]

    graph, captured = capture(step)
    x.data.copy_(torch.from_numpy(wild(rng, (4, 64))))
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("options", [{}, {"validate": False, "deterministic": True}], ids=str)
def test_compiled_with_cuda_graphs(options):
    compiled = torch.compile(
        lambda x, ids: segred.unsorted_segment_sum(x * 2, ids, 2, **options), mode="reduce-overhead"
    )
    for step in range(4):
        assert compiled(torch.full((3,), float(step), device="cuda"), gpu([1, 0, 1])).tolist() == [2 * step, 4 * step]
