"""Tensors as operands and results: kinds, views, autocast and errors."""

import numpy as np
import pytest
import scipy.sparse
import torch
from operations import UNSORTED
from oracle import assert_same_bits, reduce, wild

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


def test_the_result_is_the_datas_kind_unless_a_gradient_would_be_lost():
    data, weights = np.array([1.0, 2.0]), torch.ones(2, requires_grad=True)
    assert isinstance(segred.segment_sum(data, torch.tensor([0, 0]), weights=weights.detach()), np.ndarray)
    segred.segment_sum(data, [0, 0], weights=weights).backward()
    assert weights.grad.tolist() == [1, 2]
    assert segred.sparse_dense_matmul(scipy.sparse.eye_array(2), torch.ones(2, dtype=float)).tolist() == [1, 1]
    with pytest.raises(TypeError, match="fill_value is traced or needs a gradient"):
        segred.segment_max(data, [0, 2], fill_value=weights[0])


def test_views_and_lazy_conjugates(put, rng):
    data = wild(rng, (3, 6), np.complex64)
    for tensor, array in (
        (put(data).T.conj(), data.T.conj()),
        (put(data).conj().imag.T, -data.imag.T),
        (put(data[0, 0]).expand(6, 3), np.full((6, 3), data[0, 0])),
    ):
        assert_same_bits(
            segred.to_numpy(segred.unsorted_segment_sum(tensor, UNSORTED)), reduce("sum", array, UNSORTED, 3)
        )


def test_autocast_leaves_the_types_alone(put):
    layer = torch.nn.Linear(3, 3).to(put(0).device)
    with torch.autocast(put(0).device.type, torch.bfloat16):
        out = segred.unsorted_segment_sum(
            layer(put(np.ones((6, 3), np.float32))), UNSORTED, weights=layer.bias.repeat(2)
        )
    out.sum().backward()
    assert (out.dtype, layer.bias.grad.dtype) == (torch.bfloat16, torch.float32)


def test_errors_keep_their_types(put):
    with pytest.raises(IndexError, match=r"segment_ids\[1\] is 5"):
        segred.unsorted_segment_sum(put([1.0, 2.0], True), put([0, 5]), 3)
    with pytest.raises(TypeError, match="data must be a dense tensor"):
        segred.segment_sum(put([1.0]).to_sparse(), [0])
    assert segred.segment_sum(torch.ones(2, 3, device="meta"), torch.zeros(2, dtype=int, device="meta"), 5).shape == (
        5,
        3,
    )
