"""A worker's blocking end of a socket, and its hold on the device."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from kopt.hw.worker.idle import wait_until_idle
from kopt.hw.worker.messages import HEADER, MAX_MESSAGE_BYTES, Granted, Hold, Phase, WantDevice

_OFFER_EVERY_S = 0.2
_SLICE_S = 0.05


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        self.send_bytes(msgspec.json.encode(message))

    def receive(self, kind: Any, timeout_s: float | None = None) -> Any:
        return msgspec.json.decode(self.receive_bytes(timeout_s), type=kind)

    def send_bytes(self, body: bytes) -> None:
        self.socket.sendall(HEADER.pack(len(body)) + body)

    def wait(self, timeout_s: float) -> float:
        """Until there is something to read. Returns the time taken, less that in which this process was paused."""
        poll, waited_s, is_ready = select.poll(), 0.0, False
        poll.register(self.socket, select.POLLIN)
        while not is_ready:
            if waited_s >= timeout_s:
                raise TimeoutError
            began = time.monotonic()
            is_ready = bool(poll.poll(_SLICE_S * 1e3))
            waited_s += min(time.monotonic() - began, _SLICE_S)
        return waited_s

    def receive_bytes(self, timeout_s: float | None = None) -> bytes:
        """Raises `EOFError` when the other side is gone, and `TimeoutError`."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        (size,) = HEADER.unpack(self._read(HEADER.size, deadline))
        if size > MAX_MESSAGE_BYTES:
            raise msgspec.DecodeError("the message is too long")
        return self._read(size, deadline)

    def _read(self, size: int, deadline: float | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            self.socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
            if not (part := self.socket.recv(size - len(data))):
                raise EOFError
            data += part
        return bytes(data)


class Lease:
    """The engine grants each device to one timing, or to any number of checks."""

    def __init__(self, engine: Channel, timing_cores: Collection[int] = ()) -> None:
        """All others wait for one who has the device alone, so it may use the `timing_cores`, which are idle then."""
        self._engine = engine
        self._usual_cores, self._timing_cores = os.sched_getaffinity(0), set(timing_cores)
        self.held: Hold = "none"
        self._granted_at = 0.0

    def change(self, hold: Hold) -> None:
        if hold != self.held:
            self._ask_for(hold)

    def offer(self, wait_for_device: Callable[[], None]) -> None:
        """Between the steps of a long check: let other tasks' timings go first, if any are waiting."""
        if self.held == "shared" and time.monotonic() - self._granted_at > _OFFER_EVERY_S:
            wait_for_device()
            self._ask_for("shared")

    def _ask_for(self, hold: Hold) -> None:
        self._engine.send(WantDevice(hold))
        is_contested = self._engine.receive(Granted).is_contested
        self._hold(hold)
        if is_contested:
            wait_until_idle()
        self._granted_at = time.monotonic()

    def _hold(self, hold: Hold) -> None:
        if "exclusive" in (hold, self.held) and not self._timing_cores <= self._usual_cores:
            os.sched_setaffinity(0, self._usual_cores | (self._timing_cores if hold == "exclusive" else set()))
        self.held = hold

    def announce(self, phase: str) -> None:
        self._engine.send(Phase(phase))

    def forget(self) -> None:
        """The engine takes the hold back when a job ends, after killing a runner that may still be running."""
        self._hold("none")

    @contextmanager
    def holding(self, hold: Hold) -> Iterator[None]:
        before = self.held
        self.change(hold)
        try:
            yield
        finally:
            self.change(before)
