"""Runs a campaign to its end from ordinary code: the command line, a script or a notebook."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import anyio

from kopt.config.settings import Settings
from kopt.engine.campaign.interrupt import Interrupt
from kopt.engine.campaign.progress import CampaignResult, Progress
from kopt.engine.campaign.run import run_campaign
from kopt.records import Task, digest
from kopt.report.progress import show_progress
from kopt.source.tasks import BrokenTask

RUNS = Path("runs")
# Runs that differ in these are different campaigns. Budgets and models are not among them: they may change on a resume.
IDENTITY = ("device", "threads", "strategy", "seed", "entry", "inputs", "mode", "precision", "allow_torch")
_IDENTITY_IF_SET = ("backward", "max_memory")  # campaigns from before these keep their folders


def default_folder(settings: Settings) -> Path:
    """`--out`, or else a folder that the same command finds again."""
    if settings.out:
        return Path(settings.out).expanduser()
    paths = sorted({os.path.relpath(Path(path).expanduser()) for path in settings.tasks})
    name = Path(paths[0]).resolve().stem[:60] if len(paths) == 1 else "batch"
    identity = [getattr(settings, each) for each in IDENTITY]
    identity += [(each, value) for each in _IDENTITY_IF_SET if (value := getattr(settings, each))]
    return RUNS / f"{name}-{digest(repr([paths, *identity]))[:6]}"


def run_tasks(
    tasks: Sequence[Task | BrokenTask],
    settings: Settings,
    out: Path,
    *,
    progress: bool = True,
    notices: Sequence[str] = (),
) -> CampaignResult:
    """`notices` are shown once it has started, so that they do not stand before an error."""
    interrupt = Interrupt()
    unsaid = list(notices)
    with show_progress() if progress else contextlib.nullcontext() as show:

        def on_progress(snapshot: Progress) -> None:
            if show:
                show(replace(snapshot, notices=(*unsaid, *snapshot.notices)))
            unsaid.clear()

        def run() -> CampaignResult:
            return anyio.run(lambda: run_campaign(tasks, settings, out, on_progress=on_progress, interrupt=interrupt))

        if not _loop_is_running():
            return run()
        # This thread's loop is busy with the caller, as in a notebook, so the campaign gets a thread of its own.
        with ThreadPoolExecutor(1, "kopt") as executor:
            future = executor.submit(run)
            while not future.done():
                try:
                    wait([future], timeout=0.5)
                except KeyboardInterrupt:
                    interrupt.request()
            return future.result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
