import os
import sys
from unittest import mock

import pytest

os.environ["KOPT_LIBRARY"] = "off"  # no test may start from the winners of another


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def dropout_as_it_was():
    """Loading a task turns dropout off for the rest of the process."""
    if (dropout := sys.modules.get("kopt.judge.task.dropout")) is None:
        yield
        return
    functions = dict(vars(dropout.functional))
    with (
        mock.patch.object(dropout.torch, "dropout", dropout.torch.dropout),
        mock.patch.object(dropout.FunctionalDropout, "installed", dropout.FunctionalDropout.installed),
    ):
        yield
    vars(dropout.functional).update(functions)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
