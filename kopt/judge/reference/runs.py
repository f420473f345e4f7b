"""Runs the reference, at its own precision and in float64."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kopt.errors import UnfitTask
from kopt.export.runtime.flatten import flatten
from kopt.export.runtime.precision import with_autocast
from kopt.judge.reference import compare, pieces, room
from kopt.judge.reference.compare import Floors, Tally
from kopt.judge.reference.outcomes import Case, Outcome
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
)
from kopt.records import Mode, Sizes

Under = Callable[[Inputs], AbstractContextManager]  # gives a dispatch mode for a call on these very tensors

LARGE_BYTES = 2**30
_WIDEN_AT_ONCE_BELOW = 2**26
_BATCH_PARTS = 8


class Reference:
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
        self._float64_worked = False
        self._leaves_parameters = True
        self._may_share = False  # large parameters that calls leave alone need no copy
        least = compare.LOOSENED_FLOORS[loaded.task.precision]
        self.floors = Floors(compare.MODULE_FLOORS if is_module else compare.OPERATOR_FLOORS, least)
        self._widens_at_once = self.weights.size < _WIDEN_AT_ONCE_BELOW or loaded.task.backward
        self._widens_at_once &= not self.room.is_short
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
