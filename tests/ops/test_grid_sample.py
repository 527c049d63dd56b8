"""grid_sample has PyTorch's values, the fold order in its input's gradient, and one set of bits."""

import itertools

import numpy as np
import pytest
import sampling_oracle
from layouts import LAYOUTS, channels_last, placed
from oracle import assert_same_bits, bfloat16, wild

import segred

PADDINGS = "zeros", "border", "reflection"
KINDS = [(2, "bilinear"), (2, "bicubic"), (3, "bilinear"), (2, "nearest"), (3, "nearest")]


def with_gradients(input, grid, grads, *options, put=lambda array: array, **keywords):
    out, pullback = segred.vjp(
        lambda *primals: segred.grid_sample(*primals, *options, **keywords), put(input), put(grid)
    )
    return [segred.to_numpy(each) for each in (out, *pullback(put(grads)))]


def draw(rng, rank=2, channels=8, points=(5, 7), dtype=np.float32, reach=1.2):
    points = (2, *points)[-rank:]
    grid = rng.uniform(-reach, reach, (2, *points, rank)).astype(dtype)
    return wild(rng, (2, channels, *(3, 4, 6)[-rank:]), dtype), grid, wild(rng, (2, channels, *points), dtype)


@pytest.mark.parametrize(("rank", "mode"), KINDS)
def test_values_and_gradients_are_pytorchs(device, rng, rank, mode):
    torch = pytest.importorskip("torch")
    arrays = draw(rng, rank, 3, dtype=np.float64, reach=4)
    arrays[1].reshape(-1, rank)[:4] = np.array([-1, 1, 0, 3])[:, None]  # edges, and ties
    for options in itertools.product([mode], PADDINGS, (False, True)):
        *primals, grads = (torch.tensor(each, requires_grad=True) for each in arrays)
        out = torch.nn.functional.grid_sample(*primals, *options)
        got = with_gradients(*arrays, *options, put=device.put)
        for mine, wanted in zip(got, (out, *torch.autograd.grad(out, primals, grads)), strict=True):
            np.testing.assert_allclose(mine, wanted.detach(), 1e-10, 1e-10)


@pytest.mark.parametrize(("rank", "channels"), [(2, 1), (2, 20), (3, 8)])
def test_a_pixel_folds_its_taps_in_the_order_of_the_samples(device, rng, rank, channels):
    input, grid, grads = draw(rng, rank, channels, (40, 33))
    grid[1] /= 20  # over a thousand samples meet in each of a few pixels
    got = with_gradients(input, grid, grads, put=device.put)[1]
    taps = list(sampling_oracle.grid_taps(grid, input.shape[2:]))
    assert_same_bits(got, sampling_oracle.gradient(taps, grads, input.shape))
    assert (got != sampling_oracle.gradient(taps[::-1], grads, input.shape)).any()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("rank", "mode"), KINDS[:4])
@pytest.mark.sampled(3)
def test_a_gpu_has_the_cpus_bits(gpu, rng, rank, mode, dtype):
    arrays = draw(rng, rank, dtype=dtype, reach=3)
    arrays[1].reshape(-1)[:12:2] = np.nan, np.inf, -np.inf, 6e4, -6e4, 1e-7
    for options in itertools.product([mode], PADDINGS, (False, True)):
        for got, want in zip(
            with_gradients(*arrays, *options, put=gpu.put), with_gradients(*arrays, *options), strict=True
        ):
            assert_same_bits(got, want)


@pytest.mark.parametrize("layout", [channels_last, *LAYOUTS.values()], ids=["channels last", *LAYOUTS])
@pytest.mark.sampled(3)
def test_a_layout_changes_no_bit(device, rng, layout):
    arrays = draw(rng)
    got = with_gradients(*arrays, put=lambda array: placed(device, layout(array)))
    for mine, want in zip(got, with_gradients(*arrays), strict=True):
        assert_same_bits(mine, want)


