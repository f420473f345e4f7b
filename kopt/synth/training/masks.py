"""Dropout's masks as eager draws them. One depends on its layout and on its turn, and the compiler would change both.

So each draw is a launch, whose layouts are fixed, and which takes the draw before it as an argument.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from kopt.export import runtime
from kopt.synth.codegen.sizes import emit_size, symbols_in
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.specs import spec_of

aten = torch.ops.aten

DRAWS = (aten.bernoulli.p, aten.native_dropout.default)


class Masks:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._latest: fx.Node | None = None

    def draw(self, target: Any, like: fx.Node, *options: Any) -> fx.Node:
        """What stands for a call of one of the `DRAWS`."""
        graph, tensor, symbols = self._graph, value(like), symbols_in(like)
        given = (each for each in graph.fx.find_nodes(op="placeholder") if value(each).device == tensor.device)
        after = self._latest or next(given)
        if target is aten.bernoulli.p:  # it stands for `empty_like(x).bernoulli_(p)`
            empty = f"torch.empty_strided({emit_size(tuple(tensor.shape))}, {emit_size(tensor.stride())}"
            body = f"{empty}, dtype={tensor.dtype}, device=after.device).bernoulli_({options[0]!r})"
            self._latest = graph.launch(
                _launcher("draw_mask", ["after"], body, symbols), after, returns=spec_of(tensor)
            )
            return self._latest
        with graph.fake_mode:
            layouts = [spec_of(each) for each in target(tensor, *options)]
        strides = emit_size([each.stride for each in layouts])
        body = f"tuple(map(_strided, torch.native_dropout(x, *{options!r}), {strides}))"
        both = graph.launch(_launcher("drop_out", ["x", "after"], body, symbols), like, after, returns=layouts)
        self._latest = graph.item(both, 1)
        return both


def _launcher(name: str, parameters: list[str], result: str, symbols: tuple[str, ...]) -> Launcher:
    source = f"def {name}({', '.join([*parameters, *symbols])}):\n    return {result}\n"
    return Launcher(name, source, (runtime.inline("support", "_strided"),), sizes=symbols)
