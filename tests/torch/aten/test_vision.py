"""Under the switch, the operators of vision models keep PyTorch's results, and have the same bits on every device."""

import itertools
import tracemalloc

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits, wild
from torch.nn import functional

import segred
import segred.torch

pytestmark = pytest.mark.torch

GRID = torch.tensor(np.random.default_rng(1).uniform(-1.1, 1.1, (2, 9, 5, 3)), dtype=torch.float32)
SAMPLES = torch.linspace(0, 0.9, 48).view(2, 8, 3)
# Each takes (2, 8, 7, 10) images, and those with a depth take (2, 8, 5, 7, 10).
LAYERS = {
    "bilinear": lambda x: functional.interpolate(x, scale_factor=2.3, mode="bilinear"),
    "bilinear, one axis kept": lambda x: functional.interpolate(x, (7, 4), mode="bilinear", align_corners=True),
    "bicubic": lambda x: functional.interpolate(x, (5, 23), mode="bicubic"),
    "antialiased bilinear": lambda x: functional.interpolate(x, scale_factor=0.45, mode="bilinear", antialias=True),
    "antialiased bicubic": lambda x: functional.interpolate(x, (3, 14), mode="bicubic", antialias=True),
    "adaptive average": lambda x: functional.adaptive_avg_pool2d(x, (3, 6)),
    "adaptive maximum": lambda x: functional.adaptive_max_pool2d(x, (5, 6)),
    "fractional maximum": lambda x: functional.fractional_max_pool2d(
        x, 3, (4, 6), _random_samples=SAMPLES[..., :2].to(x)
    ),
    "reflection": lambda x: functional.pad(x, (9, -1, 2, 6), "reflect"),
    "replication": lambda x: functional.pad(x, (3, 0, -2, 300), "replicate"),
    "grid": lambda x: functional.grid_sample(x, GRID[..., :2].to(x), align_corners=True),
    "trilinear, depth": lambda x: functional.interpolate(x, (9, 3, 15), mode="trilinear"),
    "average, depth": lambda x: functional.avg_pool3d(x, 3, 2, 1, True, False),
    "adaptive average, depth": lambda x: functional.adaptive_avg_pool3d(x, 3),
    "adaptive maximum, depth": lambda x: functional.adaptive_max_pool3d(x, 4),
    "maximum, depth": lambda x: functional.max_pool3d(x, 3, 1),
    "reflection, depth": lambda x: functional.pad(x, (1, 2, 0, 0, 4, 3), "reflect"),
    "grid, depth": lambda x: functional.grid_sample(x, GRID[:, None].to(x), padding_mode="border", align_corners=False),
}


def gradient_of(name, device, input_last=False, grad_last=False):
    def draw(shape, is_last):
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)] if is_last else torch.contiguous_format
        return torch.from_numpy(wild(rng, shape)).to(device).contiguous(memory_format=layout)

    rng = np.random.default_rng(0)
    x = draw((2, 8, *[5] * ("depth" in name), 7, 10), input_last).requires_grad_()
    out = LAYERS[name](x)
    return torch.autograd.grad(out, x, draw(out.shape, grad_last))[0]


@pytest.mark.parametrize("name", LAYERS)
def test_every_layout_has_pytorchs_strides_and_one_set_of_bits(outcomes, name):
    results = []
    for layouts in itertools.product((False, True), repeat=2):
        wanted = gradient_of(name, "cpu", *layouts)
        with segred.torch.enable("cpu"):
            results.append(gradient_of(name, "cpu", *layouts))
        torch.testing.assert_close(results[-1], wanted, rtol=1e-4, atol=1e-4, check_stride=True)
        assert torch.equal(results[-1], results[0])
    assert outcomes
    assert all(outcomes)


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic_algorithms")  # in which some functions would avoid their operators
@pytest.mark.parametrize("name", LAYERS)
def test_a_gpu_has_the_cpus_bits_and_declines_nothing(outcomes, name):
    with segred.torch.enable("cpu"):
        wanted = gradient_of(name, "cpu")
    outcomes.clear()
    with segred.torch.enable("cuda"):
        assert torch.equal(gradient_of(name, "cuda", grad_last="bi" in name).cpu(), wanted)
    assert outcomes
    assert all(outcomes)


