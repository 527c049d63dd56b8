"""What users stored with earlier releases opens whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import assert_same_bits

import segred
import segred.torch

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"
ARRAYS = dict(np.load(FORMAT_1 / "arrays.npz"))


def test_pickles():
    stored, x = pickle.loads((FORMAT_1 / "objects.pickle").read_bytes()), ARRAYS["input 0"]
    for name, ids in ("Segments", [[2, 0, -1], [2, 0, 2]]), ("Segments from offsets", [0, 0, 2, 2, 2, 3]):
        data = x.reshape(*np.shape(ids), 3)
        assert_same_bits(segred.unsorted_segment_sum(data, stored[name]), segred.unsorted_segment_sum(data, ids, 4))
    for name, rows in ("CSR", [0, 0, 2, 2, 2, 3]), ("COO", [2, 0, 2, 0, 2, 3]):
        want = segred.unsorted_segment_sum(x[[1, 0, 1, 2, 0, 2]], rows, weights=x[:, 0])
        assert type(stored[name]).__name__ == name
        assert_same_bits(segred.sparse_dense_matmul(stored[name], x[:3]), want)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch 2.11 wrote them")
@pytest.mark.parametrize("name", ["sums", "statistics", "matmul_and_crops"])
def test_exported_programs(name):
    inputs = [torch.from_numpy(ARRAYS[f"input {i}"]) for i in range(4)]
    results = torch.export.load(FORMAT_1 / f"{name}.pt2").module()(*inputs)
    assert len(results) == sum(key.startswith(name) for key in ARRAYS)
    for i, result in enumerate(results):
        got, want = result.numpy(), ARRAYS[f"{name} {i}"]
        if name == "statistics":  # their last bits may change between releases
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
        else:
            assert_same_bits(got, want)
