"""Where the setting comes from, and what it selects."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layouts import placed
from oracle import wild

import segred
from segred._core.settings import SEGMENTS
from segred._runtime.dispatch import resolve_mode
from segred._runtime.operands import wrap

OWN, TF, TF_SEGMENT = "SEGRED_DETERMINISTIC", "TF_DETERMINISTIC_OPS", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"
TF_ATOMIC = "TF_USE_ATOMIC_SEGMENT_REDUCTIONS"


def is_deterministic(argument):
    return resolve_mode(argument, [wrap(np.zeros(1))], SEGMENTS)


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ({}, True),
        ({OWN: "1"}, True),
        ({OWN: "TRUE"}, True),
        ({OWN: "False", TF: "1", TF_SEGMENT: "1"}, False),
        ({OWN: "", TF: "true"}, True),
        ({TF: "0", TF_SEGMENT: "1"}, True),
        ({TF: "1", TF_SEGMENT: "0"}, True),
        ({TF: "0"}, False),
        ({TF_SEGMENT: "false"}, False),
        ({TF_ATOMIC: "1"}, False),
        ({TF_ATOMIC: "0"}, True),
        ({TF_ATOMIC: "1", TF: "1"}, True),
        ({TF_ATOMIC: "1", OWN: "1"}, True),
    ],
)
def test_variables(monkeypatch, variables, want):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert is_deterministic(None) is want


@pytest.mark.parametrize("name", [OWN, TF, TF_SEGMENT, TF_ATOMIC, "SEGRED_NUM_THREADS"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"{name} must be .*'yes'"):
        segred.segment_sum([1.0], [0])


def test_the_argument_beats_the_innermost_block_which_beats_the_variables(monkeypatch):
    monkeypatch.setenv(OWN, "1")
    with segred.deterministic_mode(False):
        assert not is_deterministic(None)
        assert is_deterministic(True)
        with pytest.raises(KeyError), segred.deterministic_mode(True):
            assert is_deterministic(None)
            assert not is_deterministic(False)
            raise KeyError
        assert not is_deterministic(None)
    assert is_deterministic(None)


def test_a_block_does_not_reach_other_threads():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with segred.deterministic_mode(False):
            assert pool.submit(is_deterministic, None).result()


def test_a_string_is_not_a_flag():
    with pytest.raises(TypeError, match="deterministic must be True or False"):
        segred.segment_sum([1.0], [0], deterministic="false")
    with pytest.raises(TypeError, match="flag must be True or False"), segred.deterministic_mode("false"):
        pass


@pytest.mark.parametrize("name", [TF_SEGMENT, TF_ATOMIC])
def test_the_segment_variables_reach_only_segment_functions(monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    assert segred.bincount([0]).tolist() == [1]
    with pytest.raises(ValueError, match=name):
        segred.unique_segment_sum([1.0], [0])


def atomic_calls(rng):
    put, count = segred.cuda.to_device, 40_000
    data, ids = put(wild(rng, (count, 2))), put(np.repeat(np.int32([0, 1]), count // 2))
    values, numbers, b = put(wild(rng, count)), put(np.arange(count)), put(wild(rng, (2, 2)))
    coo, csr = segred.COO((values, ids, numbers), (2, count)), segred.CSR((values, ids, [0, count // 2, count]), (2, 2))
    grads, image, boxes = put(wild(rng, (2, 100, 100, 1))), wild(rng, (1, 2, 2, 1)), ([[0, 0, 1, 1]] * 2, [0, 0])
    return {
        "sorted": lambda: segred.segment_sum(data, ids, 2),
        "unsorted": lambda: segred.unsorted_segment_sum(data, ids, 2),
        "bincount": lambda: segred.bincount(ids, values),
        "COO": lambda: segred.sparse_dense_matmul(coo, data),
        "adjoint": lambda: segred.sparse_dense_matmul(csr, b, adjoint_a=True),
        "image": lambda: segred.crop_and_resize_grad_image(grads, *boxes, image.shape),
        "boxes": lambda: segred.crop_and_resize_grad_boxes(grads, image, *boxes),
    }


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["sorted", "unsorted", "bincount", "COO", "adjoint", "image", "boxes"])
def test_only_nondeterministic_calls_vary(rng, name):
    call = atomic_calls(rng)[name]

    def distinct_results():
        return len({segred.to_numpy(call()).tobytes() for _ in range(8)})

    assert distinct_results() == 1
    with segred.deterministic_mode(False):
        assert distinct_results() > 1


def test_by_default_a_total_grows_past_two_to_the_24(device):
    count = (1 << 24) + (1 << 16)
    ones = placed(device, np.broadcast_to(np.float32(1), count))
    assert device.take(segred.unsorted_segment_mean(ones, device.put(np.zeros(count, np.int8)), 1)).tolist() == [1]
