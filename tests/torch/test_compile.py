"""`torch.compile` and `torch.export`."""

import numpy as np
import pytest
import scipy.sparse
import torch
from operations import COLS, INDPTR
from oracle import bfloat16, wild
from processes import python
from torch.fx.experimental.proxy_tensor import make_fx

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


def test_one_compilation_serves_every_size(put, rng):
    graphs = []

    def layer(nodes, sources, edges):
        return segred.unsorted_segment_mean(segred.gather(nodes, sources), edges, nodes.shape[0])

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for count in (5, 6, 7, 8):
        nodes, sources = put(wild(rng, (count, 3)), True), put(rng.integers(0, count, 3 * count))
        arguments = nodes, sources, segred.Segments(put(rng.integers(0, count, 3 * count)), count)
        got, want = (torch.autograd.grad(each(*arguments).square().sum(), nodes)[0] for each in (compiled, layer))
        assert torch.equal(got, want)
    assert len(graphs) <= 2


def test_compiled_code_with_matrices_lists_and_ndarrays(put):
    a = segred.CSR((put(np.ones(6), True), COLS, INDPTR), (4, 3))
    segments = segred.Segments([1, 1, 0, 1])

    def f(b):
        return segred.segment_sum(segred.segment_sum(segred.sparse_dense_matmul(a, b), segments), [0, 0])

    torch.compile(f, fullgraph=True, backend="aot_eager")(put([1.0, 2.0, 4.0])).backward()
    assert a.values.grad.tolist() == [2, 1, 2, 4, 1, 4]


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    "count", [lambda ids: None, lambda ids: np.int64(3), lambda ids: ids.max() + 1, lambda ids: int(ids.max()) + 1]
)
def test_compiled_code_takes_any_form_of_count(put, fullgraph, count):
    compiled = torch.compile(
        lambda x, ids: segred.segment_mean(x, ids, count(ids)), fullgraph=fullgraph, backend="aot_eager"
    )
    x = put([1.0, 2.0, 4.0], True)
    compiled(x, put([0, 0, 2])).square().sum().backward()
    assert x.grad.tolist() == [1.5, 1.5, 8]


def test_other_libraries_matrices_break_the_graph(put):
    for a in (put(np.eye(2)).to_sparse_csr(), scipy.sparse.eye_array(2)):
        compiled = torch.compile(lambda b, a=a: segred.sparse_dense_matmul(a, b * 2), backend="aot_eager")
        assert compiled(put([1.0, 2.0])).tolist() == [2, 4]


def test_an_exported_graph_has_a_backward_pass_and_refuses_forward_mode(put):
    class Total(torch.nn.Module):
        def forward(self, x, ids):
            return segred.segment_sum(x, ids, 1)

    x, ids = put([1.0, 2.0], True), put([0, 0])
    exported = torch.export.export(Total(), (x, ids)).module()
    assert torch.autograd.grad(exported(x, ids), x)[0].tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: exported(x, ids), (x,), (x,))


@pytest.mark.parametrize("options", [{}, {"validate": False}, {"validate": False, "deterministic": True}], ids=str)
def test_only_calls_that_never_wait_may_enter_a_cuda_graph(options):
    def f(x, ids):
        return segred.unsorted_segment_sum(x, ids, 2, **options)

    with torch._subclasses.FakeTensorMode():
        arguments = torch.empty(3, device="cuda"), torch.empty(3, dtype=int, device="cuda")
        graph = make_fx(f)(*arguments).graph
    ours = [node.target for node in graph.nodes if "segred" in str(node.target)]
    assert {torch.Tag.cudagraph_unsafe in op.tags for op in ours} == {len(options) < 2}


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_the_setting_reaches_compiled_code_and_its_gradient(settings, monkeypatch, backend):
    def f(x):
        return segred.gather(x, torch.tensor([0, 0]))

    f, x = torch.compile(f, fullgraph=True, backend=backend) if backend else f, torch.ones(1, requires_grad=True)
    for flag in (True, False, True):
        settings.clear()
        with segred.deterministic_mode(flag):
            out = f(x)
        with segred.deterministic_mode(not flag):
            out.sum().backward()
        assert settings == [flag, flag]
    f(x)
    assert settings[-1]
    monkeypatch.setenv("TF_DETERMINISTIC_OPS", "0")
    for variable, by_torch, want in (("", False, False), ("", True, True), ("0", True, False), ("1", False, True)):
        monkeypatch.setenv("SEGRED_DETERMINISTIC", variable)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda by_torch=by_torch: by_torch)
        f(x)
        assert settings[-1] == want


@pytest.mark.parametrize("dtype", [torch.bfloat16, bfloat16, "bfloat16", np.float16, np.dtype("f2")], ids=repr)
def test_any_spelling_of_dtype_in_compiled_code(put, dtype):
    def f(x):
        return segred.segment_sum(x, [0, 0], dtype=dtype)

    for function in (f, torch.compile(f, fullgraph=True, backend="aot_eager")):
        x = put([1 + 2.0**-12, -1], True)
        out = function(x)
        out.backward()
        assert (out.element_size(), out.tolist(), x.grad.tolist()) == (2, [0], [1, 1])


def test_a_tensors_first_use_may_be_in_compiled_code():
    assert python("""
        import segred, torch
        f = torch.compile(lambda x: segred.segment_sum(x, [0, 0]), fullgraph=True, backend="aot_eager")
        print(f(torch.ones(2)).item())
    """).split() == ["2.0"]


def test_a_segments_alone_makes_a_result_a_tensor(put):
    def counts(segments):
        return segments.counts.float() + segred.unsorted_segment_sum(1, segments)

    got = torch.compile(counts, backend="aot_eager", fullgraph=True)(segred.Segments(put([0, 2, 0])))
    assert got.tolist() == [4, 0, 2]
