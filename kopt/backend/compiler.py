"""The backend itself: it looks each subgraph of a graph up among saved kernels, and binds the winner."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from kopt.backend import operators
from kopt.backend.calls import value_of
from kopt.backend.deferred import defer_logits
from kopt.backend.flat_model import flat_function, model_source
from kopt.backend.guards import guard_hooks_and_layers
from kopt.backend.patterns import Match, Mismatch, pattern_of
from kopt.backend.server import REMEMBERED_SIZES, Server, Stamp, laid_out, picker
from kopt.backend.shortcuts import DETOUR, Detour, Repeater, is_of_the_model
from kopt.backend.sizes import dense_strides, function_of, text_of, tuple_text
from kopt.backend.splicing import Splice
from kopt.backend.subgraphs import Subgraph, opens_its_graph, shape_of, subgraphs_of
from kopt.backend.tally import Tally
from kopt.records import Bundle

LEAST_STEPS = 2  # fewer are nothing to fuse


class SubgraphCall:
    """Takes a subgraph's place in its graph. As it is, it makes the subgraph's own calls."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph

    @cached_property
    def _original(self) -> Callable[[Sequence[Tensor], Sequence[int]], tuple]:
        pattern = pattern_of(self.subgraph)
        return flat_function(model_source(self.subgraph, pattern), pattern)

    def __call__(self, tensors: Sequence[Tensor], symbols: tuple) -> Sequence[Tensor]:
        with torch._C._DisableAutocast(), torch.set_grad_enabled(self.subgraph.needs_gradients):
            return self._original(tensors, symbols)

    def install(self) -> None:
        subgraph, splice = self.subgraph, Splice(self.subgraph)

        def call(tensors: Sequence[Tensor], symbols: tuple) -> Sequence[Tensor]:  # a graph takes only functions
            return self(tensors, symbols)

        def node() -> fx.Node:
            return splice.graph.call_function(
                call, (tuple(subgraph.inputs), tuple(map(splice.number, subgraph.symbols)))
            )

        splice.replace(node)


class _ServedCall(SubgraphCall):
    def __init__(self, subgraph: Subgraph, choices: Sequence[tuple[Match, Server]], tally: Tally) -> None:
        super().__init__(subgraph)
        self._tally = tally
        self._choices = [
            (lru_cache(REMEMBERED_SIZES)(match.__call__), server, picker(match.outputs), _layouts(subgraph, server))
            for match, server in choices
        ]
        self._mismatch, self.detour = choices[-1][0].mismatch, Detour()
        self._has_own_weights = all(all(map(is_of_the_model, each.state_of(subgraph.inputs))) for _, each in choices)
        strides = (dense_strides(value_of(node), shape_of(node)) for node in subgraph.outputs)
        self._strides = function_of(subgraph.symbols, tuple_text(tuple_text(map(text_of, each)) for each in strides))

    def __call__(self, tensors: Sequence[Tensor], symbols: tuple) -> Sequence[Tensor]:
        stamp, instead = self.detour.call
        if instead:
            return instead(partial(self._serve, tensors, symbols, stamp), partial(self._repeater, tensors, symbols))
        return self._serve(tensors, symbols, stamp)

    def _serve(self, tensors: Sequence[Tensor], symbols: tuple, stamp: Stamp) -> Sequence[Tensor]:
        stamp = stamp if self._has_own_weights else None
        for match, server, outputs_of, layouts in self._choices:
            if (sizes := match(symbols)) is not None:
                outputs = outputs_of(server.run(tensors, sizes, layouts or server.layouts_of(tensors), stamp))
                return laid_out(outputs, self._strides(*symbols))
        self._tally.miss(*self._mismatch(symbols).args)
        return super().__call__(tensors, symbols)

    def _repeater(self, tensors: Sequence[Tensor], symbols: tuple, stamp: Stamp) -> Repeater | None:
        for match, server, outputs_of, layouts in self._choices if self._has_own_weights else ():
            if (sizes := match(symbols)) is not None:
                rerun = server.rerun(tensors, sizes, layouts or server.layouts_of(tensors), stamp)
                finish = partial(_finished, outputs_of, self._strides(*symbols))
                return rerun and Repeater(server.inputs_of(tensors), rerun, finish)
        return None


