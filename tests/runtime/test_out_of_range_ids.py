"""Ids and indices out of range, in input of random shape, layout and type."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, placed
from oracle import assert_same_bits, wild

import segred

CALLS = [(name, {}) for name in ("sum", "max", "softmax", "argmin", "var")] + [("mean", {"exact": True})]
# Data, its width, and ids. Each further combination is several more kernels to compile.
TYPES = [(np.float32, 1, np.int8), (np.float32, 1, np.int32), (np.float16, 8, np.uint64), (np.float16, 0, np.int64)]


@settings(max_examples=100)
@given(
    call=st.sampled_from(CALLS),
    types=st.sampled_from(TYPES),
    shape=st.tuples(st.sampled_from([1, 1, 2, 0]), st.sampled_from([1, 9, 257, 600, 0])),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    segments=st.sampled_from([3, 1, 100, 0]),
    seed=st.integers(0, 2**32),
)
def test_untidy_input_gives_what_its_tidy_form_does(device, call, types, shape, layouts, segments, seed):
    (operation, options), (dtype, width, id_type) = call, types
    rng, limits = np.random.default_rng(seed), np.iinfo(id_type)
    hostile = np.array([limits.min, limits.max, limits.max // 2 + 1, segments], id_type)
    ids = np.where(rng.random(shape[1]) < 0.1, rng.choice(hostile, shape[1]), rng.integers(0, 3, shape[1], id_type))
    data, is_kept = wild(rng, (*shape, width), dtype), (ids >= 0) & (ids < segments)
    tidy_ids, options = np.where(is_kept, ids.astype(f"i{max(4, ids.itemsize)}"), -1), options | {"axis": 1}
    want = getattr(segred, f"unsorted_segment_{operation}")(data, tidy_ids, segments, **options)

    arguments = (
        *(placed(device, LAYOUTS[name](each)) for name, each in zip(layouts, (data, ids), strict=True)),
        segments,
    )
    assert_same_bits(device.call(f"unsorted_segment_{operation}", *arguments, validate=False, **options), want)
    if (ids >= segments).any():
        with pytest.raises(IndexError, match=rf"segment_ids\[{np.argmax(ids >= segments)}\]"):
            device.call(f"unsorted_segment_{operation}", *arguments, **options)
    # These values are unspecified, but no access may stray.
    assert device.call(f"segment_{operation}", *arguments, validate=False, **options).shape == want.shape


@settings(max_examples=30)
@given(
    rows=st.sampled_from([0, 1, 5]),
    count=st.sampled_from([0, 1, 40, 600]),
    layout=st.sampled_from(list(LAYOUTS)),
    exact=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_gradients_through_hostile_indices(device, rows, count, layout, exact, seed):
    rng = np.random.default_rng(seed)
    indices = rng.choice(np.int64([0, 1, 4, 4, 4, 5, -1, -(2**63), 2**63 - 1]), count)
    table, weights, ids = wild(rng, (rows, 8)), wild(rng, count), np.sort(rng.integers(0, 2, count))

    def with_gradients(table, weights, indices, validate):
        options = {"exact": exact, "deterministic": True, "validate": validate}
        out, pullback = segred.vjp(
            lambda x, w: segred.sparse_segment_sum(x, indices, ids, 2, weights=w, **options), table, weights
        )
        return [segred.to_numpy(each) for each in (out, *pullback(out))]

    # An index out of range selects a row of zeros.
    tidy = np.where((indices >= 0) & (indices < rows), indices, rows)
    out, for_table, for_weights = with_gradients(np.pad(table, [(0, 1), (0, 0)]), weights, tidy, True)
    got = with_gradients(*(placed(device, LAYOUTS[layout](each)) for each in (table, weights, indices)), False)
    for each, want in zip(got, (out, for_table[:rows], for_weights), strict=True):
        assert_same_bits(each, want)
