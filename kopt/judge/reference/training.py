"""The cases that only training has: overlapping steps, an optimiser's update, and active dropout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from kopt.export.runtime.flatten import flatten
from kopt.judge.reference import compare
from kopt.judge.reference.cases import CaseGenerator, is_as_sound, secret
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.task import dropout, variation
from kopt.judge.task.precision import AUTOCAST_TYPES
from kopt.judge.task.state import write_weights
from kopt.judge.task.step import SECOND_CALL, as_judged, forward_only
from kopt.judge.task.values import Inputs, result_leaves, spec_of
from kopt.records import Mode, TaskInfo

_MODES: tuple[Mode, ...] = ("train", "eval")


def training_cases(generator: CaseGenerator, plain: Case) -> Iterator[Case]:
    oracle, own = generator.oracle, generator.oracle.weights
    if not oracle.loaded.task.backward:
        return

    def overlapping() -> Case:
        args, kwargs = generator.inputs()().copy().arguments()
        both = Inputs.of((args, kwargs | {SECOND_CALL: generator.inputs()().copy().arguments()}))
        description = (
            "when two forward passes come before their backward passes, the first graph is kept and used twice, and "
            "the gradients add up in .grad. Each call must save tensors of its own, leave them unchanged, and return "
            "new gradients"
        )
        return oracle.case(description, lambda: both, own)

    if case := generator.risks.attempt("overlapping steps", overlapping, effort=3):
        yield case

    trained = [name for name, each in oracle.model.named_parameters(remove_duplicate=False) if each.requires_grad]
    perturbed = variation.perturbation(list(own), trained, secret(), False)
    updated = own.changed(lambda name, tensor: perturbed(name, tensor) if name in trained else tensor)
    description = (
        "after an update of the weights that, like a fused optimiser's, moves no version counter. "
        "Keep nothing that is computed from a trained weight"
    )
    make = partial(oracle.case, description, plain.inputs, updated)
    if trained and (case := generator.risks.attempt("other weights", make)) and is_as_sound(case, plain):
        yield plain  # from which a candidate may keep something
        yield replace(case, is_update=True)


def with_dropout(oracle: Oracle, plain: Case, seed: int) -> Case:
    """What the reference gives at its own precision, with dropout on and torch's generator at this seed."""
    model, (args, kwargs) = oracle.loaded.reference(with_dropout=True), (inputs := plain.inputs()).copy().arguments()
    write_weights(model.state_dict(), plain.weights)
    call = as_judged(oracle.loaded.task, model, oracle.as_allowed(model, inputs))
    with dropout.turned_on(seed):
        results = dict(result_leaves(call(*args, **kwargs)))
    expected = {}
    for key, usual in plain.expected.items():
        if key[0] == "output" and torch.is_tensor(found := results.get(key[1])):
            exact = compare.expect(usual.spec.path, found, found, oracle.floors)
            # Both sides round here, and noise is a share of another number.
            own_error = 2 * usual.own_error if usual.own_error <= 1 else 2.0
            expected[key] = replace(exact, own_error=own_error, own_worst=2 * usual.own_worst, floor=2 * usual.floor)
    return replace(plain, description="with dropout on", expected=expected)


def with_training_conditions(info: TaskInfo, oracle: Oracle, case: Case) -> TaskInfo:
    """Notes which weights get gradients, and where dropout is active."""
    if not oracle.loaded.task.backward or oracle.loaded.task.kind == "operator":
        return info

    def calls_dropout(mode: Mode) -> bool:
        before, dropout.FunctionalDropout.was_active = dropout.FunctionalDropout.was_active, False
        args, kwargs = forward_only(case.inputs()).copy().arguments()
        try:
            oracle.instance(oracle.weights, None if mode == info.mode else mode)(*args, **kwargs)
            return dropout.FunctionalDropout.was_active
        except (RuntimeError, ValueError, AssertionError):  # the other mode need not work
            return True
        finally:
            dropout.FunctionalDropout.was_active = before

    types: tuple[str, ...] = ()
    if dtype := AUTOCAST_TYPES.get(oracle.loaded.task.precision):
        args, kwargs = forward_only(case.inputs()).copy().arguments()
        with torch.autocast(oracle.loaded.device.type, dtype):
            leaves = flatten(oracle.instance(oracle.weights)(*args, **kwargs))[0]
        types = tuple(str(spec_of("", leaf).dtype) for leaf in leaves if torch.is_tensor(leaf))
    conditions = replace(
        info.conditions,
        frozen=tuple(name for name, each in oracle.model.named_parameters() if not each.requires_grad),
        dropout_rates=oracle.loaded.dropout_rates,
        dropout_modes=tuple(mode for mode in _MODES if calls_dropout(mode)),
        autocast_types=types,
    )
    return replace(info, conditions=conditions)
