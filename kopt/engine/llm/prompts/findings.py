"""Reads an LLM's analysis or advice. Neither is worth a failure, so prose stands in for JSON that is missing."""

from __future__ import annotations

import ast
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from kopt.engine.llm.replies.fences import answer_of

Bound = Literal["compute", "memory", "launches", "unknown"]

_PLAN_CHARS = 3000
_ADVICE_CHARS = 1200
_MAX_OBJECTS = 200
_BOUNDS: dict[Bound, str] = {"compute": "comput|arithmetic", "memory": "memory|bandwidth", "launches": "launch"}


@dataclass(frozen=True)
class Analysis:
    bottleneck: str = ""
    method: str = ""
    plan: str = ""
    expected_speedup: float | None = None


@dataclass(frozen=True)
class Advice:
    bound: Bound = "unknown"
    text: str = ""

    def __str__(self) -> str:
        return self.text if self.bound == "unknown" else f"Bound by {self.bound}. {self.text}".strip()


def parse_analysis(text: str) -> Analysis:
    answer = (answer_of(text) or "").strip()
    fields = _last_object(answer, ("bottleneck", "method", "plan"))
    if not fields:
        return Analysis(plan=answer[:_PLAN_CHARS])
    number = re.search(r"\d+(\.\d+)?", _field(fields, "speed"))
    return Analysis(
        bottleneck=_field(fields, "bottleneck")[:_ADVICE_CHARS],
        method=_field(fields, "method")[:_ADVICE_CHARS],
        plan=_field(fields, "plan")[:_PLAN_CHARS],
        expected_speedup=float(number[0]) if number else None,
    )


def parse_advice(text: str) -> Advice:
    answer = (answer_of(text) or "").strip()
    if fields := _last_object(answer, ("bound", "advice")):
        return Advice(_first_bound(_field(fields, "bound"), "{}"), _field(fields, "advice")[:_ADVICE_CHARS])
    return Advice(_first_bound(answer, r"({0})\w*[- ]bound|(bound|limited) by (\w+ )?({0})"), answer[:_ADVICE_CHARS])


def _first_bound(text: str, pattern: str) -> Bound:
    matches = {bound: re.search(pattern.format(words), text, re.IGNORECASE) for bound, words in _BOUNDS.items()}
    places = {bound: match.start() for bound, match in matches.items() if match}
    return min(places, key=places.__getitem__) if places else "unknown"


def _last_object(text: str, words: tuple[str, ...]) -> dict[str, Any]:
    """The last object with a key that holds one of the words."""
    found: dict[str, Any] = {}
    for opening in list(re.finditer(r"\{\s*[\"']", text))[:_MAX_OBJECTS]:
        fields = _object_at(text[opening.start() :])
        score = sum(any(word in key for key in fields) for word in words)
        if score and score >= sum(any(word in key for key in found) for word in words):
            found = fields
    return found


def _object_at(text: str) -> dict[str, Any]:
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text)
    except (ValueError, RecursionError):
        try:  # single quotes and trailing commas
            value = ast.literal_eval(text[: text.rfind("}") + 1].replace("\\", "\\\\"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return {}
    return {str(key).lower(): each for key, each in value.items()} if isinstance(value, dict) else {}


def _field(fields: dict[str, Any], word: str) -> str:
    return _as_text(next((value for key, value in fields.items() if word in key), None))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(f"- {_as_text(each)}" for each in value)
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_as_text(each)}" for key, each in value.items())
    return "" if value is None else str(value).strip()
