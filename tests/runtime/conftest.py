import pytest
import torch

import kopt.hw.cpu
from tests.runtime import stand_in


@pytest.fixture(autouse=True)
def no_gradients():
    kopt.hw.cpu.activate()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def graphs(device, monkeypatch):
    """CUDA graphs, or on the CPU a stand-in for them."""
    return stand_in.install(monkeypatch) if device.type == "cpu" else None
