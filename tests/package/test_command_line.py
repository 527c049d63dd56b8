"""The report that `python -m segred` prints."""

import sys

import numpy as np
import pytest

import segred
from segred.__main__ import main
from segred.testing import _pinned


@pytest.fixture
def report(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["segred", *options])
        return main(), capsys.readouterr().out

    return run


def test_the_report(device, report, monkeypatch, tmp_path):
    (tmp_path / "half_removed-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS", "1")
    status, text = report()
    assert status == 0, text
    assert f"numpy {np.__version__}" in text
    assert "segment functions: on, from TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS" in text
    assert "other functions: on, from the default" in text
    lines = [line for line in text.splitlines() if line.startswith({"cpu": "CPU, ", "cuda": "GPU 0, "}[device.name])]
    assert [line.split(": ")[1] for line in lines] == ["ok"] * len(_pinned.FAMILIES)


def test_the_report_fails_on_other_bits(report, monkeypatch):
    right = segred.unsorted_segment_sum
    monkeypatch.setattr(segred, "unsorted_segment_sum", lambda *args: right(*args, exact=True))
    status, text = report()
    assert status == 1
    assert "CPU, sums and means: MISMATCH" in text


def test_the_report_fails_on_a_bad_variable(report, monkeypatch):
    monkeypatch.setenv("SEGRED_DETERMINISTIC", "yes")
    status, text = report()
    assert (status, "FAILED: SEGRED_DETERMINISTIC must be" in text) == (1, True)


def test_the_report_says_why_there_is_no_gpu(report):
    if segred.cuda.is_available():
        pytest.skip("there is one")
    status, text = report("--require-cuda")
    assert (status, "CUDA: unavailable" in text, "segred[cu12]" in text) == (1, True, True)
