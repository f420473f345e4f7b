"""Says what a provider's error means, whether it came as a status or inside a 200."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    TRANSIENT = auto()
    RATE_LIMIT = auto()
    REVOKED = auto()
    NO_CREDIT = auto()
    FORBIDDEN = auto()  # the key may be fine
    OVERFLOW = auto()
    TOO_LARGE = auto()  # for the account's limit or credit, so that waiting cannot help but asking for less can
    NOT_FOUND = auto()
    REFUSAL = auto()
    BAD_REQUEST = auto()


class Fault(Exception):
    def __init__(self, kind: Kind, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.wait_s = wait_s


_BAD_KEY = re.compile(r"api_key_invalid|invalid[_ ]api[_ ]key|api key (not valid|expired)|authentication_error")
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|balance|credit)|credit[_ ]balance|spend_limit|usage[_ ]limit|billing_|key limit exceeded"
    r"|\"quotaid\": \"[^\"]*perday"
)
_OVERFLOW = re.compile(
    r"context[_ ](length|size|window|limit)|prompt is too long|maximum number of tokens allowed|request_too_large"
)
_REFUSAL = re.compile(r"content[_ ](filter|policy|exists risk)|moderation|flagged")
_OVER_THE_LIMIT = re.compile(r"limit:? (\d+), requested:? (\d+)")
_AFFORDABLE = re.compile(r"can only afford (\d+)")
FEWEST_USEFUL_TOKENS = 1024
_STATUS_BY_TYPE = {"rate_limit": 429, "invalid_request": 400, "not_found": 404, "permission": 403}


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    text = body.decode(errors="replace")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = re.sub(r"<[^>]*>", " ", text)
    return _classify(status, headers, document, f"HTTP {status}")


def from_event(document: Any) -> Fault:
    """An error in a stream, or in the body of a 200."""
    error = _error_in(document)
    code = str(error.get("code")) if isinstance(error, dict) else ""
    label = f"{error.get('type')} {code}" if isinstance(error, dict) else ""
    by_type = (status for word, status in _STATUS_BY_TYPE.items() if word in label)
    status = int(code) if re.fullmatch(r"[45]\d\d", code) else next(by_type, 200)
    return _classify(status, {}, document, "an error in the reply")


def tokens_that_fit(fault: Fault, sent: int) -> int:
    """The `max_tokens` that a request which was too large could have had. Half, where the provider does not say."""
    message = fault.message.lower()
    if affordable := _AFFORDABLE.search(message):
        return min(sent, int(affordable[1]))
    if over := _OVER_THE_LIMIT.search(message):
        return sent - (int(over[2]) - int(over[1]))
    return sent // 2


def _error_in(document: Any) -> Any:
    if isinstance(document, list) and document:
        document = document[0]
    return (document.get("error") or document) if isinstance(document, dict) else document


def _classify(status: int, headers: Mapping[str, str], document: Any, title: str) -> Fault:
    error = _error_in(document)
    words = json.dumps(error, ensure_ascii=False)
    said = error.get("message") or error.get("detail") or words if isinstance(error, dict) else error
    wait_s = _wait(headers, words, exhausted=status == 429)
    kind = _kind(status, words.lower(), told_to_wait=wait_s is not None)
    if headers.get("x-should-retry") == "true" and kind in (Kind.BAD_REQUEST, Kind.NOT_FOUND, Kind.FORBIDDEN):
        kind = Kind.TRANSIENT
    if headers.get("x-should-retry") == "false" and kind is Kind.TRANSIENT:
        kind = Kind.BAD_REQUEST
    return Fault(kind, f"{title}: {said}" if str(said).strip() else title, wait_s)


def _kind(status: int, words: str, *, told_to_wait: bool) -> Kind:
    if status >= 500 or status in (408, 409):
        return Kind.OVERFLOW if "exceed_context_size" in words else Kind.TRANSIENT
    if status == 401 or _BAD_KEY.search(words):
        return Kind.REVOKED
    if status == 402 and told_to_wait:
        return Kind.RATE_LIMIT
    if status == 402:
        affordable = _AFFORDABLE.search(words)
        is_enough = int(affordable[1]) >= FEWEST_USEFUL_TOKENS if affordable else "fewer max_tokens" in words
        return Kind.TOO_LARGE if is_enough else Kind.NO_CREDIT
    over = _OVER_THE_LIMIT.search(words)
    if status in (413, 429) and (
        int(over[2]) > int(over[1]) if over else status == 429 and "request too large" in words
    ):
        return Kind.TOO_LARGE
    if _NO_CREDIT.search(words):
        return Kind.NO_CREDIT
    if status == 429:
        return Kind.RATE_LIMIT
    if status == 413 or _OVERFLOW.search(words):
        return Kind.OVERFLOW
    if _REFUSAL.search(words):
        return Kind.REFUSAL
    if status in (404, 405) or 300 <= status < 400:
        return Kind.NOT_FOUND
    return {200: Kind.TRANSIENT, 403: Kind.FORBIDDEN}.get(status, Kind.BAD_REQUEST)


def _wait(headers: Mapping[str, str], words: str, *, exhausted: bool) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    if after := headers.get("retry-after"):
        if (seconds := _number(after)) is not None:
            return seconds
        try:
            return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
        except (ValueError, OverflowError):
            pass
    if delay := re.search(r'"retryDelay": "(\d+(?:\.\d+)?)s"', words):
        return float(delay[1])
    resets = [
        _duration(headers.get(f"x-ratelimit-reset-{what}", ""))
        for what in ("requests", "tokens")
        if exhausted and headers.get(f"x-ratelimit-remaining-{what}") == "0"
    ]
    return max(resets, default=0.0) or None


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return max(0.0, value) if math.isfinite(value) else None


def _duration(text: str) -> float:
    """Such as `6m0s` or `20ms`."""
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
    return sum(float(count) * units[unit] for count, unit in re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h)", text))
