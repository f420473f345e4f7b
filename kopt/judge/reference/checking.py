"""Takes one candidate through the cases, and says what is wrong with it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from kopt.judge.candidate import commands
from kopt.judge.candidate.commands import Seen
from kopt.judge.reference import compare, room
from kopt.judge.reference.compare import NOISE, Expected, Tally
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.reference.weights import Weights
from kopt.judge.task.loading import Rejection
from kopt.judge.task.step import is_gradient
from kopt.judge.task.values import Inputs, dtype_of, spec_of
from kopt.records import Reason, TensorSpec

WRONG_NUMBERS = (Reason.WRONG_VALUES, Reason.NON_FINITE)


class Checker:
    def __init__(self, runner: RemoteRunner, source: str | None, own_weights: Weights, *, large: bool) -> None:
        self._large = large
        self.runner = runner
        self.worst_error = 0.0
        self._source = source
        self._own_weights = own_weights
        self._loaded_weights: Weights | None = None
        self._calls = 0

    def start(self, dropout_seed: int | None = None) -> None:
        """Import the candidate afresh, and build it."""
        found = {spec.path: spec for spec in self.runner.ask(commands.Load(self._source, dropout_seed)).specs}
        self._loaded_weights, self._calls = None, 0
        wanted = {name: spec_of(name, tensor) for name, tensor in self._own_weights.own.items()}
        problems = [f"it lacks `{name}`" for name in wanted if name not in found]
        problems += [f"it adds `{name}`" for name in found if name not in wanted]
        problems += [
            f"`{name}` is {_shown(found[name])} and must be {_shown(spec)}"
            for name, spec in wanted.items()
            if name in found and (found[name].dtype, found[name].shape) != (spec.dtype, spec.shape)
        ]
        if problems:
            raise Rejection(Reason.INTERFACE, f"Its state_dict must be the reference's, but {', '.join(problems[:8])}.")

    def set_up(self, case: Case, *, same_addresses: bool = False) -> Inputs:
        if case.mode is not None:
            self.runner.ask(commands.SetMode(case.mode))
        # In another mode, buffers that the last call moved may be read.
        if case.weights and (case.mode is not None or case.weights is not self._loaded_weights):
            self.runner.send_weights(
                case.weights, silently=case.is_update and self._loaded_weights is self._own_weights
            )
            self._loaded_weights = case.weights
        self.runner.send_start_state(case.start_state)
        inputs = case.inputs()
        if self._large or room.has_much_cached():
            torch.cuda.empty_cache()  # the runner cannot use what this process keeps in its allocator
        self.runner.send_inputs(inputs, same_addresses=same_addresses)
        return inputs

    def check(
        self,
        case: Case,
        *,
        same_addresses: bool = False,
        classify: bool = False,
        hold: bool = False,
        weights: bool = False,
        redzones: bool = True,
        tunes: bool = True,
    ) -> Seen:
        """One call. With `weights`, those that the reference leaves alone are compared too."""
        try:
            inputs = self.set_up(case, same_addresses=same_addresses)
            self._calls += 1
            seen = self.runner.ask(
                commands.Call(classify, self._calls == 1, case.views if hold else None, redzones, tunes)
            ).seen
            untouched: dict[Any, Expected] = {
                ("input", index): compare.expect_unchanged(label, tensor)
                for index, (label, tensor) in enumerate(zip(inputs.labels(), inputs.tensors, strict=True))
            }
            self.compare(case, seen, untouched | case.expected)
            for group in case.weights.groups() if weights else ():
                names = [name for name in group if ("state", name) not in case.expected]
                self.compare(case, seen, {("state", n): compare.expect_unchanged(n, case.weights[n]) for n in names})
        except Rejection as rejection:
            raise in_context(rejection, case) from None
        return seen

    def compare(self, case: Case, seen: Seen, expected: dict[Any, Expected] | None = None) -> None:
        """Judge the latest call. By default only its results are compared."""
        _check_structure(case, seen)
        _check_effects(case, seen)
        if expected is None:
            expected = {key: value for key, value in case.expected.items() if key[0] != "state"}
        expected = self._state_that_it_has(expected)
        tallies = [Tally(value) for value in expected.values()]
        self.runner.fetch(
            {key: (len(value.answer), dtype_of(value.spec)) for key, value in expected.items()},
            lambda part: tallies[part.tensor].add(part.start, part.view),
        )
        judged = sorted(zip(expected, tallies, strict=True), key=lambda pair: pair[0][0] != "output")
        for key, tally in judged:
            if (failure := tally.failure()) is None:
                continue
            if key[0] == "state":
                raise Rejection(Reason.WRONG_STATE, f"Its state must end as the reference's does: {failure.detail}")
            if key not in case.expected:
                raise Rejection(
                    Reason.INPUT_CHANGED, f"It writes to an input that the reference leaves alone: {failure.detail}"
                )
            raise Rejection(failure.reason, failure.detail)
        errors = [tally.error for key, tally in judged if key[0] != "state" and tally.expected.own_error < NOISE]
        self.worst_error = max([self.worst_error, *errors])

    def _state_that_it_has(self, expected: dict[Any, Expected]) -> dict[Any, Expected]:
        """A tensor outside the state_dict is the module's own affair, unless the candidate keeps one of that name."""
        names = [name for kind, name in expected if kind == "state"]
        if not names:
            return expected
        found = {spec.path: spec for spec in self.runner.ask(commands.DescribeState(tuple(names))).specs}
        for name in names:
            wanted = expected["state", name].spec
            if name not in found and name not in self._own_weights:
                continue
            if name not in found or (found[name].dtype, found[name].shape) != (wanted.dtype, wanted.shape):
                raise Rejection(Reason.WRONG_STATE, f"After the call, `{name}` must be {_shown(wanted)}.")
        return {key: value for key, value in expected.items() if key[0] != "state" or key[1] in found}

    def passes_afresh(self, case: Case) -> bool:
        """Whether a new instance, with no history, gets the case right."""
        self.start()
        try:
            self.check(case)
        except Rejection:
            return False
        return True

    def needs_its_kernels(self, case: Case, *, afresh: bool) -> bool:
        """Whether the result goes wrong when the kernels that compute are left out. It may spoil the instance."""
        before = self.worst_error
        try:
            if afresh:
                self.start()
            self.set_up(case)
            self.compare(case, self.runner.ask(commands.CallMuted()).seen)
        except Rejection as rejection:
            if rejection.failure.reason in (Reason.TAMPERING, Reason.TIMEOUT):
                raise
            return True
        finally:
            self.worst_error = before
        return False


