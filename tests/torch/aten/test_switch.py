"""`segred.torch.enable` itself, and all that PyTorch does around a routed kernel."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits, wild
from processes import python

import segred.torch
from segred.torch import disable, enable

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:.*beta:UserWarning")]


def saturating_sum(x):
    """A running float32 total stays at 2**24."""
    return x.new_full((1,), 2.0**24).index_add_(0, torch.zeros(len(x), dtype=torch.int64, device=x.device), x)


def is_routed():
    return saturating_sum(torch.ones(1023)).item() > 2**24


def test_a_block_restores_the_earlier_state():
    assert not is_routed()
    with enable():
        assert is_routed()
        with enable("cuda"):
            assert not is_routed()
        with pytest.raises(ZeroDivisionError), enable([torch.device("cpu")]):
            disable()
            assert not is_routed()
            raise ZeroDivisionError
        assert is_routed()
    assert not is_routed()
    enable()
    enable()
    assert is_routed()
    disable()
    assert not is_routed()


@pytest.mark.parametrize("devices", ["mps", ["cpu", "cuda:0"], torch.device("cuda", 0), None, True])
def test_bad_devices_change_nothing(devices):
    with pytest.raises(ValueError, match="devices must be 'cpu', 'cuda' or a sequence"):
        enable(devices)
    assert not is_routed()


def test_other_threads_are_routed(switch):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: is_routed(), range(40)))


def test_a_kernel_outlives_the_block_in_which_another_thread_found_it():
    toggling = """
        import threading, time, torch, segred.torch
        x, ids, rows, errors = torch.zeros(100, 8), torch.arange(1000) % 100, torch.ones(1000, 8), []
        threading.excepthook = errors.append
        def work():
            while blocks:
                x.index_add_(0, ids, rows)
        with segred.torch.enable():
            x.index_add_(0, ids, rows)
        blocks, thread = 300, threading.Thread(target=work)
        thread.start()
        while blocks:
            with segred.torch.enable():
                blocks -= 1
                time.sleep(0.001)
        thread.join()
        print(errors)
    """
    assert python(toggling).strip() == "[]"


@pytest.mark.parametrize("rows", [6, 6000], ids=["all named", "few named"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 0],
        lambda x: x[1::2, 1:3],
        lambda x: x.permute(0, 2, 1)[:, ::2],
        lambda x: x.transpose(0, 1)[0],
    ],
)
def test_an_update_of_a_view_changes_only_what_it_names(put, rng, switch, view, rows):
    whole, ids = wild(rng, (rows, 4, 3)), np.array([2, 0, 2, 2])
    values, tensor = wild(rng, (4, *view(torch.from_numpy(whole)).shape[1:])), put(whole)
    target, version = view(tensor), tensor._version
    assert target.index_add_(0, put(ids), put(values)) is target
    assert tensor._version == version + 1
    np.add.at(view(torch.from_numpy(whole)).numpy(), ids, values)
    assert_same_bits(segred.to_numpy(tensor), whole)


UPDATES = {
    "index_add_": lambda x, ids, values: x.index_add_(0, ids, values[: len(ids) * x[0].numel()].view(-1, *x.shape[1:])),
    "index_put_": lambda x, ids, values: x.index_put_(
        (ids,), values[: x[0].numel()].view(x.shape[1:]), accumulate=True
    ),
    "put_": lambda x, ids, values: x.put_(ids * 3 - 2, values[: len(ids)], accumulate=True),
    "scatter_add_": lambda x, ids, values: x.scatter_add_(
        0, ids.view(-1, *[1] * (x.ndim - 1)).repeat(1, *[2] * (x.ndim - 1)), values.view(-1, *[2] * (x.ndim - 1))
    ),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.unfold(0, 3, 1),
        lambda x: x.view(9, 3, 9, 27).permute(0, 3, 1, 2),
        lambda x: x.view(9, 9, 9, 9)[:, :4, :4, :4].transpose(0, 2),
        lambda x: x.view([3] * 8),
    ],
    ids=["windows", "channels last", "sliced", "eight axes"],
)
def test_an_update_reaches_each_element_of_memory_as_pytorchs_does(put, rng, outcomes, view, name):
    ids, values, want = np.array([2, 0, 2, 1]), rng.integers(1, 99, 2**14).astype(np.float32), torch.zeros(3**8)
    UPDATES[name](view(want), torch.from_numpy(ids), torch.from_numpy(values))
    got = put(np.zeros(3**8, np.float32))
    with enable(got.device.type):
        UPDATES[name](view(got), put(ids), put(values))
    assert got.tolist() == want.tolist()
    assert outcomes == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: x.index_add(0, ids, ids, alpha=2.0),
        lambda x, ids: x.char().index_add(0, ids, ids.char(), alpha=300),
        lambda x, ids: torch.index_add(x[:3], 0, ids, torch.ones(3), out=x[1:4]),
        lambda x, ids: (view := x[::2]).index_add_(0, ids, view),
        lambda x, ids: x.view(2, 3).T.put_(ids - 7, x[:3].clone(), accumulate=True),
        lambda x, ids: torch.bincount(ids + 2**50, x[:3]),
    ],
)
def test_errors_that_pytorchs_samples_lack(call):
    with pytest.raises((RuntimeError, IndexError)) as own:
        call(torch.zeros(6), torch.tensor([0, 1, 0]))
    with enable(), pytest.raises(own.type, match=re.escape(str(own.value).splitlines()[0])):
        call(torch.zeros(6), torch.tensor([0, 1, 0]))


@pytest.mark.parametrize(("dtype", "high"), [(torch.float16, 1000), (torch.float32, 1e38)])
def test_a_histogram_keeps_values_whose_steps_would_overflow(switch, dtype, high):
    counts = torch.histc(torch.tensor([0, 0.705, 0.905, 1], dtype=dtype) * high, 100)
    assert counts.nonzero().ravel().tolist() == [0, 70, 90, 99]


@pytest.mark.cuda
def test_a_routed_operator_does_not_swallow_a_deferred_error(switch):
    x, ids = torch.ones(2, device="cuda"), torch.tensor([0, 1], device="cuda")
    segred.unsorted_segment_sum(x, ids, 1, validate="deferred")
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="unsorted_segment_sum"):
        x.index_add(0, ids, x)


def test_an_update_runs_once_as_its_sizes_change(put, rng, switch, fresh_plans):
    for rows, count in rng.choice([1, 2, 3, 300, 2000, 40_000], (24, 2)).tolist():
        ids = rng.integers(0, rows, count)
        got = put(np.zeros((rows, 2), np.float32)).index_add_(0, put(ids), put(np.float32(1)).expand(count, 2))
        assert got[:, 1].tolist() == np.bincount(ids, minlength=rows).tolist()


def test_an_update_of_a_large_table_takes_no_memory_of_its_size(switch):
    table, update = torch.zeros(1_000_000, 4), (0, torch.tensor([5, 999_999, 5]), torch.ones(3, 4))
    table.index_add_(*update).index_add_(*update)  # the second call compiles the plan
    tracemalloc.start()
    table.index_add_(*update)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    assert table[[5, 999_999], 0].tolist() == [6, 3]


@pytest.mark.parametrize(
    "indices",
    [
        lambda i: (None, i([2, -1, 2])),
        lambda i: (i([[0], [1]]), i([1, 1, 0])),
        lambda i: (i([0, 0]), None, i([-1, 3])),
        lambda i: (None, i(1), i([3, 3])),
        lambda i: (i(1),),
        lambda i: (i([[True, False, True], [False, False, True]]), i([0])),
        lambda i: (None, torch.tensor([0, 0])),
    ],
)
def test_advanced_indexing(put, rng, outcomes, indices):
    x, key = put(wild(rng, (2, 3, 4)), True), tuple(slice(None) if each is None else each for each in indices(put))
    seed = put(wild(rng, x[key].shape))
    (want,) = torch.autograd.grad(x[key], x, seed)
    with enable(x.device.type):
        torch.testing.assert_close(torch.autograd.grad(x[key], x, seed)[0], want)
    assert all(outcomes)


def test_an_out_is_resized_and_may_be_the_input(put, switch):
    x, update = put(np.float32([1, 2])), (0, put([1, 1]), put(np.float32([4, 8])))
    with pytest.warns(UserWarning, match="resized"):
        assert torch.index_add(x, *update, out=put(np.float32([0, 0, 0]))).tolist() == [1, 14]
    assert torch.scatter_add(x, *update, out=x) is x
    assert x.tolist() == [1, 14]


def test_conjugate_and_negative_views(put, switch):
    x, source, ids = put(np.complex64([1 + 1j, 2j])), put(np.complex64([4j, 8])), put([0, 0])
    assert x.conj().index_add(0, ids, source.conj()).tolist() == [9 - 5j, -2j]
    x.conj().index_add_(0, ids, source)
    assert x.tolist() == [9 - 3j, 2j]
    assert x.real.index_add(0, ids, source.conj().imag).tolist() == [5, 0]


def test_autocast_inference_mode_and_subclasses(put, switch):
    class Tagged(torch.Tensor):
        pass

    x, ids, source = put(np.float32([1, 2])), put([1, 1]), put(np.float32([4, 8]))
    with torch.autocast(x.device.type, torch.bfloat16), torch.inference_mode():
        got = x.as_subclass(Tagged).index_add(0, ids, source.as_subclass(Tagged))
    assert (type(got), got.dtype, got.is_inference(), got.tolist()) == (Tagged, torch.float32, True, [1, 14])


def test_other_types_go_to_pytorch(outcomes):
    x, ids = torch.zeros(2, dtype=torch.complex32), torch.tensor([1, 1])
    with enable():
        assert x.index_add(0, ids, torch.ones_like(x)).cfloat().tolist() == [0, 2]
    assert outcomes == [False]


def test_second_derivatives_and_torch_func(put, rng, switch):
    ids, (base, source) = put([2, 0, 2]), (put(rng.uniform(1, 2, (3, 2)), True) for _ in range(2))

    def f(base, source):
        return base.index_add(0, ids, source[ids] ** 2).scatter_reduce(0, ids[:, None].expand(3, 2), source, "mean")

    assert torch.autograd.gradcheck(f, (base, source), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, (base, source), fast_mode=True)
    got = torch.func.hessian(lambda source: f(base, source).square().sum())(source)
    disable()
    torch.testing.assert_close(got, torch.func.hessian(lambda source: f(base, source).square().sum())(source))


def test_inductors_code_reaches_the_kernels(put, rng, switch, deterministic_algorithms):
    ids, table = np.zeros(700, np.int64), wild(rng, (2, 8))

    def messages(table, ids, weights):
        return torch.zeros_like(table).index_add(0, ids, table[ids] * weights)

    weights, seed, zeros = wild(rng, (700, 8)), wild(rng, (2, 8)), np.zeros_like(table)
    out = torch.compile(messages, fullgraph=True)(leaf := put(table, True), put(ids), put(weights))
    out.backward(put(seed))
    for got, rows in (out, table), (leaf.grad, seed):
        assert_same_bits(segred.to_numpy(got), oracle.scatter_reduce(zeros, ids[:, None], rows[ids] * weights))


def test_dynamo_does_not_follow_a_frame_that_it_gave_up_on_into_a_kernel(switch):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def f(x):
        return torch.compiler.disable(saturating_sum, recursive=False)(x)

    assert f(torch.ones(1023)).item() > 2**24
    assert not graphs


@pytest.mark.cuda
def test_a_step_can_be_captured_and_so_never_waits(rng, switch):
    ids, source = torch.zeros(600, dtype=torch.int64, device="cuda"), torch.ones(600, 8, device="cuda")
    small, large = torch.ones(5, 8, device="cuda", requires_grad=True), torch.zeros(50_000, 8, device="cuda")

    def step():
        rows = small[ids] + torch.nn.functional.embedding(ids, small, scale_grad_by_freq=True)
        large.zero_().index_add_(0, ids, source).index_put_((ids, ids), source[:, 0], accumulate=True)
        return *torch.autograd.grad(rows, small, source), large[:5].clone(), torch.histc(source, 4, -1, 1)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    ids.copy_(torch.tensor(rng.integers(0, 5, 600)))
    source.copy_(torch.tensor(wild(rng, (600, 8))))
    graph.replay()
    assert all(map(torch.equal, [each.clone() for each in results], step()))


@pytest.mark.cuda
def test_a_bad_index_on_a_gpu_is_a_device_side_assertion():
    printed = python(
        "import torch, segred.torch; segred.torch.enable('cuda')",
        "x = torch.zeros(3, device='cuda')",
        "try: x.index_add_(0, torch.tensor([3]).cuda(), x[:1] + 1); torch.cuda.synchronize()",
        "except RuntimeError as error: print(error)",
    )
    assert "device-side assert" in printed
