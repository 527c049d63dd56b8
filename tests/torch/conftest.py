import numpy as np
import pytest
import torch
from oracle import bfloat16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def put(request):
    def put(array, requires_grad=False):
        array = np.array(array)
        tensor = (
            torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
            if array.dtype == bfloat16
            else torch.from_numpy(array)
        )
        tensor = tensor.to(request.param)
        return tensor.requires_grad_() if requires_grad else tensor

    torch.compiler.reset()
    return put


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
