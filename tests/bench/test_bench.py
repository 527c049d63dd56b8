"""The benchmarks run, and their reports say what was measured. No time is compared with a limit here."""

import copy
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import catalogue, for_asv, peers, report, runner, suites, sweep

ROOT = Path(__file__).parents[2]


def bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "bench", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )


@pytest.fixture
def only_numpy(monkeypatch):
    monkeypatch.setattr(peers, "PEERS", {"cpu": {name: peers.PEERS["cpu"][name] for name in ("segred", "NumPy")}})


def test_a_run_leaves_its_results_and_can_be_compared(device, tmp_path):
    ran = bench(
        "--device", device.name, "--quick", "--scale", 0.0005, "-k", "^Matmuls: .* 64, .*Zipf", "--output", tmp_path
    )
    assert ran.returncode == 0, ran.stderr
    run = json.loads((tmp_path / "results.json").read_text())
    assert run["hardware"] and run["versions"]["numba"]
    assert [len(each["values"]) > 1 for each in run["results"]] == [True] * 2
    # A simulator is slow enough for a peer to be left out for its time.
    assert not [why for each in run["results"] for why in each["failures"].values() if "TimeoutError" not in why]
    assert "| adjoint matmul" in ran.stdout
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

    slower = copy.deepcopy(run)
    slower["results"][0]["values"]["segred"] *= 2
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    compared = bench("--compare", tmp_path / "results.json", tmp_path / "slower.json")
    assert (compared.returncode, compared.stdout.count("REGRESSION")) == (1, 1)
    assert report.compare(slower, run, 1.25)[1] == 0


def test_a_peer_with_a_wrong_result_is_reported_and_not_timed(only_numpy, monkeypatch):
    from bench.libraries import with_numpy

    right = with_numpy.reduction
    monkeypatch.setattr(with_numpy, "reduction", lambda *args: lambda: right(*args)() * 1.01)
    run = runner.run(runner.Settings(pattern="^Reductions: sum 10M x 1 into 1k", scale=0.001, rounds=1))
    assert list(run["results"][0]["values"]) == ["segred"]
    assert "Left out of sum 10M x 1 into 1k, uniform: NumPy" in "".join(report.tables(run))


SMALL_STEP = "TrainingStep: gradient of gather and sum, 1600 x 64, 750 nodes, uniform"


def test_the_training_step_is_reported_as_a_ratio_beside_its_target():
    pytest.importorskip("torch")
    run = runner.run(runner.Settings(pattern=SMALL_STEP, scale=0.1, rounds=1))
    [result] = run["results"]
    assert list(result["values"]) == ["segred", "PyTorch"]
    result["values"] = {"segred": 3e-4, "PyTorch": 2e-4}
    assert "| 300 µs | 200 µs | 1.50 | at most 1.3 |" in "".join(report.tables(run))


@pytest.mark.parametrize("wrong", [0, 1], ids=["forward", "gradient"])
def test_one_wrong_value_in_a_training_step_is_reported(wrong, monkeypatch):
    pytest.importorskip("torch")
    from bench.libraries import with_torch

    def with_one_wrong_value(case, peer, right=with_torch.training):
        results = tuple(each.detach() for each in right(case, peer)())
        results[wrong][0, 0] += 1
        return lambda: results

    monkeypatch.setattr(with_torch, "training", with_one_wrong_value)
    run = runner.run(runner.Settings(pattern=SMALL_STEP, scale=0.1, rounds=1))
    assert list(run["results"][0]["values"]) == ["segred"]
    assert "of its result differs from segred's" in "".join(report.tables(run))


def test_a_model_is_timed_with_the_switch_and_without():
    pytest.importorskip("torch_geometric")
    run = runner.run(runner.Settings(pattern="^Models: (SAGE.* 2,708|table)|^SparseGradients", scale=0.01, rounds=1))
    assert [list(each["values"]) for each in run["results"]] == [["segred", "PyTorch"]] * 5


def test_cases_past_the_time_limit_are_named(only_numpy):
    run = runner.run(runner.Settings(pattern="^Crops", scale=0.001, seconds=-1))
    assert (run["results"], len(run["skipped"])) == ([], 6)


