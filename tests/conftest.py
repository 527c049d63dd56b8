import gc
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest

import segred
from segred import _dispatch

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail the CUDA tests if there is no device")


def pytest_collection_finish():
    # Compiling makes many objects, and each collection would walk all of PyTorch and JAX.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        try:
            segred.cuda.to_device([0])
        except (ImportError, RuntimeError) as error:
            reason = " ".join(str(error).split())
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
    for name in ("SEGRED_DETERMINISTIC", "TF_DETERMINISTIC_OPS", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def settings(monkeypatch):
    """The setting of each primitive that runs."""
    seen, backend_for = [], _dispatch.backend_for
    monkeypatch.setattr(_dispatch, "backend_for", lambda *args: seen.extend(args[1:2]) or backend_for(*args))
    return seen
