"""`hill`, `ga` and `de`: one operator, in its LLM form where there is an LLM and else in its numeric one."""

from __future__ import annotations

from kopt.engine.interfaces import Study
from kopt.engine.search.operators.selection import Method
from kopt.engine.search.strategies import loops
from kopt.engine.search.strategies.evolution import LLMEvolution, NumericEvolution
from kopt.engine.search.strategies.knob_search import KnobSearch
from kopt.engine.search.strategies.session import Session


async def hill(study: Study) -> None:
    await _evolve(study, "hill")


async def ga(study: Study) -> None:
    await _evolve(study, "ga")


async def de(study: Study) -> None:
    await _evolve(study, "de")


async def _evolve(study: Study, method: Method) -> None:
    session = Session(study)
    knobs = KnobSearch(session, [method]) if study.llms else NumericEvolution(session, method)
    await loops.run(session, with_llm=lambda: LLMEvolution(session, method).run(), with_knobs=knobs.run)
