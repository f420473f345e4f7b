"""The wire formats: what to send, and how to put a reply together from its events."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kopt.engine.pools.llm.faults import Fault, Kind, from_event
from kopt.engine.pools.llm.prices import Tokens
from kopt.records import digest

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

    def body(self, system: str, prompt: str, *, marks_cache: bool) -> dict[str, Any]: ...

    def read(self, event: dict[str, Any], draft: Draft) -> None:
        """Raises `Fault` for an error."""

    def tokens(self, draft: Draft) -> Tokens: ...


class OpenAIWire:
    path = "/chat/completions"

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, system: str, prompt: str, *, marks_cache: bool) -> dict[str, Any]:
        content, options = _with_breakpoint(system, prompt, "text") if marks_cache else (prompt, {})
        messages = [{"role": "system", "content": system}] if system else []
        user = {"role": "user", "content": content}
        return {"messages": [*messages, user], "stream_options": {"include_usage": True}, **options}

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


class ResponsesWire(OpenAIWire):
    path = "/responses"

    def body(self, system: str, prompt: str, *, marks_cache: bool) -> dict[str, Any]:
        content, options = _with_breakpoint(system, prompt, "input_text") if marks_cache else (prompt, {})
        instructions = {"instructions": system} if system else {}
        return {**instructions, "input": [{"role": "user", "content": content}], "store": False, **options}

    def read(self, event: dict[str, Any], draft: Draft) -> None:
        response = _table(event.get("response")) or event  # a body that is not streamed is the response itself
        draft.count(response.get("usage"))
        if response.get("error") or event.get("type") == "error":
            raise from_event({"error": response.get("error") or event})
        kind, status = str(event.get("type")), response.get("status")
        if kind.endswith(".delta"):
            _add_part(draft, kind.split(".")[-2], event.get("delta"))
        elif status in ("failed", "cancelled"):
            draft.end("error")
        elif status in ("completed", "incomplete") and (response is not event or "output" in event):
            if not draft.text:  # otherwise it repeats what was streamed
                draft.reasoning.clear()
                for item in map(_table, _list(response.get("output"))):
                    for part in map(_table, _list(item.get("summary")) + _list(item.get("content"))):
                        _add_part(draft, str(part.get("type")), part.get("text") or part.get("refusal"))
            reason = _table(response.get("incomplete_details")).get("reason")
            draft.end("stop" if status == "completed" else reason if reason in _REFUSED else "length")

    def tokens(self, draft: Draft) -> Tokens:
        details = _table(draft.counts.get("input_tokens_details"))
        sent, received = _count(draft.counts, "input_tokens"), _count(draft.counts, "output_tokens")
        return Tokens(sent, received, _count(details, "cached_tokens"), _count(details, "cache_write_tokens"))


def _add_part(draft: Draft, kind: str, text: Any) -> None:
    if kind in ("output_text", "refusal"):
        draft.add(text)
        draft.is_refusal |= kind == "refusal"
    elif kind in ("reasoning_text", "reasoning_summary_text", "summary_text"):
        draft.add(reasoning=text)


class AnthropicWire:
    path = "/messages"

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def body(self, system: str, prompt: str, *, marks_cache: bool) -> dict[str, Any]:
        content = _marked(prompt, "text", cache_control={"type": "ephemeral"}) if marks_cache else prompt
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


WIRES: dict[str, Wire] = {"openai": OpenAIWire(), "responses": ResponsesWire(), "anthropic": AnthropicWire()}


def _marked(prompt: str, kind: str, **mark: Any) -> str | list[dict[str, Any]]:
    """The stable text in a block of its own, which carries the mark."""
    stable, rule, rest = prompt.partition(_RULE)
    if not (stable.strip() and rest.strip()):
        return prompt
    return [{"type": kind, "text": stable + rule, **mark}, {"type": kind, "text": rest}]


def _with_breakpoint(system: str, prompt: str, kind: str) -> tuple[Any, dict[str, Any]]:
    """Left to itself, OpenAI would write every whole prompt to its cache, at a higher price, and never read it."""
    options = {
        "prompt_cache_key": digest(system + prompt.partition(_RULE)[0]),
        "prompt_cache_options": {"mode": "explicit"},
    }
    return _marked(prompt, kind, prompt_cache_breakpoint={"mode": "explicit"}), options


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(table: dict[str, Any], name: str) -> int:
    value = table.get(name)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else 0