def test_a_suite_works_as_asv_calls_it():
    memory, params = for_asv.Memory(), ("cpu", "sum 1M x 64 into 100k, uniform", "Scratch")
    assert all(value in values for value, values in zip(params, memory.params, strict=True))
    memory.setup(*params)
    assert 4 * 1_000_000 <= memory.track_cost(*params) <= 16 * 1_000_000

    tiny, params = for_asv.TinyCalls(), ("cpu", "sum 100 x 8 into 10, uniform", "NumPy")
    tiny.setup(*params)
    tiny.time_call(*params)
    with pytest.raises(NotImplementedError):
        for_asv.Crops().setup("cpu", catalogue.FEATURE_CROP.name, "NumPy")


def test_each_listed_name_selects_one_case():
    names = bench("--list").stdout.splitlines()
    assert len(names) == sum(len(suite.cases) for suite in suites.SUITES.values())
    assert [list(runner.select("cpu", name)) for name in names] == [[name] for name in names]


def test_a_suite_whose_library_is_missing_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    run = runner.run(runner.Settings(pattern="^OutOfCore", scale=0.001))
    assert not run["errors"]
    assert "distributed, or flox, is not installed" in "".join(report.tables(run))


def test_the_ratio_is_to_the_quickest_peer():
    assert report.best_peer({"values": {"segred": 2.0, "JAX": 3.0, "SciPy": 8.0}}) == ("JAX", 1.5)


def test_every_family_is_measured_before_any_second_case():
    jobs = runner.select("cuda")
    first = [jobs[name] for name in runner.breadth_first(jobs)[:23]]
    assert {job.suite for job in first} == {job.suite for job in jobs.values()}
    assert {type(job.case) for job in first} == {type(job.case) for job in jobs.values()}
    assert len({case.operation for suite, case in first if suite == "Crops"}) == 3


def pytest_output(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def test_every_file_and_test_is_reached_before_any_second_case():
    names = [
        line for line in pytest_output("-m", "cuda", "--breadth-first", "--collect-only").splitlines() if "::" in line
    ]
    for separator in "::", "[":
        parts = [name.split(separator)[0] for name in names]
        assert set(parts[: len(set(parts))]) == set(parts)
    files = {name.split("::")[0] for name in names}
    assert all(any(framework in file for file in files) for framework in ("torch", "jax", "cupy"))


@pytest.mark.cuda
def test_requiring_cuda_fails_a_framework_that_has_no_gpu(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('no CuPy here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    selection = "-m", "cuda", *(ROOT / "tests").rglob("test_cupy.py"), "-k", "test_work_and_memory_are_cupys"
    assert "1 skipped" in pytest_output(*selection)
    assert "Failed: cupy: no CuPy here" in pytest_output(*selection, "--require-cuda")


@pytest.mark.cuda
def test_the_gpu_runners_command(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "$@"\n[ "$2" != racecheck ]\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    options = "--output", tmp_path, "--tests", "test_results_are_numba_arrays", "--scale", 0.0002, "--rounds", 1
    command = sys.executable, "-m", "bench.gpu_runner", *map(str, options), "--limit", "1800"
    ran = subprocess.run(
        [*command, "-k", "^Reductions: sum 1M x 64 .*k, sorted$"], cwd=ROOT, capture_output=True, text=True
    )
    verdicts = dict(re.findall(r"(\S+): (\w+); see", ran.stdout))
    passed = dict.fromkeys(["segred", "memcheck", "synccheck", "tests", "warm-up", "bench"], "passed")
    assert (ran.returncode, verdicts) == (1, passed | {"racecheck": "failed"})
    assert "-m segred --require-cuda" in (tmp_path / "memcheck.log").read_text()
    assert "1 passed" in (tmp_path / "tests.log").read_text()
    assert "segred, atomic" in json.loads((tmp_path / "results.json").read_text())["results"][0]["values"]


def test_every_tuning_constant_can_be_swept():
    swept = {name for family in sweep.FAMILIES for name in family.values}
    assert swept == {field.name for field in dataclasses.fields(sweep.tuning)}


@pytest.mark.cuda
def test_a_sweep_reports_each_value(tmp_path):
    done = bench("--sweep", "sort_threads", "--scale", 0.001, "--rounds", 1, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ")[:3] for line in (tmp_path / "sweep.md").read_text().splitlines()[2:]]
    assert rows == [["| sort_threads", "512", tried] for tried in ("256", "384")] * 3
