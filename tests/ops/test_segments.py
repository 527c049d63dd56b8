import copy
import pickle

import numpy as np
import pytest
from oracle import assert_same_bits, reduce, wild

import segred
from segred import Segments

DATA = np.float32([1, 2, 4, 8])


def test_it_keeps_its_own_copy_and_cannot_change():
    ids, offsets = np.int32([0, 0, 1, 1]), np.int32([0, 2, 4])
    made = [Segments(ids), Segments.from_offsets(offsets)]
    ids[:] = offsets[:] = 0
    for segments in made:
        assert segred.segment_sum(DATA, segments).tolist() == [3, 12]
        with pytest.raises(AttributeError):
            segments.num_segments = 1
        with pytest.raises(AttributeError):
            del segments._held
        assert copy.deepcopy(segments) is Segments(segments) is segments


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("ids", [[2, -1, 0, 2], [-1, 0, 2, 2], [[2, 0], [-1, 2]]], ids=str)
def test_it_stands_for_its_ids_and_survives_pickling(device, ids, validate):
    ids = np.int32(ids)
    segments, want = Segments(device.put(ids), 4, validate=validate), reduce("mean", DATA, ids.ravel(), 4)
    assert repr(segments) == f"Segments(shape={ids.shape}, num_segments=4, device='{device.name}')"
    for each in (segments, pickle.loads(pickle.dumps(segments))):
        assert_same_bits(device.call("unsorted_segment_mean", DATA.reshape(ids.shape), each), want)


def test_a_pickle_names_only_the_public_class():
    assert b"segred._" not in pickle.dumps(Segments([1, 0]))


def test_the_function_decides_what_an_empty_segment_holds(device):
    segments = Segments(device.put(np.int32([2, 0, 2, 0])))
    assert device.call("segment_max", DATA, segments).tolist() == [8, 0, 4]
    assert device.call("unsorted_segment_max", DATA, segments, 3).tolist() == [8, np.finfo(np.float32).min, 4]


def test_it_is_deterministic_without_being_asked(device, rng):
    data, ids = wild(rng, 3000), rng.integers(0, 4, 3000)
    got = device.call("unsorted_segment_sum", data, Segments(device.put(ids)), deterministic=False)
    assert_same_bits(got, reduce("sum", data, ids, 4))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_from_offsets(device, dtype):
    segments = Segments.from_offsets(device.put(np.array([0, 0, 3, 4, 4], dtype)))
    assert (segments.shape, segments.num_segments) == ((4,), 4)
    assert device.call("segment_sum", DATA, segments).tolist() == [0, 7, 8, 0]
    assert device.call("segment_sum", DATA[:0], Segments.from_offsets([0])).shape == (0,)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2], "start at 0"),
        ([0, 3, 2], r"offsets\[2\] is 2"),
        ([0, -1], r"offsets\[1\] is -1"),
        ([[0]], "1-D"),
        ([], "1-D"),
    ],
)
def test_bad_offsets(device, offsets, message):
    with pytest.raises(ValueError, match=message):
        Segments.from_offsets(device.put(np.int32(offsets)))


def test_bad_uses(device):
    with pytest.raises(IndexError, match=r"segment_ids\[1\] is 3"):
        Segments(device.put(np.int32([0, 3])), 3)
    with pytest.raises(MemoryError, match="bytes"):
        Segments(device.put(np.int64([2**60])))
    segments = Segments(device.put(np.int32([0, 1, 1, 2])))
    with pytest.raises(ValueError, match=r"num_segments is 4, but .* of 3"):
        device.call("segment_sum", DATA, segments, 4)
    with pytest.raises(ValueError, match=r"segment_ids has shape \(4,\)"):
        device.call("segment_sum", DATA[:3], segments)
    with pytest.raises(IndexError, match=r"indices\[0\] is 4"):
        device.call("sparse_segment_sum", DATA, np.int32([4, 0, 0, 0]), segments)
