"""Finds out what prompts say about a task, before its search and its clock start."""

from __future__ import annotations

import msgspec

from kopt.engine.interfaces import Describing, Evaluator
from kopt.engine.log import log
from kopt.engine.phases import enter_phase
from kopt.engine.retry import retrying
from kopt.engine.state.shared import Shared, is_mailbox
from kopt.errors import WorkerFault
from kopt.records import Briefing
from kopt.store.writer import TaskStore

_MEMORY = "kopt/briefing"
_LONG_SEARCH_S = 120.0


async def brief(evaluator: Evaluator, store: TaskStore, shared: Shared) -> Briefing:
    """It is stored, so that a resumed run's prompts begin as before and its replies meet the same frame."""
    if not shared.llms or not isinstance(evaluator, Describing):
        return Briefing()
    if stored := store.recall(_MEMORY):
        return msgspec.convert(stored, Briefing)
    is_long = not 0 < shared.settings.time_limit < _LONG_SEARCH_S
    # The first prompts are many, and should show the baseline that a candidate really has to beat.
    if any(map(is_mailbox, shared.llms)) or (is_long and evaluator.info.device.kind == "cuda"):
        enter_phase("building the compile baseline")
        await evaluator.all_baselines()
    enter_phase("describing the task for prompts")
    name = store.record().name
    try:
        briefing = await retrying(evaluator.briefing, name, "briefing")
    except WorkerFault as fault:
        return Briefing(notes=(f"Prompts lack the traced graph and the kernels' times: {fault}",))
    log.info("briefing", task=name, regions={each.name: round(each.share, 3) for each in briefing.regions})
    store.remember(_MEMORY, msgspec.to_builtins(briefing))
    return briefing
