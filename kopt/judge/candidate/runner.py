"""The process that candidate code runs in. It holds inputs and weights, and never an answer or a baseline's time."""

from __future__ import annotations

import gc
import pickle
import socket
import threading
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import Compiling, Message
from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.candidate.redzones import NAN_BYTE, RedZones
from kopt.judge.candidate.tamper import Seal
from kopt.judge.task import loading, state
from kopt.judge.task.compiling import report_compiles
from kopt.judge.task.loading import Rejection
from kopt.judge.task.shared_buffer import SharedBuffer
from kopt.judge.task.stopwatch import Round, Stopwatch
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import (
    Inputs,
    address,
    checksum,
    container_of,
    dtype_of,
    flat,
    result_leaves,
    span,
    spec_of,
    synchronize,
)
from kopt.records import Failure, KernelUse, Mode, Reason, TensorSpec

_STRAGGLER_WAIT_S = 0.25
_THREAD_WAIT_S = 1.0
_LONG_KERNELS_MS = 10.0


class Seen(Struct, frozen=True):
    """What a call returned, as far as that is not in the values."""

    container: str = ""
    structure: tuple[TensorSpec, ...] = ()
    launches: int = 0
    replays: int = 0
    computing: int = 0  # kernels seen, in any call, to do more than copy


class Answer(Message, frozen=True):
    failure: Failure | None = None
    specs: tuple[TensorSpec, ...] = ()
    seen: Seen = Seen()
    times: tuple[float, ...] = ()
    kernels: tuple[KernelUse, ...] = ()


class BufferTurn(Message, frozen=True):
    """The runner is done with the shared buffer's present contents."""


