"""Shapes, errors, derivatives and the determinism setting under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import segred

pytestmark = pytest.mark.jax


def test_hessian(platform):
    hessian = jax.jit(jax.hessian(lambda x: segred.segment_prod(x, [0, 0, 0])[0]))
    assert hessian(jnp.array([2.0, 0.0, 5.0])).tolist() == [[0, 5, 0], [5, 0, 2], [0, 2, 0]]


def test_vmap_over_ids_and_linear_transpose(platform):
    ids, data = jnp.array([[0, 1, 1], [1, 0, 0]]), jnp.array([1.0, 2.0, 4.0])
    assert jax.vmap(lambda ids: segred.unsorted_segment_sum(data, ids, 2))(ids).tolist() == [[1, 6], [6, 1]]
    transposed = jax.linear_transpose(lambda x: segred.segment_mean(x, [0, 1, 1]), data)
    assert transposed(jnp.array([1.0, 8.0]))[0].tolist() == [1, 4, 4]


def test_shapes_that_depend_on_values(platform):
    data, ids = jnp.ones(3), jnp.array([0, 4, 4])
    assert jax.jit(lambda x: segred.segment_sum(x, ids))(data).shape == (5,)
    assert [each.tolist() for each in jax.jit(lambda x: segred.unique_segment_sum(x, ids))(data)] == [[0, 4], [1, 2]]
    for call, message in [
        (lambda ids: segred.segment_sum(data, ids), "num_segments must be given when segment_ids is traced"),
        (segred.Segments, "num_segments must be given"),
        (segred.bincount, "length must be given when x is traced"),
        (lambda ids: segred.unique_segment_sum(data, ids), "segment_ids cannot be traced"),
        (segred.Segments.from_offsets, "offsets cannot be traced"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.jit(call)(ids)


def test_stds_derivative_is_nan_in_both_modes_if_its_data_is(platform):
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert jnp.isnan(jacobian(lambda x: segred.segment_std(x, [0, 0]))(jnp.array([1, np.nan]))).all()


def test_bad_ids_are_errors_even_if_only_the_gradient_is_used(platform):
    def loss(x, ids):
        return segred.unsorted_segment_sum(x, ids, 3).sum()

    for function in (loss, jax.grad(loss), jax.jit(loss), jax.jit(jax.grad(loss))):
        with pytest.raises(Exception, match=r"segment_ids\[1\] is 5"):
            function(jnp.ones(2), jnp.array([0, 5])).block_until_ready()


def test_the_setting_reaches_compiled_code_and_its_gradient(settings, monkeypatch):
    def f(x):
        return segred.gather(x, [0, 0]).sum()

    compiled, x = jax.jit(jax.value_and_grad(f)), jnp.ones(1)
    for flag in (True, False, True):
        settings.clear()
        with segred.deterministic_mode(flag):
            jax.block_until_ready(compiled(x))
        monkeypatch.setenv("SEGRED_DETERMINISTIC", str(flag))
        jax.block_until_ready(compiled(x))
        _, pullback = jax.vjp(f, x)
        monkeypatch.setenv("SEGRED_DETERMINISTIC", str(not flag))
        jax.block_until_ready(pullback(1.0))
        assert settings == [flag] * 6


def test_a_compiled_call_is_planned_as_it_is_traced_for_both_settings(monkeypatch, fresh_plans):
    x, ids = jnp.float32([1, 2, 4]), jnp.array([1, 0, 1])
    compiled = jax.jit(lambda x, ids: segred.unsorted_segment_sum(x, ids, 2)).lower(x, ids).compile()
    monkeypatch.setattr("segred._runtime.plans._trace", None)
    for flag in "01":
        monkeypatch.setenv("SEGRED_DETERMINISTIC", flag)
        assert compiled(x, ids).tolist() == [2, 5]


def test_a_compiled_result_that_no_kernel_writes_is_zero():
    def gradient(weights):
        out, pullback = jax.vjp(
            lambda w: segred.segment_sum(jnp.ones((64, 0)), jnp.zeros(64, int), 2, weights=w), weights
        )
        return pullback(out)[0]

    for _ in range(9):
        jnp.full(64, 7.0).block_until_ready()  # leaves memory that is not zero
        assert not jax.jit(gradient)(jnp.ones(64)).any()


def test_a_gradient_for_a_python_number():
    assert jax.grad(lambda each: segred.unsorted_segment_sum(each, jnp.array([0, 0, -1]), 1).sum())(2.0) == 2


def test_the_hessian_of_a_variance_that_skips():
    def variance(x):
        return segred.segment_var(x, jnp.zeros(3, int), 1, skipna=True)[0]

    assert jax.hessian(variance)(jnp.array([1, jnp.nan, 3])).tolist() == [[0.5, 0, -0.5], [0, 0, 0], [-0.5, 0, 0.5]]
