"""Calls on Dask arrays that are cut at random."""

import functools

import dask.array as da
import numpy as np
from oracle import assert_same_bits

import segred


def chunked(rng, array, most=9):
    """Cut the first axis at random places, which may leave chunks empty, and each other axis at one or none."""
    if not isinstance(array, np.ndarray):
        return array
    cuts = [rng.integers(0, length + 1, rng.integers(2 if axis else most)) for axis, length in enumerate(array.shape)]
    ends = (np.sort([0, *each, length]) for each, length in zip(cuts, array.shape, strict=True))
    return da.from_array(array, tuple(tuple(np.diff(each).tolist()) for each in ends))


def assert_as_in_memory(rng, name, *arguments, most=9, **options):
    function, cut = getattr(segred, name), functools.partial(chunked, rng, most=most)
    lazy = function(*map(cut, arguments), **{key: cut(value) for key, value in options.items()})
    want = function(*arguments, **options)
    assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, want.shape, want.dtype)
    assert_same_bits(lazy.compute(), want)