def _finished(outputs_of: Callable, strides: tuple, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return laid_out(outputs_of(results), strides)


def _layouts(subgraph: Subgraph, server: Server) -> str:
    """Empty where Dynamo has left a weight's strides free."""
    strides = [value_of(node).stride() for node in server.state_of(subgraph.inputs)]
    is_fixed = all(isinstance(step, int) for stride in strides for step in stride)
    return repr([subgraph.device, strides]) if is_fixed else ""


class Compiler:
    """It refers to no model, since Dynamo's caches keep it alive."""

    def __init__(self, bundles: Iterable[Bundle], tally: Tally, frozen: bool = False) -> None:
        self.tally = tally
        bundles = [bundle for bundle in bundles if bundle.binding.pattern]
        self.servers = sorted((Server(bundle, tally, frozen) for bundle in bundles), key=_preference)
        self._left_alone = {skeleton for bundle in bundles for skeleton in bundle.binding.left_alone}
        operators.register([each for each in self.servers if not each.bundle.backward])

    def __call__(self, module: fx.GraphModule, example_inputs: Any = None) -> Callable:
        guard_hooks_and_layers()
        return self.bind(module)

    def bind(self, module: fx.GraphModule) -> Callable:
        """Kernels are called directly. All else in the graph runs as eager calls."""
        missed: Mismatch | None = None
        for subgraph in reversed(self._subgraphs(module.graph)):
            try:
                if choices := self._choices(subgraph):
                    served = _ServedCall(subgraph, choices, self.tally)
                    if missed is None and opens_its_graph(subgraph) and not subgraph.needs_gradients:
                        served.detour = module.meta.get(DETOUR, served.detour)
                    served.install()
            except Mismatch as mismatch:
                missed = mismatch
        module.recompile()
        forward, miss = module.forward, self.tally.miss
        if missed is None:
            return forward  # type: ignore[no-any-return]
        refusal = missed.args

        def counted(*args: Any) -> Any:
            miss(*refusal)
            return forward(*args)

        return counted

    def _subgraphs(self, graph: fx.Graph) -> list[Subgraph]:
        """Without the logits among their results, if only then there are kernels for them."""
        whole = subgraphs_of(graph)
        if not (any(each.bundle.backward for each in self.servers) and (undo := defer_logits(graph))):
            return whole
        if sum(map(self._has_results, leaner := subgraphs_of(graph))) > sum(map(self._has_results, whole)):
            return leaner
        undo()
        return whole

    def _has_results(self, subgraph: Subgraph) -> bool:
        steps = {subgraph.places[node] for node in subgraph.outputs}
        patterns = (server.pattern for server in self.servers)
        return any(each.skeleton == subgraph.skeleton and steps <= {*each.output_steps} for each in patterns)

    def as_operators(self, module: fx.GraphModule, among: Container[fx.Node] | None = None) -> None:
        """Kernels become torch.library operators, which another compiler or an exporter keeps."""
        guard_hooks_and_layers()
        is_served = False
        missed = Mismatch("computation", "no part of this call is a graph that has kernels; optimise it on such calls")
        for subgraph in reversed(subgraphs_of(module.graph, among)):
            try:
                if choices := self._choices(subgraph):
                    if subgraph.needs_gradients:
                        raise Mismatch("gradients", "training kernels cannot be part of another compiler's whole graph")
                    operators.install(subgraph, choices)
                    is_served = True
            except Mismatch as mismatch:
                missed, is_served = mismatch, False
        module.recompile()
        if not is_served:
            self.tally.miss(*missed.args)

    def _choices(self, subgraph: Subgraph) -> list[tuple[Match, Server]]:
        """Empty for a subgraph that is known to have no kernels. Raises `Mismatch` for one that should have."""
        servers = [server for server in self.servers if server.pattern.skeleton == subgraph.skeleton]
        if not servers and (subgraph.skeleton in self._left_alone or len(subgraph.steps) < LEAST_STEPS):
            return []
        if subgraph.needs_gradients and not any(each.bundle.backward for each in self.servers):
            raise Mismatch("gradients", "the call needs gradients; call it under torch.no_grad()")
        missed = Mismatch("computation", _OTHER_COMPUTATION)
        if self.servers and all(each.bundle.info.device.kind != subgraph.device.type for each in self.servers):
            missed = Mismatch("device", f"it is on {subgraph.device}, and its kernels are for {self.servers[0].target}")
        choices = []
        for server in servers if Splice(subgraph).is_possible else ():
            try:
                if server.target != (target := _target_of(subgraph.device)):
                    raise Mismatch("device", f"this GPU is {target}, not {server.target}; optimise it on this GPU")
                choices.append((Match(subgraph, server.pattern), server))
            except Mismatch as mismatch:
                missed = mismatch
        if not choices:
            raise missed
        return choices


_OTHER_COMPUTATION = (
    "its computation is none that has kernels: its code, mode, types or kind of call differ from those that were "
    "optimised; undo that, or optimise it on such calls"
)


def _preference(server: Server) -> tuple:
    """Kernels for fewer free sizes fit more closely."""
    audit = server.bundle.audit
    return len(server.pattern.ranges), -(audit.speedup["strongest"] if audit else 0), server.bundle.key.digest


def _target_of(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else device.type
