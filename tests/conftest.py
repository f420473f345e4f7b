import os

import pytest

os.environ["KOPT_LIBRARY"] = "off"  # no test may start from the winners of another


@pytest.fixture
def anyio_backend():
    return "asyncio"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
