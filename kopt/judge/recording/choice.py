"""Chooses the entry, and the calls of it that serve as examples."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from kopt import wording
from kopt.errors import InputError, KoptError, UnfitTask
from kopt.judge.recording.recorder import Call, Recording
from kopt.judge.reference import fitness
from kopt.judge.reference.operator_oracle import OperatorOracle
from kopt.judge.reference.risks import Overran, Risks, processor_limit
from kopt.judge.task import ranges, recorded, tasks
from kopt.judge.task.values import Inputs
from kopt.judge.task.variation import draw_like
from kopt.records import Task
from kopt.records.calls import ChosenCalls
from kopt.source.launchers import is_backward
from kopt.source.operators import real_choice, with_entry

_MOST_OTHER_KINDS = 3
_MOST_FAILURES = 8
_CALL_LIMIT_S = 120.0


def choose(task: Task, recording: Recording, device: torch.device, risks: Risks) -> ChosenCalls:
    """Raises `InputError` for a real choice of entries, and what the largest call does if no call is sound."""
    entries, rivals = _entries(recording)
    trials = [_Trial(task, entry, recording, device, risks) for entry in entries]
    usable = [(trial, largest) for trial in trials if (largest := next(filter(trial.is_sound, trial.calls), None))]
    if not usable:
        raise trials[0].errors[0]
    if len(usable) > 1:
        raise real_choice(task.path, [trial.entry for trial, _ in usable])
    trial, largest = usable[0]
    entry, examples, others = trial.entry, [largest], list[Call]()
    for call in trial.calls[trial.calls.index(largest) + 1 :]:
        is_empty = not all(spec.numel for spec in call.specs if spec.dtype)  # an edge case, and no work
        if is_empty or call.specs in [each.specs for each in (*examples, *others)]:
            continue
        if _differ_only_in_sizes([*examples, call]):
            examples += [call] * trial.is_sound(call)
        elif len(others) < _MOST_OTHER_KINDS and _flags(call) not in map(_flags, [largest, *others]):
            others += [call] * trial.is_sound(call)

    notes = []
    if passed_over := [f"`{name}`" for name in rivals if name != entry]:
        notes.append(f"The entry is `{entry}`. The file also calls {', '.join(passed_over)}; --entry chooses another.")
    if others:
        kinds = wording.count(len(others), "other kind")
        notes.append(f"Its largest call of `{entry}` is tuned for. Candidates are also checked on {kinds} of call.")
    if trial.errors:
        notes.append(f"Left out: {wording.count(len(trial.errors), 'call')} of its tests. {trial.errors[0]}")
    if recording.failure:
        notes.append(f"{recording.failure}\nThe calls that it made until then are used.")
    timed, checked = (tuple(sorted(call.number for call in group)) for group in (examples, others))
    return ChosenCalls(entry, timed, checked, tuple(notes))


def _entries(recording: Recording) -> tuple[list[str], list[str]]:
    """The launchers that the file's calls leave to choose from, and all the outermost ones."""
    left = list(dict.fromkeys(call.launcher for call in recording.calls))

    def narrow(kept: Iterable[str]) -> None:
        left[:] = list(kept) or left

    def beneath(name: str) -> list[str]:
        return [other for other in left if name in recording.beneath[other]]

    def outermost(names: Sequence[str]) -> list[str]:
        return [name for name in names if recording.beneath[name].isdisjoint(names)]

    narrow(name for name in left if name not in recording.in_backward)
    # One that takes no tensor makes its own, as a test does.
    with_tensors = {call.launcher for call in recording.calls if any(spec.dtype for spec in call.specs)}
    narrow(name for name in left if name in with_tensors or not (with_tensors or beneath(name)))
    # A layer that only hands its weights to one function gains from that function's kernels, at any weights.
    layers = {call.launcher for call in recording.calls if call.takes_module}
    narrow([name for name in left if name not in layers or len(outermost(beneath(name))) != 1])
    narrow(outermost(left))
    rivals = list(left)
    narrow(name for name in left if not is_backward(name))
    narrow(name for name in left if name in recording.in_tests)
    narrow([name for name in left if recording.feeds.get(name, set()).isdisjoint(left)])  # it prepares another's input
    return left, rivals


def _flags(call: Call) -> list[tuple]:
    """What may select other code: all but sizes and fractions."""
    sizes = {str(size) for spec in call.specs if spec.dtype for size in (*spec.shape, *spec.stride, spec.numel)}
    plain = [spec for spec in call.specs if not re.fullmatch(r"-?\d*[.e][-+.\de]*", spec.value or "")]
    return [(spec.path, spec.dtype, len(spec.shape), spec.value not in sizes and spec.value) for spec in plain]


def _differ_only_in_sizes(calls: Sequence[Call]) -> bool:
    with suppress(InputError):
        workload, _ = ranges.infer([call.specs for call in calls])
        sizes = re.findall(r"\w+", " ".join(str(size) for spec in workload.inputs for size in spec.shape))
        # An integer that follows no tensor's size is a setting, such as a block's size or an axis.
        return all(each.name in sizes for each in workload.ranges)
    return False


class _Trial:
    """Tests often pass sizes and indices that their kernel was never right for, and do not look at the result."""

    def __init__(self, task: Task, entry: str, recording: Recording, device: torch.device, risks: Risks) -> None:
        self.entry = entry
        own = (call for call in recording.calls if call.launcher == entry)
        self.calls = sorted(own, key=lambda call: (call.is_repeat, -call.size))
        self._is_plain_function = task.kind == "module"
        self._loaded = tasks.load(task if self._is_plain_function else with_entry(task, entry), device)
        self._oracle, self._risks = OperatorOracle(self._loaded), risks
        self.errors: list[KoptError] = []

    def is_sound(self, call: Call) -> bool:
        if self._is_plain_function:  # it has no kernel to be wrong, and is judged as a module
            return True
        name = f"call {call.number}"
        if len(self.errors) >= _MOST_FAILURES:
            return False
        try:
            if name in self._risks.left_out:
                raise InputError(f"{self._loaded.task.path} crashes when one of its calls is made again")
            with self._loaded.blamed("fails on its own inputs"), self._risks.taking(name):
                self._check(recorded.load(str(self._loaded.task.calls), call.number, self._loaded.device))
        except Overran:
            self.errors.append(InputError(f"{self._loaded.task.path} does not finish on its own inputs"))
        except (InputError, UnfitTask) as error:
            self.errors.append(error)
        else:
            return True
        return False

    def _check(self, inputs: Inputs) -> None:
        oracle, examples = self._oracle, self._loaded.examples
        seeds = iter(range(1, 100))

        def draw() -> Callable[[], Inputs]:
            seed = next(seeds)
            drawn = examples.seeded(replace(inputs, tensors=draw_like(inputs.tensors, seed)), seed)
            return lambda: drawn

        with processor_limit(_CALL_LIMIT_S):
            oracle.observe([inputs])
            fitness.check_repeatable(oracle, draw()())
            case = oracle.case("", draw(), oracle.weights)
            fitness.check_informative(case, lambda: oracle.case("", draw(), oracle.weights))
