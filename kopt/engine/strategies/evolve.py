"""`hill`, `ga` and `de`: one operator, in its LLM form where there is a model and else in its numeric one."""

from __future__ import annotations

from kopt.engine.operators.selection import Method
from kopt.engine.seams import Lab
from kopt.engine.strategies import loops
from kopt.engine.strategies.evolution import NumericEvolution, WrittenEvolution
from kopt.engine.strategies.knobwork import KnobWork
from kopt.engine.strategies.session import Session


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
