"""Runners on a GPU start a few at a time."""

import anyio

from kopt.engine.pools.local.processes import Placement
from kopt.records import Device
from tests.engine.virtual import run_virtually


def test_two_start_at_once_and_one_that_hangs_gives_up_its_turn():
    placement, began = Placement(Device("cuda", "any"), "", (), (), None, None), []

    async def start(seconds):
        async with placement.starting():
            began.append(anyio.current_time())
            await anyio.sleep(seconds)

    async def main():
        async with anyio.create_task_group() as group:
            for seconds in (100, 1, 1, 1, 1, 1):
                group.start_soon(start, seconds)
        async with anyio.create_task_group() as group:  # no turn was given back twice
            for _ in range(3):
                group.start_soon(start, 1)

    run_virtually(main())
    assert began == [0, 0, 1, 1.5, 2, 2.5, 100, 100, 101]
