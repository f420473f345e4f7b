"""Bounds the copies that a task's folder holds for people to read. The store keeps every source and reply."""

import asyncio

import anyio

from kopt.engine.disk import trim
from kopt.engine.state.search import Search

MOST_BYTES_A_FOLDER = 128 * 2**20
INTERVAL_S = 300.0


async def keep_tidy(search: Search) -> None:
    """Now and then, and once more when the search ends."""
    while not search.ended_by:
        with anyio.move_on_after(INTERVAL_S):
            await search.changes.until(lambda: search.ended_by)
        await _tidy(search)


async def _tidy(search: Search) -> None:
    winner = search.store.record().winner
    number = winner.trial if winner else None
    await asyncio.to_thread(trim, search.folder.path / "llm_io", MOST_BYTES_A_FOLDER)
    await asyncio.to_thread(
        trim, search.folder.path / "code", MOST_BYTES_A_FOLDER, lambda name: name.startswith(f"{number or 0:05d}_")
    )
