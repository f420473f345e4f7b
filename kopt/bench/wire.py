"""A reply as each protocol streams it."""

from __future__ import annotations

import json
from typing import Any

_PIECES = 4
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}


def openai_events(text: str, reasoning: str, finish: str, input_tokens: int, output_tokens: int) -> list[bytes]:
    deltas = [{"role": "assistant", "content": None}]
    deltas += [{"reasoning_content": piece} for piece in _pieces(reasoning)]
    deltas += [{"content": piece} for piece in _pieces(text)]
    events: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    events.append({"choices": [], "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}})
    return [b": keep-alive\n\n", *map(event, events), b"data: [DONE]\n\n"]


def anthropic_events(text: str, reasoning: str, finish: str, input_tokens: int, output_tokens: int) -> list[bytes]:
    usage = {"input_tokens": input_tokens, "output_tokens": 1}
    events: list[dict[str, Any]] = [{"type": "message_start", "message": {"content": [], "usage": usage}}]
    blocks = [(kind, content) for kind, content in (("thinking", reasoning), ("text", text)) if content]
    for index, (kind, content) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": {"type": kind, kind: ""}})
        for piece in _pieces(content):
            delta = {"type": f"{kind}_delta", kind: piece}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": _STOP_REASONS.get(finish, finish)}
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": output_tokens}})
    events.append({"type": "message_stop"})
    return list(map(event, events))


def responses_events(text: str, reasoning: str, finish: str, input_tokens: int, output_tokens: int) -> list[bytes]:
    events: list[dict[str, Any]] = [{"type": "response.created", "response": {"status": "in_progress", "error": None}}]
    for kind, content in (("reasoning_summary_text", reasoning), ("output_text", text)):
        events += [{"type": f"response.{kind}.delta", "delta": piece} for piece in _pieces(content)]
        events.append({"type": f"response.{kind}.done", "text": content})
    reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(finish)
    response = {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
        "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
    }
    return list(map(event, [*events, {"type": f"response.{response['status']}", "response": response}]))


def event(document: dict[str, Any]) -> bytes:
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def _pieces(text: str) -> list[str]:
    size = len(text) // _PIECES + 1
    return [text[start : start + size] for start in range(0, len(text), size)]
