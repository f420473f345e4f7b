"""All of a run's LLMs behind one limit on requests in flight."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

import anyio

from kopt.config.settings import Settings
from kopt.engine.interfaces import Unanswered
from kopt.engine.log import log
from kopt.engine.pools.llm import prices
from kopt.engine.pools.llm.backend import Backend, Ticket
from kopt.engine.pools.llm.command import CommandLLM, command_line
from kopt.engine.pools.llm.keys import Unusable
from kopt.engine.pools.llm.mailbox import MailboxLLM, folder_of
from kopt.engine.pools.llm.providers import LLM, find_keys, read_llms
from kopt.engine.pools.llm.redaction import Redactor
from kopt.engine.pools.llm.reply_limit import ReplyLimit
from kopt.engine.pools.llm.server import Server
from kopt.errors import InputError, Stopped
from kopt.records import Reply, Request, Usage


class Member(NamedTuple):
    llm: LLM
    backend: Backend
    limit: ReplyLimit
    places: anyio.Semaphore | None  # where it has a concurrency of its own


class LLMPool:
    def __init__(self, members: Mapping[str, Member], settings: Settings, redactor: Redactor) -> None:
        self._members = members
        self._settings = settings
        self._redactor = redactor
        self._places = anyio.Semaphore(settings.concurrency, fast_acquire=True)
        self._lost: dict[str, str] = {}  # why, by LLM
        self._tickets: dict[str, Ticket] = {}

    @property
    def llms(self) -> tuple[str, ...]:
        """Those that can still be asked, or all of them once none can."""
        return tuple(spec for spec in self._members if spec not in self._lost) or tuple(self._members)

    def worst_case(self, request: Request) -> Usage:
        member = self._choose(request)
        return prices.most_usage(request, _max_tokens(request, member), member.llm)

    async def complete(self, request: Request, name: str) -> Reply:
        ticket = self._tickets[name] = Ticket(name)
        try:
            reply = await self._ask_any(request, ticket)
        finally:
            self._tickets.pop(name, None)
        text, reasoning = self._redactor.text(reply.text), self._redactor.text(reply.reasoning)
        return replace(reply, text=text, reasoning=reasoning)

    def withdraw(self, name: str) -> None:
        """Let a request that is on the wire finish, but send it no more: its `complete` raises `SearchOver` instead."""
        if ticket := self._tickets.get(name):
            ticket.withdraw()

    async def _ask_any(self, request: Request, ticket: Ticket) -> Reply:
        while len(self._lost) < len(self._members):
            member = self._choose(request)
            llm = member.llm
            try:
                return await self._ask(member, request, ticket)
            except (Unusable, Unanswered) as cause:
                if isinstance(cause, Unanswered) and self.llms == (llm.spec,):
                    raise
                if llm.spec not in self._lost:
                    self._lost[llm.spec] = f"{llm.spec}: {cause}"
                    log.error("model_lost", model=llm.spec, why=str(cause))
                # The money that was set aside for this request was reckoned at the lost LLM's price.
                if self._settings.max_cost is not None and len(self._lost) < len(self._members):
                    return Reply("", llm.spec, "error", Usage(cost_usd=0.0), error=self._lost[llm.spec])
        raise Stopped(". ".join(self._lost.values()) + ".")

    async def _ask(self, member: Member, request: Request, ticket: Ticket) -> Reply:
        # A prompt that lies in a mailbox burdens no server.
        shared = None if member.llm.provider == "mailbox" else self._places
        with ExitStack() as taken:
            for places in (each for each in (member.places, shared) if each is not None):
                with ticket.waiting():
                    await places.acquire()
                taken.callback(places.release)
            if member.llm.spec in self._lost:  # while this request waited
                raise Unusable
            started = anyio.current_time()
            reply = await member.backend.ask(request, _max_tokens(request, member), ticket)
        return replace(reply, latency_s=anyio.current_time() - started)

    def _choose(self, request: Request) -> Member:
        llms = self.llms
        return self._members[request.model if request.model is not None and request.model in llms else llms[0]]


def _max_tokens(request: Request, member: Member) -> int:
    return min(request.max_tokens or member.limit.tokens, member.limit.tokens)


@asynccontextmanager
async def open_proposer(settings: Settings, environ: Mapping[str, str] | None = None) -> AsyncIterator[LLMPool]:
    """Raises `InputError` for a bad LLM or a missing key. It sends nothing."""
    environ = os.environ if environ is None else environ
    llms = read_llms(settings)
    redactor = Redactor(settings, environ)
    members: dict[str, Member] = {}
    servers: dict[object, Server] = {}
    async with AsyncExitStack() as stack:
        for llm in llms:
            backend: Backend
            limit, concurrency = ReplyLimit(llm, settings.llm), llm.concurrency(environ)
            if llm.provider == "command":
                backend = CommandLLM(llm, settings, environ, redactor)
            elif llm.provider == "mailbox":
                backend = MailboxLLM(llm, settings.llm)
            else:
                from kopt.engine.pools.llm.connections import Connections
                from kopt.engine.pools.llm.remote import RemoteLLM

                assert llm.url is not None
                sources = find_keys(llm, llms, settings, environ)
                server = servers.setdefault((llm.address, *sources), Server(llm.address, sources, settings.llm))
                try:
                    connections = Connections(llm.url, settings.llm.silence_s)
                except (ImportError, ValueError, OSError) as error:
                    problem = redactor.message(str(error))
                    raise InputError(f"The proxy or certificate variables cannot be used: {problem}") from None
                stack.push_async_callback(connections.aclose)
                backend = RemoteLLM(llm, limit, server, connections, settings, redactor)
            members[llm.spec] = Member(llm, backend, limit, anyio.Semaphore(concurrency) if concurrency else None)
        yield LLMPool(members, settings, redactor)


def describe(settings: Settings, environ: Mapping[str, str] | None = None) -> list[str]:
    """A line for each LLM, on where it is and what keys it has. Raises as `open_proposer` does."""
    environ = os.environ if environ is None else environ
    llms = read_llms(settings) if settings.model else []
    lines = []
    for llm in llms:
        if llm.provider == "command":
            place = f"runs {command_line(llm, environ)[0]}"
        elif llm.provider == "mailbox":
            place = f"uses the folder {folder_of(llm)}"
        else:
            sources = find_keys(llm, llms, settings, environ)
            keys = ", ".join(f"{len(each.keys)} key(s) from {each.variable}" for each in sources)
            place = f"is at {llm.address}, with {keys or 'no key'}"
        if concurrency := llm.concurrency(environ):
            place += f", {concurrency} request(s) at a time"
        lines.append(f"{llm.spec} {place}{'' if llm.settings.input_price is not None else '; no price is set'}")
    return lines
