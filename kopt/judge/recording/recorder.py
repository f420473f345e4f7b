"""Notes the calls of a file's launchers, with their arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import msgspec
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from kopt.export.runtime.flatten import flatten
from kopt.judge.candidate.redzones import is_capturing
from kopt.judge.reference.operator_oracle import LaunchLog
from kopt.judge.task import ranges, recorded
from kopt.judge.task.values import Inputs, checksum, size_of
from kopt.records import TensorSpec

_INDEX_FILE = "index.json"
_UNFINISHED = -1  # the number of the first call while it runs
_KEPT_BYTES = 2**30
_CALLS_A_KIND = 24
# A first call may have useless values, such as only negative ones for a ReLU. So a few with the same layouts are kept.
_CALLS_A_LAYOUT = 3
_REPEATED_BELOW = 2**26  # bytes


@dataclass(frozen=True)
class Call:
    number: int
    launcher: str
    specs: tuple[TensorSpec, ...]
    size: int  # in bytes
    takes_module: bool
    is_repeat: bool  # it differs from an earlier one in its tensors' values at most

    @property
    def kind(self) -> tuple:
        return self.launcher, *((spec.path, ranges.kind_of(spec)) for spec in self.specs)


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    beneath: dict[str, set[str]] = field(default_factory=dict)  # by launcher: those whose calls led to it
    feeds: dict[str, set[str]] = field(default_factory=dict)  # by launcher: those that were given its results
    in_backward: set[str] = field(default_factory=set)
    in_tests: set[str] = field(default_factory=set)  # those called other than to be timed
    failure: str = ""  # the first, of the file's tests
    remark: str = ""  # why some call could not be used

    @classmethod
    def read(cls, folder: str) -> Recording | None:
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(Path(folder, _INDEX_FILE).read_bytes(), type=cls)
        return None

    def write(self, folder: str) -> None:
        partial = Path(folder, f"{_INDEX_FILE}.partial")
        partial.write_bytes(msgspec.json.encode(self))
        partial.replace(Path(folder, _INDEX_FILE))


class Recorder:
    def __init__(
        self,
        folder: str,
        launchers: Sequence[str],
        log: LaunchLog,
        on_first_call: Callable[[], None],
        must_launch: bool,
    ) -> None:
        self.recording = Recording()
        self.log, self._must_launch = log, must_launch
        self.is_timing = False
        self._folder, self._launchers, self._on_first_call = folder, launchers, on_first_call
        self._stack: list[str] = []
        self._counts: Counter[tuple] = Counter()
        self._numbers = itertools.count()
        self._unsaved: dict[int, Inputs] = {}
        self._makers: defaultdict[StorageWeakRef, set[str]] = defaultdict(set)

    @contextmanager
    def watching(self, module: ModuleType) -> Iterator[None]:
        with ExitStack() as patches:
            for name in self._launchers:
                owner_name, _, attribute = name.rpartition(".")
                owner = getattr(module, owner_name, None) if owner_name else module
                if callable(function := getattr(owner, attribute, None)):
                    is_method = owner_name and inspect.isfunction(inspect.getattr_static(owner, attribute))
                    watched = self._watched(name, function)
                    new = staticmethod(watched) if owner_name and not is_method else watched
                    patches.enter_context(mock.patch.object(owner, attribute, new))
            yield

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            is_context = args and isinstance(args[0], torch.autograd.function.FunctionCtx)
            if is_context or name in self._stack or is_capturing() or torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return self._call(name, function, args, kwargs)

        return watched

    def _call(self, name: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        recording, given = self.recording, _tensors_in((args, kwargs))
        if not self.is_timing:
            recording.in_tests.add(name)
        recording.beneath.setdefault(name, set()).update(self._stack)
        if torch._C._current_graph_task_id() != -1:
            recording.in_backward.add(name)
        storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in given}
        for maker in set().union(*(self._makers.get(storage, ()) for storage in storages)) - {name}:
            recording.feeds.setdefault(maker, set()).add(name)

        before, launches = self._copy_if_wanted(name, args, kwargs), self.log.launches
        takes_module = any(isinstance(each, nn.Module) for each in (*args, *kwargs.values()))
        if before and not recording.calls:  # if it crashes, there is still a call to mend
            first = Call(_UNFINISHED, name, before.specs(), size_of(before.tensors), takes_module, is_repeat=False)
            recorded.save(self._folder, first.number, before)
            replace(recording, calls=[first]).write(self._folder)
        sums = [int(checksum(tensor.detach())) for tensor in given] if before else []
        self._stack.append(name)
        try:
            result = function(*args, **kwargs)
        finally:
            self._stack.pop()
        results = _tensors_in(result)
        for storage in {StorageWeakRef(tensor.untyped_storage()) for tensor in results} - storages:
            self._makers[storage].add(name)
        if before is None:  # only now is it known to be a good call: a test may make bad ones on purpose
            return result
        # A kernel that reads zeros outside its inputs may seem to do nothing, and its call can yet be mended.
        is_innermost = self._must_launch and given and not any(name in each for each in recording.beneath.values())
        if self._must_launch and self.log.launches == launches:
            recording.remark = f"its calls of `{name}` launch no kernel"
        elif not (results or is_innermost) and sums == [int(checksum(tensor.detach())) for tensor in given]:
            recording.remark = f"its calls of `{name}` return no tensor and change none"
        else:
            self._keep(name, before, takes_module)
        return result

    def _copy_if_wanted(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Inputs | None:
        try:
            inputs = Inputs.of((args, kwargs))
            wanted = _CALLS_A_LAYOUT if size_of(inputs.tensors) < _REPEATED_BELOW else 1
            return recorded.on_device(inputs, "cpu") if self._counts[name, inputs.specs()] < wanted else None
        except (TypeError, AttributeError, NotImplementedError, pickle.PickleError) as error:
            self.recording.remark = f"the arguments of `{name}` cannot be copied ({error})"
            return None

    def _keep(self, name: str, inputs: Inputs, takes_module: bool) -> None:
        calls, specs = self.recording.calls, inputs.specs()
        self._counts[name, specs] += 1
        is_repeat = self._counts[name, specs] > 1
        call = Call(next(self._numbers), name, specs, size_of(inputs.tensors), takes_module, is_repeat)
        if not calls:
            self._on_first_call()
        alike = sorted([call, *(each for each in calls if each.kind == call.kind)], key=lambda each: each.size)
        calls.append(call)
        self._unsaved[call.number] = inputs
        if len(alike) == 1:
            self.save()  # a later test may bring the process down
        # A sweep over many large shapes must fit in memory. Its ends stay, and the rest is thinned out evenly.
        while len(alike) > 2 and (len(alike) > _CALLS_A_KIND or sum(each.size for each in alike[:-1]) > _KEPT_BYTES):
            closest = min(range(1, len(alike) - 1), key=lambda at: (alike[at + 1].size + 1) / (alike[at - 1].size + 1))
            calls.remove(dropped := alike.pop(next((at for at, each in enumerate(alike) if each.is_repeat), closest)))
            self._unsaved.pop(dropped.number, None)

    def save(self) -> None:
        for number in list(self._unsaved):
            recorded.save(self._folder, number, self._unsaved.pop(number))
        self.recording.write(self._folder)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
