"""An LLM behind HTTP. This is the one layer that retries."""

from __future__ import annotations

import json
import re
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import httpx

from kopt.config.settings import Settings
from kopt.engine.interfaces import SearchOver
from kopt.engine.log import log
from kopt.engine.pools.llm import prices
from kopt.engine.pools.llm.backend import Ticket
from kopt.engine.pools.llm.connections import Connections
from kopt.engine.pools.llm.events import documents
from kopt.engine.pools.llm.faults import Fault, Kind, from_event, from_response
from kopt.engine.pools.llm.keys import Key, KeyLease, Unusable, backoff
from kopt.engine.pools.llm.protocols import WIRES, Draft
from kopt.engine.pools.llm.providers import LLM, PROVIDERS
from kopt.engine.pools.llm.redaction import Redactor
from kopt.engine.pools.llm.server import Server
from kopt.records import Reply, Request, Usage
from kopt.source.tasks import MAX_SOURCE_BYTES

_ERROR_BODY_S = 20.0
_LINGER_S = 2.0  # for the end of a stream whose reply is complete
_ERROR_BYTES = 2**16
_FEWEST_TOKENS = 256
_ROOMY_TOKENS = 8000
_REJECTIONS_TO_GIVE_UP = 8
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Dialect:
    """What a server has turned out to accept."""

    limit_name: str
    most_tokens: int | None = None
    omitted: frozenset[str] = frozenset()
    prefix: str = ""  # "/v1", where the address lacked it


@dataclass
class Exchange:
    """One request, over all its attempts."""

    request: Request
    max_tokens: int
    spent: list[Usage] = field(default_factory=list)
    failures: int = 0
    forbidden: list[Key] = field(default_factory=list)
    last_error: str = ""


