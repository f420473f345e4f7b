"""Decides which training seeds a plan makes, and in what order. Inductor writes all that no rule or recipe takes.

recipes   the rules' backward kernels and the recipes on both halves; then with each alternative, and less each
compiler  Inductor alone, saving less and less for the backward pass
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.export.runtime.training_guard import _FUNCTIONAL
from kopt.judge.task import dropout
from kopt.records import Seed
from kopt.synth import overhead
from kopt.synth.codegen.program import Program
from kopt.synth.context import Context, DeviceTurn
from kopt.synth.graph.ir import Graph
from kopt.synth.inductor import Lifted, NotLiftable, lift
from kopt.synth.recipes import RECIPES, Recipe
from kopt.synth.rewrites import layout
from kopt.synth.rewriting import rewrite
from kopt.synth.tracing import trace_task
from kopt.synth.training import embeddings
from kopt.synth.training.assemble import Step, step_source
from kopt.synth.training.forward import check_differentiable, with_gradients
from kopt.synth.training.halves import SAVED, halves_of
from kopt.synth.training.joint import Joint, joint_of
from kopt.synth.training.rules import RULES

_OWN_LAYOUT = {"layout_optimization": False}  # the saved tensors' layouts are settled before Inductor sees a half
_ABOUT_MEMORY = ("saved", "head chunks", "fp32 heads")  # questions whose last answer needs the least
_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
HALF_RECIPES = (Recipe("embeddings", embeddings.rewrite), *RECIPES)
_SURE = ("embeddings", "matmuls")  # the compiler does far worse at these, and about as well at the others
_MOST_SEEDS = 9
_MOST_TAPED = 16  # launches
_LONG_LOOP = 500  # calls
_SEEDS_S = 120.0  # no further seed is begun after this long


@dataclass(frozen=True)
class Choice:
    """All that one seed is made with."""

    rules: Sequence[Recipe] = ()  # on the forward graph, before it is differentiated
    recipes: Sequence[Recipe] = ()  # on both halves
    answers: Mapping[str, str] = field(default_factory=dict)
    channels_last: bool = False


@dataclass
class Made:
    source: str | None = None
    replayed: str | None = None  # the same from CUDA graphs, where launches can take a noticeable share of the time
    replay_is_likelier: bool = False
    failure: Exception | None = None
    offered: Mapping[str, Sequence[str]] = field(default_factory=dict)
    applied: dict[str, None] = field(default_factory=dict)
    faults: dict[str, Exception] = field(default_factory=dict)
    has_kernels: bool = False


class TrainingPlanner:
    def __init__(self, loaded: Any, plan: str, shared_turn: DeviceTurn = nullcontext) -> None:
        self.loaded, self.plan, self.shared_turn = loaded, plan, shared_turn
        self.context = Context.of(loaded.device, loaded.task.precision)
        self.cases: list[tuple[Graph, dict[str, float]]] = []  # each with the dropout that it has
        self._joints: dict[str, Joint] = {}
        self._noted: set[str] = set()

    def seeds(self) -> Iterator[Seed]:
        started = time.monotonic()
        try:
            self.trace()
        except Exception as error:  # the task's own code runs here, on fake tensors, and may do anything
            if self.plan == "compiler":
                yield Seed("compiler", None, f"The forward pass cannot be traced whole: {_first_line(error)}")
            return
        if self.plan == "compiler" and self._has_long_loop():
            yield Seed(
                "compiler", None, "Inductor alone would take minutes over the unrolled loop, as its baseline does."
            )
            return
        has_convolutions, seen = bool(layout.convolutions(self.cases[0][0])), set[str]()
        first = Choice(channels_last=has_convolutions)
        sure = [each for each in HALF_RECIPES if each.name in _SURE]
        first = replace(first, rules=RULES, recipes=sure) if self.plan == "recipes" else first
        pending = [first]
        while pending and len(seen) < _MOST_SEEDS and (not seen or time.monotonic() - started < _SEEDS_S):
            choice = pending.pop(0)
            made = self.make(choice)
            source, note = (
                made.source,
                f"The step cannot be compiled: {_first_line(made.failure)}" if made.failure else "",
            )
            for name in made.faults.keys() - self._noted:
                self._noted.add(name)
                yield Seed(f"recipe:{name}+failed", None, f"The recipe failed here: {_first_line(made.faults[name])}")
            if choice is first:
                pending += self._alternatives(first, list(made.applied), made.offered)
            if source and not (made.has_kernels or self.loaded.task.allow_torch):
                source, note = None, "Inductor writes no Triton kernel for this task: it only calls libraries."
            if (source or note) not in seen and (made.applied or self.plan == "compiler"):
                seen.add(source or note)
                origin, rank = _origin(choice, list(made.applied)), len(seen) - 1
                forms = [Seed(origin, source, note, rank=rank)]
                if source and made.replayed:  # only the first seed comes in both forms
                    forms.insert(not made.replay_is_likelier, Seed(f"{origin}+graph", made.replayed, rank=rank))
                yield from forms[: 1 + (choice is first)]

    def trace(self) -> None:
        """With dropout off, as the judge times it, and then with dropout as the module has it."""
        loaded = self.loaded
        with self.shared_turn():
            try:
                module = loaded.reference(without_values=True)
            except Exception:  # its constructor reads values
                module = loaded.reference()
        self.frozen = tuple(name for name, each in module.named_parameters() if not each.requires_grad)
        around = partial(with_gradients, frozen=self.frozen)
        del module
        dropout.FunctionalDropout.was_active = False
        self.cases = [(graph, {}) for graph in trace_task(loaded, self.shared_turn, around=around)]
        for graph, _ in self.cases:
            check_differentiable(graph)
        if rates := loaded.dropout_rates | ({_FUNCTIONAL: 1} if dropout.FunctionalDropout.was_active else {}):
            with suppress(Exception), dropout.turned_on(0):  # the original then serves while dropout is active
                graphs = trace_task(loaded, self.shared_turn, around=around, with_dropout=True)
                self.cases += [(graph, rates) for graph in graphs]

    def _has_long_loop(self) -> bool:
        """Whether it has one that a rule takes."""
        graph = self.cases[0][0]
        if len(graph.nodes) < _LONG_LOOP:
            return False
        done = rewrite(graph, [each for each in RULES if each.removes_loop], replace(self.context, offered={}))
        return len(graph.nodes) - len(done.graph.nodes) >= _LONG_LOOP

    def _alternatives(self, first: Choice, applied: list[str], offered: Mapping[str, Sequence[str]]) -> list[Choice]:
        answers = [(ask, answer) for ask, answers in offered.items() for answer in answers[1:]]
        others = [replace(first, answers={ask: answer}) for ask, answer in answers]
        if self.loaded.task.max_memory is not None:
            leanest = {ask: options[-1] for ask, options in offered.items() if ask in _ABOUT_MEMORY}
            others.sort(key=lambda each: each.answers.keys().isdisjoint(_ABOUT_MEMORY))
            others.insert(0, replace(first, answers=leanest))
        lacking = [
            replace(first, rules=_without(first.rules, name), recipes=_without(first.recipes, name))
            for name in reversed(applied)
            if not any(each.name == name and each.removes_loop for each in first.rules)
        ]
        lacking = [replace(first, recipes=HALF_RECIPES)] * bool(first.recipes) + lacking
        in_turns = [each for pair in zip_longest(others, lacking) for each in pair if each]
        return [*[replace(first, channels_last=False)] * first.channels_last, *in_turns]

    def make(self, choice: Choice) -> Made:
        context, made = replace(self.context, compiled=True, chosen=dict(choice.answers), offered={}), Made()
        try:
            steps = list(self._steps(choice, context, made))
            made.source, (host_s, device_s) = step_source(steps), steps[0].costs
            if all(each.can_replay for each in steps) and host_s > 0.15 * device_s:
                made.replayed, made.replay_is_likelier = step_source(steps, replayed=True), host_s > device_s
                made.replay_is_likelier &= not steps[0].is_taped
        except Exception as error:  # AOTAutograd and Inductor fail in many ways, and the search goes on
            made.failure = error
        made.offered = context.offered
        return made

    def _steps(self, choice: Choice, context: Context, made: Made) -> Iterator[Step]:
        def rewritten(graph: Graph, recipes: Sequence[Recipe], channels_last: bool = False) -> Graph:
            done = rewrite(graph, recipes, own := replace(context, channels_last=channels_last))
            context.offered = own.offered
            made.applied |= dict.fromkeys(done.applied)
            made.faults |= dict(done.faults)
            return done.graph

        program = Program(self.loaded.task.source)
        recipes = [each for each in HALF_RECIPES if each.built_in or each in choice.recipes]
        for number, (graph, rates) in enumerate(self.cases):
            derived = rewritten(graph, choice.rules, choice.channels_last)
            joint = self._joint(number, derived, context, keeps_masks=bool(rates))
            # Beside a head, recomputing what is cheap takes next to none of the time, and memory is what runs out.
            ways = sorted(SAVED, key=lambda way: way != ("costly" if "heads" in made.applied else "all"))
            halves = halves_of(joint, context.choose("saved", ways))
            lifted, host_s, device_s, is_taped = [], 0.0, 0.0, context.device.type == "cuda"
            for half in (halves.forward, halves.backward):
                lifted.append(_lift(done := rewritten(half, recipes), program))
                launches, seconds = overhead.costs_of(done, overhead.arithmetic_s(half), lifted[-1].launches)
                is_taped &= not any(map(overhead.is_library_call, done.nodes))
                host_s, device_s = host_s + launches * overhead.LAUNCH_S, device_s + seconds
            forward, backward = lifted
            # A tape holds what was saved until its end, which only a short step can afford.
            is_taped &= host_s <= _MOST_TAPED * overhead.LAUNCH_S
            made.has_kernels |= bool(forward.kernels or backward.kernels or made.applied)
            yield Step(halves, forward.draft, backward.draft, rates, self.frozen, (host_s, device_s), is_taped)

    def _joint(self, number: int, graph: Graph, context: Context, *, keeps_masks: bool) -> Joint:
        """Seeds that differ only in their halves share it."""
        backend = "usual"
        # Each backend draws other masks.
        if (
            graph.device.type == "cuda"
            and any(graph.find(torch.ops.aten.scaled_dot_product_attention))
            and not keeps_masks
        ):
            backend = context.choose("library attention", ["usual", *_BACKENDS])
        if (key := repr((number, backend, graph.fingerprint()))) not in self._joints:
            order = [_BACKENDS.get(backend), *_BACKENDS.values(), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            with sdpa_kernel(list(dict.fromkeys(order)), set_priority=True) if order[0] else nullcontext():
                self._joints[key] = joint_of(graph)
        return self._joints[key]


def _lift(graph: Graph, program: Program) -> Lifted:
    with suppress(NotLiftable):
        return lift(graph, program, _OWN_LAYOUT, share_layers=True)
    return lift(graph, program, _OWN_LAYOUT)


def _without(recipes: Sequence[Recipe], name: str) -> list[Recipe]:
    return [each for each in recipes if each.name != name]


def _origin(choice: Choice, applied: Sequence[str]) -> str:
    parts = [f"recipe:{','.join(applied)}"] * bool(applied) + ["compiler"] + ["channels_last"] * choice.channels_last
    return "+".join([*parts, *(f"{ask}={answer}".replace(" ", "_") for ask, answer in choice.answers.items())])


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
