"""Waiting for a condition that plain, synchronous code makes true."""

from collections.abc import Callable

import anyio


class Changes:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def announce(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def next(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()
