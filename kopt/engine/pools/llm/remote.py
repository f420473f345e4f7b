"""An LLM behind HTTP. This is the one layer that retries."""

from __future__ import annotations

import json
import re
from contextlib import aclosing
from dataclasses import dataclass, field, replace

import anyio
import httpx

from kopt.config.settings import Settings
from kopt.engine.interfaces import SearchOver
from kopt.engine.log import log
from kopt.engine.pools.llm import prices
from kopt.engine.pools.llm.backend import Ticket
from kopt.engine.pools.llm.connections import Connections
from kopt.engine.pools.llm.dialect import Dialect
from kopt.engine.pools.llm.events import documents
from kopt.engine.pools.llm.faults import FEWEST_USEFUL_TOKENS, Fault, Kind, from_event, from_response, tokens_that_fit
from kopt.engine.pools.llm.keys import Key, KeyLease, Unusable, backoff
from kopt.engine.pools.llm.protocols import Draft, Wire
from kopt.engine.pools.llm.providers import LLM
from kopt.engine.pools.llm.redaction import Redactor
from kopt.engine.pools.llm.reply_limit import ReplyLimit
from kopt.engine.pools.llm.server import Server
from kopt.records import Reply, Request, Usage
from kopt.source.tasks import MAX_SOURCE_BYTES

_ERROR_BODY_S = 20.0
_LINGER_S = 2.0  # for the end of a stream whose reply is complete
_ERROR_BYTES = 2**16
_FEWEST_TOKENS = 256
_ROOMY_TOKENS = 8000
_REJECTIONS_TO_GIVE_UP = 8
_MARGIN = 0.9  # under what an account allows, as the next prompt may be longer


@dataclass
class Exchange:
    """One request, over all its attempts."""

    request: Request
    max_tokens: int
    spent: list[Usage] = field(default_factory=list)
    failures: int = 0
    was_too_large: bool = False
    forbidden: list[Key] = field(default_factory=list)
    last_error: str = ""


