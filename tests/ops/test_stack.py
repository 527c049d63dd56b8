"""`stack` and `unstack`."""

import numpy as np
import pytest
from layouts import LAYOUTS, placed
from oracle import assert_same_bits, wild

import segred

X = np.array([1.0, 2.0, 4.0])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(2, 3), (0, 2)], ids=str)
def test_stack_and_unstack(device, rng, axis, shape):
    arrays = [wild(rng, shape) for _ in range(3)]
    stacked = segred.stack([device.put(arrays[0]), *arrays[1:]], axis)
    assert_same_bits(device.take(stacked), np.stack(arrays, axis))
    for got, want in zip(segred.unstack(stacked, axis), arrays, strict=True):
        assert_same_bits(device.take(got), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stacks_of_any_layout(device, rng, layout):
    array = wild(rng, (3, 4))
    untidy = placed(device, LAYOUTS[layout](array.copy()))
    assert_same_bits(device.take(segred.stack([untidy, array], 1)), np.stack([array, array], 1))
    assert_same_bits(device.take(segred.stack(segred.unstack(untidy, 1), 1)), array)


def test_bad_stacks():
    for arguments, error, message in [
        (([],), ValueError, "at least one"),
        ((X,), TypeError, "a list or a tuple"),
        (([X, X[:2]],), ValueError, r"arrays\[1\] has shape \(2,\)"),
        (([X, [1, 2, 3]],), TypeError, r"arrays\[1\] has dtype int64"),
        (([X], 2), np.exceptions.AxisError, "axis 2"),
    ]:
        with pytest.raises(error, match=message):
            segred.stack(*arguments)
