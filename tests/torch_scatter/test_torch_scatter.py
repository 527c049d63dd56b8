"""torch_scatter's results, from a plain loop over its rules and from small cases."""

import inspect
import itertools
import math

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits, wild

import segred
from segred import torch_scatter

pytestmark = pytest.mark.torch
INF, NAN = math.inf, math.nan


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def tensor(request):
    return lambda values, **options: torch.tensor(values, device=request.param, **options)


def by_loop(function, src, index, dim, size):
    """Apply a function to each group's elements and their places."""
    src, index = np.moveaxis(src, dim, -1), np.moveaxis(np.broadcast_to(index, src.shape), dim, -1)
    out = np.empty((*src.shape[:-1], size))
    for *line, position in itertools.product(*map(range, out.shape)):
        places = np.flatnonzero(index[*line] == position)
        out[*line, position] = function(src[*line][places], places)
    return np.moveaxis(out, -1, dim)


RULES = {
    "sum": lambda x, _: x.sum(),
    "mul": lambda x, _: x.prod(),
    "mean": lambda x, _: x.sum() / max(len(x), 1),
    "min": lambda x, _: x.min() if len(x) else 0,
    "max": lambda x, _: x.max() if len(x) else 0,
    "std": lambda x, _: math.sqrt(len(x) and x.var() * len(x) / (max(len(x) - 1, 1) + 1e-6)),
    "logsumexp": lambda x, _: np.log(np.exp(x).sum()) if len(x) else 0,
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("given", "lined_up"), [((6,), (1, 6, 1)), ((2, 6), (2, 6, 1)), ((2, 6, 4), (2, 6, 4))])
@pytest.mark.sampled(2)
def test_a_scatter_with_each_way_to_broadcast(tensor, rng, name, given, lined_up):
    src, index = rng.standard_normal((2, 6, 4)), rng.integers(0, 4, given)
    got = getattr(torch_scatter, f"scatter_{name}")(tensor(src), tensor(index), -2, dim_size=5)
    if name in ("min", "max"):
        got, places = got
        first = by_loop(
            lambda x, at: at[getattr(x, f"arg{name}")()] if len(x) else 6, src, index.reshape(lined_up), 1, 5
        )
        assert (places.dtype, places.tolist()) == (torch.int64, first.tolist())
    np.testing.assert_allclose(got.cpu(), by_loop(RULES[name], src, index.reshape(lined_up), 1, 5), atol=1e-9)


def test_sums_follow_the_fold_order_with_any_form_of_index(tensor, rng):
    src, ids = wild(rng, (900, 4)), np.repeat([0, 2], [600, 300])
    index, want = tensor(ids), oracle.reduce("sum", src, ids, 3)
    for got in (
        torch_scatter.scatter_add(tensor(src), index, 0),
        torch_scatter.scatter(tensor(src), index[:, None].expand(-1, 4), 0, reduce="add"),
        torch_scatter.scatter_sum(tensor(src), index[:, None].repeat(1, 4), 0),
        torch_scatter.segment_coo(tensor(src), index),
        torch_scatter.segment_csr(tensor(src), tensor([0, 600, 600, 900])),
    ):
        assert_same_bits(segred.to_numpy(got), want)


def test_out_takes_part_and_is_returned(tensor):
    src, index = tensor([2.0, 4.0, 1.0], requires_grad=True), tensor([0, 0, 1])
    wanted = {"sum": [9, 4, 3], "mul": [24, 3, 3], "mean": [4.5, 4, 3], "min": [2, 1, 3], "max": [4, 3, 3]}
    gradients = {"sum": [1, 1, 1], "mul": [12, 6, 3], "mean": [0.5, 0.5, 1], "min": [1, 0, 1], "max": [0, 1, 0]}
    for reduce, want in wanted.items():
        out = tensor([3.0, 3.0, 3.0])
        assert torch_scatter.scatter(src, index, out=out, reduce=reduce) is out
        assert (out.tolist(), torch.autograd.grad(out.sum(), src)[0].tolist()) == (want, gradients[reduce])
    assert torch_scatter.scatter_max(src, index, out=tensor([4.0, 0.0, 0.0]))[1].tolist() == [3, 2, 3]
    out = tensor([0.0, -INF, 3.0])
    assert torch_scatter.scatter_logsumexp(src, index, out=out) is out
    assert out.tolist() == pytest.approx([math.log(1 + math.exp(2) + math.exp(4)), 1, 3])
    assert torch_scatter.scatter_std(src, index, out=tensor([7.0, 4.0])).tolist() == pytest.approx([3, 2], 1e-5)


def test_the_first_of_tied_maxima_takes_the_gradient_and_nan_is_passed_over(tensor):
    src = tensor([NAN, 5.0, 5.0, -INF, NAN], requires_grad=True)
    values, places = torch_scatter.scatter_max(src, tensor([0, 0, 0, 1, 2]), dim_size=4)
    assert (values.tolist(), places.tolist()) == ([5, 0, 0, 0], [1, 5, 5, 5])
    assert torch.autograd.grad(values.sum(), src)[0].tolist() == [0, 1, 0, 0, 0]


def test_integers_keep_their_type_and_each_family_rounds_its_own_way(tensor):
    src, index = tensor([-3, -4, 3], dtype=torch.int8), tensor([0, 0, 1])
    results = [
        torch_scatter.scatter_mean(src, index),
        torch_scatter.scatter_mean(src, index, out=src[:2] * 0),
        torch_scatter.segment_mean_coo(src, index),
        torch_scatter.segment_mean_csr(src, tensor([0, 2, 3])),
        torch_scatter.scatter_sum(src, index),
    ]
    assert [each.tolist() for each in results] == [[-4, 3], [-4, 3], [-3, 3], [-3, 3], [-7, 3]]
    assert {each.dtype for each in results} == {torch.int8}


