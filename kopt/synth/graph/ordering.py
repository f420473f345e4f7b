"""Moves calls, where one launch takes the place of several that other calls stood between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from torch import fx

from kopt.synth.graph.ir import Graph, is_random, written_by


def can_move_readers(graph: Graph, sources: Iterable[fx.Node], last: fx.Node, absorbed: Collection[fx.Node]) -> bool:
    """Whether the calls before `last` that follow from the sources, less the `absorbed` ones, could run after it."""
    readers = _readers(sources, last) - set(absorbed)
    return not any(written_by(each) or is_random(each) or not graph.can_delay(each, last) for each in readers)


def move_readers(sources: Iterable[fx.Node], end: fx.Node) -> None:
    """Calls before `end` that follow from the sources go to just before it, in their order."""
    sources = list(sources)
    for node in sorted(_readers(sources, end) - set(sources)):
        end.prepend(node)


def restore_order(graph: Graph) -> None:
    """Each call that stands before one of its arguments goes to just after the last of them."""
    waiting: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    placed: dict[fx.Node, None] = {}
    for first in graph.nodes:
        ready = [first]
        for node in ready:
            if missing := next((each for each in node.all_input_nodes if each not in placed), None):
                waiting[missing].append(node)
                continue
            if node is not first:
                next(reversed(placed)).append(node)
            placed[node] = None
            ready += waiting.pop(node, ())


def move_before(results: Iterable[fx.Node], place: fx.Node) -> None:
    """These calls, and what they are computed from, come to run before `place`. They must depend only on weights."""
    for node in results:
        if node > place:
            move_before(node.all_input_nodes, place)
            place.prepend(node)


def _readers(sources: Iterable[fx.Node], end: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [user for each in sources for user in each.users]
    while pending:
        node = pending.pop()
        if node not in found and node < end:
            found.add(node)
            pending += node.users
    return found