class RemoteLLM:
    def __init__(
        self, llm: LLM, server: Server, connections: Connections, settings: Settings, redactor: Redactor
    ) -> None:
        self._llm = llm
        self._server = server
        self._connections = connections
        self._settings = settings.llm
        self._has_budget = settings.token_budget is not None or settings.max_cost is not None
        self._redactor = redactor
        self._wire = WIRES[PROVIDERS[llm.provider].protocol]
        self._dialect = Dialect(_LIMIT_NAMES[llm.provider == "openai" and llm.is_at_home])
        self._has_replied = False
        self._rejections = 0  # in a row

    async def ask(self, request: Request, max_tokens: int, ticket: Ticket) -> Reply:
        exchange = Exchange(request, max_tokens)
        reply = None
        try:
            with anyio.move_on_after(self._settings.deadline_s):
                while reply is None:
                    reply = await self._attempt(exchange, ticket)
        except (Unusable, SearchOver):
            if not exchange.spent:
                raise
            reply = self._failed(exchange.last_error)  # so that what it cost is counted
        if reply is None:
            cause = f" The last error was: {exchange.last_error}" if exchange.last_error else ""
            reply = self._failed(f"There was no reply within llm.deadline_s, {self._settings.deadline_s:g} s.{cause}")
        return replace(reply, usage=prices.total(exchange.spent))

    async def _attempt(self, exchange: Exchange, ticket: Ticket) -> Reply | None:
        """None means that it is to be tried again."""
        with ticket.waiting():
            lease = await self._server.turn(prices.most_input_tokens(exchange.request), exchange.forbidden)
        dialect, draft, fault = self._dialect, Draft(), None
        exchange.max_tokens = min(exchange.max_tokens, dialect.most_tokens or exchange.max_tokens)
        try:
            await self._send(exchange, dialect, lease, draft)
        except Fault as caught:
            fault = Fault(caught.kind, self._redactor.message(caught.message), caught.wait_s)
        finally:
            tokens = self._bill(exchange, draft)
            self._server.finished(lease, tokens, fault)
        if fault is None:
            self._has_replied, self._rejections = True, 0
            text, reasoning = _joined(draft.text), _joined(draft.reasoning)
            return Reply(text, self._llm.spec, draft.finish or "stop", reasoning=reasoning)

        log.warning("request_failed", request=ticket.name, which=lease.key.label, error=fault.message)
        exchange.last_error = fault.message
        if fault.kind is Kind.REFUSAL:
            return Reply(fault.message, self._llm.spec, "refusal")
        if self._has_budget and tokens:  # all attempts share one reservation
            exchange.max_tokens -= tokens
            if exchange.max_tokens < _FEWEST_TOKENS:
                return self._failed(fault.message)
        if fault.kind is Kind.TRANSIENT:
            exchange.failures += not self._server.is_down
            if exchange.failures >= self._settings.attempts:
                return self._failed(f"{fault.message} (tried {exchange.failures} times)")
            with ticket.waiting():
                await anyio.sleep(
                    max(fault.wait_s or 0.0, backoff(self._settings.backoff_s, max(1, exchange.failures)))
                )
            return None
        return None if self._mend(exchange, fault, dialect, lease.key) else self._rejected(fault)

    async def _send(self, exchange: Exchange, dialect: Dialect, lease: KeyLease, draft: Draft) -> None:
        assert self._llm.url is not None
        url = self._llm.url._replace(path=self._llm.url.path + dialect.prefix + self._wire.path).geturl()
        headers = {"content-type": "application/json", **self._wire.headers(lease.key.secret)}
        content = json.dumps(self._body(exchange, dialect)).encode()
        try:
            async with self._connections.post(url, content, headers) as response:
                if not response.is_success:
                    raise from_response(response.status_code, response.headers, await _beginning(response))
                await self._read(response, lease, draft)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            if draft.finish is None:
                raise Fault(Kind.TRANSIENT, f"{type(error).__name__}: {error}".removesuffix(": ")) from None
        if draft.finish is None:
            raise Fault(Kind.TRANSIENT, "the reply ended before it was finished")
        if draft.finish == "stop" and not draft.size:
            raise Fault(Kind.TRANSIENT, "the reply is empty")

    async def _read(self, response: httpx.Response, lease: KeyLease, draft: Draft) -> None:
        # Reading on to the end of the body lets the connection be used again.
        with anyio.CancelScope() as lingering:
            async with aclosing(documents(response.aiter_bytes())) as events:
                async for event in events:
                    if isinstance(event, list):
                        raise from_event(event)
                    if isinstance(event, dict):
                        self._wire.read(event, draft)
                    if draft.size:
                        self._server.answering(lease)
                    if draft.size > MAX_SOURCE_BYTES:
                        draft.finish = "length"
                        return
                    if event is None or draft.is_over or draft.finish:
                        lingering.deadline = min(lingering.deadline, anyio.current_time() + _LINGER_S)

    def _body(self, exchange: Exchange, dialect: Dialect) -> dict[str, Any]:
        own = self._llm.settings
        body = {"model": self._llm.name, **self._wire.body(exchange.request.system, exchange.request.prompt)}
        temperature = self._settings.temperature if own.temperature is None else own.temperature
        if temperature is not None:
            body["temperature"] = temperature
        body |= own.extra
        body = {name: value for name, value in body.items() if name not in {*dialect.omitted, *_LIMIT_NAMES}}
        return {**body, "stream": True, dialect.limit_name: exchange.max_tokens}

    def _bill(self, exchange: Exchange, draft: Draft) -> int:
        """Counts what an attempt used. A stream that broke has lost its count, but was paid for all the same."""
        tokens = self._wire.tokens(draft)
        if not (draft.size or tokens.input or tokens.output):
            return 0
        guess = prices.estimate(
            exchange.request.system + exchange.request.prompt, "".join(draft.reasoning + draft.text)
        )
        output = tokens.output if draft.finish and tokens.output else max(tokens.output, guess.output)
        tokens = replace(tokens, input=tokens.input or guess.input, output=output)
        exchange.spent.append(prices.priced(tokens, self._llm))
        return tokens.input + tokens.output

    def _mend(self, exchange: Exchange, fault: Fault, used: Dialect, key: Key) -> bool:
        """Changes what can be changed, and says whether another attempt is worth it."""
        if fault.kind in (Kind.RATE_LIMIT, Kind.REVOKED, Kind.NO_CREDIT):
            return True
        if fault.kind is Kind.FORBIDDEN:
            is_new = key not in exchange.forbidden
            exchange.forbidden.append(key)
            return is_new or bool(key.trouble(anyio.current_time()))
        if fault.kind is Kind.OVERFLOW:
            return _shorten(exchange, fault.message)
        if self._dialect == used:
            self._dialect = self._next_dialect(exchange, fault, used)
        exchange.failures += 1
        return self._dialect != used and exchange.failures < 2 * self._settings.attempts

    def _next_dialect(self, exchange: Exchange, fault: Fault, used: Dialect) -> Dialect:
        message = fault.message.lower()
        if fault.kind is Kind.NOT_FOUND:
            lacks_version = not re.search(r"/v\d", self._llm.address) and "model" not in message
            return replace(used, prefix="/v1") if lacks_version and not self._has_replied else used
        for name in ("stream_options", "temperature"):
            if name in message and name not in used.omitted:
                return replace(used, omitted=used.omitted | {name})
        if used.limit_name not in message:
            return used
        if re.search(r"unsupported|not supported|unrecognized|unknown|not permitted", message):
            return replace(used, limit_name=_LIMIT_NAMES[used.limit_name == _LIMIT_NAMES[0]])
        numbers = [int(each.replace(",", "")) for each in re.findall(r"(?<![\w-])\d[\d,]*\d\b", message[8:])]
        allowed = [each for each in numbers if _FEWEST_TOKENS <= each < exchange.max_tokens]
        return replace(used, most_tokens=max(allowed)) if allowed else used

    def _rejected(self, fault: Fault) -> Reply:
        self._rejections += 1
        if fault.kind is Kind.NOT_FOUND and not self._has_replied:
            raise Unusable(f"{self._llm.address} does not serve it. Check its name and --base-url ({fault.message})")
        if self._rejections >= _REJECTIONS_TO_GIVE_UP and (fault.kind is not Kind.OVERFLOW or not self._has_replied):
            raise Unusable(f"{self._rejections} requests in a row were turned down ({fault.message})")
        too_long = "The prompt does not fit the LLM's context. " if fault.kind is Kind.OVERFLOW else ""
        return self._failed(too_long + fault.message)

    def _failed(self, error: str) -> Reply:
        return Reply("", self._llm.spec, "error", error=error)


def _shorten(exchange: Exchange, message: str) -> bool:
    """Some servers count the room for the reply against the context, so that goes first while it is ample."""
    counts_reply = bool(re.search(r"max_tokens|completion|output", message))
    if counts_reply and exchange.max_tokens > _ROOMY_TOKENS:
        exchange.max_tokens = max(_ROOMY_TOKENS, exchange.max_tokens // 2)
    elif exchange.request.short_prompt:
        exchange.request = replace(exchange.request, prompt=exchange.request.short_prompt, short_prompt=None)
    elif counts_reply and exchange.max_tokens >= 8 * _FEWEST_TOKENS:
        exchange.max_tokens //= 2
    else:
        return False
    return True


async def _beginning(response: httpx.Response) -> bytes:
    """As much of an error's body as comes. Its status counts even if the rest is lost."""
    body = b""
    with anyio.move_on_after(_ERROR_BODY_S):
        try:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _ERROR_BYTES:
                    break
        except httpx.HTTPError:
            pass
    return body


def _joined(pieces: list[str]) -> str:
    """A character outside the basic plane can arrive as two halves, in two events."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
