"""PyTorch's own samples and error inputs give what they give without the switch."""

import functools

import pytest
import torch

import segred.torch

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

SCATTERS = [
    "index_add",
    "scatter_add",
    "index_put",
    "put",
    *(f"scatter_reduce.{reduce}" for reduce in ("sum", "prod", "mean", "amin", "amax")),
    *(f"index_reduce.{reduce}" for reduce in ("prod", "mean", "amin", "amax")),
]
BY_THEIR_GRADIENTS = "gather index_select take __getitem__ nn.functional.embedding nn.functional.embedding_bag".split()
VISION = [
    *"grid_sampler_2d grid_sampler_3d _upsample_bilinear2d_aa".split(),
    *(f"nn.functional.interpolate.{mode}" for mode in ("linear", "bilinear", "bicubic", "trilinear", "area")),
    *(f"nn.functional.adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)),
    *(f"nn.functional.{name}" for name in "fractional_max_pool2d fractional_max_pool3d avg_pool3d max_pool3d".split()),
    *(
        f"nn.functional.{name}"
        for name in "grid_sample pad.reflect pad.replicate pad.replicate_negative nll_loss".split()
    ),
]
NAMES = [*SCATTERS, *BY_THEIR_GRADIENTS, "histc", "bincount", "cumsum", *VISION]
HAVE_SAMPLES_THAT_ADD_NOTHING = [
    *"index_put put gather bincount cumsum".split(),
    "nn.functional.nll_loss",
    "nn.functional.embedding_bag",
]
OTHER_TYPES = torch.int64, torch.bfloat16, torch.bool, torch.complex64, torch.float64, torch.uint8, torch.float16


def forms_of(info, sample):
    """Return the results of every form of an operator, and the gradients of the plain one."""
    first, args, kwargs = sample.input, sample.args, sample.kwargs
    result = info(first, *args, **kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    leaves = [each for each in (first, *args, *kwargs.values()) if getattr(each, "requires_grad", False)]
    if leaves:
        seed = torch.linspace(1, 2, results[0].numel()).to(results[0]).view(results[0].shape)
        results += torch.autograd.grad(results[0], leaves, seed, allow_unused=True)
    with torch.no_grad():
        if info.inplace_variant:
            results.append(info.inplace_variant(first.clone(), *args, **kwargs))
        if info.supports_out:
            results.append(info(first, *args, **kwargs, out=results[0].new_empty(0)))
    return results


def assert_samples_agree(info, device, dtype):
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs(device, dtype, requires_grad=has_gradients))
    for sample in samples + [each.noncontiguous() for each in samples[::3]]:
        if "bag" in info.name and sample.kwargs.get("scale_grad_by_freq"):
            continue  # PyTorch's CPU kernel divides by the wrong counts; test_order.py has the right values
        if sample.kwargs.get("max_norm"):
            info(sample.input, *sample.args, **sample.kwargs)  # this changes the table
        wanted = forms_of(info, sample)
        with segred.torch.enable(device):
            got = forms_of(info, sample)
        # PyTorch rounds a half type at every step.
        tolerance = (
            {"rtol": 0.05, "atol": 0.3} if dtype in (torch.float16, torch.bfloat16) else {"rtol": 1e-5, "atol": 1e-4}
        )
        if "grid" in info.name:  # the slopes of a point's channels are large, and cancel
            tolerance = {"rtol": 1e-4, "atol": 5e-3}
        exact = dtype.is_floating_point or dtype.is_complex
        torch.testing.assert_close(got, wanted, check_stride=True, equal_nan=True, **tolerance if exact else {})


@pytest.mark.parametrize("name", NAMES)
def test_samples(put, op_db, outcomes, name):
    assert_samples_agree(op_db[name], put(0).device.type, torch.int64 if name == "bincount" else torch.float32)
    assert any(outcomes)
    assert all(outcomes) or name in HAVE_SAMPLES_THAT_ADD_NOTHING


@pytest.mark.parametrize("dtype", OTHER_TYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(31)
def test_samples_of_other_types(put, op_db, name, dtype):
    if dtype not in op_db[name].supported_dtypes("cpu") & op_db[name].supported_dtypes(put(0).device.type):
        pytest.skip("PyTorch has no such kernel")
    if "grid" in name and dtype.itemsize == 2:
        pytest.skip("PyTorch's CPU kernel rounds coordinates to a half type")
    assert_samples_agree(op_db[name], put(0).device.type, dtype)


def error_of(function, *args, **kwargs):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as caught:
        function(*args, **kwargs)
    return caught.type, str(caught.value).splitlines()[0]


def test_error_inputs(op_db):
    inputs = [
        (info, each) for name in NAMES if (info := op_db[name]).error_inputs_func for each in info.error_inputs("cpu")
    ]
    assert len(inputs) > 15
    for info, each in inputs:
        call = functools.partial(
            error_of, info, each.sample_input.input, *each.sample_input.args, **each.sample_input.kwargs
        )
        wanted = call()
        with segred.torch.enable():
            assert call() == wanted


def ones(*shape):
    return torch.ones(shape)


def index(*values):
    return torch.tensor(values)


BAD_CALLS = {
    "an index too large": lambda x: x.index_add_(0, index(0, 4), ones(2, 3)),
    "a negative index": lambda x: x.index_reduce_(0, index(0, -1), ones(2, 3), "amax"),
    "an index for the next row": lambda x: x.scatter_add_(1, index([0], [3]), ones(2, 1)),
    "a negative index too large": lambda x: x.index_put_((index(0, 1), index(0, -4)), ones(2), True),
    "a flat index too large": lambda x: x.put_(index(12), ones(1), True),
    "a bad dim": lambda x: x.index_add_(2, index(0), ones(1, 3)),
    "another dtype": lambda x: x.index_add_(0, index(0), ones(1, 3).double()),
    "a float index": lambda x: x.scatter_add_(0, ones(1, 3), ones(1, 3)),
    "a short source": lambda x: x.scatter_add_(0, index([0, 0, 0]), ones(1, 2)),
    "too few indices": lambda x: x.index_add_(0, index(0), ones(2, 3)),
    "an unknown reduction": lambda x: x.scatter_reduce_(0, index([0]), ones(1, 1), "add"),
    "a sum by index_reduce": lambda x: x.index_reduce_(0, index(0), ones(1, 3), "sum"),
    "itself as the source": lambda x: x.index_add_(0, index(0, 1), x[:2]),
    "itself as a scaled source": lambda x: x.index_add_(0, index(0, 1), x[:2], alpha=2),
    "an expanded target": lambda x: x[:1].expand(2, 3).index_add_(0, index(0), ones(1, 3)),
    "an expanded out": lambda x: torch.index_add(x, 0, index(0), ones(1, 3), out=x[:1].expand(4, 3)),
    "an out of another dtype": lambda x: torch.index_add(x, 0, index(0), ones(1, 3), out=x.double()),
    "too many indices": lambda x: x.index_put_((index(0),) * 3, ones(1), True),
    "indices that do not broadcast": lambda x: x.index_put_((index(0, 1), index(0, 1, 2)), ones(1), True),
    "values that do not broadcast": lambda x: x.index_put_((index(0, 1),), ones(2), True),
    "a mask of another shape": lambda x: x.index_put_((index(True, False),), ones(1), True),
    "an empty axis": lambda x: x[:0].scatter_add_(0, index([0]), ones(1, 1)),
    "a complex maximum": lambda x: x.cfloat().scatter_reduce_(0, index([0]), ones(1, 1).cfloat(), "amax"),
    "a cumsum into its own next rows": lambda x: torch.cumsum(x[:3], 0, out=x[1:]),
    "a negative bin": lambda x: torch.bincount(index(-1), ones(1)),
    "an infinite range": lambda x: torch.histc(x / 0),
    "a reversed range": lambda x: torch.histc(x, 3, 2, 1),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_pytorchs_error(name):
    wanted = error_of(BAD_CALLS[name], ones(4, 3))
    with segred.torch.enable():
        assert error_of(BAD_CALLS[name], ones(4, 3)) == wanted
