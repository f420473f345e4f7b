import pytest

from kopt.hw import cpu


@pytest.fixture(autouse=True)
def backend():
    import torch

    cpu.activate()
    torch.manual_seed(0)
