"""Compiler seeds and recipes: candidates that need no LLM. Importing this package does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from kopt.model import Seed

DeviceTurn = Callable[[], AbstractContextManager[Any]]

PLANS = ("recipes", "composed", "channels_last", "compiler")


def plans(loaded: Any) -> list[str]:
    """Independent jobs for a loaded task, the most promising first. One that does not apply ends at once."""
    return list(PLANS) if loaded.task.kind == "module" else []


def build(loaded: Any, plan: str, device_turn: DeviceTurn, shared_turn: DeviceTurn | None = None) -> Iterator[Seed]:
    """The seeds of one plan, as they become ready. Whatever uses the device runs inside `with device_turn():`.

    Slow work that times nothing uses `shared_turn`, if there is one.
    """
    from kopt.synth.planner import Planner

    return Planner(loaded, plan, device_turn, shared_turn).seeds()
