"""Joins the graphs that are one computation at different sizes, as those for a batch of one and of several are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kopt.backend.patterns import Match, Mismatch, pattern_of
from kopt.backend.recording.recorder import Recorded
from kopt.backend.sizes import function_of, text_of, tuple_text
from kopt.backend.subgraphs import Subgraph, shape_of

_LEAST_CALLS_APART = 4


@dataclass
class Group:
    """Its calls and examples are by the values of the symbols of `subgraph`, the most general of its graphs."""

    subgraph: Subgraph
    state: dict[int, Tensor]
    calls: Counter[tuple] = field(default_factory=Counter)
    examples: dict[tuple, dict[int, Tensor]] = field(default_factory=dict)
    seconds: float = 0.0

    def add(self, recorded: Recorded, sizes: dict[tuple, tuple]) -> None:
        self.seconds += recorded.seconds
        for symbols, count in recorded.calls.items():
            self.calls[sizes[symbols]] += count
        for symbols, example in recorded.examples.items():
            self.examples.setdefault(sizes[symbols], example)

    def settle_state(self, members: Iterable[Recorded]) -> None:
        """A tensor is a weight if it was the model's own in every call, and always had one shape."""
        places = set(self.state).intersection(*(each.state for each in members))
        own, self.state = self.state, {}
        for place in sorted(places):
            shape = function_of(self.subgraph.symbols, tuple_text(map(text_of, shape_of(self.subgraph.inputs[place]))))
            if len({shape(*row) for row in self.calls}) == 1:
                self.state[place] = own[place]
        loose = {place: tensor.detach().cpu() for place, tensor in own.items() if place not in self.state}
        examples = {row: loose | example for row, example in self.examples.items()}
        wanted = len(self.subgraph.inputs) - len(self.state)
        self.examples = {row: each for row, each in examples.items() if len(each.keys() - self.state.keys()) == wanted}

    def places(self, *, parameters: bool) -> list[int]:
        return [place for place, each in self.state.items() if isinstance(each, torch.nn.Parameter) == parameters]


def groups_of(recorded: Iterable[Recorded]) -> Iterator[Group]:
    patterns = {each: pattern_of(each.subgraph) for each in recorded if each.calls and not each.is_random}
    remaining = sorted(patterns, key=lambda each: (-len(each.subgraph.symbols), repr(patterns[each])))
    while remaining:
        lead, fitting = remaining[0], {}
        for other in (each for each in remaining if each.subgraph.skeleton == lead.subgraph.skeleton):
            try:
                match = Match(other.subgraph, patterns[lead])
            except Mismatch:
                continue
            sizes = {symbols: match(symbols) for symbols in other.calls}
            if None not in sizes.values():
                fitting[other] = sizes
        total = sum(each.calls.total() for each in fitting)
        # A special case that is the rule, as a decode step is beside its prefill, gets kernels of its own.
        members = [
            each
            for each in fitting
            if len(each.subgraph.symbols) == len(lead.subgraph.symbols)
            or each.calls.total() < max(_LEAST_CALLS_APART, total / 2)
        ]
        remaining = [each for each in remaining[1:] if each not in members or lead not in members]
        if lead in members:
            group = Group(lead.subgraph, lead.state)
            for member in members:
                group.add(member, fitting[member])  # type: ignore[arg-type]
            group.settle_state(members)
            if group.examples:
                yield group
