"""What a server has turned out to accept, learnt from what it turns down."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from kopt.engine.pools.llm.faults import Fault, Kind
from kopt.engine.pools.llm.protocols import WIRES, Wire
from kopt.engine.pools.llm.providers import LLM, PROVIDERS
from kopt.records import Request

_CHAT_LIMITS = ("max_tokens", "max_completion_tokens")
_RESPONSES_LIMIT = "max_output_tokens"
_FIRST_GPT_WITH_BREAKPOINTS = (5, 6)
_NEEDS_RESPONSES = re.compile(r"v1/responses|responses api|not supported in the v1/chat/completions")
_UNKNOWN = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted")


@dataclass(frozen=True)
class Dialect:
    protocol: str
    limit_name: str
    marks_cache: bool
    streams: bool
    omitted: frozenset[str] = frozenset()
    prefix: str = ""  # "/v1", where the address lacked it

    @classmethod
    def first_guess(cls, llm: LLM) -> Dialect:
        protocol, is_openai = PROVIDERS[llm.provider].protocol, llm.provider == "openai"
        release = re.match(r"gpt-(\d)(?:\.(\d+))?\b", llm.name)
        has_breakpoints = release is not None and (int(release[1]), int(release[2] or 0)) >= _FIRST_GPT_WITH_BREAKPOINTS
        dialect = cls(
            protocol,
            _CHAT_LIMITS[is_openai and llm.is_at_home],
            marks_cache=protocol == "anthropic" or (is_openai and has_breakpoints),
            streams=llm.settings.extra.get("stream") is not False,
        )
        return dialect._with_responses() if llm.settings.api == "responses" else dialect

    @property
    def wire(self) -> Wire:
        return WIRES[self.protocol]

    def body(self, llm: LLM, request: Request, max_tokens: int, temperature: float | None) -> dict[str, Any]:
        body = {"model": llm.name, **self.wire.body(request.system, request.prompt, marks_cache=self.marks_cache)}
        if temperature is not None:
            body["temperature"] = temperature
        body |= llm.settings.extra
        if self.protocol == "responses" and "reasoning_effort" in body:
            body["reasoning"] = {"effort": body.pop("reasoning_effort"), **body.get("reasoning", {})}
        left_out = {*self.omitted, *_CHAT_LIMITS, _RESPONSES_LIMIT, *(() if self.streams else ("stream_options",))}
        body = {name: value for name, value in body.items() if name not in left_out}
        return {**body, "stream": self.streams, self.limit_name: max_tokens}

    def after(self, fault: Fault, *, may_lack_version: bool) -> Dialect:
        """The same dialect, where the fault teaches nothing."""
        message = fault.message.lower()
        if self.protocol == "openai" and _NEEDS_RESPONSES.search(message):
            return self._with_responses()
        if fault.kind is Kind.NOT_FOUND:
            return replace(self, prefix="/v1") if may_lack_version and "model" not in message else self
        for name in ("stream_options", "temperature"):
            if name in message and name not in self.omitted:
                return replace(self, omitted=self.omitted | {name})
        if self.marks_cache and re.search(r"prompt_cache|cache_control", message):
            return replace(self, marks_cache=False)
        if self.streams and re.search(r"\bstream(ing)?\b", message):
            return replace(self, streams=False)
        if self.limit_name in _CHAT_LIMITS and self.limit_name in message and _UNKNOWN.search(message):
            return replace(self, limit_name=_CHAT_LIMITS[self.limit_name == _CHAT_LIMITS[0]])
        return self

    def _with_responses(self) -> Dialect:
        return replace(self, protocol="responses", limit_name=_RESPONSES_LIMIT)
