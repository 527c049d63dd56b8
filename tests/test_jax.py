import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from oracle import assert_same_bits, bfloat16, wild
from processes import python
from programs import ALL_PROGRAMS, COLS, INDPTR, PROGRAMS, ROWS, UNSORTED, by_vjp, hard_arguments

import segred
from segred._frameworks import jax_library

pytestmark = pytest.mark.jax


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def bound(name):
    """Under jit the integers are traced too, except those that decide a shape."""
    return ALL_PROGRAMS[name].bound(np.asarray if name == "unique" else lambda array: jnp.asarray(array) + 0)


def assert_matches_vjp(name, dtype, rng):
    arguments = hard_arguments(ALL_PROGRAMS[name], dtype, rng)
    cotangent, wanted = by_vjp(ALL_PROGRAMS[name], arguments, rng)

    def both(cotangent, *arguments):
        out, pullback = jax.vjp(bound(name), *arguments)
        return out, *pullback(cotangent)

    for function in (both, jax.jit(both)):
        for got, want in zip(function(*map(jnp.asarray, (cotangent, *arguments))), wanted, strict=True):
            assert isinstance(got, jax.Array)
            assert_same_bits(segred.to_numpy(got), want)


@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_eager_and_compiled_have_the_bits_of_numpy(platform, rng, name):
    assert_matches_vjp(name, np.float32, rng)


@pytest.mark.parametrize("dtype", [bfloat16, np.complex64])
@pytest.mark.parametrize("name", ["mean, weighted", "COO, both adjoints", "stacks"])
def test_other_types(platform, rng, name, dtype):
    assert_matches_vjp(name, dtype, rng)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(4)
def test_derivatives_in_both_modes(platform, name):
    with jax.enable_x64():
        check_grads(
            lambda *args: bound(name)(*map(jnp.asarray, args)), PROGRAMS[name].arguments(np.float64), order=2, eps=1e-6
        )


@pytest.mark.parametrize("name", ALL_PROGRAMS)
@pytest.mark.sampled(3)
def test_vmap_and_jacobians(platform, name):
    function, (*others, last) = bound(name), map(jnp.asarray, ALL_PROGRAMS[name].arguments(np.float32))

    def f(x):
        return function(*others, x)

    batch = jnp.stack([last, last * 0.75], -1)
    assert_same_bits(np.asarray(jax.jit(jax.vmap(f, -1))(batch)), np.stack([f(last), f(last * 0.75)]))
    np.testing.assert_allclose(jax.jacfwd(f)(last), jax.jacrev(f)(last), atol=1e-5)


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


@pytest.mark.parametrize("put", [np.asarray, jnp.asarray])
def test_pytrees(platform, rng, put):
    data, values = wild(rng, (6, 3)), wild(rng, 6)
    for segments in (segred.Segments(put(UNSORTED)), segred.Segments.from_offsets(put([0, 2, 6]))):
        want = segred.unsorted_segment_max(jnp.asarray(data), segments)
        assert_same_bits(np.asarray(jax.jit(segred.unsorted_segment_max)(data, segments)), want)
        assert_same_bits(
            np.asarray(segred.unsorted_segment_max(jnp.asarray(data), jax.jit(lambda x: x)(segments))), want
        )
    for a in (segred.CSR((put(values), put(COLS), put(INDPTR)), (4, 3)), segred.COO((put(values), ROWS, COLS), (4, 3))):
        gradient = jax.jit(jax.grad(lambda a, b: segred.sparse_dense_matmul(a, b).sum(), allow_int=True))(
            a, jnp.array([1.0, 2.0, 4.0])
        )
        assert (type(gradient), gradient.values.tolist()) == (type(a), [2, 1, 2, 4, 1, 4])
        doubled = jax.lax.fori_loop(
            0, 2, lambda i, a: jax.tree.map(lambda x: x * 2 if x.dtype == np.float32 else x, a), a
        )
        assert (doubled.values == 4 * values).all()


def test_garbled_pytrees_never_stray(platform):
    segments, data = segred.Segments(jnp.asarray(UNSORTED)), jnp.ones((6, 64))
    assert not segred.segment_sum(data, jax.tree.map(lambda x: x * 10**7, segments), validate=False).any()
    with pytest.raises(ValueError, match="segment_ids was rebuilt with an array of shape"):
        segred.segment_sum(data, jax.tree.map(lambda x: x[:1], segments))


STRUCTURES = {
    "CSR": lambda put: segred.CSR((put(np.ones(2, np.float32)), put([0, 1]), put([0, 2, 2])), (2, 9)),
    "COO": lambda put: segred.COO((put(np.ones(2, np.float32)), put([1, 0]), put([0, 1])), (9, 9)),
    "Segments": lambda put: segred.Segments(put([0, -1, 0, *[-1] * 6]), 9),
    "sorted Segments": lambda put: segred.Segments(put([0] * 9), 9),
    "offsets": lambda put: segred.Segments.from_offsets(put([0, 4, 9])),
}


