"""JAX narrows 64-bit types while x64 is off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_same_bits

import segred

pytestmark = pytest.mark.jax


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "compiled"])
def test_host_operands_are_not_narrowed(platform, wrap):
    large, data, ids = np.int64([9e9, 3e9]), jnp.array([10.0, 20.0]), jnp.array([0, 0])
    a = segred.COO((large, [0, 0], [0, 1]), (1, 2))

    def mean(x):
        return segred.segment_mean(x, [0, 0], weights=large)[0]

    for function, argument, want in [
        (mean, data, 12.5),
        (jax.grad(mean), data, [0.75, 0.25]),
        (jax.vmap(mean), data[None], [12.5]),
        (lambda x: segred.segment_mean(x, [0, 0], weights=large), jnp.array([10, 30]), [15]),
        (lambda b: segred.sparse_dense_matmul(a, b), data, [1.5e11]),
        (lambda a: segred.sparse_dense_matmul(a, data), a, [1.5e11]),
        (lambda ids: segred.unsorted_segment_mean(large, ids, 1), ids, [6e9]),
        (lambda ids: segred.segment_var(1e9 + np.array([0, 1]), ids, 1), ids, [0.25]),
        (lambda ids: segred.bincount(ids, large, length=1, dtype=jnp.float32), ids, [12e9]),
        (lambda ids: segred.bincount(ids, np.float64([1e8 + 1, -1e8]), length=1), ids, [1]),
        (lambda x: segred.segment_mean(x, [0, 0], dtype=np.int64), jnp.array([3e9, 1e9]), [2e9]),
        (lambda x: segred.segment_mean(x, [0, 0], dtype=float), jnp.array([2**24 + 1, -(2**24)]), [0.5]),
    ]:
        np.testing.assert_allclose(wrap(function)(argument), want, rtol=1e-6)
    with pytest.raises(ValueError, match=r"weights runs from 3000000000 to 9000000000, .* x64"):
        wrap(lambda x: segred.segment_sum(x, [0, 0], weights=large))(ids)


@pytest.mark.parametrize(("dtype", "limits"), [(np.int64, np.iinfo(np.int32)), (np.float64, np.finfo(np.float32))])
def test_an_empty_segment_holds_the_extreme_of_the_narrowed_type(platform, dtype, limits):
    def run(function, **options):
        return jax.jit(lambda ids: function(np.array([5, 7], dtype), ids, 2, **options))(jnp.array([0, 0])).tolist()

    assert run(segred.unsorted_segment_min) == [5, limits.max]
    assert run(segred.unsorted_segment_max) == [7, limits.min]
    with pytest.raises(ValueError, match=r"fill_value .* is not a value of"):
        run(segred.unsorted_segment_min, fill_value=2**40 if dtype == np.int64 else 1e300)


def test_integer_sums_narrow_to_a_type_that_holds_their_terms(platform):
    for data, want in (np.int8([100, 100]), np.int32([200])), (np.uint32([3e9, 1]), np.uint32([3e9 + 1])):
        for function in (segred.segment_sum, jax.jit(segred.segment_sum, static_argnums=2)):
            assert_same_bits(np.asarray(function(jnp.asarray(data), jnp.array([0, 0]), 1)), want)
    assert segred.segment_sum(jnp.uint32([1, 1]), [0, 0], weights=jnp.array([-1, -2])).tolist() == [-3]
    with pytest.raises(ValueError, match="JAX holds the result as int32"):
        segred.segment_sum(jnp.array([1]), [0], weights=np.uint32([4e9]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_a_dtype_and_its_gradient(platform, dtype):
    def loss(x, weights):
        return segred.segment_mean(x, [0, 0], weights=weights, dtype=dtype)[0]

    out, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(jnp.array([2.0, 6.0]), jnp.array([3.0, 1.0]))
    assert (out.dtype, out.item()) == (jax.dtypes.canonicalize_dtype(dtype), 3)
    assert [each.tolist() for each in gradients] == [[0.75, 0.25], [-0.25, 0.75]]


def test_wide_results_narrow_unless_x64_is_on(platform):
    def results(flags, numbers):
        return segred.segment_sum(flags, [0, 0]), segred.unsorted_segment_mean(numbers, [0, 0])

    for x64, want in ((False, [np.int32, np.float32]), (True, [np.int64, np.float64])):
        for function in (results, jax.jit(results)):
            with jax.enable_x64(x64):
                got = function(jnp.array([True, True]), jnp.array([1, 2], np.int32))
            assert ([each.dtype for each in got], [each.item() for each in got]) == (want, [2, 1.5])


def test_host_ids_do_not_wrap_into_range(platform):
    data, ids = jnp.ones(3), np.int64([0, 2**32, -(2**32)])
    assert segred.unsorted_segment_sum(data, ids, 1, validate=False).tolist() == [1]
    assert jax.jit(segred.gather)(data[:1], segred.Segments(ids, 1, validate=False)).tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="x64"):
        segred.unique_segment_sum(data, ids)
