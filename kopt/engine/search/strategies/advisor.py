"""The meta-agent: it reads the best candidate's profile, and its advice goes into later prompts."""

from __future__ import annotations

from collections.abc import Callable

from kopt.engine.llm import prompts
from kopt.engine.search.population import structure
from kopt.engine.search.strategies.session import Session


async def advise(session: Session, written: Callable[[], int], wanted: Callable[[], bool]) -> None:
    """A profile holds the device for seconds, so the gaps between them grow with the `written` trials."""
    study = session.study
    advised, due = study.recall("advised"), 0
    while session.may_ask and wanted():
        best = study.best
        if best is None or written() < due or structure(best) in session.profiles:
            await session.wait()
            continue
        due = written() + max(session.config.advice_every, written())
        profile = await session.profile(best)
        if session.config.maco is False or structure(best) == advised:
            continue
        request = prompts.advice(session.context(session.llm(1)), best, profile)
        reply = await session.consult(f"advice/{best.number}", request)
        if reply is not None and (advice := str(prompts.parse_advice(reply.text))):
            session.advice, advised = advice, structure(best)
            study.remember("advice", advice)
            study.remember("advised", advised)
