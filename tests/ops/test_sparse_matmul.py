import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from layouts import LAYOUTS, placed
from oracle import COMPLEX, assert_same_bits, bfloat16, reduce, wild

import segred
from segred import COO, CSR

MATMUL = "sparse_dense_matmul"


def product(values, rows, cols, b, height):
    return reduce("sum", b[cols], rows, height, values)


def entries(rng, shape, count, dtype=np.float32):
    return wild(rng, count, dtype), *(rng.integers(0, length, count, np.int32) for length in shape)


def as_csr(values, rows, cols, height):
    order = np.argsort(rows, kind="stable")
    return values[order], cols[order], np.searchsorted(rows[order], np.arange(height + 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, *COMPLEX])
@pytest.mark.sampled(3)
def test_many_entries_in_few_rows(device, rng, dtype):
    m, k, n, count = 2430, 615, 857, 65_779
    rows, cols = rng.choice(rng.choice(m, m // 50, replace=False), count), rng.integers(0, k, count)
    values, b = wild(rng, count, dtype), wild(rng, (k, n), dtype)
    got = device.call(MATMUL, COO(tuple(map(device.put, (values, rows, cols))), (m, k)), b)
    want = np.zeros((m, n), dtype)
    for row in np.unique(rows):
        mine = rows == row
        want[row] = product(values[mine], rows[mine] - row, cols[mine], b, 1)[0]
    assert_same_bits(got, want)


@pytest.mark.parametrize(("dtype", "columns"), [(np.float32, (64,)), (np.float32, ()), (np.complex64, (3,))])
@pytest.mark.parametrize("adjoint_a", [False, True])
@pytest.mark.parametrize("adjoint_b", [False, True])
def test_every_form_counts_entries_in_stored_order(device, rng, dtype, columns, adjoint_a, adjoint_b):
    shape = 5, 7
    values, rows, cols = entries(rng, shape, 2500, dtype)
    b = wild(rng, (shape[not adjoint_a], *columns), dtype)
    csr, csc = as_csr(values, rows, cols, 5), as_csr(values, cols, rows, 7)
    stored, by_row, by_column = slice(None), np.argsort(rows, kind="stable"), np.argsort(cols, kind="stable")
    forms = [
        (COO(tuple(map(device.put, (values, rows, cols))), shape), stored),
        (COO((device.put(values[by_row]), rows[by_row], cols[by_row]), shape), by_row),
        (CSR(tuple(map(device.put, csr)), shape), by_row),
        (CSR(csr, shape), by_row),
        (scipy.sparse.coo_array((values, (rows, cols)), shape), stored),
        (scipy.sparse.csr_matrix(csr, shape), by_row),
        (scipy.sparse.csc_array(csc, shape), by_column),
    ]
    for a, order in forms:
        terms = (values.conj(), cols, rows) if adjoint_a else (values, rows, cols)
        want = product(*(each[order] for each in terms), b, shape[adjoint_a])
        arguments = a, b.conj().T.copy() if adjoint_b else b, adjoint_a, adjoint_b
        for _ in range(2):
            assert_same_bits(device.call(MATMUL, *arguments), want)
        np.testing.assert_allclose(device.call(MATMUL, *arguments, deterministic=False), want, atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "count", "adjoint_a", "adjoint_b"),
    [(np.float32, 2500, False, False), (np.float32, 2500, True, True), (np.complex64, 4, False, True)],
)
def test_a_batch_has_the_bits_of_each_of_its_matrices(device, rng, dtype, count, adjoint_a, adjoint_b):
    shape = 5, 7
    values, rows, cols = entries(rng, shape, count, dtype)
    a, b = COO(tuple(map(device.put, (values, rows, cols))), shape), wild(rng, (2, 3, shape[not adjoint_a], 8), dtype)
    terms = (values, cols, rows) if adjoint_a else (values, rows, cols)
    want = np.array([[product(*terms, matrix, shape[adjoint_a]) for matrix in matrices] for matrices in b])
    assert_same_bits(device.call(MATMUL, a, b.mT.conj().copy() if adjoint_b else b, adjoint_a, adjoint_b), want)
    assert device.call(MATMUL, a, b[:0], adjoint_a).shape == want[:0].shape


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_scipy_format(rng, form, kind):
    dense, b = rng.integers(-3, 4, (6, 4)) * (rng.random((6, 4)) < 0.5), rng.integers(-9, 9, (4, 6))
    a = getattr(scipy.sparse, f"{form}_{kind}")(dense)
    assert_same_bits(segred.sparse_dense_matmul(a, b), dense @ b)
    assert_same_bits(segred.sparse_dense_matmul(a, b, True, True), dense.T @ b.T)


def test_scipys_blocks_and_diagonals_keep_their_order_and_zeros():
    big, ones = 2.0**60, np.ones(4)
    blocks = scipy.sparse.bsr_array((np.array([[[big, -big]], [[1, 0]]]), [1, 0], [0, 2]), (1, 4))
    diagonals = scipy.sparse.dia_array(
        (np.array([[9, 9, big, 9, 9], [9, 9, 9, -big, 9], [1] * 5, [0] * 5]), [2, 3, 0, 1]), (1, 4)
    )
    for a in (blocks, diagonals):
        assert segred.sparse_dense_matmul(a, ones).item() == 1
        assert np.isnan(segred.sparse_dense_matmul(a, [1, np.inf, 1, 1]).item())


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_accumulate_in_float32(device, deterministic, dtype):
    a = COO((device.put(np.ones(5000, dtype)), [0] * 5000, [0] * 5000), (1, 1))
    assert_same_bits(device.call(MATMUL, a, np.ones(1, dtype), deterministic=deterministic), np.array([5000], dtype))
    got = device.call("bincount", np.zeros(5000, np.int32), np.ones(5000, dtype), deterministic=deterministic)
    assert_same_bits(got, np.array([5000], dtype))


@pytest.mark.parametrize(
    ("values", "b", "want"),
    [
        (np.int64([100, 100]), np.int8([1, 2]), np.int64([300])),
        (np.array([True, True]), np.array([True, True]), np.int64([2])),
        (np.int32([1, 2]), np.float32([0.5, 2]), np.float32([4.5])),
        (np.float64([2049, -2048]), np.float16([1, 1]), np.float16([1])),
        (np.float32([1, 2]), np.complex128([1j, 2]), np.complex128([4 + 1j])),
        (np.float32([0.5, 0.5]), np.float32([2**-148, 2**-147]), np.float32([3 * 2**-149])),
    ],
)
def test_values_are_converted_and_subnormals_kept(device, deterministic, values, b, want):
    a = COO((device.put(values), [0, 0], [0, 1]), (1, 2))
    assert_same_bits(device.call(MATMUL, a, b, deterministic=deterministic), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, rng, layout):
    arrays, b = entries(rng, (4, 4), 1500), wild(rng, (4, 64))
    a, untidy = (
        COO([placed(device, LAYOUTS[layout](each)) for each in arrays], (4, 4)),
        placed(device, LAYOUTS[layout](b)),
    )
    assert_same_bits(device.call(MATMUL, a, untidy), product(*arrays, b, 4))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 2, 3), (2, 0, 3), (2, 3, 0), (2, 3, 1)])
