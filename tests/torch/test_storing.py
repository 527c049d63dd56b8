"""Exported programs, compiled packages and checkpoints open in a new process that imports `segred.torch`."""

import json

import numpy as np
import pytest
import torch
from oracle import bfloat16
from processes import python

import segred
import segred.torch

X, IDS = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([1, 0, 1])


class Model(torch.nn.Module):
    def forward(self, x, ids):
        return segred.segment_mean(segred.unsorted_segment_sum(x, ids, 2), ids[1:], 2) * 2


def test_a_new_process_loads_a_program_and_a_compiled_package(tmp_path):
    program = torch.export.export(Model(), (X, IDS))
    torch.export.save(program, tmp_path / "program.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    printed = python(f"""
        import torch, segred.torch
        x, ids = torch.tensor({X.tolist()}), torch.tensor({IDS.tolist()})
        print(torch.export.load("{tmp_path}/program.pt2").module()(x, ids).tolist())
        print(torch._inductor.aoti_load_package("{tmp_path}/package.pt2")(x, ids).tolist())
    """)
    assert printed.splitlines() == ["[4.0, 10.0]"] * 2


def test_a_program_holds_named_parameters_and_a_version_and_no_error_text():
    nodes = torch.export.export(Model(), (X, IDS)).graph.nodes
    form, sizes, tensors = [node.args for node in nodes if node.target is torch.ops.segred.primitive.default][-1]
    rule = {"is": "rule", "argument": "segment_ids", "function": "segment_mean", "validate": True, "ascending": True}
    assert json.loads(form) == {
        "format": 2,
        "is": "reduce",
        "operation": "mean",
        "data": {"array": 0},
        "dtype": {"dtype": "float32"},
        "by": {"is": "ids", "values": {"array": 1}, "bound": {"size": 0}, "rule": rule},
        "axis": 0,
        "deterministic": {"array": 2},
    }
    with pytest.raises(ValueError, match="later release of segred"):
        torch.ops.segred.primitive(form.replace('"format":2', '"format":3'), sizes, [X] * len(tensors))


@pytest.mark.parametrize("values", [X, X.numpy(), X.numpy().astype(bfloat16)], ids=["tensor", "ndarray", "bfloat16"])
def test_torch_load_reads_the_three_classes_by_default(tmp_path, values):
    stored = (
        segred.Segments(IDS),
        segred.COO((values, [1, 0, 1], [0, 0, 0]), (2, 1)),
        segred.CSR((values, [0, 0, 0], [0, 1, 3]), (2, 1)),
    )
    torch.save(stored, tmp_path / "stored.pt")
    segments, coo, csr = torch.load(tmp_path / "stored.pt")
    assert segred.unsorted_segment_sum(X, segments).tolist() == [2, 5]
    assert [segred.sparse_dense_matmul(a, np.float32([1])).tolist() for a in (coo, csr)] == [[2, 5], [1, 6]]
    assert type(coo.values) is type(values) and coo.values.dtype == values.dtype


def test_torch_load_is_not_opened_to_numpys_classes():
    assert not [each for each in torch.serialization.get_safe_globals() if "numpy" in str(each)]
