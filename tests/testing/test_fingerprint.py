"""A fingerprint depends on an array's dtype, shape and bits, and on nothing else."""

import hashlib

import numpy as np
import pytest
from layouts import LAYOUTS, placed
from oracle import COMPLEX, FLOATS, wild

from segred.testing import fingerprint


def test_a_fingerprint_is_the_documented_hash():
    text = b"float32 [1, 2]\n" + bytes.fromhex("0000803f ffffffff")
    assert fingerprint(np.float32([[1, np.nan]])) == hashlib.sha256(text).hexdigest()[:32]


def test_dtype_shape_and_every_bit_count():
    zeros, last = np.zeros(70_000, np.float32), np.zeros(70_000, np.float32)
    last[-1] = 1e-45
    arrays = (
        zeros,
        -zeros,
        last,
        zeros.view(np.int32),
        zeros.reshape(2, -1),
        zeros[:0],
        zeros[0],
        zeros[:1],
        [True],
        [1],
    )
    assert len(set(map(fingerprint, arrays))) == len(arrays)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_all_nans_are_alike(dtype):
    plain = np.array([np.nan, 1], dtype)
    other = plain.copy()
    other.view(np.uint8)[: plain.real.itemsize] = 0xFF
    assert fingerprint(plain) == fingerprint(other) != fingerprint(np.array([np.inf, 1], dtype))
    assert other.view(np.uint8)[0] == 0xFF != plain.view(np.uint8)[0]


def test_arrays_of_two_dtypes_are_not_merged():
    with pytest.raises(TypeError, match="several dtypes"):
        fingerprint((np.int64([2**62 + 1]), np.ones(1)))


def test_the_layout_and_the_device_do_not_count(device, rng):
    data = wild(rng, (6, 4))
    assert {fingerprint(placed(device, layout(data))) for layout in LAYOUTS.values()} == {fingerprint(data)}


def test_the_library_does_not_count(rng):
    torch, jnp, data = pytest.importorskip("torch"), pytest.importorskip("jax.numpy"), wild(rng, (6, 4))
    assert fingerprint(torch.tensor(data, requires_grad=True)) == fingerprint(jnp.asarray(data)) == fingerprint(data)
    assert fingerprint(torch.tensor(data).bfloat16()) == fingerprint(jnp.asarray(data, jnp.bfloat16))