class Runner:
    """Each public method is a command of the referee's."""

    def __init__(self, loaded: LoadedTask, timing_cores: Sequence[int]) -> None:
        self._loaded = loaded
        self._device = loaded.device
        self._stopwatch = Stopwatch(loaded.device, timing_cores)
        self._watcher = Watcher()
        report_compiles(lambda active: self._tell(Compiling(active)))
        self._seal = Seal()
        self._threads = set(threading.enumerate())
        self.forget()

    def serve(self, connection: socket.socket) -> None:
        self._referee = Channel(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        size, on_gpu = pickle.loads(self._referee.receive_bytes())
        try:
            self._buffer = SharedBuffer.attach(self._device, descriptors[0], size, on_gpu=on_gpu)
        except (OSError, RuntimeError) as error:
            self._referee.send(Answer(loading.failure_of(error)))
            return
        self._referee.send(Answer())
        while True:
            command, arguments = pickle.loads(self._referee.receive_bytes())
            try:
                answer = getattr(self, command)(*arguments) or Answer()
                if command in ("load", "call", "check_seal"):
                    self._seal.check()
            except BaseException as error:
                answer = Answer(self._tampering() or loading.failure_of(error))
            self._referee.send(answer)

    def _tampering(self) -> Failure | None:
        try:
            self._seal.check()
        except Rejection as rejection:
            return rejection.failure
        return None

    def _tell(self, message: Message) -> None:
        self._referee.send(message)
        self._referee.receive_bytes()

    def check_seal(self) -> None:
        pass

    def forget(self, free_memory: bool = False) -> None:
        """Drop the candidate and all its tensors."""
        self._model: nn.Module = nn.Module()
        self._inputs = self._work = Inputs(b"", [])
        self._redzones = RedZones(self._device)
        self._start_state: dict[str, Tensor] = {}
        self._results: dict[str, Tensor] = {}
        self._held: list[tuple[str, Tensor, Tensor]] = []
        self._computing: set[str] = set()
        self._first_kernels: tuple[KernelUse, ...] = ()
        gc.collect()
        if free_memory:
            torch.cuda.empty_cache()

    def load(self, source: str | None) -> Answer:
        """Build the candidate, or with no source the reference. Answers with its `state_dict`."""
        self._model = nn.Module()
        self._held.clear()
        self._model = self._loaded.reference() if source is None else self._loaded.candidate(source)()
        return Answer(specs=tuple(spec_of(name, value) for name, value in state.saved_state(self._model).items()))

    def set_mode(self, mode: Mode) -> None:
        self._model.train(mode == "train")

    def take_weights(self, specs: Sequence[TensorSpec]) -> None:
        state.load_weights(self._model, self._take_named(specs))

    def take_start_state(self, specs: Sequence[TensorSpec]) -> None:
        self._start_state = self._take_named(specs)

    def take_inputs(self, frame: bytes, specs: Sequence[TensorSpec], same_addresses: bool) -> None:
        self._results = {}
        self._redzones = RedZones(self._device)
        fits = [spec_of(spec.path, tensor) for spec, tensor in zip(specs, self._inputs.tensors, strict=False)] == specs
        if same_addresses and fits:
            tensors = self._inputs.tensors
        else:
            self._inputs = self._work = Inputs(b"", [])
            # Edges of NaN, so that a read past the end spoils whatever it reaches.
            tensors = [self._redzones.allocate(s.shape, s.stride, dtype_of(s), s.path, NAN_BYTE) for s in specs]
        self._fill(tensors)
        self._inputs = self._work = Inputs(frame, tensors)

    def call(self, classify: bool, first: bool, views: Sequence[str] | None) -> Answer:
        """One watched call. Its results other than `views` are kept, to see whether later calls touch them."""
        given = [*self._inputs.tensors, *self._model.state_dict().values()]
        addresses = frozenset(address(tensor) for tensor in given if isinstance(tensor, Tensor))
        watch = Watch(self._computing, addresses, classify=classify, delay_elsewhere=True, clock=first)
        with self._watcher.watching(watch):
            seen = self._settle(self._run(self._redzones), watch)
        self._redzones.check()
        if first:
            self._first_kernels = watch.kernels()
        self._check_held()
        if views is not None:
            self._held += [(path, t, checksum(t)) for path, t in self._results.items() if path not in views]
        return Answer(seen=seen)

    def call_muted(self) -> Answer:
        """A call in which the kernels that compute do not run."""
        with self._watcher.watching(Watch(self._computing, mute=True)) as watch:
            return Answer(seen=self._settle(self._run(RedZones(self._device, finite=True)), watch))

    def drop_held(self, free_memory: bool = False) -> None:
        self._check_held()
        self._held.clear()
        self._results = {}
        if free_memory:
            torch.cuda.empty_cache()

    def time(self, plan: Round, stateful: bool) -> Answer:
        self._results = {}
        if self._work is self._inputs:
            self._work = self._inputs.copy()
        seen = []
        reset = (lambda: state.restore(self._model, self._start_state)) if stateful else None
        times = self._stopwatch.run(
            self._model, self._inputs, self._work, plan, reset, lambda result: seen.append(self._settle(result))
        )
        return Answer(times=tuple(times), seen=seen[0] if seen else Seen())

    def time_kernels(self) -> Answer:
        """Each kernel's least time in a few calls. A graph's replay shows none, but its first call did."""
        self._results = {}
        best: dict[str, KernelUse] = {}
        for _ in range(2):
            with self._watcher.watching(Watch(set(), clock=True)) as watch:
                for work, base in zip(self._work.tensors, self._inputs.tensors, strict=True):
                    span(work).copy_(span(base))
                args, kwargs = self._work.arguments()
                self._model(*args, **kwargs)
            synchronize(self._device)
            for use in watch.kernels():
                best[use.name] = min(use, best.get(use.name, use), key=lambda use: use.time_ms)
            if not best or sum(use.time_ms for use in best.values()) > _LONG_KERNELS_MS:
                break
        seen = Seen(launches=watch.launches, replays=watch.replays)
        return Answer(seen=seen, kernels=tuple(best.values()) or self._first_kernels)

    def describe_state(self, names: Sequence[str]) -> Answer:
        carried = state.carried_state(self._model)
        return Answer(specs=tuple(spec_of(name, carried[name]) for name in names if name in carried))

    def give(self, keys: Sequence[tuple[str, Any]]) -> None:
        wants_state = any(kind == "state" for kind, _ in keys)
        carried = state.carried_state(self._model) if wants_state else {}
        sources: dict[str, Any] = {"output": self._results, "input": self._work.tensors, "state": carried}
        for _ in self._buffer.write([flat(sources[kind][key]) for kind, key in keys]):
            self._tell(BufferTurn())

    def _take_named(self, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
        tensors = [torch.empty_strided(s.shape, s.stride, dtype=dtype_of(s), device=self._device) for s in specs]
        self._fill(tensors)
        return {spec.path: tensor for spec, tensor in zip(specs, tensors, strict=True)}

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        spans = [span(tensor) for tensor in tensors]
        for parts in self._buffer.fills([(len(memory), memory.dtype) for memory in spans]):
            self._tell(BufferTurn())
            for part in parts:
                spans[part.tensor][part.start : part.stop].copy_(part.view)
            synchronize(self._device)

    def _run(self, redzones: RedZones) -> Any:
        self._results = {}
        state.restore(self._model, self._start_state)
        args, kwargs = self._inputs.arguments()
        with redzones:
            return self._model(*args, **kwargs)

    def _settle(self, result: Any, watch: Watch | None = None) -> Seen:
        """Take a call's result, and make sure that it was complete when the call returned."""
        leaves = result_leaves(result)
        self._results = {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
        for path, tensor in self._results.items():
            if type(tensor) not in (Tensor, nn.Parameter) or any(map(callable, vars(tensor).values())):
                raise Rejection(
                    Reason.LAZY_OUTPUT,
                    f"{path} is a {type(tensor).__name__} with behaviour of its own. "
                    "Return a plain torch.Tensor that is already computed.",
                )
            if tensor.layout != torch.strided or (tensor.dim() and tensor.device.type != self._device.type):
                raise Rejection(Reason.WRONG_STRUCTURE, f"{path} must be a dense tensor on {self._device.type}.")
        watched = [*self._results.values(), *self._work.tensors]
        at_return = [checksum(tensor) for tensor in watched]
        for thread in set(threading.enumerate()) - self._threads:
            thread.join(_STRAGGLER_WAIT_S if thread.daemon else _THREAD_WAIT_S)
        synchronize(self._device)
        if any(bool(early != checksum(tensor)) for early, tensor in zip(at_return, watched, strict=True)):
            raise Rejection(
                Reason.ASYNC_WORK,
                "Its result was still being written after the call returned. Work on another thread must be joined, "
                "and the caller's stream must wait for any other stream.",
            )
        structure = tuple(spec_of(path, leaf) for path, leaf in leaves)
        counts = (watch.launches, watch.replays) if watch else (0, 0)
        return Seen(container_of(result), structure, *counts, len(self._computing))

    def _check_held(self) -> None:
        for path, tensor, total in self._held:
            if bool(total != checksum(tensor)):
                raise Rejection(
                    Reason.REUSED_OUTPUT,
                    f"{path} of an earlier call was overwritten later. Each call must return memory of its own, "
                    "which is neither a kept buffer nor an input.",
                )
