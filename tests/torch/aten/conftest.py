import importlib

import hypothesis
import pytest
import torch

import segred.torch


@pytest.fixture(autouse=True)
def _switch_off_afterwards():
    yield
    segred.torch.disable()


@pytest.fixture
def switch(request):
    # The simulator runs PyTorch's own CUDA operators as CPU ones, whose routes would hide a missing one.
    segred.torch.enable("cuda" if request.node.get_closest_marker("cuda") else "cpu")


@pytest.fixture(scope="session")
def op_db():
    pytest.importorskip("expecttest")
    infos = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    hypothesis.settings.load_profile("seeded")  # the import loads PyTorch's
    by_name = {".".join(filter(None, (each.name, each.variant_test_name))): each for each in infos}
    by_name["index_select"].op = torch._C._VariableFunctions.index_select  # PyG patches the public one
    return by_name


@pytest.fixture
def outcomes(monkeypatch):
    """For each call of a routed operator, whether segred took it."""
    from segred.torch._aten.routes import ROUTES

    taken = []

    def noting(kernel):
        def noted(*args, **kwargs):
            taken.append(False)
            position, result = len(taken) - 1, kernel(*args, **kwargs)
            taken[position] = True
            return result

        return noted

    for name, kernel in ROUTES.items():
        monkeypatch.setitem(ROUTES, name, noting(kernel))
    return taken
