import jax
import pytest


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
