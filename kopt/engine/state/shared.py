"""What the tasks of one run have in common."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

import anyio

from kopt.config.settings import Settings
from kopt.engine.interfaces import Proposer, Workers
from kopt.engine.log import log
from kopt.engine.state.budget import SpendBudget
from kopt.engine.state.gauges import Gauge
from kopt.errors import Stopped
from kopt.store import Spend
from kopt.store.schema import DATABASE
from kopt.store.writer import Store


def proposer_kind(settings: Settings, has_llm: bool) -> str:
    return settings.proposer or ("both" if has_llm else "builtin")


def is_mailbox(llm: str | None) -> bool:
    return str(llm).strip().lower().startswith("mailbox/")


class FolderGone(Stopped):
    """Nothing more can be kept, so nothing in flight is worth waiting for."""


class Shared:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        workers: Workers,
        proposer: Proposer | None,
        stop: Callable[[Stopped], None],
    ) -> None:
        self.settings = settings
        self.store = store
        self.workers = workers
        self.proposer = proposer
        self.stop = stop
        self.builtin = proposer_kind(settings, proposer is not None) != "llm"
        spends = [spend for task in store.tasks() for spend in task.spend_by_model().values()]
        self.spend_budget = SpendBudget(settings, sum(spends, Spend()), sum(spend.cost_usd or 0.0 for spend in spends))
        self.requests = Gauge()
        self.first_search_began = math.inf
        self.settings_timed = 0
        self.prompts_in_flight: set[str] = set()  # their digests
        self.llms_gone = "" if proposer else "No LLM is configured."
        self.unanswered = ""  # why tasks have stopped at a quiet mailbox, if any has
        self.notices: list[str] = []
        self._database = store.folder / DATABASE
        self._database_inode = self._database.stat().st_ino
        self._synced_changes = 0
        self._syncing = anyio.Lock()

    @property
    def llms(self) -> tuple[str, ...]:
        return self.proposer.llms if self.proposer and not self.llms_gone else ()

    def check_folder(self) -> None:
        """SQLite would go on writing to a file that has been deleted."""
        try:
            is_there = self._database.stat().st_ino == self._database_inode
        except (FileNotFoundError, NotADirectoryError):
            is_there = False
        except OSError:  # a network's hiccup is no proof
            return
        if not is_there:
            self.llms_gone = f"{self._database} was deleted or moved during the run, so the run has stopped."
            self.stop(FolderGone(self.llms_gone))

    def notify(self, text: str) -> None:
        log.info("notice", text=text)
        self.notices.append(text)

    def lose_llms(self, why: str) -> None:
        if not self.llms_gone:
            self.llms_gone = why
            self.notify(f"{why} The built-in search goes on." if self.builtin else why)

    async def make_durable(self, changes: int | None = None) -> None:
        """Wait until the store's first `changes`, by default all, are on the disk. One flush serves many callers."""
        wanted = self.store.changes if changes is None else changes
        if self._synced_changes >= wanted:
            return
        async with self._syncing:
            if self._synced_changes < wanted:
                reached = self.store.changes
                await asyncio.to_thread(self.store.sync)
                self._synced_changes = reached
