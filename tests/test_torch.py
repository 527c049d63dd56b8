import copy
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import assert_same_bits, bfloat16, reduce, wild
from programs import ALL_PROGRAMS, COLS, INDPTR, PROGRAMS, ROWS, UNSORTED, by_vjp, hard_arguments
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def put(request):
    def put(array, requires_grad=False):
        array = np.array(array)
        tensor = (
            torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
            if array.dtype == bfloat16
            else torch.from_numpy(array)
        )
        tensor = tensor.to(request.param)
        return tensor.requires_grad_() if requires_grad else tensor

    torch.compiler.reset()
    return put


def assert_matches_vjp(program, function, dtype, put, rng):
    arguments = hard_arguments(program, dtype, rng)
    cotangent, wanted = by_vjp(program, arguments, rng)
    tensors = [put(each, requires_grad=True) for each in arguments]
    out = function(*tensors)
    assert out.device == tensors[0].device
    gradients = torch.autograd.grad(out, tensors, put(cotangent.conj()))
    for got, want in zip((out, *(each.conj() for each in gradients)), wanted, strict=True):
        assert_same_bits(segred.to_numpy(got), want)


@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_eager_has_the_bits_of_numpy(put, rng, name):
    program = ALL_PROGRAMS[name]
    assert_matches_vjp(program, program.bound(put), np.float32, put, rng)


@pytest.mark.parametrize("dtype", [bfloat16, np.complex64])
@pytest.mark.parametrize("name", ["mean, weighted", "COO, both adjoints"])
def test_other_types(put, rng, name, dtype):
    assert_matches_vjp(PROGRAMS[name], PROGRAMS[name].bound(put), dtype, put, rng)


@pytest.mark.parametrize("name", ALL_PROGRAMS)
@pytest.mark.sampled(3)
def test_compiled_has_the_bits_of_numpy(put, rng, name):
    program, device = ALL_PROGRAMS[name], put(0).device
    function = program.bound(lambda array: torch.from_numpy(array).to(device))
    backend = "inductor" if name in ("mean, weighted", "COO, adjoint b", "unique") else "aot_eager"
    assert_matches_vjp(program, torch.compile(function, fullgraph=True, backend=backend), np.float32, put, rng)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(4)
def test_gradcheck(put, name):
    program = PROGRAMS[name]
    function, tensors = program.bound(put), [put(each, True) for each in program.arguments(np.float64)]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)
    if program.takes_complex:
        tensors = [put(each, True) for each in program.arguments(np.complex128)]
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", ALL_PROGRAMS)
@pytest.mark.sampled(3)
def test_torch_func(put, name):
    program = ALL_PROGRAMS[name]
    function, tensors = program.bound(put), [put(each) for each in program.arguments(np.float32)]
    for which in range(len(tensors)):
        forward, backward = (jacobian(function, which)(*tensors) for jacobian in (torch.func.jacfwd, torch.func.jacrev))
        torch.testing.assert_close(forward, backward)
        assert forward.any() or (name, which) == ("nearest", 1)
        batch, axes = (
            torch.stack([tensors[which], tensors[which] * 0.75], -1),
            tuple(-1 if i == which else None for i in range(len(tensors))),
        )

        def swapped(value, which=which):
            return [value if i == which else each for i, each in enumerate(tensors)]

        assert torch.equal(
            torch.vmap(function, axes)(*swapped(batch)),
            torch.stack([function(*swapped(each)) for each in batch.unbind(-1)]),
        )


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


@pytest.mark.parametrize("name", ["mean, weighted", "max", "CSR", "Segments", "unique", "crop"])
@pytest.mark.sampled(2)
def test_opcheck(put, name):
    program, calls = ALL_PROGRAMS[name], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * ("segred" in str(op)))
            return op(*args, **kwargs or {})

    with Recorder():
        program.bound(put)(*(put(each, True) for each in program.arguments(np.float32))).sum().backward()
    assert len(calls) > 1
    for op, (form, sizes, tensors) in calls[:3]:
        tensors = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in tensors]
        torch.library.opcheck(op, (form, sizes, tensors))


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


