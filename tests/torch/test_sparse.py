"""PyTorch's sparse tensors, and segred's matrices in a module."""

import copy
import pickle

import numpy as np
import pytest
import torch
from operations import COLS, INDPTR, ROWS
from oracle import assert_same_bits, wild

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


@pytest.mark.parametrize("adjoint", [False, True])
def test_sparse_tensors_count_entries_in_stored_order(put, rng, adjoint):
    values, b, cotangent = wild(rng, 6), wild(rng, (4 if adjoint else 3, 2)), wild(rng, (3 if adjoint else 4, 2))
    forms = [
        (
            lambda v: torch.sparse_coo_tensor(put([ROWS, COLS]), v, (4, 3)),
            lambda v: segred.COO((v, ROWS, COLS), (4, 3)),
        ),
        (
            lambda v: torch.sparse_csr_tensor(put(INDPTR), put([0, 1, 0, 1, 2, 2]).int(), v, (4, 3)),
            lambda v: segred.CSR((v, [0, 1, 0, 1, 2, 2], INDPTR), (4, 3)),
        ),
        (
            lambda v: torch.sparse_csc_tensor(put([0, 2, 3, 6]), put([0, 2, 1, 0, 2, 3]), v, (4, 3)),
            lambda v: segred.COO((v, [0, 2, 1, 0, 2, 3], [0, 0, 1, 2, 2, 2]), (4, 3)),
        ),
    ]
    for theirs, ours in forms:
        out, pullback = segred.vjp(lambda v, b, ours=ours: segred.sparse_dense_matmul(ours(v), b, adjoint), values, b)
        tensors = put(values, True), put(b, True)
        product = segred.sparse_dense_matmul(theirs(tensors[0]), tensors[1], adjoint)
        for got, want in zip(
            (product, *torch.autograd.grad(product, tensors, put(cotangent))), (out, *pullback(cotangent)), strict=True
        ):
            assert_same_bits(segred.to_numpy(got), want)


def test_a_malformed_sparse_tensor(put):
    a, b = torch.sparse_csr_tensor(put([0, 2**40, 1]), put([0]), put([1.0]), (2, 1), check_invariants=False), put([1.0])
    with pytest.raises(ValueError, match=r"crow_indices\(\) must be sorted"):
        segred.sparse_dense_matmul(a, b)
    assert segred.sparse_dense_matmul(a, b, validate=False).shape == (2,)


def test_a_matrix_in_a_model(put):
    model = torch.nn.Module()
    model.values = torch.nn.Parameter(put(np.ones(6)))
    model.a = segred.COO((model.values, ROWS, COLS), (4, 3))
    with torch.inference_mode():
        segred.sparse_dense_matmul(model.a, put(np.ones(3)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        segred.sparse_dense_matmul(twin.a, put([1.0, 2.0, 4.0])).sum().backward()
        assert (model.values.grad, twin.values.grad.tolist()) == (None, [2, 1, 2, 4, 1, 4])


@pytest.mark.parametrize("compiles", [False, True])
def test_a_matrix_with_values_uses_the_parameter_in_hand(put, compiles):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.values = torch.nn.Parameter(put([1.0, 2.0]))
            self.a = segred.COO((self.values, [1, 0], [0, 0]), (2, 1))

        def forward(self, b):
            return segred.sparse_dense_matmul(self.a.with_values(self.values), b)

    layer, b = Layer(), put([1.0])
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    assert run(b).tolist() == [2, 1]
    layer.load_state_dict({"values": put([3.0, 4.0])}, assign=True)
    out = run(b)
    out.backward(put([1.0, 10.0]))
    assert (out.tolist(), layer.values.grad.tolist()) == ([4, 3], [10, 1])
    assert torch.func.functional_call(layer, {"values": put([5.0, 6.0])}, b).tolist() == [6, 5]
    exported = torch.export.export(layer, (b,)).module()
    exported.load_state_dict({"values": put([7.0, 8.0])})
    assert exported(b).tolist() == [8, 7]


def test_a_matrix_that_was_built_on_the_meta_device_keeps_its_indices(put):
    with torch.device("meta"):
        a = segred.COO((torch.ones(2), [1, 0], [0, 0]), (2, 1))
        assert segred.sparse_dense_matmul(a, torch.ones(1)).is_meta
    assert segred.sparse_dense_matmul(a.with_values(put([1.0, 2.0])), put([1.0])).tolist() == [2, 1]


def test_a_matrix_sees_updates_to_a_tensor(put):
    a = segred.COO((put([1.0, 2.0]), [1, 0], [0, 0]), (2, 1))
    for want in ([2, 1], [4, 2]):
        assert segred.sparse_dense_matmul(a, put([1.0])).tolist() == want
        a.values.mul_(2)
