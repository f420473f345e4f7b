"""Times the user's `run` end to end, plain, under torch.compile and with the kernels, and compares what it gives."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame

from kopt.backend.application import Application
from kopt.backend.hooks import Hook, hooks_in
from kopt.backend.recording.session import left_as_it_was, traced
from kopt.backend.server import Server
from kopt.export.runtime.flatten import leaves_by_path
from kopt.judge.reference import samples
from kopt.judge.task.stopwatch import Sample
from kopt.judge.task.values import synchronize
from kopt.records import Measurement

Run = Callable[[Any], Any]

# The judge's tolerance is against the exact result, from which the original and the kernels may each be that far.
ALLOWANCE = 3.0
_CHECKED_SIZES = 4  # of each graph
_WARM_UPS = 3  # CUDA graphs are recorded in the second or third
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 25
_ROUNDS_S = {"cuda": 4.0, "cpu": 10.0}


def error_between(found: Any, wanted: Any) -> float:
    """The worst relative L2 error of the floats. Any other difference is infinite."""
    ours, theirs = leaves_by_path(found), leaves_by_path(wanted)
    return max(map(_error, ours.values(), theirs.values()), default=0.0) if [*ours] == [*theirs] else math.inf


def _error(found: Any, wanted: Any) -> float:
    if isinstance(wanted, float) or hasattr(wanted, "__array__"):
        with contextlib.suppress(TypeError):  # an array of strings
            found, wanted = torch.as_tensor(found), torch.as_tensor(wanted)
    if not isinstance(wanted, Tensor):
        return math.inf if isinstance(wanted, (int, str)) and found != wanted else 0.0
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    if not wanted.is_floating_point():
        return 0.0 if torch.equal(found, wanted) else math.inf
    usable = wanted.isfinite()
    found, wanted = (each.detach().float().where(usable, 0.0) for each in (found, wanted))
    error = float((found - wanted).norm()) / (float(wanted.norm()) or 1.0)
    return math.inf if math.isnan(error) else error


@contextlib.contextmanager
def checking(application: Application) -> Iterator[dict[str, float]]:
    """Meanwhile each graph also runs without its kernels, at a few sizes. Yields the worst errors, by bundle name."""
    errors: dict[str, float] = {}

    def checked(server: Server) -> Callable:
        serve, seen = server.run, set[tuple]()

        def run(tensors: Sequence[Tensor], sizes: tuple, *known: Any) -> Sequence[Tensor]:
            if sizes in seen or len(seen) == _CHECKED_SIZES:
                return serve(tensors, sizes, *known)
            seen.add(sizes)
            copies = [each.clone() if place in server.written else each for place, each in enumerate(tensors)]
            with torch._C._DisableAutocast(), torch.no_grad():
                wanted = [*server.original(copies, sizes), *(copies[place] for place in server.written)]
            outputs = serve(tensors, sizes, *known)
            error = error_between([*outputs, *(tensors[place] for place in server.written)], wanted)
            errors[server.bundle.name] = max(error, errors.get(server.bundle.name, 0.0))
            return outputs

        return run

    for server in application.compiler.servers:
        vars(server)["run"] = checked(server)
    try:
        yield errors
    finally:
        for server in application.compiler.servers:
            del vars(server)["run"]


class Contest:
    """Ways to run one model. Each is a set of hooks, which are in place only for its own turns."""

    def __init__(
        self, model: torch.nn.Module, run: Run, device: torch.device, exits: contextlib.ExitStack, trains: bool = False
    ) -> None:
        self._model, self._run, self._device, self._exits, self._trains = model, run, device, exits, trains
        self._ways: dict[str, Sequence[Hook]] = {"eager": ()}
        exits.enter_context(_own_compiles())

    def add_kernels(self, application: Application) -> None:
        application.attach(self._model)
        self._exits.callback(application.close)
        self._keep(samples.CANDIDATE)

    def add_compile(self, entries: Iterable[str]) -> None:
        self._exits.enter_context(traced(self._model, entries, "inductor", as_users_do=True))
        self._keep("compile")
        try:
            self.once("compile")
        except Exception as error:  # it is only a rival
            del self._ways["compile"]
            cause = str(error).strip().partition("\n")[0][:200]
            warnings.warn(f"torch.compile is left out of the comparison: {type(error).__name__}: {cause}", stacklevel=2)

    def _keep(self, name: str) -> None:
        self._ways[name] = hooks_in(self._model)
        for hook in self._ways[name]:
            hook.remove()

    def once(self, name: str = samples.CANDIDATE) -> tuple[Any, float]:
        """What `run` returns, and its milliseconds."""
        with left_as_it_was(self._model, self._trains), contextlib.ExitStack() as hooks:
            for hook in self._ways[name]:
                hook.install()
                hooks.callback(hook.remove)
            if name == "eager":  # `run` may call torch.compile itself, as generate() does
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            synchronize(self._device)
            started = time.perf_counter()
            result = self._run(self._model)
            synchronize(self._device)
            return result, 1e3 * (time.perf_counter() - started)

    def measure(self) -> Measurement:
        """In turns, so that whatever else the machine does meets all of them alike."""
        for name in self._ways:
            for _ in range(_WARM_UPS if self._device.type == "cuda" and name != "eager" else 1):
                self.once(name)
        turns: dict[str, list[float]] = {name: [] for name in self._ways}
        started = time.monotonic()
        for done in range(_MOST_ROUNDS):
            if done >= _LEAST_ROUNDS and time.monotonic() - started > _ROUNDS_S[self._device.type]:
                break
            for name, times in turns.items():
                times.append(self.once(name)[1])
        return _measurement(turns)


def _measurement(turns: Mapping[str, list[float]]) -> Measurement:
    timings = samples.Timings({name: [[Sample(ms, 0.0)] for ms in times] for name, times in turns.items()})
    medians = {name: timings.median(name) for name in turns}
    latency_ms, rounds = medians.pop(samples.CANDIDATE), len(turns[samples.CANDIDATE])
    interval, is_measured = samples.interval([timings], [1.0]), samples.is_measured([timings], [1.0])
    return Measurement(latency_ms, samples=rounds, baselines_ms=medians, interval=interval, disturbed=not is_measured)


@contextlib.contextmanager
def _own_compiles() -> Iterator[None]:
    """`run` may call torch.compile itself. No rival must hit the recompile limit, nor use up the user's."""
    before = set(convert_frame.input_codes.seen_ids)
    try:
        with torch._dynamo.config.patch(recompile_limit=max(64, torch._dynamo.config.recompile_limit)):
            yield
    finally:
        for code in (reference() for reference in convert_frame.input_codes.seen):
            if code is not None and id(code) not in before:
                torch._C._dynamo.eval_frame.reset_code(code)
