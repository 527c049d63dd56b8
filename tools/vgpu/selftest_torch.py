"""Tests of PyTorch on vgpu: `./run --torch --devices 2 python -m pytest selftest_torch.py`."""

from __future__ import annotations

import copy

import numpy as np
import pytest
import torch
import vgpu
from numba import cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Sparse)")
vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has removed it


@cuda.jit
def add_one(values):
    values[cuda.grid(1)] += 1


def test_the_device_is_vgpu():
    properties = torch.cuda.get_device_properties(0)
    assert (properties.name, properties.major, properties.warp_size) == ("vgpu", 9, 32)
    assert (properties.max_threads_per_multi_processor, properties.shared_memory_per_block_optin) == (2048, 227 * 1024)
    assert properties.total_memory == torch.cuda.mem_get_info()[1]


CASES = {
    "strides and numbers": lambda x: (x.T * 2 + 1) % 3,
    "types": lambda x: x.to(torch.bfloat16).long() / 2,
    "conjugates": lambda x: (x * 1j).conj().resolve_conj(),
    "several results": lambda x: torch.cat(x.sort(descending=True)),
    "a matrix product": lambda x: x @ x.T,
    "in place, through a view": lambda x: x.clone()[:, 1].mul_(torch.tensor(2)),
    "a resized out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "indices on the host": lambda x: x[torch.tensor([1, 0])],
    "shapes from the data": lambda x: x[x > 2].unique(),
    "sparse": lambda x: torch.cat([x.to_sparse()] * 2).to_sparse_csr().to_dense(),
    "sparse, in place": lambda x: x.to_sparse().add_((x - 1).to_sparse()).t().coalesce().values(),
    "embedding bags": lambda x: torch.nn.functional.embedding_bag(x.long() % 2, x, mode="sum"),
    "batch norm": lambda x: torch.nn.functional.batch_norm(x, x[0], x[1]),
    "convolution": lambda x: torch.nn.functional.conv2d(x[None], x[None, None, :, :2]),
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(*[x[None, None] / 8] * 3),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_agree_with_the_cpu(name):
    x = torch.arange(8.0).reshape(2, 4)
    result = CASES[name](x.cuda())
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), CASES[name](x))


def test_training_agrees_with_the_cpu():
    def train(model, inputs):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()
        return model(inputs).cpu()

    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)), torch.randn(5, 3)
    torch.testing.assert_close(train(copy.deepcopy(model).cuda(), inputs.cuda()), train(model, inputs))


def test_random_numbers_follow_the_cuda_generator():
    def draw():
        torch.cuda.manual_seed(1)
        return [torch.rand(4, device="cuda").tolist() for _ in range(2)]

    state, (first, second) = torch.get_rng_state(), draw()
    assert draw() == [first, second] and first != second
    assert torch.equal(state, torch.get_rng_state())


def test_mistakes_are_errors():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x[:2]
    with pytest.raises(torch.OutOfMemoryError):
        x.new_empty(2**40)
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        x.index_select(0, x.long() * 9).cpu()
    assert x.sum().item() == 3


def test_a_library_kernel_is_refused_by_name(capfd):
    with pytest.raises(torch.AcceleratorError, match="not supported"):
        torch._fused_dropout(torch.ones(3, device="cuda"), 0.5)
    assert "fused_dropout_kernel" in capfd.readouterr().err


def test_only_a_read_makes_the_host_wait():
    x = torch.ones(3, device="cuda")
    with vgpu.profile() as queued:
        total = (x * 2).sum()
    with vgpu.profile() as read:
        assert total.item() == 6
    assert (queued.synchronizations, read.synchronizations) == (0, 1)


def test_queued_work_keeps_no_memory():
    x, before = torch.ones(1000, device="cuda"), torch.cuda.memory_allocated()
    y = x + 1 + 1 + 1
    assert torch.cuda.memory_allocated() - before == 4096
    assert y[0].item() == 4


def test_numba_shares_memory_and_streams():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.arange(4.0, device="cuda") * 2
        add_one[1, 4, cuda.external_stream(stream.cuda_stream)](cuda.as_cuda_array(x))
        np.testing.assert_array_equal((torch.from_dlpack(x) * 2).cpu(), [2, 6, 10, 14])


def test_a_missing_wait_shows():
    def read(waits):
        x, stream = torch.zeros(1, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x += 1
        if waits:
            torch.cuda.current_stream().wait_stream(stream)
        value = x.item()
        torch.cuda.synchronize()
        return value

    with vgpu.options(async_streams=True):
        assert {read(True) for _ in range(20)} == {1}
        assert 0 in {read(False) for _ in range(20)}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs --devices 2")
@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_of_embedding_bag(sparse):
    table = torch.ones(3, 2, device="cuda", requires_grad=True)
    torch.nn.functional.embedding_bag(torch.tensor([[2, 2]]).cuda(), table, mode="sum", sparse=sparse).sum().backward()
    assert (table.grad.is_sparse, table.grad.to_dense().tolist()) == (sparse, [[0, 0], [0, 0], [2, 2]])


def test_a_second_device():
    x = torch.ones(2, 3, device="cuda:1", requires_grad=True)
    (x * 2).T.to("cuda:0").sum().backward()
    assert (x.grad.device.index, x.grad.sum().item(), torch.cuda.current_device()) == (1, 12, 0)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to("cuda:0")


def test_a_graph_replays_and_refuses_a_read():
    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * 2
    assert x.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert y.tolist() == [4, 4]
    side, doomed = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.stream(side), torch.cuda.graph(doomed):
        x.sum().item()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code(backend):
    def f(x):
        return (x * 2 + 1).sum(1)

    x = torch.arange(12.0).reshape(3, 4)
    with vgpu.profile() as profile:
        assert torch.compile(f, backend=backend, fullgraph=True)(x.cuda()).tolist() == f(x).tolist()
    assert any("triton" in launch.name for launch in profile.launches) == (backend == "inductor")
