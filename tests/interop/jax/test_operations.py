"""The table of operations in JAX: eager, compiled, differentiated and batched."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from operations import CASES, by_vjp, checked_in, hard_arguments
from oracle import assert_same_bits, bfloat16

import segred

pytestmark = pytest.mark.jax


def bound(name):
    """Under jit the integers are traced too, except those that decide a shape."""
    return CASES[name].bound(np.asarray if name == "unique" else lambda array: jnp.asarray(array) + 0)


def assert_matches_vjp(name, dtype, rng):
    arguments = hard_arguments(CASES[name], dtype, rng)
    cotangent, wanted = by_vjp(CASES[name], arguments, rng)

    def both(cotangent, *arguments):
        out, pullback = jax.vjp(bound(name), *arguments)
        return out, *pullback(cotangent)

    for function in (both, jax.jit(both)):
        for got, want in zip(function(*map(jnp.asarray, (cotangent, *arguments))), wanted, strict=True):
            assert isinstance(got, jax.Array)
            assert_same_bits(segred.to_numpy(got), want)


@pytest.mark.parametrize("name", CASES)
def test_eager_and_compiled_have_the_bits_of_numpy(platform, rng, name):
    assert_matches_vjp(name, np.float32, rng)


@pytest.mark.parametrize("dtype", [bfloat16, np.complex64])
@pytest.mark.parametrize("name", ["mean, weighted", "COO, both adjoints", "stacks"])
def test_other_types(platform, rng, name, dtype):
    assert_matches_vjp(name, dtype, rng)


@pytest.mark.parametrize("name", checked_in(np.float64))
@pytest.mark.sampled(4)
def test_derivatives_in_both_modes(platform, name):
    with jax.enable_x64():
        check_grads(
            lambda *args: bound(name)(*map(jnp.asarray, args)), CASES[name].arguments(np.float64), order=2, eps=1e-6
        )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_vmap_and_jacobians(platform, name):
    function, (*others, last) = bound(name), map(jnp.asarray, CASES[name].arguments(np.float32))

    def f(x):
        return function(*others, x)

    batch = jnp.stack([last, last * 0.75], -1)
    assert_same_bits(np.asarray(jax.jit(jax.vmap(f, -1))(batch)), np.stack([f(last), f(last * 0.75)]))
    np.testing.assert_allclose(jax.jacfwd(f)(last), jax.jacrev(f)(last), atol=1e-5)


@pytest.mark.parametrize("name", ["mean, weighted", "Segments", "CSR", "crop"])
def test_nothing_holds_an_array_until_the_collector_runs(platform, no_collector, name):
    arguments = list(map(jnp.array, CASES[name].arguments(np.float32)))
    watched = list(map(weakref.ref, arguments))
    bound(name)(*arguments).block_until_ready()
    del arguments
    assert not [each for each in watched if each() is not None]