def test_no_entries(device, deterministic, m, k, n):
    b, values = np.full((k, n), np.nan, np.float32), device.put(np.float32([]))
    for a, adjoint in ((COO((values, [], []), (m, k)), False), (CSR((values, [], [0] * (k + 1)), (k, m)), True)):
        assert_same_bits(device.call(MATMUL, a, b, adjoint, deterministic=deterministic), np.zeros((m, n), np.float32))


def test_a_matrix_copies_its_arrays():
    data, indices, indptr = np.array([1.0, 2.0, 4.0]), np.int32([1, 0, 1]), np.int32([0, 2, 3])
    a = CSR((data, indices, indptr), (2, 2))
    assert segred.sparse_dense_matmul(a, [1.0, 10.0], adjoint_a=True).tolist() == [2, 41]
    data *= 2
    indices[:] = indptr[:] = 10**9
    assert segred.sparse_dense_matmul(a, [1.0, 10.0], adjoint_a=True).tolist() == [2, 41]
    assert segred.sparse_dense_matmul(a, [1.0, 10.0]).tolist() == [12, 40]
    with pytest.raises(ValueError, match="read-only"):
        a.values[0] = 0
    with pytest.raises(AttributeError, match="a CSR cannot be changed"):
        a.shape = 9, 9


@pytest.mark.parametrize("adjoint", [False, True])
def test_with_values_keeps_the_entries_and_their_sorts(device, monkeypatch, fresh_plans, adjoint):
    a, b = segred.COO((device.put(np.float32([1, 2, 4])), [1, 0, 1], [0, 1, 1]), (2, 2)), np.float32([1, 10])
    before, values = device.call("sparse_dense_matmul", a, b, adjoint), np.float32([3, 5, 7])
    monkeypatch.setattr("segred._ops.sparse.entries.Sort", None)
    other = a.with_values(device.put(values))
    values[:] = 0
    assert device.call("sparse_dense_matmul", other, b, adjoint).tolist() == ([30, 75] if adjoint else [50, 73])
    assert_same_bits(device.call("sparse_dense_matmul", a, b, adjoint), before)
    assert segred.sparse_dense_matmul(a.with_values([1, 1, 1]), b, adjoint).tolist() == [10, 11]
    with pytest.raises(ValueError, match=r"values has shape \(2,\), but the matrix has 3 entries"):
        a.with_values([1, 2])


