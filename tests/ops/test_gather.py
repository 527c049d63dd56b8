import numpy as np
import pytest
from layouts import LAYOUTS, placed
from oracle import assert_same_bits, bfloat16, wild

import segred


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (bool, 3),
        (np.uint8, 80),
        (bfloat16, 24),
        (np.float32, 1),
        (np.float32, 100),
        (np.complex64, 5),
        (np.complex128, 2),
    ],
)
def test_bits_are_copied(device, rng, dtype, width):
    # Random bytes hold signalling NaNs and subnormals.
    params = rng.integers(0, 2 if dtype is bool else 256, (50, width * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    indices = rng.integers(0, 50, 3000)
    got = device.call("gather", params, indices)
    assert (got.dtype, got.tobytes()) == (params.dtype, params[indices].tobytes())


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3)], ids=str)
def test_it_is_take(device, rng, axis, shape):
    params, indices = wild(rng, (3, 5, 4)), rng.integers(0, 3, shape)
    assert_same_bits(device.call("gather", params, indices, axis), np.take(params, indices, axis))


def test_threads_share_panels(rng, monkeypatch):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "5")
    params, indices = wild(rng, (7, 50, 100)), rng.integers(0, 50, 1001)
    assert_same_bits(segred.gather(params, indices, 1), params[:, indices])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [3, 30])
def test_any_layout(device, rng, layout, count):
    params, indices = wild(rng, (10, 4)), rng.integers(0, 10, count)
    assert_same_bits(
        device.call("gather", *(placed(device, LAYOUTS[layout](a)) for a in (params, indices))), params[indices]
    )


@pytest.mark.parametrize("ids", [[[2, 0], [-1, 2]], [-1, 0, 0, 2]], ids=str)
def test_segments_stand_for_indices(device, ids):
    params, ids = np.float32([1, 2, 4, 8]), np.int32(ids)
    for segments in (segred.Segments(device.put(ids)), segred.Segments(ids, 4)):
        assert_same_bits(device.call("gather", params, segments), np.where(ids < 0, 0, params[ids]))
    assert device.call("gather", params, segred.Segments.from_offsets(device.put(np.int32([0, 0, 2, 3])))).tolist() == [
        2,
        2,
        4,
    ]
    with pytest.raises(ValueError, match="indices is a Segments of 5, but params has 4"):
        device.call("gather", params, segred.Segments(ids, 5))


@pytest.mark.parametrize("width", [0, 1, 4])
@pytest.mark.parametrize("bad", [-1, 3, 2**40, -(2**63)])
def test_a_bad_index_is_an_error_or_unchecked_gives_zeros(device, width, bad):
    params, indices = np.ones((3, width), np.float32), np.int64([[0, bad]])
    with pytest.raises(IndexError, match=rf"indices\[0, 1\] is {bad}.* less than 3"):
        device.call("gather", params, indices)
    assert device.call("gather", params, indices, validate=False).tolist() == [[[1] * width, [0] * width]]
    assert not device.call("gather", params[:0], indices, validate=False).any()


def test_bad_arguments(device):
    with pytest.raises(np.exceptions.AxisError, match="axis 1 is out of range for params"):
        device.call("gather", np.ones(2), [0], 1)
    with pytest.raises(TypeError, match="indices must be integers"):
        device.call("gather", np.ones(2), [True])
    with pytest.raises(MemoryError, match=f"{2**53:,} bytes"):
        device.call("gather", np.ones(2), placed(device, np.broadcast_to(0, 2**50)))


def test_unused_rows_are_not_copied():
    table = np.broadcast_to(np.float32([1, 2, 4]), (2**45, 2, 3))
    assert segred.gather(table, [5, -1], validate=False).tolist() == [[[1, 2, 4]] * 2, [[0, 0, 0]] * 2]
    assert segred.sparse_segment_sum(table, [5, 7], [0, 0]).tolist() == [[[2, 4, 8]] * 2]
    image = np.broadcast_to(np.float32(3), (2**20, 2**10, 2**10, 8))
    assert segred.crop_and_resize(image, [[0, 0, 1, 1]], [7], (1, 1)).ravel().tolist() == [3] * 8
