"""Every public operation is in the table of operations, and gives the same bits on every run."""

import inspect

import numpy as np
import pytest
from operations import BOXES, OPERATIONS

import segred
from segred.testing import check_deterministic

REPEATED = [operation for operation in OPERATIONS if operation.large]


def test_every_public_operation_is_checked():
    functions = {name for name in segred.__all__ if inspect.isfunction(getattr(segred, name))}
    assert sorted(functions - {"deterministic_mode", "to_numpy", "vjp"}) == sorted(each.name for each in REPEATED)


@pytest.mark.parametrize("operation", REPEATED, ids=lambda operation: operation.name)
@pytest.mark.sampled(3)
def test_an_operation_and_its_gradients_repeat(device, rng, operation):
    case = operation.large

    def with_gradients(*primals):
        out, pullback = segred.vjp(case.bound(np.asarray), *primals)
        return out, pullback(out)

    with segred.deterministic_mode(True):
        primals = [device.put(shape if shape is BOXES else operation.draw(rng, shape)) for shape in case.shapes]
        check_deterministic(with_gradients, *primals, repeats=3)
