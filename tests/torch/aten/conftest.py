import pytest

import segred.torch


@pytest.fixture(autouse=True)
def _switch_off_afterwards():
    yield
    segred.torch.disable()


@pytest.fixture
def switch(request):
    # The simulator runs PyTorch's own CUDA operators as CPU ones, whose routes would hide a missing one.
    segred.torch.enable("cuda" if request.node.get_closest_marker("cuda") else "cpu")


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
