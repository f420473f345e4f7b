"""The `kopt` command with simulated workers, so that a run starts in a second. All else is real."""

from contextlib import asynccontextmanager

from kopt import cli
from kopt.engine.pools import local
from kopt.records import Seed
from tests.engine.fakes import kernel, workers


@asynccontextmanager
async def open_simulated_workers(settings):
    yield workers(device_s=0.05, seeds=[Seed("compiler", kernel(0.9))])


if __name__ == "__main__":
    local.open_local_workers = open_simulated_workers
    cli.main()
