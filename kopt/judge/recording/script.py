"""Runs an operator's file once, as `python FILE` and then pytest would, and records the calls of its launchers."""

from __future__ import annotations

import ast
import inspect
import os
import signal
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import triton.testing
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kopt.errors import InputError
from kopt.judge.candidate.launches import Watcher
from kopt.judge.candidate.redzones import RedZones, aten
from kopt.judge.recording.recorder import Recorder, Recording
from kopt.judge.reference.operator_oracle import LaunchLog
from kopt.judge.task import loading
from kopt.judge.task.autotuning import untuned
from kopt.judge.task.placement import on_device, seed_everything
from kopt.records import Task
from kopt.source.launchers import alias_of
from kopt.source.operators import method_of, whole_file
from kopt.source.outline import is_main_block
from kopt.source.selftests import parts_of

# Tests and benchmarks are cut off this long after their first call.
_WATCH_SECONDS = 20
_MOST_WITH_ROOM = 64  # tensors at a time, as each may take megabytes


class _SeenEnough(KeyboardInterrupt):
    """Of all exceptions, this is the one that pytest and a test's own handlers let through."""


class _ZeroedBuffers(TorchFunctionMode):
    """What lay in a buffer from `torch.empty` must not become part of an example."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("empty", "empty_like", "empty_strided", "new_empty"):
            result.untyped_storage().fill_(0)
        return result


class _RoomAround(RedZones):
    """A test's stray reads and writes must neither end the process, nor spoil the heap or a later call's inputs."""

    filled = RedZones.filled | {aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.randint, aten._to_copy}

    def allocate(self, shape: Any, stride: Any, dtype: torch.dtype, label: str, edge_byte: int | None = None) -> Tensor:
        self._wide_inputs = len(self._live) < _MOST_WITH_ROOM
        return super().allocate(shape, stride, dtype, label, edge_byte=0)  # as an index, zero leads nowhere else


def record(task: Task, device: torch.device) -> Recording:
    """Raises `InputError` if the file makes no call that can be used."""
    script = _Script(task, device)
    with ExitStack() as stack:
        for setting in (torch.enable_grad(), untuned(), _ZeroedBuffers(), Watcher().watching(script.recorder.log)):
            stack.enter_context(setting)
        # A GPU's backward pass would run on another thread, which can set no alarm and hears none.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_RoomAround(device))
        if device.type != "cuda" or not any(word in task.text for word in ("cuda", "get_active_torch_device")):
            stack.enter_context(on_device(device))
        stack.enter_context(mock.patch.object(sys, "argv", [task.path]))
        stack.enter_context(mock.patch.dict(os.environ, MPLBACKEND="Agg"))
        for name in ("do_bench", "do_bench_cudagraph"):
            stack.enter_context(mock.patch.object(triton.testing, name, script.call_once))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        seed_everything(0)
        with loading.blamed(task, device, "cannot be imported"), suppress(_SeenEnough):
            script.run()
    recording = script.recorder.recording
    if recording.calls:
        script.recorder.save()
        return recording
    wanted = f"`{task.entry}`" if task.entry else "a function that launches a kernel"
    advice = "Add `get_inputs()` or a test that calls it, or pass --inputs"
    raise InputError(recording.failure or f"{task.path}: {recording.remark or f'it never calls {wanted}'}. {advice}")


class _Script:
    def __init__(self, task: Task, device: torch.device) -> None:
        assert task.calls
        self._task, self._device = task, device
        self._parts = parts_of(whole_file(task), method_of(task) or task.entry)
        names = [each.name for each in self._parts.launchers if task.entry in (None, alias_of(each.name))]
        log = LaunchLog.of(task, device)
        self.recorder = Recorder(task.calls, names, log, self._start_clock, must_launch=task.kind == "operator")
        self._has_seen_enough = False
        self._has_run: set[str] = set()

    def _start_clock(self) -> None:
        def expire(*_: Any) -> None:
            raise _SeenEnough

        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS)

    def call_once(self, fn: Callable[[], Any], *_: Any, quantiles: Any = None, return_mode: str = "", **__: Any) -> Any:
        """Stands in for `do_bench`."""
        with mock.patch.object(self.recorder, "is_timing", True):
            fn()
        return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else [1.0] if return_mode == "all" else 1.0

    def run(self) -> None:
        loading.open_neighbours(self._task)
        self._module, path = loading.new_module(self._parts.source, loading.TASK_MODULE, self._task.path)
        tests = {each.node.lineno for each in self._parts.tests} - {each.node.lineno for each in self._parts.library}
        body = ast.parse(self._parts.source).body
        futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        for node in body:
            if self._has_seen_enough and node.lineno in tests:
                continue
            is_main = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test) and node.lineno in tests
            steps = node.body if isinstance(node, ast.If) and is_main_block(node) else [node]
            for step in steps:
                code = compile(ast.Module([*futures, step], []), path, "exec", dont_inherit=True)
                if node.lineno not in tests:
                    exec(code, vars(self._module))
                    continue
                name = "__main__" if is_main and step is node else loading.TASK_MODULE
                with self._testing(), mock.patch.object(self._module, "__name__", name):
                    exec(code, vars(self._module))
                if self._has_seen_enough:
                    break
        self._run_uncalled_tests(path)

    @contextmanager
    def _testing(self) -> Iterator[None]:
        """A test that fails costs only its own calls."""
        with ExitStack() as patches:
            patches.enter_context(self.recorder.watching(self._module))
            for name, test in self._tests().items():
                if inspect.isfunction(test):
                    patches.enter_context(mock.patch.object(self._module, name, self._noted(name, test)))
            # These would import the file again.
            for runner in filter(None, (unittest, sys.modules.get("pytest"))):
                patches.enter_context(mock.patch.object(runner, "main", lambda *_, **__: 0))
            try:
                yield
            except _SeenEnough:
                self._has_seen_enough = True
            except SystemExit:
                pass
            except BaseException as error:  # pytest's skips are no `Exception`
                self._note(error)

    def _note(self, error: BaseException) -> None:
        recording = self.recorder.recording
        if loading.is_device_fault(error):
            recording.failure = f"{self._task.path} crashes in its tests: {loading.explain(error, loading.TASK_MODULE)}"
            if recording.calls:
                self.recorder.save()
            raise error
        recording.failure = recording.failure or loading.blame(self._task, self._device, "fails in its tests", error)

    def _tests(self) -> dict[str, Any]:
        defined = [each.name for each in self._parts.tests if each.is_definition]
        found = {name: getattr(self._module, name, None) for name in defined}
        return {name: test for name, test in found.items() if name.lower().startswith("test") or _is_test_case(test)}

    def _noted(self, name: str, test: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._has_run.add(name)
            return test(*args, **kwargs)

        return noted

    def _run_uncalled_tests(self, path: str) -> None:
        tests = {name: test for name, test in self._tests().items() if name not in self._has_run}
        for_pytest = []
        for name, test in tests.items():
            parameters = inspect.signature(test).parameters.values() if inspect.isfunction(test) else None
            if parameters is None or hasattr(test, "pytestmark") or any(p.default is p.empty for p in parameters):
                for_pytest.append(name)
            elif not self._has_seen_enough and name not in self._has_run:
                with self._testing():
                    test()
        for_pytest += [name for name in self._has_run if hasattr(getattr(self._module, name, None), "pytestmark")]
        if for_pytest and not self._has_seen_enough:
            try:
                from kopt.judge.recording.with_pytest import run_tests
            except ImportError as error:
                self._note(error)
                return
            with self.recorder.watching(self._module):
                run_tests(self._module, path, for_pytest, self._note)


def _is_test_case(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, unittest.TestCase)