def test_few_points_have_the_bits_of_many(rng):
    input, grid, grads = draw(rng)
    whole, few = with_gradients(input, grid, grads), with_gradients(input, grid[:, :1, :2], grads[:, :, :1, :2])
    assert_same_bits(few[0], whole[0][:, :, :1, :2])
    assert_same_bits(few[2], whole[2][:, :1, :2])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_a_wild_coordinate_touches_no_other_sample(device, rng, mode):
    input, grid, grads = draw(rng, channels=3, dtype=np.float64)
    for padding in PADDINGS:
        grid[0, 0, :, 0], grads[0, :, 0] = [np.nan, np.inf, -np.inf, 1e300, -1e19, 3e9, 2.0**31], 0
        got = with_gradients(input, grid, grads, mode, padding, put=device.put)
        tame = with_gradients(input, np.where(abs(grid) < 9, grid, 0), grads, mode, padding, put=device.put)
        assert_same_bits(got[0][:, :, 1:], tame[0][:, :, 1:])
        assert_same_bits(got[1], tame[1])
        assert all(np.isfinite(each).all() for each in got)
        assert not got[0][0, :, 0, 0].any()


def test_a_pixel_that_is_not_read_does_not_count(device):
    input = np.array([[[[np.nan, 1.0], [np.inf, 2.0]]]])
    assert device.call("grid_sample", input, np.array([[[[1.0, -0.5], [9.0, 9.0]]]])).tolist() == [[[[0.5, 0]]]]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.uint8])
def test_narrow_types_have_float32_coordinates(device, rng, dtype):
    input, grid = rng.integers(0, 200, (1, 1, 2, 3000)).astype(dtype), rng.uniform(-1, 1, (1, 1, 50, 2))
    wide = segred.grid_sample(input.astype(np.float32), grid.astype(np.float32))
    assert_same_bits(device.call("grid_sample", input, grid), wide if dtype == np.uint8 else wide.astype(dtype))


@pytest.mark.parametrize(
    ("input", "grid"), [((0, 2, 3, 3), (0, 4, 4, 2)), ((1, 0, 3, 3), (1, 4, 4, 2)), ((1, 2, 3, 3), (1, 0, 4, 2))]
)
def test_nothing_to_sample(device, input, grid):
    got = with_gradients(np.ones(input), np.zeros(grid), np.ones(input[:2] + grid[1:3]), put=device.put)
    for mine, shape in zip(got, (input[:2] + grid[1:3], input, grid), strict=True):
        assert_same_bits(mine, np.zeros(shape))


def test_a_third_derivative_in_the_grid_is_zero_or_refused(rng):
    def third(mode):
        input, grid, _ = draw(rng, channels=1, points=(1, 1), dtype=np.float64, reach=0.5)

        def derivative(f):
            return lambda x: (pair := segred.vjp(f, x))[1](np.ones(pair[0].shape))[0]

        return derivative(derivative(derivative(lambda x: segred.grid_sample(input, x, mode))))(grid)

    assert not third("bilinear").any()
    with pytest.raises(NotImplementedError, match="up to the second"):
        third("bicubic")


IMAGES, POINTS = np.ones((2, 1, 3, 3)), np.zeros((2, 4, 4, 2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((IMAGES[0], POINTS), ValueError, "input must be 4-D"),
        ((IMAGES, POINTS[:1]), ValueError, r"grid has shape \(1, 4, 4, 2\), but .* needs \(2, rows, columns, 2\)"),
        ((IMAGES[:, None], POINTS[:, None]), ValueError, r"needs \(2, layers, rows, columns, 3\)"),
        ((IMAGES[:, None], np.zeros((2, 1, 1, 1, 3)), "bicubic"), ValueError, "'bicubic' needs 4-D input"),
        ((IMAGES, POINTS, "linear"), ValueError, "mode must be 'bilinear', 'nearest' or 'bicubic', not 'linear'"),
        ((IMAGES, POINTS, "bilinear", 0), ValueError, "padding_mode must be 'zeros', 'border' or 'reflection'"),
        ((IMAGES, POINTS, "bilinear", "zeros", "yes"), TypeError, "align_corners must be True or False"),
        ((IMAGES[:, :, :0], POINTS), ValueError, "each side of an image must be from 1"),
        ((np.broadcast_to(1.0, (2, 1, 1, 2**30 + 1)), POINTS), ValueError, r"from 1 to 2\*\*30"),
        ((IMAGES * 1j, POINTS), TypeError, "input must hold real numbers"),
        ((IMAGES, np.broadcast_to(0.0, (2, 10**6, 10**6, 2))), MemoryError, "samples of shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        segred.grid_sample(*arguments)
