"""Cuts a joint graph in two, and makes an ordinary graph of each half."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from kopt.synth.codegen.emit import path_of
from kopt.synth.graph.ir import Graph, is_call, is_view, nodes_in, storages, value
from kopt.synth.graph.normalise import normalise
from kopt.synth.graph.sizes import SYMBOLIC, is_fixed, typical
from kopt.synth.graph.specs import allocate, spec_of
from kopt.synth.training.joint import LAUNCH, Joint
from kopt.synth.training.masks import DRAWS, Masks

aten, prims = torch.ops.aten, torch.ops.prims

# Settings of the partitioner. A budget is a share of what it would save if memory were free.
SAVED: dict[str, dict[str, Any]] = {
    "all": {"activation_memory_budget": 1.0},
    "costly": {"activation_memory_budget": 1.0, "ban_recompute_materialized_backward": False},
    "half": {"activation_memory_budget": 0.5},
    "little": {"activation_memory_budget": 0.25},
}
# The forms that recipes know. A view would also fail once a rewrite changes its argument's strides.
_RENAMED = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    prims.convert_element_type.default: aten.to.dtype,
}


@dataclass(frozen=True)
class Halves:
    """The forward half returns the module's outputs, and then what it saves.

    The backward half takes that, and then the cotangents. It returns the gradients.
    """

    forward: Graph
    backward: Graph
    outputs: int
    differentiable: tuple[int, ...]  # the outputs that have a cotangent
    gradients: tuple[str, ...]  # the paths of inputs and weights
    works_ahead: bool  # whether the forward half does much of the backward's work


def halves_of(joint: Joint, keeping: str = "all") -> Halves:
    """`keeping` is a key of `SAVED`. The rest is recomputed."""
    first, second = _partition(joint, keeping)
    source = joint.source

    forward = _Half(joint)
    for theirs, ours in zip(first.find_nodes(op="placeholder"), joint.primals, strict=True):
        if isinstance(ours, fx.Node):
            is_constant = ours.op != "placeholder"
            copied = forward.graph.call(ours.target, *ours.args, **ours.kwargs) if is_constant else forward.like(ours)
            forward.copies[theirs] = forward.own[ours] = copied
    forward.copy(first)
    for counter in (each for each in forward.own.values() if each.meta.get("source") in source.counters):
        forward.graph.call(aten.add_.Tensor, counter, 1)
    returned = nodes_in(first.output_node().args)
    results = iter(_without_needless_copies([forward.copies[each] for each in returned[: joint.outputs]]))
    outputs = [next(results) if isinstance(each, fx.Node) else each for each in source.output.args[0]]
    places = [index for index, each in enumerate(outputs) if isinstance(each, fx.Node)]

    backward = _Half(joint)
    saved: dict[fx.Node, fx.Node] = {}
    named = {node.name: forward.copies.get(node) for node in first.nodes}
    taken = [node for node in second.find_nodes(op="placeholder") if torch.is_tensor(node.meta["val"])]
    tangents = {
        node.name: index for node, index in zip(_tangents(joint.module.graph), joint.differentiable, strict=True)
    }
    for node in taken:
        if node.name not in tangents:
            backward.copies[node] = backward.receive(named[node.name], saved)
    saved = {node: each for node, each in saved.items() if each.meta.get("kind") == "input"}
    taken = [node for node in taken if node.name in tangents]
    for node in taken:
        backward.copies[node] = backward.cotangent(outputs[places[tangents[node.name]]])
    backward.copy(second)
    pairs = zip(joint.primals, second.output_node().args[0], strict=True)
    gradients = {path_of(primal): backward.copies[each] for primal, each in pairs if each is not None}

    forward.finish([*outputs, *saved])
    backward.finish(list(gradients.values()))
    arguments = fx.node.map_arg(source.arguments, forward.own.__getitem__)
    return Halves(
        replace(
            source,
            fx=forward.graph.fx,
            arguments=dict(arguments),
            guards=source.guards + joint.guards,
            counters=[],
            edits=0,
        ),
        backward.graph,
        len(outputs),
        tuple(places[tangents[node.name]] for node in taken),
        tuple(gradients),
        any(node.meta.get("works_ahead") for node in joint.launches),
    )


def _tangents(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]


def _partition(joint: Joint, keeping: str) -> tuple[fx.Graph, fx.Graph]:
    module = fx.GraphModule(joint.module, copy.deepcopy(joint.module.graph))
    for node in module.graph.nodes:
        if is_call(node, operator.getitem) and is_call(node.args[0], LAUNCH):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # the partitioner takes an unknown call to be free
    for node in _tables(module.graph):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    weights = [at for at, each in enumerate(joint.primals) if getattr(each, "meta", {}).get("kind") == "state"]
    with config.patch(SAVED[keeping]), joint.sizes.noting():
        first, second = min_cut_rematerialization_partition(
            module, [], num_fwd_outputs=joint.outputs, static_lifetime_input_indices=weights
        )
    return first.graph, second.graph


def _tables(graph: fx.Graph) -> Iterator[fx.Node]:
    """Sines and cosines that are broadcast, as RoPE's are. Unless they are stored, each reader computes them again."""

    def size(node: fx.Node) -> int:
        return typical(found.numel()) if torch.is_tensor(found := node.meta.get("val")) else 0

    waves: set[fx.Node] = set()
    for node in graph.nodes:
        is_step = any(each in waves and size(each) == size(node) for each in node.all_input_nodes)
        if is_call(node, aten.sin, aten.cos) or (is_step and all(map(waves.__contains__, node.all_input_nodes))):
            waves.add(node)
            if any(size(user) >= 2 * size(node) for user in node.users):
                while is_view(node):
                    node = node.args[0]
                yield node