def test_a_gradient_survives_changes_to_host_operands(put):
    x, ids = put([1.0, 2.0], True), np.array([1, 0])
    out = segred.unsorted_segment_sum(x, ids)
    ids[:] = 0
    assert torch.autograd.grad(out, x, put([1.0, 10.0]))[0].tolist() == [10, 1]
    with pytest.raises(TypeError, match="weights is a list of arrays that are traced"):
        segred.unsorted_segment_sum(x, ids, weights=list(x))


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


def test_a_sum_holds_on_to_neither_its_data_nor_its_result(put):
    x = put([1.0, -2.0], True)
    data = x * 1
    out = segred.segment_sum(data, [0, 1])
    data.zero_()
    out.relu_().sum().backward()
    assert x.grad.tolist() == [1, 0]
    data.untyped_storage().resize_(64)


def test_autocast_leaves_the_types_alone(put):
    layer = torch.nn.Linear(3, 3).to(put(0).device)
    with torch.autocast(put(0).device.type, torch.bfloat16):
        out = segred.unsorted_segment_sum(
            layer(put(np.ones((6, 3), np.float32))), UNSORTED, weights=layer.bias.repeat(2)
        )
    out.sum().backward()
    assert (out.dtype, layer.bias.grad.dtype) == (torch.bfloat16, torch.float32)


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, bfloat16, "bfloat16", np.float16, np.dtype("f2")], ids=repr)
def test_any_spelling_of_dtype_in_compiled_code(put, dtype):
    def f(x):
        return segred.segment_sum(x, [0, 0], dtype=dtype)

    for function in (f, torch.compile(f, fullgraph=True, backend="aot_eager")):
        x = put([1 + 2.0**-12, -1], True)
        out = function(x)
        out.backward()
        assert (out.element_size(), out.tolist(), x.grad.tolist()) == (2, [0], [1, 1])


@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_nothing_holds_a_tensor_until_the_collector_runs(put, no_collector, name):
    program, watched = ALL_PROGRAMS[name], []

    def watch(tensor):
        watched.append(weakref.ref(tensor))
        return tensor

    for trains in (False, True):
        arguments = (watch(put(each, trains)) for each in program.arguments(np.float32))
        out = watch(program.function(lambda array: watch(put(array)), *arguments))
        if trains:
            out.sum().backward()
        del out
    assert not [each for each in watched if each() is not None]


def test_a_matrix_sees_updates_to_a_tensor(put):
    a = segred.COO((put([1.0, 2.0]), [1, 0], [0, 0]), (2, 1))
    for want in ([2, 1], [4, 2]):
        assert segred.sparse_dense_matmul(a, put([1.0])).tolist() == want
        a.values.mul_(2)


def test_errors_keep_their_types(put):
    with pytest.raises(IndexError, match=r"segment_ids\[1\] is 5"):
        segred.unsorted_segment_sum(put([1.0, 2.0], True), put([0, 5]), 3)
    with pytest.raises(TypeError, match="data must be a dense tensor"):
        segred.segment_sum(put([1.0]).to_sparse(), [0])
    assert segred.segment_sum(torch.ones(2, 3, device="meta"), torch.zeros(2, dtype=int, device="meta"), 5).shape == (
        5,
        3,
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmaxs_hessian_needs_no_number_of_segments(name):
    x, ours = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64), getattr(segred, f"segment_{name}")
    want = torch.func.hessian(lambda x: getattr(torch, name)(x, 0))(x)
    torch.testing.assert_close(torch.func.hessian(lambda x: ours(x, [0, 0, 0]))(x), want)
    torch.testing.assert_close(torch.func.jacrev(torch.func.jacfwd(lambda x: ours(x, [0, 0, 0])))(x), want)
