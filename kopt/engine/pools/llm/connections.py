"""Kept-alive connections to one server.

httpx's own pool looks at every connection for every request, which at high concurrency costs more than all the rest
of a trial. So each client here holds one connection, and the idle ones wait on a stack.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import SplitResult

import httpx

_CONNECT_S = 20.0
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Connections:
    def __init__(self, url: SplitResult, silence_s: float) -> None:
        """Raises what httpx does for proxy or certificate variables that it cannot use."""
        self._timeout = httpx.Timeout(silence_s, connect=min(_CONNECT_S, silence_s))
        self._use_proxies = url.hostname not in _THIS_MACHINE  # a proxy would take that address for its own
        self._certificates = httpx.create_ssl_context()
        self._idle = [self._new_client()]

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=self._timeout, verify=self._certificates, trust_env=self._use_proxies)

    @asynccontextmanager
    async def post(
        self, url: str, content: bytes, headers: dict[str, str], *, streams: bool
    ) -> AsyncIterator[httpx.Response]:
        """A reply that is not streamed is silent until it is whole, so only the caller's deadline bounds it."""
        timeout = self._timeout if streams else httpx.Timeout(None, connect=self._timeout.connect)
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            async with client.stream("POST", url, content=content, headers=headers, timeout=timeout) as response:
                yield response
        finally:
            self._idle.append(client)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
