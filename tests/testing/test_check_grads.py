"""`check_grads` passes a right gradient and finds a wrong one."""

import numpy as np
import pytest

import segred
from segred._interop import tape
from segred._runtime.operands import wrap
from segred.testing import check_grads

X, IDS = np.array([1.0, 2.0, 4.0]), [1, 0, 1]


def total(x, **options):
    return segred.unsorted_segment_sum(x, IDS, **options)


def test_check_grads_with_an_infinite_fill():
    check_grads(lambda x: segred.segment_max(x, [0, 0, 2], fill_value=-np.inf), [X])


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-5), (np.float32, 0.03)])
def test_check_grads_finds_a_wrong_gradient(monkeypatch, dtype, error):
    pullback = tape.pullback
    monkeypatch.setattr(
        tape, "pullback", lambda *args: wrap(pullback(*args).raw * dtype(1 + error * (args[2] == "weights")))
    )
    check_grads(lambda x: total(x, weights=X), [X.astype(dtype)])
    with pytest.raises(AssertionError, match=r"the gradient of args\[1\] gives"):
        check_grads(lambda x, w: total(x, weights=w), [X.astype(dtype)] * 2)
