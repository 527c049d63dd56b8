"""These need CuPy and a real GPU."""

import importlib

import numpy as np
import pytest
import scipy.sparse
from operations import CASES, COLS, ROWS, by_vjp, hard_arguments
from oracle import assert_same_bits, reduce, wild

import segred

pytestmark = [pytest.mark.cuda, pytest.mark.cupy]


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_bits_of_numpy(cupy, rng, name):
    case = CASES[name]
    arguments = hard_arguments(case, np.float32, rng)
    (_, wanted), (_, got) = (
        by_vjp(case, arguments, np.random.default_rng(0), put) for put in (np.asarray, cupy.asarray)
    )
    for each, want in zip(got, wanted, strict=True):
        assert_same_bits(each, want)
    assert isinstance(case.bound(cupy.asarray)(*map(cupy.asarray, arguments)), cupy.ndarray)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia"])
def test_sparse_matrices(cupy, rng, form):
    sparse = importlib.import_module("cupyx.scipy.sparse")
    a, b = scipy.sparse.coo_matrix((wild(rng, 6), (ROWS, COLS)), (4, 3)).asformat(form), wild(rng, (4, 5))
    on_device = (
        sparse.dia_matrix((cupy.asarray(a.data), cupy.asarray(a.offsets)), a.shape)
        if form == "dia"
        else getattr(sparse, f"{form}_matrix")(a)
    )
    got = segred.sparse_dense_matmul(on_device, cupy.asarray(b), True, deterministic=True)
    assert_same_bits(got.get(), segred.sparse_dense_matmul(a, b, True))


def test_work_and_memory_are_cupys(cupy, rng):
    data, ids, pool = wild(rng, (200_000, 64)), rng.integers(0, 9, 200_000), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True):
        doubled, on_device = cupy.asarray(data) * 2, cupy.asarray(ids)
        before = pool.used_bytes()
        out = segred.unsorted_segment_sum(doubled, on_device, 9, deterministic=True, validate=False)
        assert 0 < pool.used_bytes() - before <= 4096
        assert_same_bits(out.get(), reduce("sum", data * 2, ids, 9))
