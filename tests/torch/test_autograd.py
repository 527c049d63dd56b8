"""Higher derivatives, `vmap`, and what a backward pass keeps."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


def test_hessians_in_every_order_of_modes(put):
    def product(x):
        return segred.segment_prod(x, [0, 0, 0])[0]

    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert outer(inner(product))(put([2.0, 0.0, 5.0])).tolist() == [[0, 5, 0], [5, 0, 2], [0, 2, 0]]


def test_vmap_over_ids(put):
    ids, data = put([[0, 1, 1], [1, 0, 0]]), put([1.0, 2.0, 4.0])
    assert torch.vmap(lambda ids: segred.unsorted_segment_sum(data, ids, 2))(ids).tolist() == [[1, 6], [6, 1]]
    with pytest.raises(ValueError, match="num_segments must be given"):
        torch.vmap(lambda ids: segred.unsorted_segment_sum(data, ids))(ids)


def test_a_gradient_survives_changes_to_host_operands(put):
    x, ids = put([1.0, 2.0], True), np.array([1, 0])
    out = segred.unsorted_segment_sum(x, ids)
    ids[:] = 0
    assert torch.autograd.grad(out, x, put([1.0, 10.0]))[0].tolist() == [10, 1]
    with pytest.raises(TypeError, match="weights is a list of arrays that are traced"):
        segred.unsorted_segment_sum(x, ids, weights=list(x))


def test_a_sum_holds_on_to_neither_its_data_nor_its_result(put):
    x = put([1.0, -2.0], True)
    data = x * 1
    out = segred.segment_sum(data, [0, 1])
    data.zero_()
    out.relu_().sum().backward()
    assert x.grad.tolist() == [1, 0]
    data.untyped_storage().resize_(64)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmaxs_hessian_needs_no_number_of_segments(name):
    x, ours = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64), getattr(segred, f"segment_{name}")
    want = torch.func.hessian(lambda x: getattr(torch, name)(x, 0))(x)
    torch.testing.assert_close(torch.func.hessian(lambda x: ours(x, [0, 0, 0]))(x), want)
    torch.testing.assert_close(torch.func.jacrev(torch.func.jacfwd(lambda x: ours(x, [0, 0, 0])))(x), want)


def test_a_checkpoint_around_a_gradient_of_zeros():
    image, boxes = torch.ones(1, 2, 2, 1, requires_grad=True), torch.tensor([[0.0, 0, 1, 1]], requires_grad=True)
    crops = checkpoint(segred.crop_and_resize, image, boxes, torch.tensor([0]), (2, 2), "nearest", use_reentrant=False)
    crops.sum().backward()
    assert (image.grad.sum(), boxes.grad.tolist()) == (4, [[0, 0, 0, 0]])


def test_a_plan_hides_no_change_in_the_layout_of_a_transposed_operand():
    identity, values = segred.COO((torch.ones(2), [0, 1], [0, 1]), (2, 2)), torch.arange(12.0)
    for b in [values[:6].reshape(2, 3).T, values.reshape(3, 4)[:, :2], values[:2].expand(3, 2)] * 3:
        assert torch.equal(segred.sparse_dense_matmul(identity, b.detach().requires_grad_(), adjoint_b=True), b.T)
