"""Draws the cases that a candidate is checked on, keeping to the variations that the reference allows."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from kopt.judge.reference import fitness
from kopt.judge.reference.oracle import LARGE_BYTES, Case, Oracle, Weights
from kopt.judge.task import stopwatch, variation
from kopt.judge.task.copies import copy_module
from kopt.judge.task.loading import is_device_fault, is_out_of_memory
from kopt.judge.task.values import Inputs, checksum, result_leaves, same_bits, size_of
from kopt.records import Mode

T = TypeVar("T")

_LARGE_SCALE = 10.0
_SMALL_SCALE = 0.125
_KEEP_INPUTS_BELOW = 2**28
# With more error than this a case would accept almost anything, and says nothing.
_CHAOTIC_ERROR = 0.01


@dataclass
class Cases:
    """In the order of a thorough check. A large task does without the optional ones."""

    first: Case  # perturbed weights
    signed: Case | None  # the same weights, at the same addresses
    scaled: Case  # the task's own weights, loaded after those calls
    timed: Case
    later: Case | None


class CaseGenerator:
    def __init__(self, oracle: Oracle, *, vary_inputs: bool) -> None:
        self.oracle = oracle
        self.vary_inputs = vary_inputs
        self.large = False
        self.stateful = False  # whether a call's result depends on the calls before it
        self.stirs: tuple[stopwatch.Stir, ...] = ()
        self._redraws_alike = False

    def check_task(self) -> Cases:
        """The first cases. Raises `UnfitTask`, or `InputError` if the reference does not run."""
        oracle, seed = self.oracle, _secret()
        inputs = oracle.loaded.draw(seed)
        again = [int(checksum(tensor)) for tensor in oracle.loaded.draw(seed).tensors]
        self._redraws_alike = again == [int(checksum(tensor)) for tensor in inputs.tensors]
        with oracle.loaded.blamed("fails on its own inputs"):
            fitness.check_repeatable(oracle, inputs)
            timed = self._plain("in a timed call", oracle.weights)
            self.large = size_of([*inputs.tensors, *(result.answer for result in timed.results())]) > 2 * LARGE_BYTES
            self.stirs = self._choose_stirs(inputs, timed)
            self.stateful = bool(timed.start_state) and self._depends_on_history(inputs)
            del inputs
            fitness.check_informative(timed, lambda: self._plain("", oracle.weights))
        return self.generate(timed)

    def generate(self, timed: Case | None = None) -> Cases:
        """Cases that no candidate has seen."""
        own = self.oracle.weights
        timed = timed or self._plain("in a timed call", own)
        first = self._perturbed(timed)
        signed = None if self.large else self._varied(1.0, first.weights, timed)
        scaled = self._varied(_LARGE_SCALE, own, timed) or self._varied(1.0, own, timed)
        later = None if self.large else self._varied(_SMALL_SCALE, own, timed)
        return Cases(first, signed, scaled or self._plain("on fresh inputs", own), timed, later)

    def in_mode(self, mode: Mode, cases: Cases) -> Case | None:
        """A case for the mode that the task is not in, if the reference works there."""
        model = cases.signed or cases.first
        return _attempt(lambda: self.oracle.case(f"in {mode} mode", model.inputs, model.weights, mode))

    def _inputs(self, scale: float = 1.0, signed: tuple[int, ...] = ()) -> Callable[[], Inputs]:
        seed = _secret()

        def make() -> Inputs:
            inputs = self.oracle.loaded.draw(seed)
            if scale != 1 or signed:
                if not self.large:
                    inputs = inputs.copy()  # the task may hand out tensors that it keeps
                variation.rescale_(inputs.tensors, seed, scale, signed)
            return inputs

        made = make()
        if self._redraws_alike and size_of(made.tensors) > _KEEP_INPUTS_BELOW:
            return make  # drawing gigabytes again is quicker than finding room for them
        return lambda: made

    def _plain(self, description: str, weights: Weights) -> Case:
        return self.oracle.case(description, self._inputs(), weights)

    def _perturbed(self, plain: Case) -> Case:
        own = self.oracle.weights
        parameters = {name for name, _ in self.oracle.model.named_parameters(remove_duplicate=False)}
        for boldly in (True, False) if own and self.vary_inputs else ():
            weights = variation.perturb(own, parameters, _secret(), boldly=boldly)
            description = "on its first call, with other weights loaded by load_state_dict"
            if (case := _attempt(partial(self._plain, description, weights))) and _as_sound(case, plain):
                return case
        return self._plain("on its first call", own)

    def _varied(self, scale: float, weights: Weights, plain: Case) -> Case | None:
        floats = tuple(index for index, stir in enumerate(self.stirs) if stir.continuous)
        for signed in _sign_choices(floats, scale) if floats and self.vary_inputs else ():
            how = " and ".join(["given random signs"] * bool(signed) + [f"scaled by {scale:g}"] * (scale != 1))
            description = f"on inputs {how}, which the reference handles"
            case = _attempt(partial(self.oracle.case, description, self._inputs(scale, signed), weights))
            if case and _as_sound(case, plain):
                return case
        return None

    def _choose_stirs(self, inputs: Inputs, plain: Case) -> tuple[stopwatch.Stir, ...]:
        """The strongest way to change the inputs between timed calls under which the reference still works."""
        changed = {index for kind, index in plain.expected if kind == "input"}
        finite = all(_finite_share(result.answer) == 1 for result in plain.results())
        for roll, scale in ((True, True), (False, True)) if self.vary_inputs else ():
            stirs = stopwatch.plan_stirs(inputs.tensors, changed, roll=roll, scale=scale)
            work = inputs.copy()
            stopwatch.stir(inputs.tensors, work.tensors, stirs, 12345)
            outcome = _attempt(partial(self.oracle.run, work, self.oracle.weights))
            if outcome and (not finite or all(_finite_share(t) == 1 for t in outcome.tensors().values())):
                return stirs
        return stopwatch.plan_stirs(inputs.tensors, changed, roll=False, scale=False)

    def _depends_on_history(self, inputs: Inputs) -> bool:
        model = copy_module(self.oracle.model)
        calls = []
        for _ in range(2):
            args, kwargs = inputs.copy().arguments()
            calls.append(
                [leaf.clone() for _, leaf in result_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]
            )
        return not all(map(same_bits, *calls))


def _secret() -> int:
    return secrets.randbits(31)


def _attempt(run: Callable[[], T]) -> T | None:
    try:
        return run()
    except Exception as error:
        if is_out_of_memory(error) or is_device_fault(error):
            raise
        return None


def _sign_choices(floats: tuple[int, ...], scale: float) -> Iterator[tuple[int, ...]]:
    yield floats
    if len(floats) > 1:
        yield from ((index,) for index in floats[:3])
    if scale != 1:
        yield ()


def _finite_share(tensor: Tensor) -> float:
    if not tensor.is_floating_point() or tensor.element_size() == 1 or bool(tensor.sum(dtype=tensor.dtype).isfinite()):
        return 1.0
    return int(torch.count_nonzero(tensor.isfinite())) / tensor.numel()


def _as_sound(case: Case, plain: Case) -> bool:
    """Whether the reference copes with a varied case as well as with its own inputs."""
    if [spec.path for spec in case.structure] != [spec.path for spec in plain.structure]:
        return False
    for key, expected in case.expected.items():
        usual = plain.expected.get(key)
        share = 1.0 if usual is None else _finite_share(usual.answer)
        if _finite_share(expected.answer) < (share if share == 1 else share - 0.05):
            return False
        if key[0] != "state" and expected.own_error > max(_CHAOTIC_ERROR, 3 * (usual or expected).own_error):
            return False
    return True
