"""`check_deterministic` finds a difference between runs and describes it."""

import itertools

import numpy as np
import pytest
from oracle import wild

import segred
from segred.testing import check_deterministic


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (
            np.float32([[1, 2], [3, 4]]),
            np.float32([[1, 2], [3 + 2**-20, 4]]),
            r"1 of 4 .*\n  \[1, 0\]: 3.0, then .* \(4 ulp\)",
        ),
        (np.zeros(9), np.arange(9) * -5e-324, r"9 of 9 elements, by up to 8 ulp\n(.*\n){3}  \[8\]"),
        (np.float16([6e-8]), np.float16([-6e-8]), "by up to 2 ulp"),
        (-np.inf, np.inf, rf"by up to {2 * 0x7FF << 52} ulp\n  \[\]"),
        (np.complex64([1j]), np.complex64([1.0000001j]), "1 of 1 elements, by up to 1 ulp"),
        ([1.0, np.nan], [np.nan, -np.nan], "1 of 2 elements, 1 of them NaN in one run only"),
        ({"a": (0, [-3])}, {"a": (0, [4])}, r"result\['a'\]\[1\]: 1 of 1 elements, by up to 7\n"),
        ([1.0], [1.0, 1.0], r"shape \(1,\), then float64 of shape \(2,\)"),
        (0.0, -0.0, "in the sign of a zero"),
        ([0.5, 2**53], [0.5, 2**53 + 1], r"result\[1\]: 1 of 1 elements, by up to 1\n"),
        ([1.0, np.float32([1, 1])], [1.0, np.float32([1, 1 + 2**-23])], "by up to 1 ulp"),
        ((1, 2), (1,), r"returned \['result\[0\]'\], but"),
    ],
)
def test_a_difference_is_described(first, later, message):
    with pytest.raises(AssertionError, match=f"(?s)^run 3 .*{message}"):
        check_deterministic(next, iter([first, first, later]))


def test_sparse_results_are_compared():
    torch, sparse = pytest.importorskip("torch"), pytest.importorskip("scipy.sparse")
    for make in (sparse.csr_array, lambda values: torch.tensor(values).to_sparse(1)):
        check_deterministic(make, [[0.0, 1.0]])
        with pytest.raises(AssertionError, match=r"result\.(data|values): 1 of"):
            check_deterministic(next, map(make, ([[0.0, 1.0]], [[0.0, 2.0]])))


def test_a_matrix_is_more_than_its_values():
    with pytest.raises(AssertionError, match=r"result\.indices"):
        check_deterministic(next, (segred.COO(([1.0], [0], [column]), (1, 2)) for column in range(2)))


def test_a_reused_buffer_hides_no_difference():
    buffer, runs = np.zeros(1), itertools.count()
    with pytest.raises(AssertionError, match="run 2"):
        check_deterministic(lambda: np.add(next(runs), [0.0], out=buffer))


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(TypeError, match="returned no array"):
        check_deterministic(lambda: None)
    with pytest.raises(ValueError, match="repeats"):
        check_deterministic(np.ones, 1, repeats=1)


@pytest.mark.cuda
def test_atomics_are_caught(rng):
    data, ids = map(segred.cuda.to_device, (wild(rng, (30_000, 8)), rng.integers(0, 9, 30_000)))
    with pytest.raises(AssertionError, match="ulp"), segred.deterministic_mode(False):
        check_deterministic(segred.unsorted_segment_sum, data, ids, repeats=20)
