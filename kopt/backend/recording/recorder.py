"""A backend that runs each graph as it is, and notes its sizes, its time, its weights and some of its inputs."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kopt.backend.compiler import LEAST_STEPS, SubgraphCall
from kopt.backend.deferred import Readings, defer_logits
from kopt.backend.splicing import Splice
from kopt.backend.subgraphs import Subgraph, subgraphs_of
from kopt.export.runtime.dropout import _random_state
from kopt.judge.task.values import synchronize

_EXAMPLE_BYTES = 2**28  # of one graph; beyond this, only a call that is much larger than those before is kept
_LARGE_LOGITS_BYTES = 2**23


class Recorded(SubgraphCall):
    def __init__(self, subgraph: Subgraph, held: Container[int]) -> None:
        super().__init__(subgraph)
        self._held = held
        self.calls: Counter[tuple] = Counter()  # by the values of its symbols
        self.examples: dict[tuple, dict[int, Tensor]] = {}  # likewise: copies on the host, by place among the inputs
        self.state: dict[int, Tensor] = {}  # the inputs that have always been the model's own tensors
        self.is_random = False
        self._times: list[float] = []
        self._largest = self._kept = 0

    @property
    def seconds(self) -> float:
        return statistics.median_low(self._times) * len(self._times) if self._times else 0.0

    def __call__(self, tensors: Sequence[Tensor], symbols: tuple) -> Sequence[Tensor]:
        held = {at for at, t in enumerate(tensors) if id(t) in self._held}.difference(self.subgraph.trained)
        own = {at: t for at, t in enumerate(tensors) if at in held or isinstance(t, torch.nn.Parameter)}
        self.state = {at: tensor for at, tensor in self.state.items() if at in own} if self.calls else own
        size = sum(tensor.nbytes for place, tensor in enumerate(tensors) if place not in own)
        if symbols not in self.examples and (self._kept < _EXAMPLE_BYTES or size > 1.5 * self._largest):
            others = ((place, tensor) for place, tensor in enumerate(tensors) if place not in own)
            self.examples[symbols] = {place: tensor.detach().to("cpu", copy=True) for place, tensor in others}
            self._kept, self._largest = self._kept + size, max(self._largest, size)
        before = None if self.calls else _random_state()
        self.calls[symbols] += 1
        self._original  # noqa: B018  # building it is no part of the call's time
        synchronize(self.subgraph.device)
        started = time.perf_counter()
        outputs = super().__call__(tensors, symbols)
        synchronize(self.subgraph.device)
        self._times.append(time.perf_counter() - started)
        self.is_random |= before is not None and not all(map(torch.equal, before, _random_state()))
        return outputs


class Recorder:
    def __init__(self, model: torch.nn.Module, kind: type[Recorded] = Recorded, defers: bool = False) -> None:
        attributes = (item for module in model.modules() for item in vars(module).values() if torch.is_tensor(item))
        self._held = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *attributes)}
        self._kind, self._defers, self.readings = kind, defers, Readings()
        self.recorded: list[Recorded] = []
        self.skeletons: set[str] = set()  # of all that it met

    def __call__(self, module: fx.GraphModule, example_inputs: Any = None) -> Callable:
        if self._defers:
            defer_logits(module.graph, _LARGE_LOGITS_BYTES, self.readings.watch)
        for subgraph in reversed(subgraphs_of(module.graph)):
            self.skeletons.add(subgraph.skeleton)
            if len(subgraph.steps) >= LEAST_STEPS and Splice(subgraph).is_possible:
                self.recorded.append(self._kind(subgraph, self._held))
                self.recorded[-1].install()
        module.recompile()
        return module.forward  # type: ignore[no-any-return]

    def close(self) -> None:
        self._held.clear()
        self.recorded.clear()
