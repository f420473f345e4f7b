import pytest
import torch
import triton

import kopt.hw.cpu
from kopt.judge.candidate.launches import Watch, Watcher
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


@pytest.fixture
def watching(monkeypatch):
    """Starts the judge's watch over launches."""
    for owner, name in (
        (triton.compiler.CompiledKernel, "run"),
        (torch.cuda.CUDAGraph, "replay"),
        (torch.cuda, "set_stream"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # the watcher replaces these for good
    return lambda: Watcher().watching(Watch(set()))
