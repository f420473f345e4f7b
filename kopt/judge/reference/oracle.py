"""Runs the reference, at its own precision and in float64, to make the cases that candidates are checked on."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from kopt.errors import UnfitTask
from kopt.export.runtime.flatten import flatten
from kopt.export.runtime.precision import with_autocast
from kopt.judge.reference import compare, kinks, pieces, room, ties
from kopt.judge.reference.compare import Expected, Floors, Tally
from kopt.judge.reference.saving import saving_little
from kopt.judge.reference.weights import Weights
from kopt.judge.task import precision, step
from kopt.judge.task.copies import copy_module
from kopt.judge.task.loading import is_device_fault, is_out_of_memory
from kopt.judge.task.state import carried_state, saved_state, twin, write_weights
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import (
    Effects,
    Inputs,
    address,
    checksum,
    container_of,
    flat,
    require_dense,
    result_leaves,
    same_bits,
    size_of,
    spec_of,
)
from kopt.judge.task.variation import is_continuous, nudged
from kopt.records import Mode, Sizes, TensorSpec

Under = Callable[[Inputs], AbstractContextManager]  # gives a dispatch mode for a call on these very tensors

LARGE_BYTES = 2**30
_WIDEN_AT_ONCE_BELOW = 2**26
_FEW_ELEMENTS = 32
_BATCH_PARTS = 8
# A nudge is about five times the error of one rounding.
_NUDGE_SHARE = 1 / 3
# Where kinks are many, the reference's own flips cost about this share of what crossing all near ones does.
_KINK_SHARE = 1 / 3


@dataclass
class Outcome:
    """All that one call of the reference returned and changed."""

    container: str
    leaves: list[tuple[str, Any]]
    effects: list[tuple[str, Any]]  # the parts of its arguments that are new, replaced or gone
    inputs: dict[int, Tensor]  # those that it changed
    state: dict[str, Tensor]  # likewise
    start_state: dict[str, Tensor]  # what those held before the call
    views: tuple[str, ...] = ()  # results that share memory with an input or with the module

    def tensors(self) -> dict[Any, Tensor]:
        results = {("output", path): leaf for path, leaf in (*self.leaves, *self.effects) if isinstance(leaf, Tensor)}
        inputs = {("input", index): tensor for index, tensor in self.inputs.items()}
        return {**results, **inputs, **{("state", name): tensor for name, tensor in self.state.items()}}


@dataclass
class Case:
    description: str  # finishes the sentence "It fails ..."
    inputs: Callable[[], Inputs]
    weights: Weights
    mode: Mode | None
    container: str
    structure: tuple[TensorSpec, ...]
    views: tuple[str, ...]
    start_state: dict[str, Tensor]
    effects: tuple[TensorSpec, ...] = ()
    expected: dict[Any, Expected] = field(default_factory=dict)  # by `commands.Key`
    sizes: Sizes | None = None  # where in the ranges it lies, for one that may be timed
    is_other_shape: bool = False
    is_update: bool = False  # its weights come as an optimiser's update of the task's own

    def park(self) -> None:
        self.expected = {key: compare.parked(each) for key, each in self.expected.items()}

    def results(self) -> list[Expected]:
        """What a caller sees: the returned tensors and the changed inputs."""
        return [expected for (kind, _), expected in self.expected.items() if kind != "state"]

    def telling(self) -> list[Expected]:
        """The results, less the gradients that are truly zero, such as that of a bias before a norm."""
        results = self.results()
        return [each for each in results if each.own_error <= 1 or not step.is_gradient(each.spec.path)]


class Oracle:
    def __init__(self, loaded: LoadedTask, memory_bytes: int = 0) -> None:
        self.loaded = loaded
        # cuDNN remembers its first plan for each convolution, under a key that holds this flag. Only the baselines turn
        # it off, so no plan that any other call in this process guessed stands in for one that they benchmark.
        torch.backends.cudnn.deterministic = True
        self.model = loaded.reference()  # never called: each run takes a copy
        # A heavy model's weights wait on the host, so that the device only ever holds one set.
        self.is_heavy = room.is_heavy(size_of(list(self.model.parameters())), memory_bytes)
        for parameter in self.model.parameters() if self.is_heavy else ():
            parameter.data = parameter.data.cpu()
        self.weights = Weights(saved_state(self.model), loaded.device)
        self.room = room.StepRoom.of(self.model, memory_bytes if loaded.task.backward else 0)
        self.warnings: list[str] = []
        self.before_each_run: Callable[[], None] = lambda: None
        self.has_float64 = is_module = loaded.task.kind == "module"
        self.makes_choices = self.has_softmax = False
        self._float64_worked = False
        self._leaves_parameters = True
        self._may_share = False  # large parameters that calls leave alone need no copy
        least = compare.LOOSENED_FLOORS[loaded.task.precision]
        self.floors = Floors(compare.MODULE_FLOORS if is_module else compare.OPERATOR_FLOORS, least)
        self._widens_at_once = self.weights.size < _WIDEN_AT_ONCE_BELOW or loaded.task.backward
        self._widens_at_once &= not self.room.is_short
        self._has_kinks = loaded.task.backward  # until a call shows none
        self._differentiable: dict[str, dict[str, Tensor]] = {}  # the results' layouts, by the inputs'
        self._result_types: list[torch.dtype] | None = None

    @contextmanager
    def weights_on_device(self) -> Iterator[None]:
        """For the baselines, which share the model's parameters."""
        parked = [(parameter, parameter.data) for parameter in self.model.parameters()] if self.is_heavy else []
        try:
            for parameter, values in parked:
                parameter.data = values.to(self.loaded.device)
            yield
        finally:
            for parameter, values in parked:
                parameter.data = values

    def draw(self, seed: int, sizes: Sizes | None = None) -> Inputs:
        """The task's inputs, with cotangents if it has a backward pass."""
        inputs = self.loaded.draw(seed, sizes)
        if not self.loaded.task.backward:
            return inputs
        if (key := repr([each.shape for each in inputs.tensors])) not in self._differentiable:
            with self.loaded.blamed("fails on its own inputs, when every floating-point one needs a gradient"):
                found = step.cotangents_for(self.instance(self.weights), inputs.copy().arguments(), 0)
            if not found:
                raise UnfitTask("no_gradient", "No result of the reference has a gradient. Leave out --backward.")
            self._differentiable[key] = {path: each.to("meta") for path, each in found.items()}
        args, kwargs = inputs.arguments()
        cotangents = step.drawn_like(self._differentiable[key], seed + 1, self.loaded.device)
        return Inputs.of((args, kwargs | {step.COTANGENTS: cotangents}))

    def as_allowed(self, model: nn.Module, inputs: Inputs) -> Callable[..., Any]:
        """The model, under autocast if `--precision` asks for that."""
        dtype = precision.AUTOCAST_TYPES.get(self.loaded.task.precision)
        if dtype is None or self.loaded.task.kind == "operator":
            return model
        if self._result_types is None:
            args, kwargs = step.forward_only(inputs).copy().arguments()
            leaves, _ = flatten(twin(model)(*args, **kwargs))
            self._result_types = [leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)]
        return with_autocast(model, self.loaded.device.type, dtype, self._result_types)

    def as_judged(self, model: nn.Module, call: Callable[..., Any] | None = None) -> Callable[..., Any]:
        return step.as_judged(self.loaded.task, model, call)

    def instance(self, weights: Weights, mode: Mode | None = None) -> nn.Module:
        """A copy of the reference on the device, for one use."""
        self.before_each_run()
        shares = self._may_share and weights is self.weights and mode is None
        parameters = {
            id(each): nn.Parameter(each.detach().to(self.loaded.device, copy=not shares), each.requires_grad)
            for each in (self.model.parameters() if shares or self.is_heavy else ())
        }
        model = copy_module(self.model, parameters)
        if weights is not self.weights:
            write_weights(state := model.state_dict(), weights)
            model.load_state_dict(state)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        return model if mode is None else model.train(mode == "train")

    def run(self, inputs: Inputs, weights: Weights, mode: Mode | None = None, under: Under | None = None) -> Outcome:
        model, work = self.instance(weights, mode), inputs.copy()
        stamps = _stamps(model)
        # What a mode notes here is matched, in order, with the calls of a run in float64.
        call = step.as_judged(self.loaded.task, model, self.as_allowed(model, inputs), in_turn=under is not None)
        result, effects = _call(call, work, under)
        after, loose = carried_state(model), carried_state(self.model)
        untouched = {name for name, stamp in _stamps(model).items() if stamps.get(name) == stamp}
        if weights is self.weights and mode is None:
            are_plain = all(type(each) is nn.Parameter for each in self.model.parameters())
            self._leaves_parameters &= untouched == stamps.keys()
            self._may_share = self._leaves_parameters and are_plain and self.weights.size >= _WIDEN_AT_ONCE_BELOW
        state, start_state = {}, {}
        for name in (name for name in after if name in loose and name not in untouched):
            if _changed(before := weights[name] if name in weights else loose[name], after[name]):
                state[name], start_state[name] = after[name], before
        changed = {index: now for index, now in enumerate(work.tensors) if _changed(inputs.tensors[index], now)}
        leaves = result_leaves(result)
        for path, gradient in (each for each in leaves if step.is_gradient(each[0]) and each[1] is not None):
            require_dense(gradient, path)
        shared = {address(tensor) for tensor in (*work.tensors, *after.values())}
        tensors = [(path, leaf) for path, leaf in (*leaves, *effects) if isinstance(leaf, Tensor)]
        views = tuple(path for path, tensor in tensors if address(tensor) in shared)
        return Outcome(container_of(result), leaves, effects, changed, state, start_state, views)

    def _run_wide(self, inputs: Inputs, own: Outcome, case: Case, under: Under | None = None) -> dict[Any, Tensor]:
        """In float64. Where there is no room for all the gradients, each group of weights has a step of its own."""
        with self.room.cleared():
            if not self.room.is_short or step.forward_only(inputs) is inputs:
                return self._call_wide(inputs, own, case, under)
            answers: dict[Any, Tensor] = {}
            for group in self.room.groups():
                answers |= _on_host(self._call_wide(inputs, own, case, under, group), own.tensors())
            return answers

    def _call_wide(
        self, inputs: Inputs, own: Outcome, case: Case, under: Under | None, only: Collection[str] | None = None
    ) -> dict[Any, Tensor]:
        """Large weights stay as they are, and each is widened only for the operation that reads it."""
        model = self.instance(case.weights, case.mode)
        read_only = {id(each) for name, each in model.named_parameters() if name not in own.state}
        narrow = set() if self._widens_at_once else read_only
        model._apply(lambda tensor: tensor if id(tensor) in narrow else precision.widen(tensor))
        precision.map_plain_tensors(model, precision.widen)
        work = inputs.holding([tensor.to(precision.widen(tensor.dtype), copy=True) for tensor in inputs.tensors])
        with ExitStack() as stack:
            stack.enter_context(precision.in_float64())
            stack.enter_context(pieces.in_pieces())
            if self.loaded.task.backward and narrow:
                weights = [each for each in model.parameters() if id(each) in narrow]
                for each in weights:
                    each.grad_dtype = precision.widen(each.dtype)
                stack.enter_context(saving_little(weights, self.room.saved_bytes))
            result, effects = _call(step.as_judged(self.loaded.task, model, in_turn=True, only=only), work, under)
        state = {name: tensor for name, tensor in carried_state(model).items() if name in own.state}
        changed = {index: work.tensors[index] for index in own.inputs}
        answers = Outcome("", result_leaves(result), effects, changed, state, {}).tensors()
        return {key: each.detach() for key, each in answers.items()}  # a result's graph holds all the wide weights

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

    def _precise(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Tensor]:
        if self.has_float64:
            try:
                large = size_of([*inputs.tensors, *own.tensors().values()]) > LARGE_BYTES
                in_parts = self._precise_in_parts(inputs, own, case) if large else None
                answers = in_parts or self._run_wide(inputs, own, case)
                self._float64_worked = True
                return answers
            except Exception as error:
                if is_device_fault(error):
                    raise
                if is_out_of_memory(error):
                    traceback.clear_frames(error.__traceback__)
                    if self.loaded.task.backward and not self.room.is_short:
                        self.room.is_short, self._widens_at_once = True, False
                        return self._precise(inputs, own, case)
                    if in_parts := self._precise_in_parts(inputs, own, case):
                        return in_parts
                    raise
                if self._float64_worked:
                    raise  # the fault lies with these inputs, and later cases need their exact answers
                if not self._widens_at_once and not self.is_heavy:  # recurrent layers, say, insist on one type
                    self._widens_at_once = True
                    return self._precise(inputs, own, case)
                self.has_float64 = False
                cause = str(error).partition("\n")[0][:200]
                self.warnings.append(f"The reference does not run in float64 ({cause}); it is compared as it is.")
        # A second run still shows how much the result moves by itself, as it does with atomic adds.
        with precision.float32_arithmetic("ieee") if self.loaded.task.kind == "module" else nullcontext():
            return self.run(inputs, case.weights, case.mode).tensors()

    def _precise_in_parts(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Tensor] | None:
        """Where the items of a batch are independent, float64 needs room for only a part of it at a time."""
        results = own.tensors()
        batch = next((len(tensor) for tensor in inputs.tensors if tensor.dim()), 0)
        if (
            own.inputs
            or own.state
            or own.effects
            or batch < 2
            or any(t.shape[:1] != (batch,) for t in results.values())
        ):
            return None
        length = -(-batch // _BATCH_PARTS)
        answers = {
            key: tensor.new_empty(tensor.shape, dtype=_at_least_float32(tensor)) for key, tensor in results.items()
        }
        for start in range(0, batch, length):
            rows = slice(start, start + length)
            part = inputs.holding([t[rows] if t.shape[:1] == (batch,) else t for t in inputs.tensors])
            try:
                # The first part of a scan over the batch agrees by itself, and so does the last of a reversed one.
                at_an_end = start == 0 or start + length >= batch
                if at_an_end and not self._agrees(self.run(part, case.weights, case.mode), results, rows):
                    return None
                for key, tensor in self._run_wide(part, own, case).items():
                    answers[key][rows] = tensor
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                if is_out_of_memory(error) or is_device_fault(error):
                    raise
                return None
        return answers

    def _agrees(self, part: Outcome, whole: dict[Any, Tensor], rows: slice) -> bool:
        for key, tensor in part.tensors().items():
            if key not in whole or tensor.shape != whole[key][rows].shape:
                return False
            tally = Tally.of(compare.expect("", tensor, tensor, self.floors), flat(whole[key][rows]))
            if tally.mismatches or tally.error > 1e-6:
                return False
        return True


def _call(model: Callable[..., Any], work: Inputs, under: Under | None) -> tuple[Any, list[tuple[str, Any]]]:
    args, kwargs = work.arguments()
    effects = Effects((args, kwargs))
    with under(work) if under else nullcontext():
        result = model(*args, **kwargs)
    return result, effects.leaves()


def _on_host(answers: dict[Any, Tensor], own: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """In the types that they are kept in anyway."""
    inexact = {key: own[key] for key, each in answers.items() if key in own and compare.is_inexact(each.dtype)}
    return {
        key: each.to(compare.answer_type(inexact[key]) if key in inexact else each.dtype).cpu()
        for key, each in answers.items()
    }


def _stamps(model: nn.Module) -> dict[str, tuple[int, int, int]]:
    """They show which parameters a call left alone, with no second copy to compare them with."""
    named = dict(model.named_parameters(remove_duplicate=False))
    sums = [checksum(each.detach()) for each in named.values()]
    are_together = len({each.device for each in sums}) == 1  # then the device is waited for once
    values = torch.stack(sums).tolist() if are_together else list(map(int, sums))
    return {name: (each.data_ptr(), each._version, at) for (name, each), at in zip(named.items(), values, strict=True)}


def _changed(before: Tensor, after: Tensor) -> bool:
    return not same_bits(before, after.to(before.dtype))


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() and tensor.element_size() < 4 else tensor.dtype
