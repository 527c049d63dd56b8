"""Where JAX's arrays live, sharded ones included, and when the host waits for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import UNSORTED
from processes import python

import segred
from segred._interop.jax import ADAPTER

pytestmark = pytest.mark.jax


def test_an_eager_call_on_a_gpu_waits_for_its_checks_and_only_for_them(platform, monkeypatch):
    # XLA leaves an error in the outputs there. On the CPU it would raise at once, so this looks at the wait itself.
    waited = []
    monkeypatch.setattr(ADAPTER, "is_on_gpu", lambda raw: True)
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
        from segred._interop.jax import on_one_device
        for spec in jax.P(), jax.P("d"):
            ids = jax.device_put(np.arange(4), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), spec))
            jax.jit(lambda: print(on_one_device(ids).unsafe_buffer_pointer() > 0))()
            print(segred.Segments(ids)._held.arrays[1].devices() == ids.devices())
        first, second = (jax.device_put(jnp.ones(1), each) for each in jax.devices())
        a = segred.COO((first, [0], [0]), (1, 1)).with_values(second)
        print(jax.jit(segred.sparse_dense_matmul)(a, second).devices() == second.devices())
    """).split()
        == ["True"] * 5
    )


def test_nothing_passes_through_the_host(platform):
    data, ids = jax.device_put((np.ones((6, 3), np.float32), UNSORTED))
    with jax.transfer_guard("disallow"):
        out = jax.jit(segred.unsorted_segment_sum, static_argnums=2)(data, ids, 3).block_until_ready()
        assert out.devices() == segred.unsorted_segment_sum(data, ids, 3).devices() == data.devices()


def test_shard_map_sums_the_gradient_of_a_replicated_table():
    assert (
        python("""
        import jax, jax.numpy as jnp, segred
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        lookup = jax.shard_map(segred.gather, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        gradient = jax.grad(lambda table: lookup(table, jnp.array([0, 0, 1, 2])).sum())
        print(*gradient(jnp.ones(3)), *jax.jit(gradient)(jnp.ones(3)))
    """).split()
        == ["2.0", "1.0", "1.0"] * 2
    )


def test_vmap_and_grad_on_a_mesh_with_explicit_axes():
    assert (
        python("""
        import itertools, jax, jax.numpy as jnp, numpy as np, segred
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))
        rng = np.random.default_rng(0)
        data, ids = rng.standard_normal((4, 6, 2), np.float32), rng.integers(0, 3, (4, 6), np.int32)

        def sharded(array, *spec):
            return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))

        for name, wrap in itertools.product(("mean", "softmax"), (lambda f: f, jax.jit)):
            one = lambda x, ids: getattr(segred, f"unsorted_segment_{name}")(x, ids, 3)
            for f, arrays, specs in [
                (jax.vmap(one), (data, ids), (["d"], ["d"])),
                (jax.vmap(one, (0, None)), (data, ids[0]), (["d"], [])),
                (jax.vmap(one, (None, 0)), (data[0], ids), ([], ["d"])),
                (jax.vmap(jax.grad(lambda x, ids: one(x, ids)[0, 0])), (data, ids), (["d"], ["d"])),
                (one, (data[0], ids[0]), (["d"], ["d"])),
            ]:
                both = wrap(lambda x, ids: (f(x, ids), jax.grad(lambda x: (f(x, ids) ** 2).sum())(x)))
                want = both(*map(jnp.asarray, arrays))
                with jax.set_mesh(mesh):
                    given = [sharded(array, *spec) for array, spec in zip(arrays, specs)]
                    got = both(*given)
                is_sharded_alike = got[1].sharding.is_equivalent_to(given[0].sharding, got[1].ndim)
                print(all(map(np.array_equal, got, want)) and is_sharded_alike)
    """).split()
        == ["True"] * 20
    )
