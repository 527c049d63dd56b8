"""`Segments`, `CSR` and `COO` as pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import COLS, INDPTR, ROWS, UNSORTED
from oracle import assert_same_bits, wild

import segred

pytestmark = pytest.mark.jax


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


def test_with_values_under_grad(platform):
    a = segred.CSR((np.ones(6), COLS, INDPTR), (4, 3))
    gradient = jax.grad(lambda values: segred.sparse_dense_matmul(a.with_values(values), jnp.array([1.0, 2, 4])).sum())
    assert gradient(jnp.ones(6)).tolist() == jax.jit(gradient)(jnp.ones(6)).tolist() == [2, 1, 2, 4, 1, 4]


def test_a_large_grouping_is_complete_before_jax_reads_it(platform, rng):
    ids = rng.integers(0, 1000, 2_000_000, np.int32)
    counts = jax.jit(segred.segment_sum)(jnp.ones(len(ids), np.int32), segred.Segments(jnp.asarray(ids)))
    assert (np.asarray(counts) == np.bincount(ids)).all()
    assert "num_segments=2" in repr(jax.eval_shape(lambda ids: segred.Segments(ids, 2), ids))


def test_segments_have_one_structure_and_can_be_stacked():
    x, all_ids = jnp.float32([1, 2, 4, 8]), [[0, 0, 1, 2], [2, 0, 1, 0], [0, 1, -1, 2], [-1, 0, 0, 2]]
    several = [
        *(segred.Segments(jnp.array(ids), 3) for ids in all_ids),
        segred.Segments.from_offsets(jnp.array([0, 1, 1, 4])),
    ]
    assert len(set(map(jax.tree.structure, several))) == 1
    stacked, want = (
        jax.tree.map(lambda *leaves: jnp.stack(leaves), *several),
        [[3, 4, 8], [10, 4, 1], [1, 2, 8], [6, 0, 8], [1, 0, 14]],
    )
    assert jax.vmap(lambda each: segred.segment_sum(x, each))(stacked).tolist() == want
    wide = jnp.tile(x[:, None], 64)
    assert jax.lax.scan(lambda _, each: (0, segred.segment_sum(wide, each)[:, 0]), 0, stacked)[1].tolist() == want
