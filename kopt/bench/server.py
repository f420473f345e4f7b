"""A scriptable LLM server on 127.0.0.1 that speaks each protocol, with latency, faults and revoked keys."""

from __future__ import annotations

import json
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import NormalDist
from typing import Any, Literal

from kopt.bench.wire import anthropic_events, event, openai_events, responses_events

FAULTS = ("rate_limit", "server_error", "broken_stream", "error_in_stream", "truncated", "prose")
_DECK = 100
_STREAMS = {"/messages": anthropic_events, "/responses": responses_events}


@dataclass(frozen=True)
class Call:
    number: int  # from 1
    system: str
    prompt: str
    model: str
    key: str
    path: str
    body: dict[str, Any]
    headers: dict[str, str]
    time: float  # by `time.monotonic`


@dataclass(frozen=True)
class Answer:
    text: str = ""  # with an error status, its message
    finish: str = "stop"  # by its OpenAI name
    reasoning: str = ""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    breaks: Literal["hang_up", "error"] | None = None  # halfway through the stream
    chunks: tuple[bytes, ...] | None = None  # a body to send as it is
    delay_s: float | None = None  # None draws the latency, except for an error status


class LoopbackServer:
    """Serves from threads of its own while it is entered. `respond` may be called from several at once."""

    def __init__(
        self,
        respond: Callable[[Call], str | Answer] = lambda call: "Hello.",
        *,
        median_s: float = 0.0,
        sigma: float = 0.0,
        fault_rate: float = 0.0,
        revoked: Collection[str] = (),
        seed: int = 0,
        keep_calls: bool = True,
    ) -> None:
        self.respond = respond
        self.revoked = revoked
        self.calls: list[Call] = []
        self.call_count = 0
        self.in_flight = 0
        self.peak_in_flight = 0
        self._median_s = median_s
        self._sigma = sigma
        self._fault_rate = fault_rate
        self._keep_calls = keep_calls
        self._rng = random.Random(seed)
        self._deck: list[float] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._request_seconds = 0.0
        self._last_change = time.monotonic()

    def __enter__(self) -> LoopbackServer:
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.owner = self
        self.url = f"http://127.0.0.1:{self._listener.server_port}/v1"
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self._closing.set()
        self._listener.shutdown()
        self._listener.server_close()

    def request_seconds(self) -> float:
        """The integral of the requests in flight over time."""
        self._count(0)
        return self._request_seconds

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._request_seconds += self.in_flight * (now - self._last_change)
            self._last_change = now
            self.in_flight += change
            self.peak_in_flight = max(self.peak_in_flight, self.in_flight)

    def answer(self, path: str, headers: dict[str, str], body: dict[str, Any]) -> tuple[Call, Answer]:
        """Takes as long as the LLM would."""
        messages = body.get("messages") or body.get("input", [])
        system = _text(body.get("system") or body.get("instructions"))
        system += "".join(_text(m["content"]) for m in messages if m["role"] == "system")
        prompt = "".join(_text(each["content"]) for each in messages if each["role"] == "user")
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        with self._lock:
            self.call_count += 1
            call = Call(self.call_count, system, prompt, body["model"], key, path, body, headers, time.monotonic())
            if self._keep_calls:
                self.calls.append(call)
            fault = self._rng.choice(FAULTS) if self._rng.random() < self._fault_rate else None
        self._count(+1)
        try:
            answer = Answer(f"Incorrect API key: {key}", status=401) if key in self.revoked else self.respond(call)
            answer = Answer(answer) if isinstance(answer, str) else answer
            answer = _spoil(answer, fault) if fault and answer.status == 200 else answer
            usual_s = self._draw_latency() if answer.status == 200 else 0.0
            self._closing.wait(usual_s if answer.delay_s is None else answer.delay_s)
        finally:
            self._count(-1)
        return call, answer

    def _draw_latency(self) -> float:
        """Log-normal, dealt from a shuffled deck of its quantiles, so that a short run has the promised mean."""
        with self._lock:
            if not self._deck:
                self._deck = [(card + self._rng.uniform(0.001, 0.999)) / _DECK for card in range(_DECK)]
                self._rng.shuffle(self._deck)
            return self._median_s * math.exp(self._sigma * NormalDist().inv_cdf(self._deck.pop()))


def _text(content: Any) -> str:
    return "".join(block["text"] for block in content) if isinstance(content, list) else content or ""


def _spoil(answer: Answer, fault: str) -> Answer:
    return {
        "rate_limit": Answer("Too many requests.", status=429, headers={"retry-after": "1"}),
        "server_error": Answer("The server had an error.", status=500),
        "broken_stream": replace(answer, breaks="hang_up"),
        "error_in_stream": replace(answer, breaks="error"),
        "truncated": replace(answer, text=answer.text[: len(answer.text) // 2], finish="length"),
        "prose": Answer("Larger blocks might make this kernel faster."),
    }[fault]


class _Listener(ThreadingHTTPServer):
    request_queue_size = 4096
    owner: LoopbackServer

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # clients hang up
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        length = int(self.headers["content-length"])
        content = self.rfile.read(length)
        if len(content) < length:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        call, answer = self.server.owner.answer(self.path, headers, json.loads(content))
        self.send_response(answer.status)
        kind = "text/event-stream" if answer.status == 200 else "application/json"
        for name, value in {"content-type": kind, "transfer-encoding": "chunked", **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, _body(call, answer)):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if answer.breaks == "hang_up":
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")


def _body(call: Call, answer: Answer) -> Collection[bytes]:
    if answer.chunks is not None:
        return answer.chunks
    if answer.status != 200:
        return [json.dumps({"error": {"message": answer.text}}).encode()]
    stream = next((events for path, events in _STREAMS.items() if path in call.path), openai_events)
    counts = (len(call.system + call.prompt) // 4 + 1, len(answer.reasoning + answer.text) // 4 + 1)
    events = stream(answer.text, answer.reasoning, answer.finish, *counts)
    if answer.breaks:
        events = events[: len(events) // 2]
    if answer.breaks == "error":
        events.append(event({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded."}}))
    return events