def _without_needless_copies(outputs: list[fx.Node]) -> list[fx.Node]:
    """Each was cloned for the trace. It stays so only if it would share memory with an input or another result."""
    taken = {key for node in outputs[0].graph.find_nodes(op="placeholder") for key in storages(node)}
    results = []
    for node in outputs:
        source = node.args[0] if is_call(node, aten.clone) else node
        is_own = not storages(source) & taken and value(source).stride() == value(node).stride()
        results.append(source if is_own else node)
        taken |= storages(results[-1])
    return results


class _Half:
    def __init__(self, joint: Joint) -> None:
        self._joint, source = joint, joint.source
        self.graph = Graph(fx.Graph(), source.fake_mode, source.device)
        self.copies: dict[fx.Node, Any] = {}  # by AOTAutograd's nodes
        self.own: dict[fx.Node, fx.Node] = {}  # by the source's
        self._masks = Masks(self.graph)

    def like(self, node: fx.Node, name: str = "", **meta: Any) -> fx.Node:
        """A placeholder. An optimiser changes the weights in every step, so nothing is prepared from them."""
        placeholder = self.graph.fx.placeholder(name or node.name)
        with self.graph.fake_mode, self.graph.sizes.suppress_guards():
            tensor = allocate(spec_of(value(node)), value(node).device)
        meta = meta or {key: node.meta[key] for key in ("kind", "source")}
        placeholder.meta.update(meta, val=tensor, varies=True)
        return placeholder

    def cotangent(self, output: fx.Node) -> fx.Node:
        return self.like(output, "cotangent", kind="input", source="cotangent")

    def receive(self, node: Any, saved: dict[fx.Node, fx.Node]) -> fx.Node:
        """What stands for a tensor of the forward half. A view is made again, and weights are read where they are."""
        if node not in saved:
            if _is_free_view(node):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: self.receive(each, saved))
                saved[node] = self.graph.call(node.target, *args, **kwargs)
            elif node.meta.get("kind") == "state":
                saved[node] = self.like(node)
            else:
                saved[node] = self.like(node, f"saved_{node.name}", kind="input", source=node.name)
        return saved[node]

    def copy(self, theirs: fx.Graph) -> None:
        for node in theirs.nodes:
            found = node.meta.get("val")
            if isinstance(found, (*SYMBOLIC, int, float)):
                self.copies[node] = self._moved(found)
            elif node.op == "get_attr":
                self.copies[node] = self._constant(getattr(theirs.owning_module, str(node.target)))
            elif node.op == "call_function":
                self.copies[node] = self._call(node)

    def finish(self, outputs: list[Any]) -> None:
        self.graph.fx.output(tuple(outputs))
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in self.graph.fx.find_nodes(op="placeholder"):
            first.prepend(node)
        normalise(self.graph)

    def _call(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda each: self.copies[each] if isinstance(each, fx.Node) else self._moved(each)
        )
        if is_call(node, LAUNCH):
            launch, tensors = self._joint.launches[args[1]], iter(args[0])
            made = self.graph.call(launch.target, *fx.node.map_arg(launch.args, lambda _: next(tensors)))
            return made if isinstance(launch.target.returns, tuple) else [made]
        if is_call(node, operator.getitem) and isinstance(args[0], list):
            return args[0][args[1]]
        if is_call(node, aten.lift_fresh_copy):
            return args[0]
        if node.target in DRAWS:
            return self._masks.draw(node.target, *args)
        return self.graph.call(_RENAMED.get(node.target, node.target), *args, **kwargs)

    def _moved(self, item: Any) -> Any:
        if not isinstance(item, SYMBOLIC):
            return item
        size = self._joint.sizes.value_at(item, self._joint.source.sizes.sizes)
        return size.node.pytype(size.node.expr) if isinstance(size, SYMBOLIC) and is_fixed(size) else size

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        with _disable_current_modes():
            content = tensor.tolist()
        return self.graph.call(torch.tensor, content, dtype=tensor.dtype, device=tensor.device)


def _is_free_view(node: fx.Node) -> bool:
    """Whether keeping its base costs no more."""
    if node.op != "call_function" or is_call(node, operator.getitem) or len(node.all_input_nodes) != 1:
        return False
    [base] = node.all_input_nodes
    if not is_view(node) or not torch.is_tensor(value(base)):
        return False
    return base.op == "placeholder" or typical(value(base).numel()) <= typical(value(node).numel())
