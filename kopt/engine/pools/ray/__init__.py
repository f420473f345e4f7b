"""Workers on a Ray cluster: the local pool, inside one actor on each node."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio

from kopt.config.settings import Settings
from kopt.errors import InputError

if TYPE_CHECKING:
    from kopt.engine.pools.ray.cluster import Cluster

_CONNECT_S = 10


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError('A cluster needs Ray. Install it with: pip install "kopt[ray]"')


@asynccontextmanager
async def open_ray_workers(settings: Settings) -> AsyncIterator[Cluster]:
    address = str(settings.ray)
    require_ray()
    await _require_reachable(address)

    import ray

    from kopt.engine.pools.ray.cluster import Cluster

    is_ours = not ray.is_initialized()
    if is_ours:
        try:
            # Off the main thread, Ray also leaves the signal handlers alone.
            await asyncio.to_thread(ray.init, address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        async with anyio.create_task_group() as background:
            cluster = Cluster(settings, background)
            try:
                await cluster.start()
                yield cluster
            finally:
                background.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await cluster.close()
    finally:
        if is_ours:
            ray.shutdown()


async def _require_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes, and would take "local" as a wish for a new cluster."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray {address} is not an address. Give the HOST:PORT that `kopt node` printed, or auto.")
    try:
        with anyio.fail_after(_CONNECT_S):
            await (await anyio.connect_tcp(host, port)).aclose()
    except OSError:
        raise InputError(f"No Ray cluster answers at {address}. Start one with `kopt node --head`.") from None