@pytest.mark.parametrize("scales", [(1.1, 1.1), (1.1, 2.0)])
@pytest.mark.parametrize(
    ("mode", "antialias"), [("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True)]
)
def test_a_scale_that_keeps_a_size_has_the_true_gradient(mode, antialias, scales):
    x = torch.linspace(0, 1, 20, dtype=torch.float64).view(1, 1, 4, 5).requires_grad_()
    with segred.torch.enable("cpu"):
        assert torch.autograd.gradcheck(lambda x: functional.interpolate(x, None, scales, mode, antialias=antialias), x)


def test_a_window_of_only_padding_passes_no_gradient():
    grad, x = torch.ones(1, 1, 1, 1, 2), torch.ones(1, 1, 2, 2, 2)
    with segred.torch.enable("cpu"):
        got = torch.ops.aten.max_pool3d_with_indices_backward(grad, x, 2, 1, 1, 3, False, torch.tensor([[[[[-1, 3]]]]]))
    assert got.flatten().tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_few_matrices_of_long_axes_are_kept():
    def bytes_kept_after(lengths):
        for length in lengths:
            torch.ops.aten.upsample_linear1d_backward(torch.ones(1, 1, 50_000), [50_000], [1, 1, length], False)
        return tracemalloc.get_traced_memory()[0]

    with segred.torch.enable("cpu"):
        bytes_kept_after([30_000, 30_001])
        tracemalloc.start()
        first, later = bytes_kept_after(range(30_002, 30_010)), bytes_kept_after(range(30_010, 30_040))
        tracemalloc.stop()
    assert later < 1.5 * first


def test_every_route_names_an_operator():
    from segred.torch._aten.routes import ROUTES

    names = [name.removesuffix(".grad_input").partition(".") for name in ROUTES if "::" not in name]
    assert all(hasattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)


@pytest.mark.usefixtures("switch", "deterministic_algorithms")
class TestOrder:
    def test_an_interpolation_folds_each_pixel(self, put, rng):
        grad, x = wild(rng, (1, 8, 2000)), put(np.zeros((1, 8, 1), np.float32), True)
        got = torch.autograd.grad(functional.interpolate(x, 2000, mode="linear", align_corners=True), x, put(grad))[0]
        terms = np.stack([grad[0].T, 0 * grad[0].T], 1).reshape(-1, 8)  # the pixel beyond has the weight 0
        assert_same_bits(segred.to_numpy(got)[0, :, 0], oracle.tree(terms))

    def test_an_adaptive_pool_folds_each_pixel(self, put, rng):
        grad, x = wild(rng, (1, 1, 700, 8)), put(np.zeros((1, 1, 1, 8), np.float32), True)
        for pool in (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d):
            got = torch.autograd.grad(pool(x, (700, 8)), x, put(grad))[0]
            ahead = np.zeros((int(pool is functional.adaptive_max_pool2d), 8), np.float32)  # a scatter's base
            assert_same_bits(segred.to_numpy(got)[0, 0, 0], oracle.tree(np.concatenate([ahead, grad[0, 0]])))

    def test_a_loss_folds_its_pixels(self, put, rng):
        scores, weight, target = wild(rng, (2, 3, 20, 30)), abs(wild(rng, 3)), rng.integers(0, 4, (2, 20, 30))
        weights = np.where(target < 3, weight[target % 3], 0).ravel()
        total = oracle.tree(-np.take_along_axis(scores, target[:, None] % 3, 1).ravel() * weights)
        for reduction, wanted in (("sum", total), ("mean", total / oracle.tree(weights))):
            got = functional.nll_loss(put(scores), put(target), put(weight), ignore_index=3, reduction=reduction)
            assert_same_bits(segred.to_numpy(got), wanted)

    def test_cumsum_has_the_bits_of_each_sum_so_far(self, put, rng):
        x = wild(rng, (2, 600, 3))
        wanted = np.stack([oracle.tree(np.moveaxis(x, 1, 0)[: i + 1]) for i in range(600)], 1)
        for cumsum in (
            lambda t: t.cumsum(-2),
            lambda t: t.cumsum_(1),
            lambda t: torch.cumsum(t, 1, out=t.new_empty(0)),
        ):
            assert_same_bits(segred.to_numpy(cumsum(put(x))), wanted)

    def test_the_operators_of_cudnn_are_taken_too(self, put, rng):
        from segred.torch._aten.routes import ROUTES

        x, grid, grad = (
            put(wild(rng, (2, 8, 7, 10)), True),
            put(GRID[..., :2].numpy(), True),
            put(wild(rng, (2, 8, 9, 5))),
        )
        out = segred.grid_sample(x, grid, align_corners=True)
        operators = [
            getattr(torch.ops.aten, name) if x.is_cuda else ROUTES[name]
            for name in ("cudnn_grid_sampler", "cudnn_grid_sampler_backward")
        ]
        with torch.no_grad():
            got = operators[0](x, grid), *operators[1](x, grid, grad)
        assert all(map(torch.equal, got, (out, *torch.autograd.grad(out, (x, grid), grad))))


@pytest.mark.parametrize("name", ["grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pytorchs_samples_through_the_pure_function(put, op_db, name):
    info = op_db[name]
    for sample in info.sample_inputs(put(0).device.type, torch.float32, requires_grad=True):
        primals, options = (sample.input, sample.args[0]), sample.kwargs
        if not options:
            mode, padding, align_corners = sample.args[1:]
            mode, padding = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
            options = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
        got, wanted = (
            (out, *torch.autograd.grad(out, primals, out.detach(), materialize_grads=True))
            for out in (segred.grid_sample(*primals, **options), functional.grid_sample(*primals, **options))
        )
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-2, check_stride=True)


@pytest.mark.parametrize(("ratio", "aligned"), list(itertools.product((-1, 2), (False, True))))
def test_roi_align_agrees_with_torchvisions(put, rng, outcomes, ratio, aligned):
    roi_align = pytest.importorskip("torchvision.ops").roi_align
    corners = np.sort(rng.uniform(-9, 40, (30, 2, 2)), 1).reshape(30, 4)
    arrays = (
        wild(rng, (2, 8, 12, 15)),
        np.float32(np.column_stack([np.arange(30) % 2, corners])),
        wild(rng, (30, 8, 3, 2)),
    )
    arrays[1][:2, 1:] = [4, 4, 4, 4], [3, 3, 3.5, 3.5]

    def with_gradient(function, put):
        x, boxes, grad = map(put, arrays)
        out = function(x.requires_grad_(), boxes, (3, 2), 0.5, ratio, aligned)
        return [each.detach().cpu() for each in (out, *torch.autograd.grad(out, x, grad))]

    pure = with_gradient(segred.roi_align, put)
    torch.testing.assert_close(pure, with_gradient(roi_align, torch.tensor), rtol=1e-5, atol=1e-5, check_stride=True)
    for is_deterministic in (True, False):  # in which torchvision would take another way on a GPU
        torch.use_deterministic_algorithms(is_deterministic)
        with segred.torch.enable(put(0).device.type):
            torch.testing.assert_close(with_gradient(roi_align, put), pure, rtol=0, atol=0)
    assert outcomes == [True] * 4


@pytest.mark.cuda
@pytest.mark.usefixtures("switch")
def test_a_gradient_can_be_captured_and_outlives_the_cache_of_matrices(rng):
    from segred.torch._aten import separable

    grad, graph = torch.from_numpy(wild(rng, (1, 8, 9, 11))).cuda(), torch.cuda.CUDAGraph()

    def gradient():
        return torch.ops.aten.upsample_bilinear2d_backward(grad, (9, 11), (1, 8, 4, 5), False)

    wanted = gradient()
    with torch.cuda.graph(graph):
        got = gradient()
    separable._short_matrices.cache_clear()
    others = [torch.full((64,), 7, dtype=torch.int32, device="cuda") for _ in range(9)]
    graph.replay()
    assert torch.equal(got, wanted)
    assert all((each == 7).all() for each in others)
