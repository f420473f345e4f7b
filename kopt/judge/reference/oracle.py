"""Makes the cases that candidates are checked on: the answers, and how far from them an honest kernel may be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from kopt.judge.reference import compare, kinks, ties
from kopt.judge.reference.compare import Expected
from kopt.judge.reference.outcomes import Case, Outcome
from kopt.judge.reference.runs import LARGE_BYTES, Reference
from kopt.judge.reference.weights import Weights
from kopt.judge.task import step
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import (
    Inputs,
    size_of,
    spec_of,
)
from kopt.judge.task.variation import is_continuous, nudged
from kopt.records import Mode

_FEW_ELEMENTS = 32
# A nudge is about five times the error of one rounding.
_NUDGE_SHARE = 1 / 3
# Where kinks are many, the reference's own flips cost about this share of what crossing all near ones does.
_KINK_SHARE = 1 / 3


class Oracle(Reference):
    def __init__(self, loaded: LoadedTask, memory_bytes: int = 0) -> None:
        super().__init__(loaded, memory_bytes)
        self.makes_choices = self.has_softmax = False
        self._has_kinks = loaded.task.backward  # until a call shows none

    def case(
        self,
        description: str,
        make: Callable[[], Inputs],
        weights: Weights,
        mode: Mode | None = None,
        usual: Case | None = None,
    ) -> Case:
        """Errors that would be negligible in the results of `usual` are so in this case too."""
        inputs = make()
        own = self.run(inputs, weights, mode)
        structure, effects = (tuple(spec_of(*leaf) for leaf in leaves) for leaves in (own.leaves, own.effects))
        case = Case(description, make, weights, mode, own.container, structure, own.views, own.start_state, effects)
        case.expected = self._expectations(inputs, own, case, usual)
        if self.makes_choices and self.has_float64 and size_of(inputs.tensors) < LARGE_BYTES:
            self._allow_for_ties(inputs, own, case)
        if self._has_kinks and self.has_float64:
            self._allow_for_kinks(inputs, own, case)
        if any(len(expected.answer) < _FEW_ELEMENTS and not expected.exact for expected in case.results()):
            self._steady_own_error(inputs, case)
        return case

    def allow_for_conditioning(self, case: Case, floats: Collection[int]) -> None:
        """Extreme inputs magnify every rounding, and an honest kernel may round where the reference does not.

        So it may be off by as much as the result moves when the inputs change in their last place.
        """
        inputs, least = case.inputs(), self.floors.least / compare.OWN_ERROR_FACTOR
        # A saturated softmax hangs on a few close scores, which one nudge may miss, or push further apart.
        for seed, sign in itertools.product(range(3), (1, -1)) if self.has_softmax else [(0, 1)]:
            moved = [
                nudged(tensor, 1000 * seed + 10 * index, sign, least) if index in floats else tensor
                for index, tensor in enumerate(inputs.tensors)
            ]
            for key, tensor in self.run(inputs.holding(moved), case.weights).tensors().items():
                if key in case.expected:
                    case.expected[key] = compare.allowing(case.expected[key], tensor, _NUDGE_SHARE)

    def _allow_for_ties(self, inputs: Inputs, own: Outcome, case: Case) -> None:
        scores = ties.Scores()
        self.run(inputs, case.weights, case.mode, lambda _: scores)
        other_side, results = ties.OtherSide(scores.seen), own.tensors()
        others = self._run_wide(inputs, own, case, lambda _: other_side)
        for key in others.keys() & case.expected.keys() if other_side.ties else ():
            case.expected[key] = compare.allowing_ties(case.expected[key], results[key], others[key], other_side.ties)

    def _allow_for_kinks(self, inputs: Inputs, own: Outcome, case: Case) -> None:
        rounded = kinks.KinkInputs()
        self.run(inputs, case.weights, case.mode, lambda _: rounded)
        self._has_kinks = bool(rounded.seen) or case.mode is not None
        modes = [kinks.Pushed(rounded.seen, sign) for sign in (1, -1) if rounded.seen]
        runs = [self._run_wide(inputs, own, case, lambda _, mode=mode: mode) for mode in modes]  # type: ignore[misc]
        for key, expected in case.expected.items() if runs else ():
            if step.is_gradient(key[1]) and all(run[key].shape == expected.spec.shape for run in runs):
                crossed = runs[0][key] + runs[1][key] - expected.answer.view_as(runs[0][key]).to(runs[0][key].device)
                case.expected[key] = compare.allowing(expected, crossed, _KINK_SHARE)

    def _expectations(self, inputs: Inputs, own: Outcome, case: Case, usual: Case | None = None) -> dict[Any, Expected]:
        precise = self._precise(inputs, own, case)
        names: dict[Any, str] = {("input", index): label for index, label in enumerate(inputs.labels())}
        names |= {("output", path): path for path, _ in own.effects}
        expectations = {}
        for key, tensor in own.tensors().items():
            label = f"{names[key]}, after the call," if key in names else key[1]
            known = usual.expected.get(key) if usual else None
            answer = precise.pop(key, tensor)
            answer = answer if answer.shape == tensor.shape else tensor  # a shape that depends on rounding
            expected = compare.expect(label, tensor, answer, self.floors, known.typical if known and known.norm else 0)
            may_be_zero = key[0] == "state" or (step.is_gradient(key[1]) and expected.own_error > 1)
            expected = compare.allowing_other_noise(expected) if may_be_zero else expected
            expectations[key] = compare.parked(expected) if self.room.parks_all else expected
        return expectations

    def _steady_own_error(self, inputs: Inputs, case: Case) -> None:
        """The error of a few numbers is luck: it may be zero. Nearby inputs show how large it usually is."""
        forward = step.forward_only(inputs)
        if not any(step.is_gradient(each.spec.path) and len(each.answer) < _FEW_ELEMENTS for each in case.results()):
            inputs = forward
        moves_weights = self.loaded.task.backward and not any(map(is_continuous, forward.tensors))  # a loss of tokens
        for count in range(1, 6 if moves_weights else 4):
            nearby = inputs.holding([t * (1 + count / 997) if is_continuous(t) else t for t in inputs.tensors])
            near = replace(case, weights=case.weights.scaled(1 + count / 97)) if moves_weights else case
            for key, other in self._expectations(nearby, self.run(nearby, near.weights, case.mode), near).items():
                if (known := case.expected.get(key)) is not None and len(known.answer) < _FEW_ELEMENTS:
                    error = other.own_error * other.typical / known.typical
                    case.expected[key] = replace(known, own_error=max(known.own_error, error))
