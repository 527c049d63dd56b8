"""The GPU's own kernels for the softmax family give the bits of the CPU's folds and elementwise rules."""

import numpy as np
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, wild

import segred

pytestmark = pytest.mark.cuda
OPERATIONS = "softmax", "log_softmax", "logsumexp"


def check(gpu, function, *args, **options):
    assert_same_bits(gpu.call(function, *args, **options), getattr(segred, function)(*args, **options))


@pytest.mark.parametrize(
    ("operation", "dtype", "width"),
    [
        *((operation, np.float32, 8) for operation in OPERATIONS),
        ("softmax", np.float32, 1),
        ("log_softmax", bfloat16, 9),
        ("logsumexp", np.float64, 5),
    ],
)
def test_segments_around_a_run(gpu, rng, kernels, operation, dtype, width):
    ids = rng.permutation(np.concatenate([ids_of_lengths(AROUND_A_RUN), np.int32([-1, 99, -(2**31), 2**31 - 1])]))
    data = wild(rng, (2, len(ids), width), dtype)
    for segment, special in zip((2, 4, 7, 8, 10, 11), (np.nan, np.nan, np.inf, -np.inf, np.inf, 300), strict=True):
        data[1, np.flatnonzero(ids == segment)[-1], 0] = special
    data[1, (ids == 9) | (ids == 13)] = -np.inf
    check(gpu, f"unsorted_segment_{operation}", data, ids, 90, axis=1, validate=False)
    assert "softmax_of_long_segments" in kernels


@pytest.mark.parametrize("length", [256, 257, 65_536, 65_537])
def test_sorted_segments_around_a_level(gpu, rng, length):
    ids = ids_of_lengths([2, 3, length, 0, 1, *[0] * (length // 32), 4]) - 1
    check(gpu, "segment_softmax", wild(rng, len(ids)), ids, 4 + length // 32, validate=False)


@pytest.mark.parametrize(("rows", "launches"), [(256, 1), (257, 2)])
def test_a_segments_needs_at_most_two_launches(gpu, rng, kernels, rows, launches):
    segments = segred.Segments(gpu.put(rng.integers(0, 9, rows)), 9)
    kernels.clear()
    gpu.call("unsorted_segment_softmax", wild(rng, (rows, 8)), segments)
    assert len(kernels) == launches


def test_ids_that_should_be_sorted_and_are_not_leave_no_row_unwritten(gpu, rng):
    got = gpu.call("segment_softmax", wild(rng, 3000), rng.integers(-5, 150, 3000, np.int32), 90, validate=False)
    assert ((got >= 0) & (got <= 1)).all()


@pytest.mark.parametrize(
    ("shape", "segments", "is_fused"),
    [
        ((1, 1280, 16), 20, True),
        ((1, 1281, 16), 20, False),
        ((1, 100, 17), 20, False),
        ((70, 16, 16), 3, True),
        ((70, 15, 16), 3, False),
    ],
)
def test_the_choice_of_kernels(gpu, rng, kernels, shape, segments, is_fused):
    check(gpu, "unsorted_segment_softmax", wild(rng, shape), rng.integers(0, segments, shape[1]), segments, axis=1)
    assert ("softmax_of_short_segments" in kernels) == is_fused
