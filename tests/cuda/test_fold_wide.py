"""How the wide fold shares out rows and columns, and the copy that makes a transposed input's rows adjacent."""

import numpy as np
import pytest
from oracle import AROUND_A_RUN, assert_same_bits, bfloat16, ids_of_lengths, reduce, wild

import segred
from segred.cuda._tuning import tuning

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("tile", [8, 21, 128, 256])
@pytest.mark.parametrize("width", [32, 64, 132])
def test_tiles_of_any_size(gpu, rng, monkeypatch, fresh_plans, tile, width):
    monkeypatch.setattr(tuning, "wide_least_tile", tile)
    monkeypatch.setattr(tuning, "wide_most_tile", tile)
    gaps = [each for gap in (1, 7, 8, 9, 31, 32, 33, 300) for each in (*[0] * gap, gap % 5 + 1)]
    lengths = [*gaps, *AROUND_A_RUN, *[0] * 70]
    for shuffler in (None, rng):
        ids = ids_of_lengths(lengths, shuffler)
        data, function = wild(rng, (len(ids), width)), "unsorted_segment_sum" if shuffler else "segment_sum"
        assert_same_bits(gpu.call(function, data, ids, len(lengths)), reduce("sum", data, ids, len(lengths)))


def test_a_stretch_of_empty_segments_gets_the_fill_value(gpu, rng):
    data, ids = wild(rng, (3, 64)), np.int32([500, 40, 500])
    want = np.full((900, 64), 7, np.float32)
    want[[40, 500]] = data[1], np.maximum(data[0], data[2])
    assert_same_bits(gpu.call("unsorted_segment_max", data, ids, 900, fill_value=7), want)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(np.float32, width) for width in (63, 65, 127, 129, 255, 257, 62, 66)] + [(bfloat16, 67), (np.complex64, 33)],
)
def test_rows_that_allow_only_short_loads(gpu, rng, dtype, width):
    ids = ids_of_lengths([3, 0, 0, 600, 9], rng)
    data, weights = wild(rng, (2, len(ids), width), dtype), wild(rng, (2, len(ids)))
    got = gpu.call("unsorted_segment_sum", data, ids, 5, axis=1, weights=weights)
    assert_same_bits(got, np.stack([reduce("sum", data[i], ids, 5, weights[i]) for i in range(2)]))


@pytest.mark.parametrize("rows", [0, 50])
def test_a_missing_row_counts_as_zeros(gpu, rng, rows):
    table, ids = wild(rng, (rows, 64)), ids_of_lengths([20, 300, 1])
    table[:1] = np.nan  # the row that is read in its place
    indices = rng.choice(np.int32([-1, 50, 2**31 - 1, *range(1, 50)]), len(ids))
    terms = np.concatenate([table, np.zeros((1, 64), np.float32)])[np.where(indices < rows, indices, -1)]
    assert_same_bits(
        gpu.call("sparse_segment_sum", table, indices, ids, 3, validate=False), reduce("sum", terms, ids, 3)
    )


@pytest.mark.parametrize(
    ("shape", "is_tiled"), [((2, 33, 70), True), ((1, 8, 8), True), ((1, 7, 64), False), ((1, 64, 7), False)]
)
def test_transposed_input(rng, kernels, shape, is_tiled):
    stored = wild(rng, shape)
    data, ids = stored.transpose(0, 2, 1), rng.integers(0, 3, shape[2])
    owner = segred.cuda.to_device(stored)
    view = type(owner)(data.shape, data.strides, data.dtype, gpu_data=owner.gpu_data)
    got = segred.unsorted_segment_sum(view, ids, 3, axis=1)
    assert_same_bits(segred.to_numpy(got), np.stack([reduce("sum", each, ids, 3) for each in data]))
    assert ("copy_transposed" in kernels) == is_tiled
