"""The table of operations in PyTorch: eager, compiled, and under `torch.func`."""

import weakref

import numpy as np
import pytest
import torch
from operations import CASES, by_vjp, checked_in, hard_arguments
from oracle import assert_same_bits, bfloat16
from torch.utils._python_dispatch import TorchDispatchMode

import segred

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")]


def assert_matches_vjp(case, function, dtype, put, rng):
    arguments = hard_arguments(case, dtype, rng)
    cotangent, wanted = by_vjp(case, arguments, rng)
    tensors = [put(each, requires_grad=True) for each in arguments]
    out = function(*tensors)
    assert out.device == tensors[0].device
    gradients = torch.autograd.grad(out, tensors, put(cotangent.conj()))
    for got, want in zip((out, *(each.conj() for each in gradients)), wanted, strict=True):
        assert_same_bits(segred.to_numpy(got), want)


@pytest.mark.parametrize("name", CASES)
def test_eager_has_the_bits_of_numpy(put, rng, name):
    case = CASES[name]
    assert_matches_vjp(case, case.bound(put), np.float32, put, rng)


@pytest.mark.parametrize("dtype", [bfloat16, np.complex64])
@pytest.mark.parametrize("name", ["mean, weighted", "COO, both adjoints"])
def test_other_types(put, rng, name, dtype):
    assert_matches_vjp(CASES[name], CASES[name].bound(put), dtype, put, rng)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_compiled_has_the_bits_of_numpy(put, rng, name):
    case, device = CASES[name], put(0).device
    function = case.bound(lambda array: torch.from_numpy(array).to(device))
    backend = "inductor" if name in ("mean, weighted", "COO, adjoint b", "unique") else "aot_eager"
    assert_matches_vjp(case, torch.compile(function, fullgraph=True, backend=backend), np.float32, put, rng)


@pytest.mark.parametrize("name", checked_in(np.float64))
@pytest.mark.sampled(4)
def test_gradcheck(put, name):
    case = CASES[name]
    function, tensors = case.bound(put), [put(each, True) for each in case.arguments(np.float64)]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)
    if name in checked_in(np.complex128):
        tensors = [put(each, True) for each in case.arguments(np.complex128)]
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_torch_func(put, name):
    case = CASES[name]
    function, tensors = case.bound(put), [put(each) for each in case.arguments(np.float32)]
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


@pytest.mark.parametrize("name", ["mean, weighted", "max", "CSR", "Segments", "unique", "crop"])
@pytest.mark.sampled(2)
def test_opcheck(put, name):
    case, calls = CASES[name], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * ("segred" in str(op)))
            return op(*args, **kwargs or {})

    with Recorder():
        case.bound(put)(*(put(each, True) for each in case.arguments(np.float32))).sum().backward()
    assert len(calls) > 1
    for op, (form, sizes, tensors) in calls[:3]:
        tensors = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in tensors]
        torch.library.opcheck(op, (form, sizes, tensors))


@pytest.mark.parametrize("name", CASES)
def test_nothing_holds_a_tensor_until_the_collector_runs(put, no_collector, name):
    case, watched = CASES[name], []

    def watch(tensor):
        watched.append(weakref.ref(tensor))
        return tensor

    for trains in (False, True):
        arguments = (watch(put(each, trains)) for each in case.arguments(np.float32))
        out = watch(case.bound(lambda array: watch(put(array)))(*arguments))
        if trains:
            out.sum().backward()
        del out
    assert not [each for each in watched if each() is not None]
