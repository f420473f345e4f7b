"""Applies recipes to a copy of a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kopt.synth.context import Context
from kopt.synth.graph.hoisting import hoist
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import NeedsFixedSize
from kopt.synth.recipes import Recipe
from kopt.synth.rewrites import layout


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    applied: tuple[str, ...]  # the recipes that changed something
    faults: tuple[tuple[str, Exception], ...] = ()  # those that raised, and were left out


@dataclass(frozen=True)
class Variant:
    rewritten: Rewritten
    context: Context
    recipes: Sequence[Recipe] = ()

    def of(self, graph: Graph) -> Graph:
        """Another case of the same module, rewritten in the same way."""
        return rewrite(graph, self.recipes, replace(self.context, offered={})).graph

    def origin(self) -> str:
        """Such as `compiler`, or `recipe:norms,products+compiler+channels_last`."""
        parts = [f"recipe:{','.join(self.rewritten.applied)}"] if self.rewritten.applied else []
        parts += ["compiler"] * self.context.compiled + ["channels_last"] * self.context.channels_last
        parts += [f"{question}={answer}".replace(" ", "_") for question, answer in self.context.chosen.items()]
        return "+".join(parts)


def variants(graph: Graph, recipes: Sequence[Recipe], context: Context) -> Iterator[Variant]:
    """All recipes together; then with each of the alternatives that they offered; then with each left out."""

    def attempt(some: Sequence[Recipe], chosen: dict[str, str]) -> Variant:
        own = replace(context, chosen=chosen, offered={})
        return Variant(rewrite(graph, some, own), own, some)

    first = attempt(recipes, {})
    yield first
    attempts = [(recipes, {ask: answer}) for ask, answers in first.context.offered.items() for answer in answers[1:]]
    kept = {each.name for each in recipes if each.removes_loop}
    optional = [name for name in reversed(first.rewritten.applied) if name not in kept]
    attempts += [([each for each in recipes if each.name != name], {}) for name in optional]
    seen = {first.origin(), first.rewritten.graph.fingerprint()}
    for some, chosen in attempts:
        variant = attempt(some, chosen)
        marks = {variant.origin(), variant.rewritten.graph.fingerprint()}
        if (variant.rewritten.applied or chosen) and not marks & seen:
            seen |= marks
            yield variant


def rewrite(original: Graph, recipes: Sequence[Recipe], context: Context) -> Rewritten:
    graph, attempt = original.copy(), None
    applied: list[str] = []
    faults = []
    steps = [Recipe("layout", _choose_layout, built_in=True), *recipes]
    for recipe in sorted(steps, key=lambda step: not step.before_layout):
        attempt = attempt or graph.copy()  # most recipes match nothing, and leave it for the next
        offered = dict(context.offered)
        try:
            recipe.rewrite(attempt, context)
            if attempt.edits > graph.edits:
                attempt.fx.lint()
                attempt.prune()
                attempt.refresh()
        except Exception as error:  # one recipe's fault on an unusual graph must not cost the others' seeds
            faults.append((recipe.name, _as_reported(error, graph)))
            attempt, context.offered = None, offered
            continue
        if attempt.edits > graph.edits:
            graph, attempt = attempt, None
            applied += [] if recipe.built_in else [recipe.name]
        elif len(attempt.fx.nodes) != len(graph.fx.nodes):
            attempt = None
    layout.restore_result_strides(graph, layout.result_strides(original))
    _gather_counters(graph)
    hoist(graph, even_fills=not context.compiled)
    return Rewritten(graph, tuple(applied), tuple(faults))


def _as_reported(error: Exception, graph: Graph) -> Exception:
    """A free size also stops a recipe that hashes it, or that writes it into code which does not take it."""
    if isinstance(error, TypeError | NameError) and any(sizes_in(node.meta.get("val")) for node in graph.fx.nodes):
        return NeedsFixedSize("it takes no range of sizes")
    return error


def _choose_layout(graph: Graph, context: Context) -> None:
    if context.channels_last:
        layout.to_channels_last(graph, context)
        graph.edits += 1


def _gather_counters(graph: Graph) -> None:
    """Every batch norm counts its calls. One launch for all of them replaces one each."""
    for node in graph.find(torch.ops.aten.add_.Tensor):
        counter = node.args[0]
        is_counter = counter.meta.get("kind") == "state" and value(counter).dtype == torch.int64
        if is_counter and node.args[1:] == (1,) and not node.kwargs and not node.users and len(counter.users) == 1:
            graph.counters = [*graph.counters, counter.meta["source"]]
            graph.remove(node)
