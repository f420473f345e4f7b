"""The two wire formats: what to send, and how to put a reply together from its events."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kopt.engine.pools.llm.faults import Fault, Kind, from_event
from kopt.engine.pools.llm.prices import Tokens

Finish = Literal["stop", "length", "refusal"]

_CUT_OFF = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_REFUSED = ("content_filter", "refusal", "safety", "prohibited_content", "recitation")
_BROKEN = ("error", "abort", "aborted", "insufficient_system_resource")
# In kopt's prompts, what comes before the rule is the same for every request of a task.
_RULE = "\n\n---\n\n"


@dataclass
class Draft:
    """A reply as far as it has come."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    size: int = 0
    finish: Finish | None = None
    is_refusal: bool = False
    is_over: bool = False  # the server has said that nothing follows
    counts: dict[str, Any] = field(default_factory=dict)

    def add(self, text: Any = None, reasoning: Any = None) -> None:
        for piece, pieces in ((text, self.text), (reasoning, self.reasoning)):
            if isinstance(piece, str) and piece:
                pieces.append(piece)
                self.size += len(piece)

    def add_blocks(self, content: Any) -> None:
        for block in content if isinstance(content, list) else [{"text": content}]:
            self.add(_table(block).get("text"), _table(block).get("thinking"))

    def count(self, usage: Any) -> None:
        self.counts.update({name: value for name, value in _table(usage).items() if value is not None})

    def end(self, reason: Any) -> None:
        if not reason:
            return
        reason = str(reason).lower()
        if reason in _BROKEN:
            raise Fault(Kind.TRANSIENT, f"the server ended the reply with {reason}")
        self.finish = "refusal" if self.is_refusal or reason in _REFUSED else "length" if reason in _CUT_OFF else "stop"


class Wire(Protocol):
    path: str

    def headers(self, key: str) -> dict[str, str]: ...

    def body(self, system: str, prompt: str) -> dict[str, Any]: ...

    def read(self, event: dict[str, Any], draft: Draft) -> None:
        """Raises `Fault` for an error."""

    def tokens(self, draft: Draft) -> Tokens: ...


class OpenAIWire:
    path = "/chat/completions"

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, system: str, prompt: str) -> dict[str, Any]:
        messages = [{"role": "system", "content": system}] if system else []
        return {"messages": [*messages, {"role": "user", "content": prompt}], "stream_options": {"include_usage": True}}

    def read(self, event: dict[str, Any], draft: Draft) -> None:
        draft.count(event.get("usage"))
        choices = event.get("choices")
        choice = _table(choices[0]) if isinstance(choices, list) and choices else {}
        if event.get("error") or event.get("object") == "error" or choice.get("error"):
            raise from_event(choice if choice.get("error") else event)
        part = _table(choice.get("delta") or choice.get("message"))
        draft.add_blocks(part.get("content"))
        draft.add(part.get("refusal"), part.get("reasoning_content") or part.get("reasoning"))
        draft.is_refusal |= bool(part.get("refusal"))
        draft.end(choice.get("finish_reason") or (choice.get("message") and "delta" not in choice and "stop"))

    def tokens(self, draft: Draft) -> Tokens:
        counts = draft.counts
        details = _table(counts.get("prompt_tokens_details"))
        sent, cost = _count(counts, "prompt_tokens"), counts.get("cost")
        return Tokens(
            input=sent,
            # Some servers count reasoning in the total alone.
            output=max(_count(counts, "completion_tokens"), _count(counts, "total_tokens") - sent),
            cached=_count(details, "cached_tokens") or _count(counts, "prompt_cache_hit_tokens"),
            cache_written=_count(details, "cache_write_tokens"),
            cost_usd=float(cost) if isinstance(cost, int | float) and 0 <= cost < math.inf else None,
        )


class AnthropicWire:
    path = "/messages"

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def body(self, system: str, prompt: str) -> dict[str, Any]:
        stable, rule, rest = prompt.partition(_RULE)
        cached = {"type": "text", "text": stable + rule, "cache_control": {"type": "ephemeral"}}
        content = [cached, {"type": "text", "text": rest}] if stable.strip() and rest.strip() else prompt
        return {**({"system": system} if system else {}), "messages": [{"role": "user", "content": content}]}

    def read(self, event: dict[str, Any], draft: Draft) -> None:
        if event.get("error") or event.get("type") == "error":
            raise from_event(event)
        message = _table(event.get("message")) or event  # a body that is not streamed is the message itself
        delta = _table(event.get("delta"))
        draft.count(message.get("usage"))
        draft.add_blocks(message.get("content") or [event.get("content_block"), delta])
        draft.end(delta.get("stop_reason") or event.get("stop_reason"))
        draft.is_over |= event.get("type") == "message_stop"

    def tokens(self, draft: Draft) -> Tokens:
        read, written = (_count(draft.counts, f"cache_{verb}_input_tokens") for verb in ("read", "creation"))
        sent = _count(draft.counts, "input_tokens") + read + written
        return Tokens(sent, _count(draft.counts, "output_tokens"), read, written)


WIRES: dict[str, Wire] = {"openai": OpenAIWire(), "anthropic": AnthropicWire()}


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(table: dict[str, Any], name: str) -> int:
    value = table.get(name)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else 0
