"""Where the setting comes from, and what it selects."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import wild

import segred
from segred._determinism import is_deterministic

OWN, TF, TF_SEGMENT = "SEGRED_DETERMINISTIC", "TF_DETERMINISTIC_OPS", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ({}, False),
        ({OWN: "1"}, True),
        ({OWN: "TRUE"}, True),
        ({OWN: "False", TF: "1", TF_SEGMENT: "1"}, False),
        ({OWN: "", TF: "true"}, True),
        ({TF: "0", TF_SEGMENT: "1"}, True),
        ({TF: "1", TF_SEGMENT: "0"}, True),
        ({TF: "0"}, False),
    ],
)
def test_variables(monkeypatch, variables, want):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert is_deterministic(None, of_segments=True) is want


@pytest.mark.parametrize("name", [OWN, TF, TF_SEGMENT, "SEGRED_NUM_THREADS"])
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
        with segred.deterministic_mode(True):
            assert not pool.submit(is_deterministic, None).result()


def test_a_string_is_not_a_flag():
    with pytest.raises(TypeError, match="deterministic must be True or False"):
        segred.segment_sum([1.0], [0], deterministic="false")
    with pytest.raises(TypeError, match="flag must be True or False"), segred.deterministic_mode("false"):
        pass


@pytest.mark.cuda
@pytest.mark.parametrize("function", [segred.segment_sum, segred.unsorted_segment_sum])
def test_only_nondeterministic_calls_vary(rng, function):
    data, ids = map(segred.cuda.to_device, (wild(rng, (40_000, 2)), np.repeat(np.int32([0, 1]), 20_000)))

    def distinct_results():
        return len({segred.to_numpy(function(data, ids, 2)).tobytes() for _ in range(8)})

    assert distinct_results() > 1
    with segred.deterministic_mode(True):
        assert distinct_results() == 1