@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: x + 1, lambda x: x * 0], ids=["2x", "x+1", "0x"])
@pytest.mark.parametrize("put", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("name", STRUCTURES)
def test_a_pytree_whose_indices_were_changed_is_an_error(platform, name, put, change):
    def use(structure, validate=True):
        if isinstance(structure, segred.Segments):
            return segred.unsorted_segment_sum(jnp.ones(9), structure, validate=validate)
        return segred.sparse_dense_matmul(structure, jnp.ones(9), validate=validate)

    sound = STRUCTURES[name](put)
    changed, message = jax.tree.map(change, sound), "was rebuilt from index arrays|must start at 0|ends at"
    with pytest.raises(Exception, match=message):
        use(changed).block_until_ready()
    with pytest.raises(Exception, match=message):
        jax.jit(use)(changed).block_until_ready()
    assert use(changed, validate=False).shape == use(sound).shape
    assert jax.jit(use)(sound).tolist() == use(sound).tolist()


def test_a_matrixs_gradient_says_how_to_use_it(platform):
    a = segred.COO((jnp.ones(1), [0], [0]), (1, 1))
    gradient = jax.grad(lambda a: segred.sparse_dense_matmul(a, jnp.ones(1))[0], allow_int=True)(a)
    with pytest.raises(TypeError, match=r"with_values\(gradient.values\)"):
        segred.sparse_dense_matmul(gradient, jnp.ones(1))


def test_stds_derivative_is_nan_in_both_modes_if_its_data_is(platform):
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert jnp.isnan(jacobian(lambda x: segred.segment_std(x, [0, 0]))(jnp.array([1, np.nan]))).all()


def test_with_values_under_grad(platform):
    a = segred.CSR((np.ones(6), COLS, INDPTR), (4, 3))
    gradient = jax.grad(lambda values: segred.sparse_dense_matmul(a.with_values(values), jnp.array([1.0, 2, 4])).sum())
    assert gradient(jnp.ones(6)).tolist() == jax.jit(gradient)(jnp.ones(6)).tolist() == [2, 1, 2, 4, 1, 4]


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


def test_an_eager_call_on_a_gpu_waits_for_its_checks_and_only_for_them(platform, monkeypatch):
    # XLA leaves an error in the outputs there. On the CPU it would raise at once, so this looks at the wait itself.
    waited = []
    monkeypatch.setattr(jax_library.LIBRARY, "is_on_gpu", lambda raw: True)
    monkeypatch.setattr(jax, "block_until_ready", lambda results: waited.append(results) or results)
    for validate in (False, True):
        assert segred.segment_sum(jnp.ones(2), jnp.array([0, 0]), 1, validate=validate).tolist() == [2]
        assert len(waited) == validate


def test_arrays_on_several_devices():
    assert (
        python("""
        import jax, jax.numpy as jnp, numpy as np, segred
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        from segred._frameworks.jax_library import on_one_device
        for spec in jax.P(), jax.P("d"):
            ids = jax.device_put(np.arange(4), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), spec))
            jax.jit(lambda: print(on_one_device(ids).unsafe_buffer_pointer() > 0))()
            print(segred.Segments(ids)._arrays[1].devices() == ids.devices())
        first, second = (jax.device_put(jnp.ones(1), each) for each in jax.devices())
        a = segred.COO((first, [0], [0]), (1, 1)).with_values(second)
        print(jax.jit(segred.sparse_dense_matmul)(a, second).devices() == second.devices())
    """).split()
        == ["True"] * 5
    )


@pytest.mark.parametrize("name", ["mean, weighted", "Segments", "CSR", "crop"])
def test_nothing_holds_an_array_until_the_collector_runs(platform, no_collector, name):
    arguments = list(map(jnp.array, ALL_PROGRAMS[name].arguments(np.float32)))
    watched = list(map(weakref.ref, arguments))
    bound(name)(*arguments).block_until_ready()
    del arguments
    assert not [each for each in watched if each() is not None]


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


def test_nothing_passes_through_the_host(platform):
    data, ids = jax.device_put((np.ones((6, 3), np.float32), UNSORTED))
    with jax.transfer_guard("disallow"):
        out = jax.jit(segred.unsorted_segment_sum, static_argnums=2)(data, ids, 3).block_until_ready()
        assert out.devices() == segred.unsorted_segment_sum(data, ids, 3).devices() == data.devices()


def test_a_large_grouping_is_complete_before_jax_reads_it(platform, rng):
    ids = rng.integers(0, 1000, 2_000_000, np.int32)
    counts = jax.jit(segred.segment_sum)(jnp.ones(len(ids), np.int32), segred.Segments(jnp.asarray(ids)))
    assert (np.asarray(counts) == np.bincount(ids)).all()
    assert "num_segments=2" in repr(jax.eval_shape(lambda ids: segred.Segments(ids, 2), ids))
