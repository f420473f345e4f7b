"""Applies recipes to a copy of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kopt.synth import layout
from kopt.synth.graph import Graph
from kopt.synth.recipes import LAYOUT_ORDER, Context, Recipe


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    applied: tuple[str, ...]  # the recipes that changed something
    faults: tuple[tuple[str, Exception], ...] = ()  # those that raised, and were left out


def rewrite(original: Graph, recipes: Sequence[Recipe], context: Context) -> Rewritten:
    graph = original.copy()
    applied, faults = [], []
    steps = [*recipes, Recipe("", LAYOUT_ORDER, _choose_layout)]
    for recipe in sorted(steps, key=lambda step: step.order):
        attempt = graph.copy()
        try:
            recipe.rewrite(attempt, context)
            if attempt.edits > graph.edits:
                attempt.fx.lint()
                attempt.prune()
                attempt.refresh()
        except Exception as error:  # one recipe's fault on an unusual graph must not cost the others' seeds
            faults.append((recipe.name or "layout", error))
            continue
        if attempt.edits > graph.edits:
            graph = attempt
            applied.append(recipe.name)
    layout.restore_result_strides(graph, layout.result_strides(original))
    return Rewritten(graph, tuple(filter(None, applied)), tuple(faults))


def _choose_layout(graph: Graph, context: Context) -> None:
    if context.channels_last:
        layout.to_channels_last(graph)
        graph.edits += 1
