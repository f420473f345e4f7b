"""A request to an LLM, and its reply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Request:
    system: str
    prompt: str
    model: str | None = None  # PROVIDER/NAME; None takes the first configured one
    short_prompt: str | None = None  # sent instead if `prompt` overflows the context
    max_tokens: int | None = None  # None takes the configured limit


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0  # reasoning included
    cost_usd: float | None = None  # None where the price is unknown


@dataclass(frozen=True)
class Reply:
    text: str
    model: str
    finish: Literal["stop", "length", "refusal", "error"] = "stop"
    usage: Usage = Usage()
    reasoning: str = ""
    error: str = ""
    latency_s: float = 0.0