def test_offsets_may_differ_by_batch_and_leave_rows_out(tensor):
    src, indptr = (
        tensor([[1.0, 2.0, 4.0, 8.0], [16.0, 32.0, 64.0, 128.0]], requires_grad=True),
        tensor([[1, 1, 3], [0, 2, 4]]),
    )
    out = tensor([[9.0, 9.0], [9.0, 9.0]])
    assert torch_scatter.segment_add_csr(src, indptr, out) is out
    assert out.tolist() == [[0, 6], [48, 192]]
    assert torch.autograd.grad(out.sum(), src)[0].tolist() == [[0, 1, 1, 0], [1, 1, 1, 1]]
    assert [each.tolist() for each in torch_scatter.segment_min_csr(src, indptr)] == [
        [[0, 2], [16, 64]],
        [[4, 1], [0, 2]],
    ]
    assert torch_scatter.segment_csr(src, indptr[:1], reduce="mean").tolist() == [[0, 3], [0, 48]]
    assert torch_scatter.gather_csr(src[:, :2], indptr).tolist() == [[0, 2, 2, 0], [16, 16, 32, 32]]
    assert torch_scatter.gather_csr(src[0, :2], indptr[0], tensor([7.0] * 4)).tolist() == [7, 2, 2, 7]
    assert torch_scatter.gather_coo(src, tensor([[0, 0, 3], [1, 2, 2]])).tolist() == [[1, 1, 8], [32, 64, 64]]


def test_the_softmax_family(tensor):
    src, index = tensor([0.0, 1000.0, 0.0, -INF], dtype=torch.float64), tensor([0, 1, 0, 1])
    assert torch_scatter.scatter_softmax(src, index).tolist() == [0.5, 1, 0.5, 0]
    assert torch_scatter.scatter_log_softmax(src, index, eps=1).tolist() == pytest.approx(
        [-math.log(3), -math.log(2), -math.log(3), -INF]
    )
    assert torch_scatter.scatter_logsumexp(src, index, dim_size=3, eps=1).tolist() == pytest.approx(
        [math.log(3), 1000 + math.log(2), 0]
    )


@pytest.mark.parametrize("name", torch_scatter.__all__)
def test_gradients_and_empty_input(rng, name):
    function, src = getattr(torch_scatter, name), torch.tensor(rng.uniform(1, 2, (4, 4)), requires_grad=True)
    index = torch.tensor([0, 2, 2, 3, 4] if "csr" in name else [0, 0, 2, 2])
    options = {"dim": 0} if name.startswith("scatter") else {}
    assert torch.autograd.gradcheck(lambda src: function(src, index, **options), src, fast_mode=True)
    got = function(src[:0], index[: int("csr" in name)], **options)
    assert {each.shape for each in (got if isinstance(got, tuple) else [got])} == {(0, 4)}


def test_it_compiles_whole():
    def step(src, index, indptr):
        weights = torch_scatter.scatter_softmax(src, index, 0, 3)
        return torch_scatter.scatter_max(weights, index, 0, dim_size=3)[0] + torch_scatter.segment_csr(src, indptr)

    arguments = torch.arange(8.0).view(4, 2), torch.tensor([2, 0, 2, 0]), torch.tensor([0, 1, 1, 4])
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*arguments))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: torch_scatter.scatter(x, t([0, -1])), IndexError, "is -1, which is out of range"),
        (lambda x, t: torch_scatter.scatter_max(x, t([[0, 2], [0, 0]]), dim_size=2), IndexError, "less than 2"),
        (lambda x, t: torch_scatter.scatter(x, t([0, 1, 1])), ValueError, "does not broadcast to src"),
        (lambda x, t: torch_scatter.scatter(x, t([0, 1]), out=x[0]), ValueError, r"out has shape \(2,\)"),
        (lambda x, t: torch_scatter.segment_coo(x, t([0, 1]), reduce="mul"), ValueError, "reduce must be one of"),
        (lambda x, t: torch_scatter.segment_csr(x, t([0, 3])), ValueError, "indptr must never decrease"),
        (lambda x, t: torch_scatter.segment_csr(x, t([2, 1])), ValueError, "indptr must never decrease"),
        (lambda x, t: torch_scatter.gather_csr(x, t([0, 1])), ValueError, "indptr has 2 offsets"),
        (lambda x, t: torch_scatter.scatter_softmax(x.long(), t([0, 1])), ValueError, "src must hold floats"),
    ],
)
def test_bad_input(tensor, call, error, message):
    with pytest.raises(error, match=message):
        call(tensor([[1.0, 2.0], [3.0, 4.0]]), tensor)


def test_broadcast_expands_an_index_as_the_scatters_do():
    from segred.torch_scatter.utils import broadcast

    assert broadcast(torch.tensor([4, 5]), torch.ones(1, 2, 3), -2).tolist() == [[[4] * 3, [5] * 3]]


def test_the_order_of_arguments():
    found = {
        name: " ".join(inspect.signature(getattr(torch_scatter, name)).parameters) for name in torch_scatter.__all__
    }
    plain, coo = "src index dim out dim_size", "src index out dim_size"
    wanted = {name: "src indptr out" if "csr" in name else coo if "coo" in name else plain for name in found}
    assert found == wanted | {
        **{name: f"{wanted[name]} reduce" for name in ("scatter", "segment_coo", "segment_csr")},
        "gather_coo": "src index out",
        "scatter_std": f"{plain} unbiased",
        "scatter_logsumexp": f"{plain} eps",
        "scatter_softmax": "src index dim dim_size",
        "scatter_log_softmax": "src index dim eps dim_size",
    }
