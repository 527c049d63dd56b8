import functools
import gc
import importlib
import os
from collections import Counter
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest

import segred
from segred._runtime import plans, tracer

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


# Each worker's JAX would otherwise take three quarters of the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# What makes an array on a GPU, for the tests with each marker.
GPU_PROBES = {
    "cuda": lambda: segred.cuda.to_device([0]),
    "torch": lambda: importlib.import_module("torch").empty(1, device="cuda"),
    "jax": lambda: importlib.import_module("jax").devices("gpu"),
    "cupy": lambda: importlib.import_module("cupy").empty(1),
}


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail the CUDA tests that would be skipped")
    parser.addoption("--exhaustive", action="store_true", help="run every case of the sampled tests")
    parser.addoption("--breadth-first", action="store_true", help="run a case of every test before any test's second")


def left_out_of_samples(items):
    """Each case compiles kernels of its own, which is nearly all of the tests' time."""
    cases = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            test = item.path, item.originalname, bool(item.get_closest_marker("cuda"))
            cases[test] += 1
            if (cases[test] - 1) % marker.args[0]:
                yield item


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        left_out = set(left_out_of_samples(items))
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))
    if config.getoption("--breadth-first"):
        cases, tests, turns = Counter(), {}, {}
        for item in items:
            siblings = tests.setdefault(item.path, {})
            turns[item] = cases[item.path, item.originalname], siblings.setdefault(item.originalname, len(siblings))
            cases[item.path, item.originalname] += 1
        items.sort(key=turns.get)


def pytest_collection_finish():
    # Compiling makes many objects, and each collection would walk all of PyTorch and JAX.
    gc.freeze()
    gc.set_threshold(50_000)


@functools.cache
def why_no_gpu(marker):
    try:
        GPU_PROBES[marker]()
    except (ImportError, RuntimeError, AssertionError) as error:
        return f"{marker}: {' '.join(str(error).split())}"
    return None


def pytest_runtest_setup(item):
    for marker in GPU_PROBES if item.get_closest_marker("cuda") else ():
        if item.get_closest_marker(marker) and (reason := why_no_gpu(marker)):
            (pytest.fail if item.config.getoption("--require-cuda") else pytest.skip)(reason)


class Device(NamedTuple):
    name: str

    def put(self, value):
        return segred.cuda.to_device(value) if self.name == "cuda" and isinstance(value, np.ndarray) else value

    def call(self, function, *args, **kwargs):
        """Call a function with its ndarrays on this device, deterministically unless told otherwise."""
        kwargs = {"deterministic": True} | {name: self.put(value) for name, value in kwargs.items()}
        result = getattr(segred, function)(*map(self.put, args), **kwargs)
        return tuple(map(self.take, result)) if isinstance(result, tuple) else self.take(result)

    def take(self, result):
        assert isinstance(result, np.ndarray) == (self.name == "cpu")
        return segred.to_numpy(result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return Device(request.param)


@pytest.fixture(params=[True, False], ids=["deterministic", "nondeterministic"])
def deterministic(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    segment_variables = (f"TF_USE_{kind}_SEGMENT_REDUCTIONS" for kind in ("DETERMINISTIC", "ATOMIC"))
    for name in ("SEGRED_DETERMINISTIC", "TF_DETERMINISTIC_OPS", *segment_variables):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def fresh_plans(monkeypatch):
    """An empty cache of plans, for a test that counts them or that changes what a planner takes for constant."""
    monkeypatch.setattr(plans, "_plans", cache := {})
    return cache


@pytest.fixture
def kernels(monkeypatch, fresh_plans):
    """The names of the CUDA kernels that are launched. No plan is kept, so each launch is traced."""
    from segred.cuda._launch import Launcher

    names, emit = [], Launcher._emit_launch

    def note(device, kernel, *args):
        names.append(kernel.function.__name__)
        emit(device, kernel, *args)

    monkeypatch.setattr(plans.Plan, "extended", lambda plan, trace: plan)
    monkeypatch.setattr(Launcher, "_emit_launch", note)
    return names


@pytest.fixture
def gpu():
    return Device("cuda")


@pytest.fixture
def settings(monkeypatch, fresh_plans):
    """The setting of each primitive that runs. No plan is kept, so each is traced."""
    seen, resolve = [], tracer.Tracer._is_deterministic
    monkeypatch.setattr("segred._interop.jax.callback.plan_ahead", lambda *args: None)
    monkeypatch.setattr(plans.Plan, "extended", lambda plan, trace: plan)
    monkeypatch.setattr(tracer.Tracer, "_is_deterministic", lambda *args: seen.append(resolve(*args)) or seen[-1])
    return seen


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def launch_streams(monkeypatch):
    from segred.cuda._numba import driver

    streams, launch = set(), driver.cuLaunchKernel
    monkeypatch.setattr(driver, "cuLaunchKernel", lambda *args: streams.add(args[8]) or launch(*args))
    return streams
