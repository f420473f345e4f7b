"""Draws the cases that a candidate is checked on, keeping to the variations that the reference allows."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from kopt.errors import InputError
from kopt.hw.worker.messages import OWN_INPUTS
from kopt.judge.reference import fitness
from kopt.judge.reference.indexing import IndexWatch
from kopt.judge.reference.operations import count_operations
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.risks import Overran, Risks, processor_limit
from kopt.judge.reference.runs import LARGE_BYTES
from kopt.judge.reference.ties import CHOOSING_FUNCTIONS
from kopt.judge.reference.weights import Weights
from kopt.judge.task import stopwatch, variation
from kopt.judge.task.step import forward_only, is_gradient
from kopt.judge.task.values import Inputs, checksum, result_leaves, same_bits, size_of
from kopt.records import Mode, Sizes

_MaybeCase = TypeVar("_MaybeCase", bound=Case | None)

_LARGE_SCALE = 10.0
_SMALL_SCALE = 0.125
KEEP_INPUTS_BELOW = 2**28
# With more error than this a case would accept almost anything, and says nothing.
_CHAOTIC_ERROR = 0.01
# Processor seconds. An operator's calls may have kernels to compile.
_FIRST_CALLS_LIMIT_S = 900.0
_WARM_UP_S = {"module": 20.0, "operator": 120.0}
_LEAST_VARIATION_LIMIT_S = {"module": 3.0, "operator": 30.0}
_VARIATION_LIMIT_IN_CASES = 20


@dataclass
class Cases:
    """In the order of a thorough check. A large task does without the optional ones."""

    first: Case  # perturbed weights
    signed: Case | None  # the same weights, at the same addresses
    scaled: Case  # the task's own weights, loaded after those calls
    timed: Case
    later: Case | None
    points: list[Case]  # one for each point of the workload, with `timed` at the main one


class CaseGenerator:
    def __init__(self, oracle: Oracle, risks: Risks) -> None:
        self.oracle = oracle
        self.risks = risks
        self.large = False
        self.stateful = False  # whether a call's result depends on the calls before it
        self.ops: dict[str, int] = {}
        self.flops = 0
        self._stirring = {"roll": False, "scale": False}
        self._floats: tuple[int, ...] = ()
        self._redraws_alike = False

    def check_task(self) -> Cases:
        """The first cases. Raises `UnfitTask`, or `InputError` if the reference does not run."""
        oracle, task, seed = self.oracle, self.oracle.loaded.task, secret()
        with self.on_own_inputs() if task.backward else nullcontext():  # cotangents take a call
            inputs = oracle.draw(seed)
        again = [int(checksum(tensor)) for tensor in oracle.draw(seed).tensors]
        self._redraws_alike = again == [int(checksum(tensor)) for tensor in inputs.tensors]
        self._floats = tuple(index for index, tensor in enumerate(inputs.tensors) if variation.is_continuous(tensor))
        with self.on_own_inputs():
            fitness.check_repeatable(oracle, inputs)
            self.ops, self.flops = self._count_operations(inputs)
        with oracle.loaded.blamed("fails on its own inputs"):
            oracle.makes_choices = any(name in self.ops for name in CHOOSING_FUNCTIONS)
            oracle.has_softmax = any("softmax" in name or "attention" in name for name in self.ops)
            started = time.process_time()
            timed = self._plain("in a timed call", oracle.weights)
            took_s = time.process_time() - started
            self.risks.limit_s = _LEAST_VARIATION_LIMIT_S[task.kind] + _VARIATION_LIMIT_IN_CASES * took_s
            self.large = size_of([*inputs.tensors, *(result.answer for result in timed.results())]) > 2 * LARGE_BYTES
            self._choose_stirring(inputs, timed)
            self.stateful = bool(timed.start_state) and self._depends_on_history(inputs)
            del inputs
            fitness.check_informative(timed, lambda: self._plain("", oracle.weights))
        return self.generate(timed)

    @contextmanager
    def on_own_inputs(self) -> Iterator[None]:
        """For the reference's first few calls, whose faults are the task's."""
        loaded, task = self.oracle.loaded, self.oracle.loaded.task
        seconds = _FIRST_CALLS_LIMIT_S if task.timeout_s is None else _WARM_UP_S[task.kind] + 3 * task.timeout_s
        try:
            limit = processor_limit(seconds * torch.get_num_threads())
            with loaded.blamed("fails on its own inputs"), self.risks.taking(OWN_INPUTS), limit:
                yield
        except Overran:
            raise InputError(f"{task.path} does not finish on its own inputs within {seconds:g} s") from None

    def _count_operations(self, inputs: Inputs) -> tuple[dict[str, int], int]:
        model, (args, kwargs) = self.oracle.instance(self.oracle.weights), inputs.copy().arguments()
        return count_operations(lambda: self.oracle.as_judged(model)(*args, **kwargs))

    def generate(self, timed: Case | None = None) -> Cases:
        """Cases that no candidate has seen."""
        own, workload = self.oracle.weights, self.oracle.loaded.workload
        timed = timed or self._plain("in a timed call", own)
        first = self.kept(self._perturbed(timed))
        signed = None if self.large else self.kept(self._varied(1.0, first.weights, timed))
        scaled = self._varied(_LARGE_SCALE, own, timed) or self._varied(1.0, own, timed)
        scaled = self.kept(scaled or self._plain("on fresh inputs", own))
        later = None if self.large else self.kept(self._varied(_SMALL_SCALE, own, timed))
        with self.oracle.loaded.blamed("fails on its own inputs"):
            points = [
                timed if index == workload.main else self.kept(self._at(point.sizes, own))
                for index, point in enumerate(workload.points)
            ]
        return Cases(first, signed, scaled, timed, later, points)

    def kept(self, case: _MaybeCase) -> _MaybeCase:
        """For one that stays while others are made."""
        if case is not None and self.oracle.room.parks_spares:
            case.park()
        return case

    def in_mode(self, mode: Mode, model: Case) -> Case | None:
        """The same call in the mode that the task is not in, if the reference works there."""
        make = partial(self.oracle.case, f"in {mode} mode", model.inputs, model.weights, mode)
        return self.risks.attempt("the other mode", make)

    def at(self, sizes: Sizes, cases: Cases) -> Case | None:
        """A case anywhere in the ranges, if the reference works there."""

        def make() -> Case | None:
            inputs = self.inputs(sizes=sizes)
            if any(map(variation.is_integral, inputs().tensors)):
                self.oracle.run(inputs(), cases.first.weights, under=lambda _: IndexWatch())
            case = self._at(sizes, cases.first.weights, inputs)
            return self.kept(case) if is_as_sound(case, cases.timed) else None

        return self.risks.attempt("other sizes", make, effort=4)

    def stirs(self, inputs: Inputs) -> tuple[stopwatch.Stir, ...]:
        return stopwatch.plan_stirs(inputs.tensors, **self._stirring)

    def inputs(
        self, change: Callable[[Sequence[Tensor], int], None] | None = None, sizes: Sizes | None = None
    ) -> Callable[[], Inputs]:
        """What gives one secret draw, the same every time."""
        seed = secret()

        def make() -> Inputs:
            inputs = self.oracle.draw(seed, sizes)
            if change is not None:
                if not self.large:
                    inputs = inputs.copy()  # the task may hand out tensors that it keeps
                change(inputs.tensors, seed)
            return inputs

        made = make()
        if self._redraws_alike and size_of(made.tensors) > KEEP_INPUTS_BELOW:
            return make  # drawing gigabytes again is quicker than finding room for them
        return lambda: made

    def _plain(self, description: str, weights: Weights) -> Case:
        case = self.oracle.case(description, self.inputs(), weights)
        case.sizes = self.oracle.loaded.workload.main_sizes
        return case

    def _at(self, sizes: Sizes, weights: Weights, inputs: Callable[[], Inputs] | None = None) -> Case:
        shapes = ", ".join(map(str, self.oracle.loaded.workload.shapes_at(sizes)[:6]))
        description = f"on other shapes ({shapes}), which lie in the task's ranges"
        case = self.oracle.case(description, inputs or self.inputs(sizes=sizes), weights)
        case.sizes, case.is_other_shape = sizes, True
        return case

    def _perturbed(self, plain: Case) -> Case:
        own = self.oracle.weights
        parameters = {name for name, _ in self.oracle.model.named_parameters(remove_duplicate=False)}
        for boldly in (True, False) if own else ():
            weights = own.changed(variation.perturbation(list(own), parameters, secret(), boldly), often_used=True)
            description = "on its first call, with other weights loaded by load_state_dict"
            case = self.risks.attempt("other weights", partial(self._plain, description, weights))
            if case and is_as_sound(case, plain):
                return case
        return self._plain("on its first call", own)

    def _varied(self, scale: float, weights: Weights, plain: Case) -> Case | None:
        for signed in _sign_choices(self._floats, scale) if self._floats else ():
            how = " and ".join(["given random signs"] * bool(signed) + [f"scaled by {scale:g}"] * (scale != 1))
            inputs = self.inputs(partial(variation.rescale_, scale=scale, signed=signed))
            make = partial(self.oracle.case, f"on inputs {how}, which the reference handles", inputs, weights)
            risk = "signed inputs" if signed else "rescaled inputs"
            if (case := self.risks.attempt(risk, make)) and is_as_sound(case, plain):
                if scale > 1:  # attention's scores grow a hundredfold, and so does the effect of rounding a query
                    self.risks.attempt(risk, partial(self.oracle.allow_for_conditioning, case, self._floats))
                return case
        return None

    def _choose_stirring(self, inputs: Inputs, plain: Case) -> None:
        """The strongest way to change the inputs between timed calls under which the reference still works."""
        finite = all(_finite_share(result.answer) == 1 for result in plain.results())
        for roll in (True, False):
            work = inputs.copy()
            stopwatch.stir(inputs.tensors, work.tensors, stopwatch.plan_stirs(work.tensors, roll=roll, scale=True), 123)
            run = partial(self.oracle.run, work, self.oracle.weights)
            outcome = self.risks.attempt("rolled inputs" if roll else "rescaled inputs", run)
            if outcome and (not finite or all(_finite_share(t) == 1 for t in outcome.tensors().values())):
                self._stirring = {"roll": roll, "scale": True}
                return

    def _depends_on_history(self, inputs: Inputs) -> bool:
        model, inputs = self.oracle.instance(self.oracle.weights), forward_only(inputs)
        calls = []
        for _ in range(2):
            args, kwargs = inputs.copy().arguments()
            calls.append(
                [leaf.clone() for _, leaf in result_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]
            )
        return not all(map(same_bits, *calls))


def secret() -> int:
    return secrets.randbits(31)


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


def is_as_sound(case: Case, plain: Case) -> bool:
    """Whether the reference copes with a varied case as well as with its own inputs."""
    if not case.is_other_shape and [spec.path for spec in case.structure] != [spec.path for spec in plain.structure]:
        return False
    for key, expected in case.expected.items():
        usual = plain.expected.get(key)
        share = 1.0 if usual is None else _finite_share(usual.answer)
        if _finite_share(expected.answer) < (share if share == 1 else 0 if case.is_other_shape else share - 0.05):
            return False
        is_zero = is_gradient(key[1]) and usual is not None and usual.own_error > 1
        if (
            key[0] != "state"
            and not is_zero
            and expected.own_error > max(_CHAOTIC_ERROR, 3 * (usual.own_error if usual else 0))
        ):
            return False
    return True
