"""`hill`, `ga` and `de`: one operator, in its LLM form where there is a model and else in its numeric one."""

from __future__ import annotations

from kopt.engine.interfaces import Lab
from kopt.engine.search.operators.selection import Method
from kopt.engine.search.strategies import loops
from kopt.engine.search.strategies.evolution import NumericEvolution, WrittenEvolution
from kopt.engine.search.strategies.knobwork import KnobWork
from kopt.engine.search.strategies.session import Session


async def hill(lab: Lab) -> None:
    await _evolve(lab, "hill")


async def ga(lab: Lab) -> None:
    await _evolve(lab, "ga")


async def de(lab: Lab) -> None:
    await _evolve(lab, "de")


async def _evolve(lab: Lab, method: Method) -> None:
    session = Session(lab)
    knobs = KnobWork(session, [method]) if lab.models else NumericEvolution(session, method)
    await loops.run(session, with_model=lambda: WrittenEvolution(session, method).run(), with_knobs=knobs.run)
