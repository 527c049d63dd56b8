import gc
import weakref

import numpy as np
import pytest
import torch
from oracle import assert_same_bits, ids_of_lengths, wild

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]
INDICES = ids_of_lengths([0, 600, 0, 3, 37], np.random.default_rng(0)) * 2
BAGS = np.arange(len(INDICES)) // 4
LOOKUPS = {
    "gather": lambda table, put, **options: segred.gather(table, put(INDICES.reshape(2, -1)), **options),
    "gather by Segments": lambda table, put, **options: segred.gather(
        table, segred.Segments(put(INDICES - 3)), **options
    ),
    "gather by a list": lambda table, put, **options: segred.gather(table, INDICES.tolist(), **options),
    "sum": lambda table, put, **options: segred.sparse_segment_sum(
        table, put(INDICES), put(BAGS), exact=True, **options
    ),
    "mean": lambda table, put, **options: segred.sparse_segment_mean(
        table, put(INDICES), put(BAGS), weights=put(BAGS + 1), **options
    ),
    "sum in another dtype": lambda table, put, **options: segred.sparse_segment_sum(
        table, put(INDICES), put(BAGS), dtype="float16", **options
    ),
    "max": lambda table, put, **options: segred.sparse_segment_max(table, put(INDICES), put(BAGS), **options),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_it_has_the_dense_gradients_bits(put, rng, name):
    dense, sparse = (put(wild(np.random.default_rng(1), (10, 8)), True) for _ in range(2))
    want, got = LOOKUPS[name](dense, put), LOOKUPS[name](sparse, put, sparse_grad=True)
    seed = put(wild(rng, want.shape)).to(want.dtype)
    want.backward(seed)
    got.backward(seed)
    assert torch.equal(got, want)
    assert sparse.grad.is_coalesced()
    assert sparse.grad.indices().tolist() == ([[3, 5]] if "Segments" in name else [[2, 6, 8]])
    assert_same_bits(segred.to_numpy(sparse.grad.to_dense()), segred.to_numpy(dense.grad))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
def test_it_trains_as_an_embedding_bag_does(put, rng, optimizer):
    ours, theirs = (put(wild(np.random.default_rng(1), (10, 8)), True) for _ in range(2))
    optimizer, indices, before = optimizer([ours, theirs], 0.01), put(INDICES).long(), ours.detach().clone()
    for _ in range(3):
        optimizer.zero_grad()
        segred.sparse_segment_mean(ours, indices, put(BAGS), sparse_grad=True).square().mean().backward()
        torch.nn.functional.embedding_bag(indices.view(-1, 4), theirs, sparse=True).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert (ours != before).any(1).nonzero().ravel().tolist() == [2, 6, 8]


def test_weights_complex_values_and_second_derivatives(put, rng):
    table, weights = put(wild(rng, (10, 2), np.complex128), True), put(wild(rng, len(BAGS), np.complex128), True)

    def gradients(**options):
        out = segred.sparse_segment_sum(table, put(INDICES), put(BAGS), weights=weights, **options)
        of_table, of_weights = torch.autograd.grad(out, (table, weights), out.detach(), create_graph=True)
        dense = of_table.to_dense()
        return of_table.is_sparse, dense, of_weights, *torch.autograd.grad(dense.abs().sum(), weights)

    (is_sparse, *got), (_, *wanted) = gradients(sparse_grad=True), gradients()
    assert is_sparse
    torch.testing.assert_close(got, wanted)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_the_graph_does_not_hold_the_gradient():
    table = torch.ones(5, 2, requires_grad=True)
    (segred.gather(table, torch.tensor([1, 1]), sparse_grad=True) ** 2).sum().backward(create_graph=True)
    table.grad, watched = None, weakref.ref(table)
    del table
    gc.collect()
    assert watched() is None


def test_its_cost_does_not_grow_with_the_table():
    table = torch.ones(2).expand(10**12, 2).requires_grad_()
    (gradient,) = torch.autograd.grad(segred.gather(table, [10**11, 3, 3], sparse_grad=True).sum(), table)
    assert (gradient.indices().tolist(), gradient.values().tolist()) == ([[3, 10**11]], [[2, 2], [1, 1]])


def test_indices_are_checked_against_the_table(put):
    table = put(np.float32([1, 2]), True)
    for bad in (-1, 2):
        with pytest.raises(IndexError, match=rf"indices\[1\] is {bad}"):
            segred.gather(table, put([1, bad]), sparse_grad=True)
        out = segred.gather(table, put([1, bad]), sparse_grad=True, validate=False)
        assert (out.tolist(), torch.autograd.grad(out.sum(), table)[0].to_dense().tolist()) == ([2, 0], [0, 1])
    out = segred.gather(table, put(np.int64([])), sparse_grad=True)
    assert torch.autograd.grad(out.sum(), table)[0]._nnz() == 0


def test_it_works_without_a_gradient_and_between_compiled_graphs():
    table = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert segred.gather(table, torch.tensor([2]), sparse_grad=True).tolist() == [1]
    torch.compile(
        lambda: segred.gather(table, torch.tensor([2]), sparse_grad=True).sum(), backend="aot_eager"
    )().backward()
    assert table.grad.indices().tolist() == [[2]]


def test_it_needs_a_tensor_and_the_first_axis():
    with pytest.raises(TypeError, match="sparse_grad=True needs params to be a PyTorch tensor, not of type ndarray"):
        segred.gather(np.ones(3), [0], sparse_grad=True)
    with pytest.raises(ValueError, match="sparse_grad=True needs axis 0"):
        segred.gather(torch.ones(3, 3), [0], 1, sparse_grad=True)
    with pytest.raises(TypeError, match="only in eager autograd"):
        torch.func.grad(lambda x: segred.gather(x, [0], sparse_grad=True).sum())(torch.ones(3))