def in_context(rejection: Rejection, case: Case) -> Rejection:
    failure = rejection.failure
    # What goes wrong in the first call goes wrong in any, unless it is the numbers.
    needs_context = failure.reason in (*WRONG_NUMBERS, Reason.WRONG_STATE) or case.is_other_shape
    return Rejection(failure.reason, f"It fails {case.description}. {failure.detail}") if needs_context else rejection


def _check_effects(case: Case, seen: Seen) -> None:
    found, wanted = ({spec.path: _left_as(spec) for spec in specs} for specs in (seen.effects, case.effects))
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            raise Rejection(
                Reason.WRONG_STATE,
                f"It must do to its arguments what the reference does. After the call, {path} must be "
                f"{wanted.get(path, 'as it was')}, and is {found.get(path, 'as it was')}.",
            )


def _left_as(spec: TensorSpec) -> str:
    return f"a new {_shown(spec)}" if spec.dtype else re.sub(r" at 0x\w+", "", str(spec.value))


def _check_structure(case: Case, seen: Seen) -> None:
    lacking = {spec.path for spec in case.structure if spec.dtype} - {
        spec.path for spec in seen.structure if spec.dtype
    }
    if lacking and all(map(is_gradient, lacking)):
        raise Rejection(
            Reason.WRONG_STRUCTURE,
            f"It gives no {', '.join(sorted(lacking)[:8])}. Autograd cannot see into a kernel: launch it from a "
            "torch.autograd.Function that takes those tensors as arguments, and returns their gradients.",
        )
    if seen.container != case.container or _paths(seen.structure) != _paths(case.structure):
        raise Rejection(
            Reason.WRONG_STRUCTURE,
            f"It returns {_listed(seen.container, seen.structure)}, "
            f"and the reference returns {_listed(case.container, case.structure)}.",
        )
    by_path = {spec.path: spec for spec in seen.structure}
    for wanted in case.structure:
        found = by_path[wanted.path]
        if found.value != wanted.value:
            reason = Reason.WRONG_STRUCTURE if found.dtype or wanted.dtype else Reason.WRONG_VALUES
        elif found.shape != wanted.shape:
            reason = Reason.WRONG_SHAPE
        elif found.dtype != wanted.dtype:
            reason = Reason.WRONG_DTYPE
        else:
            continue
        raise Rejection(reason, f"{wanted.path} is {_shown(found)} and must be {_shown(wanted)}.")


def least_time_ms(case: Case, bytes_a_second: float) -> float:
    """How long writing the result takes, at least. Views of inputs and broadcast results cost nothing."""
    written = [spec for spec in case.structure if spec.dtype and spec.path not in case.views and 0 not in spec.stride]
    return sum(spec.numel * dtype_of(spec).itemsize for spec in written) / bytes_a_second * 1e3


def _paths(structure: Sequence[TensorSpec]) -> list[str]:
    return sorted(spec.path for spec in structure)


def _shown(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}" if spec.dtype else str(spec.value)


def _listed(container: str, structure: Sequence[TensorSpec]) -> str:
    return f"a {container} ({', '.join(f'{spec.path}: {_shown(spec)}' for spec in structure[:8])})"