def test_pickles_and_copies(device, rng):
    arrays, b = entries(rng, (3, 4), 900), wild(rng, 4)
    for a in (COO(tuple(map(device.put, arrays)), (3, 4)), CSR(tuple(map(device.put, as_csr(*arrays, 3))), (3, 4))):
        assert repr(a) == f"{type(a).__name__}(shape=(3, 4), nnz=900, dtype=float32, device='{device.name}')"
        assert repr(copy.copy(a)) == repr(copy.deepcopy(a)) == repr(a)
        assert b"segred._" not in pickle.dumps(a)
        for each in (pickle.loads(pickle.dumps(a)), copy.copy(a), copy.deepcopy(a)):
            assert_same_bits(device.call(MATMUL, each, b), product(*arrays, b, 3))


def test_a_huge_shape_costs_nothing_until_it_is_the_results(device):
    a = COO((device.put(np.float32([2])), [2**50], [1]), (2**51, 2))
    b = placed(device, np.broadcast_to(np.float32(3), 2**51))
    assert device.call(MATMUL, a, b, adjoint_a=True).tolist() == [0, 6]
    with pytest.raises(MemoryError, match=f"{2**51} rows"):
        device.call(MATMUL, a, np.float32([1, 1]))
    assert device.call(MATMUL, a, np.ones((2, 0), np.float32)).shape == (2**51, 0)


@pytest.mark.parametrize(
    ("kind", "first", "second", "shape", "error", "message"),
    [
        (CSR, [0, 1], [1, 2], (1, 2), ValueError, "indptr must start at 0"),
        (CSR, [0, 1], [0, 2, 1, 2], (3, 2), ValueError, r"indptr must be sorted, but indptr\[2\] is 1"),
        (CSR, [0, 1], [0, 3], (1, 2), ValueError, "indptr ends at 3, but there are 2 entries"),
        (CSR, [0, 1], [0, 1], (1, 2), ValueError, "indptr ends at 1"),
        (CSR, [0, 1], [0, 2], (2, 2), ValueError, "indptr has 2 entries, .* needs 3"),
        (CSR, [0, 2], [0, 2], (1, 2), IndexError, r"indices\[1\] is 2.* less than 2"),
        (CSR, [0], [0, 2], (1, 2), ValueError, r"indices has shape \(1,\), but data"),
        (COO, [0, -1], [0, 0], (1, 2), IndexError, r"rows\[1\] is -1"),
        (COO, [0, 0], [2**32, 0], (1, 2), IndexError, r"cols\[0\] is 4294967296"),
        (COO, [0.0, 0.0], [0, 0], (1, 2), TypeError, "rows must be integers"),
        (COO, [0, 0], [0, 0], (1, -2), ValueError, r"shape\[1\] must be from 0"),
        (COO, [0, 0], [0, 0], (2,), ValueError, "shape must have 2 entries"),
    ],
)
def test_malformed_matrices(device, kind, first, second, shape, error, message):
    with pytest.raises(error, match=message):
        kind([device.put(np.array(each)) for each in ([1.0, 2.0], first, second)], shape)


def test_bad_products(device):
    a, b = COO((device.put(np.float32([1])), [0], [1]), (3, 2)), np.ones((2, 4), np.float32)
    for arguments, error, message in [
        ((a, b, True), ValueError, "inner dimensions 3 and 2, with adjoint_a=True"),
        ((a, b[0, 0, ...]), ValueError, "b must be a vector, a matrix or a batch of matrices"),
        ((a, np.ones((2, 3, 4), np.float32)), ValueError, "inner dimensions 2 and 3"),
        ((a, b, "no"), TypeError, "adjoint_a must be True or False"),
        ((b, b), TypeError, "a must be a segred.CSR"),
    ]:
        with pytest.raises(error, match=message):
            device.call(MATMUL, *arguments)
    with pytest.raises(ValueError, match=r"the tuple \(values, rows, cols\)"):
        COO(([1.0], ([0], [0])), (1, 1))


def test_a_damaged_scipy_matrix(device, deterministic):
    a, b = scipy.sparse.csr_array(np.float32([[1, 2], [0, 4]])), np.float32([1, 10])
    a.indices[1] = 2**30
    for columns in (0, 1):
        with pytest.raises(IndexError, match=r"a.indices\[1\] is 1073741824"):
            device.call(MATMUL, a, b[:, None][:, :columns])
    settings = {"deterministic": deterministic, "validate": False}
    assert device.call(MATMUL, a, b, **settings).tolist() == [1, 40]
    assert device.call(MATMUL, a, b, True, **settings).tolist() == [1, 40]
    a.indptr[1] = 2**30
    with pytest.raises(ValueError, match=r"a\.indptr must be sorted"):
        device.call(MATMUL, a, b)
    for adjoint in (False, True):
        assert not device.call(MATMUL, a, b, adjoint, **settings).any()


def test_damaged_blocks_and_lists():
    blocks = scipy.sparse.bsr_array((np.ones((1, 1, 4)), np.int32([2**30]), np.int32([0, 1])), (1, 8))
    lists = scipy.sparse.lil_array(np.eye(8))
    lists.rows[0][0] = 2**30
    for a in (blocks, lists):
        with pytest.raises(IndexError, match=r"a.indices\[0\] is 1073741824"):
            segred.sparse_dense_matmul(a, np.ones(8))
