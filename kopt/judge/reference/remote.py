"""The referee's handle on a runner. Nothing that a runner says is trusted further than its type."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from torch import Tensor

from kopt.hw.worker.channel import Channel, Lease
from kopt.hw.worker.messages import COMPILE_LIMIT_S, Compiling, RunnerAddress
from kopt.judge.candidate import commands
from kopt.judge.candidate.commands import Answer, BufferTurn, Command
from kopt.judge.reference.weights import Weights
from kopt.judge.task.loading import Rejection
from kopt.judge.task.shared_buffer import Part, SharedBuffer
from kopt.judge.task.values import Inputs, span, spec_of, synchronize
from kopt.records import Reason

_ATTACH_LIMIT_S = 120.0


class RemoteRunner:
    def __init__(self, address: RunnerAddress, buffer: SharedBuffer, lease: Lease) -> None:
        self._address = address
        self.pid = address.pid
        self._buffer = buffer
        self._lease = lease
        self.allow(_ATTACH_LIMIT_S)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.socket)
        self._channel = Channel(connection)
        socket.send_fds(connection, [b"w"], [buffer.descriptor])
        self._channel.send(commands.Attach(len(buffer.memory), buffer.memory.is_cuda))
        if failure := self._channel.receive(Answer, _ATTACH_LIMIT_S).failure:
            raise OSError(f"a worker cannot share memory with its referee: {failure.detail}")

    @property
    def is_alive(self) -> bool:
        return psutil.pid_exists(self._address.pid)

    def allow(self, seconds: float) -> None:
        """Set the next candidate's deadline. Only the time spent waiting for its runner counts."""
        self._limit_s = seconds
        self.spent_s = defaultdict[str, float](float)
        self._left = {False: seconds, True: COMPILE_LIMIT_S}  # by whether it is compiling

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._address.pid, number)

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Between commands a runner is stopped, so that it can neither work ahead nor slow a baseline down."""
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    def ask(self, command: Command, on_buffer: Callable[[], Any] | None = None) -> Answer:
        self._lease.offer(lambda: synchronize(self._buffer.device))
        compiling, hold, began = False, self._lease.held, time.monotonic()
        try:
            with self._awake():
                self._channel.send(command)
                while not isinstance(message := self._hear(compiling), Answer):
                    if isinstance(message, Compiling):
                        compiling = message.active
                        if hold == "shared":  # a timing keeps the device, whatever its runner claims to be doing
                            self._lease.change("none" if compiling else hold)
                    elif on_buffer is None or on_buffer() is StopIteration:
                        raise msgspec.DecodeError("a turn at the shared buffer that was not offered")
                    self._channel.send_bytes(b"")
        except TimeoutError:
            what = f"Compiling took more than {COMPILE_LIMIT_S:g} s; use smaller blocks and less unrolling."
            if not compiling:
                what = f"It did not finish within {self._limit_s:g} s. Look for a loop or a wait that never ends."
            raise Rejection(Reason.TIMEOUT, what) from None
        except (EOFError, ConnectionError):
            raise Rejection(Reason.CRASH, self._last_words()) from None
        except msgspec.MsgspecError:
            raise Rejection(Reason.TAMPERING, "It writes to the judge's own connection.") from None
        self.spent_s[type(command).__name__] += time.monotonic() - began
        self._lease.change(hold)
        if message.failure is not None:
            raise Rejection(message.failure.reason, message.failure.detail)
        return message

    def _hear(self, compiling: bool) -> Answer | Compiling | BufferTurn:
        self._left[compiling] -= self._channel.wait(self._left[compiling])
        start = time.monotonic()
        try:
            return self._channel.receive(Answer | Compiling | BufferTurn, self._left[compiling])
        finally:
            self._left[compiling] -= time.monotonic() - start

    def _last_words(self) -> str:
        try:
            with Path(self._address.log).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
                text = log.read().decode(errors="replace")
        except OSError:
            text = ""
        if "Fatal Python error: " in text:
            cause = text.rpartition("Fatal Python error: ")[2].partition("\n")[0]
            return (
                f"Its process died: {cause}. A kernel probably reads or writes out of bounds; check masks and strides."
            )
        return "Its process ended without a result: it exits by itself, or was killed for the memory that it took."

    def send_inputs(self, inputs: Inputs, *, same_addresses: bool = False) -> None:
        specs = tuple(map(spec_of, inputs.labels(), inputs.tensors))
        self._send(commands.TakeInputs(inputs.frame, specs, same_addresses), inputs.tensors)

    def send_start_state(self, state: Mapping[str, Tensor]) -> None:
        self._send(commands.TakeStartState(tuple(map(spec_of, state, state.values()))), list(state.values()))

    def send_weights(self, weights: Weights, *, silently: bool = False) -> None:
        groups = weights.groups()
        for names in groups:
            tensors = [weights[name] for name in names]
            specs = tuple(map(spec_of, names, tensors))
            self._send(commands.TakeWeights(specs, names is groups[-1], silently), tensors)

    def _send(self, command: Command, tensors: Sequence[Tensor]) -> None:
        fills = self._buffer.write([span(tensor) for tensor in tensors])
        self.ask(command, on_buffer=lambda: next(fills, StopIteration))

    def fetch(self, wanted: Mapping[Any, tuple[int, torch.dtype]], take: Callable[[Part], None]) -> None:
        """Hand each part of the named tensors, of these lengths and types, to `take`."""
        fills = self._buffer.fills(list(wanted.values()))

        def empty_buffer() -> Any:
            parts = next(fills, None)
            for part in parts or ():
                take(part)
            synchronize(self._buffer.device)
            return parts or StopIteration

        self.ask(commands.Give(tuple(wanted)), on_buffer=empty_buffer)
        if next(fills, None) is not None:
            raise Rejection(Reason.TAMPERING, "It holds back part of its result from the comparison.")
