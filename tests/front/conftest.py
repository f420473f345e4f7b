import os
from contextlib import asynccontextmanager

import pytest

from kopt.engine.pools.simulated import SimulatedWorkers


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty current folder, and no settings from the environment."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("KOPT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KOPT_LIBRARY", "off")
    return tmp_path


@pytest.fixture
def simulate(workspace, monkeypatch):
    """Call it with the arguments of `SimulatedWorkers`, to put those behind the command line and the API."""
    monkeypatch.setattr("kopt.report.charts.png", lambda chart, name: b"\x89PNG")

    def use(**behaviour):
        @asynccontextmanager
        async def open_workers(settings, **options):
            yield SimulatedWorkers(**behaviour)

        monkeypatch.setattr("kopt.engine.pools.local.open_local_workers", open_workers)

    return use
