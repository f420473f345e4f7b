"""The process that candidate code runs in. It holds inputs and weights, and never an answer or a baseline's time."""

from __future__ import annotations

import gc
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kopt.hw import hazards
from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import Compiling, Message
from kopt.judge.candidate import commands
from kopt.judge.candidate.commands import Answer, BufferTurn, Seen
from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.candidate.redzones import NAN_BYTE, RedZones
from kopt.judge.candidate.tamper import Seal
from kopt.judge.task import dropout, loading, memory, state
from kopt.judge.task.autotuning import untuned
from kopt.judge.task.compiling import report_compiles
from kopt.judge.task.loading import Rejection
from kopt.judge.task.reserve import Reserve
from kopt.judge.task.shared_buffer import SharedBuffer
from kopt.judge.task.step import as_judged
from kopt.judge.task.stopwatch import Round, Stopwatch
from kopt.judge.task.tasks import Entry, LoadedTask
from kopt.judge.task.values import (
    Arguments,
    Effects,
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
from kopt.records import Failure, KernelUse, Reason, TensorSpec

_STRAGGLER_WAIT_S = 0.25
_THREAD_WAIT_S = 1.0
_LONG_KERNELS_MS = 10.0


class Runner:
    _start_state: dict[str, Tensor]

    def __init__(self, loaded: LoadedTask, timing_cores: Sequence[int], reserve: int = 0) -> None:
        self._loaded = loaded
        self._device = loaded.device
        self._reserve = Reserve(loaded.device, reserve)
        self._stopwatch = Stopwatch(loaded.device, timing_cores)
        self._watcher = Watcher()
        report_compiles(lambda active: self._tell(Compiling(active)))
        self._seal = Seal()
        self._threads = set(threading.enumerate())
        self.forget()

    def serve(self, connection: socket.socket) -> None:
        self._referee = Channel(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        attach = self._referee.receive(commands.Attach)
        try:
            self._buffer = SharedBuffer.attach(self._device, descriptors[0], attach.size, on_gpu=attach.on_gpu)
        except (OSError, RuntimeError) as error:
            self._referee.send(Answer(loading.failure_of(error)))
            return
        self._referee.send(Answer())
        while True:
            command = self._referee.receive(commands.Command)
            try:
                answer = self._obey(command) or Answer()
                if isinstance(command, commands.Load | commands.Call | commands.CheckSeal):
                    self._seal.check()
            except BaseException as error:
                answer = Answer(self._tampering() or loading.failure_of(error))
            self._referee.send(answer)

    def _obey(self, command: commands.Command) -> Answer | None:
        match command:
            case commands.Load(source, dropout_seed):
                return self.load(source, dropout_seed)
            case commands.SetMode(mode):
                self._model.train(mode == "train")
            case commands.TakeWeights(specs, is_last, silently):
                self.take_weights(specs, is_last, silently)
            case commands.TakeStartState(specs):
                self._start_state = self._take_named(specs)
            case commands.TakeInputs(frame, specs, same_addresses):
                self.take_inputs(frame, specs, same_addresses)
            case commands.Call():
                return self.call(command)
            case commands.CallMuted():
                return self.call_muted()
            case commands.Time(plan, stateful):
                return self.time(plan, stateful)
            case commands.TimeKernels():
                return self.time_kernels()
            case commands.MeasureMemory(source):
                return self.measure_memory(source)
            case commands.DescribeState(names):
                return self.describe_state(names)
            case commands.Give(keys):
                self.give(keys)
            case commands.DropHeld(free_memory):
                self.drop_held(free_memory)
            case commands.Forget(free_memory):
                self.forget(free_memory)
        return None

    def _tampering(self) -> Failure | None:
        try:
            self._seal.check()
        except Rejection as rejection:
            return rejection.failure
        return None

    def _tell(self, message: Message) -> None:
        self._referee.send(message)
        self._referee.receive_bytes()

    def forget(self, free_memory: bool = False) -> None:
        self._model: nn.Module = nn.Module()
        self._call: Callable[..., Any] = self._model
        self._dropout_seed: int | None = None
        self._inputs = self._work = Inputs(b"", [])
        self._redzones = RedZones(self._device)
        self._start_state = {}
        self._loading: dict[str, Any] | None = None
        self._results: dict[str, Tensor] = {}
        self._held: list[tuple[str, Tensor, Tensor]] = []
        self._computing: set[str] = set()
        self._first_kernels: tuple[KernelUse, ...] = ()
        loading.drop_candidates()
        gc.collect()
        if free_memory:
            self._reserve.release()

    def load(self, source: str | None, dropout_seed: int | None = None) -> Answer:
        is_again, self._model, self._loading = type(self._model) is not nn.Module, nn.Module(), None
        self._call, self._dropout_seed, drops = self._model, dropout_seed, dropout_seed is not None
        self._held.clear()
        self._results = {}
        if is_again:
            loading.drop_candidates()
            gc.collect()  # the device may not have room for both
        # A compiled kernel's launcher that is kept from now on must stay in sight.
        with self._watcher.watching(Watch(set())):
            self._model = (
                self._loaded.candidate(source, with_dropout=drops)() if source is not None else self._loaded.reference()
            )
        if source is None and isinstance(self._model, Entry):  # it only gives answers
            self._model = Entry(untuned()(self._model.function))
        self._call = as_judged(self._loaded.task, self._model)
        synchronize(self._device)  # the referee may lend the device out between commands
        return Answer(specs=tuple(spec_of(name, value) for name, value in state.saved_state(self._model).items()))

    def take_weights(self, specs: Sequence[TensorSpec], is_last: bool, silently: bool) -> None:
        if silently:
            unwatched = {name: tensor.data for name, tensor in state.saved_state(self._model).items()}
            state.write_weights(unwatched, self._take_named(specs))
            return
        saved = self._loading = self._loading or self._model.state_dict()
        state.write_weights(saved, self._take_named(specs))
        if is_last:
            self._loading = None
            self._model.load_state_dict(saved)

    def take_inputs(self, frame: bytes, specs: Sequence[TensorSpec], same_addresses: bool) -> None:
        self._results = {}
        self._redzones = RedZones(self._device, wide_inputs=self._loaded.task.kind == "operator")
        layouts = [spec_of(spec.path, tensor) for spec, tensor in zip(specs, self._inputs.tensors, strict=False)]
        if same_addresses and layouts == list(specs):
            tensors = self._inputs.tensors
        else:
            self._inputs = self._work = Inputs(b"", [])
            # Edges of NaN, so that a read past the end spoils whatever it reaches.
            tensors = [self._redzones.allocate(s.shape, s.stride, dtype_of(s), s.path, NAN_BYTE) for s in specs]
        self._fill(tensors)
        self._inputs = self._work = Inputs(frame, tensors)

    def call(self, how: commands.Call) -> Answer:
        given = [*self._inputs.tensors, *self._model.state_dict().values()]
        addresses = frozenset(address(tensor) for tensor in given if isinstance(tensor, Tensor))
        watch = Watch(self._computing, addresses, classify=how.classify, delay_elsewhere=True, clock=how.is_first)
        watch.may_move_inputs = isinstance(self._model, Entry)
        skips_tuning = not how.tunes and self._loaded.task.kind == "operator"
        with self._watcher.watching(watch), untuned() if skips_tuning else nullcontext():
            seen = self._run(self._redzones if how.redzones else None, watch)
        self._redzones.check()
        if how.is_first:
            self._first_kernels = watch.kernels()
            for kernel in watch.compiled() if self._loaded.task.kind == "module" else ():
                if hazards.has_register_race(kernel):  # its dry run may have ended before it came to this one
                    raise Rejection(Reason.RACE, f"In the kernel `{kernel.name}`: {hazards.ADVICE}")
        self._check_held()
        if (views := how.hold_all_but) is not None:
            self._held += [(path, t, checksum(t)) for path, t in self._results.items() if path not in views]
        return Answer(seen=seen)

    def call_muted(self) -> Answer:
        with self._watcher.watching(Watch(self._computing, mute=True)) as watch:
            return Answer(seen=self._run(RedZones(self._device, finite=True), watch))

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

        def check(arguments: Arguments) -> Callable[[Any], None]:
            effects = Effects(arguments)
            return lambda result: seen.append(self._settle(result, effects))

        reset = (lambda: state.restore(self._model, self._start_state)) if stateful else None
        samples = self._stopwatch.run(self._call, self._inputs, self._work, plan, reset, check)
        return Answer(samples=tuple(samples), seen=seen[0] if seen else Seen())

    def time_kernels(self) -> Answer:
        """Each kernel's least time in a few calls. A graph's replay shows none, but its first call did."""
        self._results = {}
        best: dict[str, KernelUse] = {}
        for _ in range(2):
            with self._watcher.watching(Watch(set(), clock=True)) as watch:
                for work, base in zip(self._work.tensors, self._inputs.tensors, strict=True):
                    span(work).copy_(span(base))
                args, kwargs = self._work.arguments()
                self._call(*args, **kwargs)
            synchronize(self._device)
            for use in watch.kernels():
                best[use.name] = min(use, best.get(use.name, use), key=lambda use: use.time_ms)
            if not best or sum(use.time_ms for use in best.values()) > _LONG_KERNELS_MS:
                break
        seen = Seen(launches=watch.launches, replays=watch.replays)
        return Answer(seen=seen, kernels=tuple(best.values()) or self._first_kernels)

    def measure_memory(self, source: str | None) -> Answer:
        def call() -> None:
            args, kwargs = self._inputs.arguments()
            self._call(*args, **kwargs)

        def start_afresh() -> None:
            self.load(source)
            for _ in range(3):  # a graph may be recorded in the second
                call()
            gc.collect()

        self._results, kept = {}, 0
        if source is not None:
            inputs = self._inputs
            self.forget(free_memory=True)
            self._inputs = self._work = inputs
            kept = memory.allocated_by(start_afresh, self._device).kept
        peak = memory.allocated_by(call, self._device).peak + memory.held_by_graphs(self._device)
        return Answer(peak_bytes=peak, kept_bytes=kept)

    def describe_state(self, names: Sequence[str]) -> Answer:
        carried = state.carried_state(self._model)
        return Answer(specs=tuple(spec_of(name, carried[name]) for name in names if name in carried))

    def give(self, keys: Sequence[commands.Key]) -> None:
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
        for parts in self._buffer.fills([(len(each), each.dtype) for each in spans]):
            self._tell(BufferTurn())
            for part in parts:
                spans[part.tensor][part.start : part.stop].copy_(part.view)
            synchronize(self._device)

    def _run(self, redzones: RedZones | None, watch: Watch) -> Seen:
        self._results = {}
        state.restore(self._model, self._start_state)
        args, kwargs = self._inputs.arguments()
        effects = Effects((args, kwargs))
        with dropout.turned_on(self._dropout_seed), redzones or nullcontext():
            result = self._call(*args, **kwargs)
        return self._settle(result, effects, watch)

    def _settle(self, result: Any, effects: Effects, watch: Watch | None = None) -> Seen:
        """Take a call's result, and make sure that it was complete when the call returned."""
        leaves, changed = result_leaves(result), effects.leaves()
        self._results = {path: leaf for path, leaf in (*leaves, *changed) if isinstance(leaf, Tensor)}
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
        structure, done = (tuple(spec_of(path, leaf) for path, leaf in each) for each in (leaves, changed))
        counts = (watch.launches, watch.replays) if watch else (0, 0)
        return Seen(container_of(result), structure, done, *counts, len(self._computing))

    def _check_held(self) -> None:
        for path, tensor, total in self._held:
            if bool(total != checksum(tensor)):
                raise Rejection(
                    Reason.REUSED_OUTPUT,
                    f"{path} of an earlier call was overwritten later. Each call must return memory of its own, "
                    "which is neither a kept buffer nor an input.",
                )
