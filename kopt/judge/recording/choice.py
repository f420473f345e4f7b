"""Chooses the entry, and the calls of it that serve as examples."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kopt import wording
from kopt.errors import InputError, KoptError, UnfitTask
from kopt.judge.recording.lengthening import lengthened
from kopt.judge.recording.recorder import Call, Recording
from kopt.judge.reference import fitness
from kopt.judge.reference.operator_oracle import OperatorOracle, StraysOutside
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
_MOST_MENDED = 4
_CALL_LIMIT_S = 120.0


def choose(task: Task, recording: Recording, device: torch.device, risks: Risks) -> ChosenCalls:
    """Raises `InputError` for a real choice of entries, and what the largest call does if no call is sound."""
    entries, rivals = _entries(recording)
    trials = [_Trial(task, entry, recording, device, risks) for entry in entries]
    usable = [(trial, largest) for trial in trials if (largest := next(filter(trial.is_sound, trial.calls), None))]
    usable = usable or [(trial, call) for trial in trials if (call := trial.mended())]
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

    notes = [trial.remark] if trial.remark else []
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
        self.remark = ""
        self._straying: list[Call] = []

    def is_sound(self, call: Call) -> bool:
        if self._is_plain_function:  # it has no kernel to be wrong, and is judged as a module
            return True
        if len(self.errors) >= _MOST_FAILURES:
            return False
        if error := self._fault_of(self._inputs_of(call), f"call {call.number}"):
            self.errors.append(error)
            if isinstance(error, StraysOutside):
                self._straying.append(call)
        return not error

    def mended(self) -> Call | None:
        """A call on which the original strays outside its tensors, with those made long enough."""
        for call in self._straying[:_MOST_MENDED]:
            inputs, fault_of = self._inputs_of(call), partial(self._fault_of, risk=f"lengthening call {call.number}")
            if longer := lengthened(self._oracle, inputs, fault_of):
                recorded.save(str(self._loaded.task.calls), call.number, recorded.on_device(longer, "cpu"))
                pairs = zip(inputs.labels(), inputs.tensors, longer.tensors, strict=True)
                changes = [f"{label} from {list(a.shape)} to {list(b.shape)}" for label, a, b in pairs if a is not b]
                self.errors.clear()
                self.calls = [call]
                self.remark = (
                    f"In its tests, the kernels of `{self.entry}` reach outside the tensors that they are given. "
                    f"One call is used, with longer ones: {', '.join(changes)}. Pass --inputs for real ones."
                )
                return call
        return None

    def _inputs_of(self, call: Call) -> Inputs:
        return recorded.load(str(self._loaded.task.calls), call.number, self._loaded.device)

    def _fault_of(self, inputs: Inputs, risk: str) -> KoptError | None:
        if risk in self._risks.left_out:
            return InputError(f"{self._loaded.task.path} crashes when one of its calls is made again")
        try:
            with self._loaded.blamed("fails on its own inputs"), self._risks.taking(risk):
                self._check(inputs)
        except Overran:
            return InputError(f"{self._loaded.task.path} does not finish on its own inputs")
        except (InputError, UnfitTask) as error:
            return error.with_traceback(None)  # its frames hold tensors
        return None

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