class RemoteLLM:
    def __init__(
        self,
        llm: LLM,
        limit: ReplyLimit,
        server: Server,
        connections: Connections,
        settings: Settings,
        redactor: Redactor,
    ) -> None:
        self._llm = llm
        self._server = server
        self._connections = connections
        self._settings = settings.llm
        self._has_budget = settings.token_budget is not None or settings.max_cost is not None
        self._redactor = redactor
        self._limit = limit
        self._dialect = Dialect.first_guess(llm)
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
        # Providers count the room for the reply against the tokens a minute, as well as the prompt.
        most_tokens = prices.most_input_tokens(exchange.request) + min(exchange.max_tokens, self._limit.tokens)
        with ticket.waiting():
            lease = await self._server.turn(most_tokens, exchange.forbidden)
        dialect, draft, fault = self._dialect, Draft(), None
        exchange.max_tokens = min(exchange.max_tokens, self._limit.tokens)
        try:
            await self._send(exchange, dialect, lease, draft)
        except Fault as caught:
            fault = Fault(caught.kind, self._redactor.message(caught.message), caught.wait_s)
        finally:
            tokens = self._bill(exchange, dialect.wire, draft)
            self._server.finished(lease, tokens, fault)
        if fault is None:
            self._rejections = 0
            self._limit.replied(exchange.max_tokens, was_cut_off=draft.finish == "length")
            if exchange.was_too_large:
                self._limit.cap_for_account(exchange.max_tokens)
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
            pause_s = backoff(self._settings.backoff_s, max(1, exchange.failures))
            with ticket.waiting():
                await anyio.sleep(max(fault.wait_s or 0.0, pause_s))
            return None
        return None if self._mend(exchange, fault, dialect, lease.key) else self._rejected(fault)

    async def _send(self, exchange: Exchange, dialect: Dialect, lease: KeyLease, draft: Draft) -> None:
        assert self._llm.url is not None
        url = self._llm.url._replace(path=self._llm.url.path + dialect.prefix + dialect.wire.path).geturl()
        headers = {"content-type": "application/json", **dialect.wire.headers(lease.key.secret)}
        own = self._llm.settings.temperature
        temperature = self._settings.temperature if own is None else own
        content = json.dumps(dialect.body(self._llm, exchange.request, exchange.max_tokens, temperature)).encode()
        try:
            async with self._connections.post(url, content, headers, streams=dialect.streams) as response:
                if not response.is_success:
                    raise from_response(response.status_code, response.headers, await _beginning(response))
                await self._read(response, dialect.wire, lease, draft)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            if draft.finish is None:
                raise Fault(Kind.TRANSIENT, f"{type(error).__name__}: {error}".removesuffix(": ")) from None
        if draft.finish is None:
            raise Fault(Kind.TRANSIENT, "the reply ended before it was finished")
        if draft.finish == "stop" and not draft.size:
            raise Fault(Kind.TRANSIENT, "the reply is empty")

    async def _read(self, response: httpx.Response, wire: Wire, lease: KeyLease, draft: Draft) -> None:
        # Reading on to the end of the body lets the connection be used again.
        with anyio.CancelScope() as lingering:
            async with aclosing(documents(response.aiter_bytes())) as events:
                async for event in events:
                    if isinstance(event, list):
                        raise from_event(event)
                    if isinstance(event, dict):
                        wire.read(event, draft)
                    if draft.size:
                        self._server.answering(lease)
                    if draft.size > MAX_SOURCE_BYTES:
                        draft.finish = "length"
                        return
                    if event is None or draft.is_over or draft.finish:
                        lingering.deadline = min(lingering.deadline, anyio.current_time() + _LINGER_S)

    def _bill(self, exchange: Exchange, wire: Wire, draft: Draft) -> int:
        """Counts what an attempt used. A stream that broke has lost its count, but was paid for all the same."""
        tokens = wire.tokens(draft)
        if not (draft.size or tokens.input or tokens.output):
            return 0
        sent = exchange.request.system + exchange.request.prompt
        guess = prices.estimate(sent, "".join(draft.reasoning + draft.text))
        if not (tokens.input or draft.finish):  # for all that is known, at the price of a write to the cache
            tokens = replace(tokens, cache_written=guess.input)
        output = tokens.output if draft.finish and tokens.output else max(tokens.output, guess.output)
        tokens = replace(tokens, input=tokens.input or guess.input, output=output)
        exchange.spent.append(prices.priced(tokens, self._llm))
        return tokens.input + tokens.output

    def _mend(self, exchange: Exchange, fault: Fault, used: Dialect, key: Key) -> bool:
        """Changes what can be changed, and says whether another attempt is worth it."""
        if fault.kind in (Kind.RATE_LIMIT, Kind.REVOKED, Kind.NO_CREDIT):
            return True
        if fault.kind is Kind.FORBIDDEN and used.after(fault, may_lack_version=False) == used:
            is_new = key not in exchange.forbidden
            exchange.forbidden.append(key)
            return is_new or bool(key.trouble(anyio.current_time()))
        if fault.kind is Kind.OVERFLOW:
            return _shorten(exchange, fault.message)
        exchange.failures += 1
        if exchange.failures >= 2 * self._settings.attempts:
            return False
        if fault.kind is Kind.TOO_LARGE:
            return _ask_for_less(exchange, fault)
        if self._dialect == used:
            may_lack_version = not (re.search(r"/v\d", self._llm.address) or self._limit.accepted)
            self._dialect = used.after(fault, may_lack_version=may_lack_version)
        return self._dialect != used or (fault.kind is Kind.BAD_REQUEST and self._lower_limit(exchange, fault, used))

    def _lower_limit(self, exchange: Exchange, fault: Fault, used: Dialect) -> bool:
        """To the most that the server names, or else back to what it took before the limit was raised."""
        said = fault.message.partition(": ")[2]
        numbers = re.findall(r"(?<![\w-])\d[\d,]*\d\b", said) if used.limit_name in said.lower() else []
        named = (int(each.replace(",", "")) for each in numbers)
        allowed = [each for each in named if _FEWEST_TOKENS <= each < exchange.max_tokens]
        if not allowed and self._llm.usual_max_tokens <= self._limit.accepted < exchange.max_tokens:
            allowed = [self._limit.accepted]
        if allowed:
            self._limit.cap_for_server(max(allowed))
        return bool(allowed)

    def _rejected(self, fault: Fault) -> Reply:
        self._rejections += 1
        if fault.kind is Kind.NOT_FOUND and not self._limit.accepted:
            raise Unusable(f"{self._llm.address} does not serve it. Check its name and --base-url ({fault.message})")
        if self._rejections >= _REJECTIONS_TO_GIVE_UP and (fault.kind is not Kind.OVERFLOW or not self._limit.accepted):
            raise Unusable(f"{self._rejections} requests in a row were turned down ({fault.message})")
        too_long = "The prompt does not fit the LLM's context. " if fault.kind is Kind.OVERFLOW else ""
        return self._failed(too_long + fault.message)

    def _failed(self, error: str) -> Reply:
        return Reply("", self._llm.spec, "error", error=error)


def _ask_for_less(exchange: Exchange, fault: Fault) -> bool:
    if (fitting := tokens_that_fit(fault, exchange.max_tokens)) >= FEWEST_USEFUL_TOKENS:
        exchange.max_tokens, exchange.was_too_large = int(_MARGIN * fitting), True
        return True
    return _use_short_prompt(exchange)


def _use_short_prompt(exchange: Exchange) -> bool:
    if short := exchange.request.short_prompt:
        exchange.request = replace(exchange.request, prompt=short, short_prompt=None)
    return bool(short)


def _shorten(exchange: Exchange, message: str) -> bool:
    """Some servers count the room for the reply against the context, so that goes first while it is ample."""
    counts_reply = bool(re.search(r"max_tokens|completion|output", message))
    if counts_reply and exchange.max_tokens > _ROOMY_TOKENS:
        exchange.max_tokens = max(_ROOMY_TOKENS, exchange.max_tokens // 2)
    elif _use_short_prompt(exchange):
        return True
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
