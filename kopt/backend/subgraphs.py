"""Finds the runs of calls in a Dynamo graph that kernels can replace, and gives each a form that is free of names.

A subgraph is mostly the whole graph. What cannot be written out, such as another library's operator or a random
draw, stays where it is, and the calls on either side of it are subgraphs of their own.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from kopt.backend.calls import (
    Number,
    Part,
    Unsupported,
    expression_of,
    is_number,
    name_of,
    parts_of,
    symbols_of,
    tensors_in,
    updated_by,
    value_of,
)
from kopt.records import digest

_IDLE = {"_log_api_usage_once", "_assert_scalar", "_check", "_check_is_size", "_assert_tensor_metadata"}


@dataclass(frozen=True)
class Step:
    node: fx.Node
    parts: list[Part]
    updates: list[fx.Node]  # the inputs or earlier results whose memory it changes
    autocast: torch.dtype | None
    needs_gradients: bool
    has_gradients: bool  # whether autograd is on


@dataclass(eq=False)
class Subgraph:
    """It outlives its place in the graph. All that needs the nodes' links is worked out by `subgraphs_of`."""

    device: torch.device
    steps: list[Step] = field(default_factory=list)

    @cached_property
    def places(self) -> dict[fx.Node, int]:
        return {step.node: place for place, step in enumerate(self.steps)}

    @cached_property
    def inputs(self) -> list[fx.Node]:
        """In the order of first use, which no name and no version of Dynamo decides."""
        operands = (part for step in self.steps for part in step.parts if isinstance(part, fx.Node))
        return list(dict.fromkeys(node for node in operands if node not in self.places))

    @cached_property
    def numbers(self) -> list[Any]:
        return [part.value for step in self.steps for part in step.parts if isinstance(part, Number)]

    @cached_property
    def uses_tf32(self) -> bool:
        has_float32 = any(value_of(node).dtype == torch.float32 and value_of(node).dim() > 1 for node in self.inputs)
        return self.device.type == "cuda" and has_float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    @cached_property
    def skeleton(self) -> str:
        names = {node: f"x{place}" for place, node in enumerate(self.inputs)}
        names |= {node: f"v{place}" for node, place in self.places.items()}

        def text(part: Part) -> str:
            return (
                part
                if isinstance(part, str)
                else "?" + "." * part.is_float
                if isinstance(part, Number)
                else names[part]
            )

        def kinds(node: fx.Node) -> list[tuple]:
            return [(tensor.dtype, tensor.dim()) for tensor in tensors_in(value_of(node))]

        lines = [("".join(map(text, step.parts)), kinds(step.node), step.autocast) for step in self.steps]
        training = [self.trained] if self.needs_gradients else []
        return digest(repr([self.device.type, self.uses_tf32, list(map(kinds, self.inputs)), lines, *training]))

    @cached_property
    def trained(self) -> tuple[int, ...]:
        """The places of the inputs whose gradients pass through it."""
        places = (place for place, node in enumerate(self.inputs) if value_of(node).requires_grad)
        return tuple(places) if self.needs_gradients else ()

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The places of the inputs that its calls change."""
        changed = {node for step in self.steps for node in step.updates}
        return tuple(place for place, node in enumerate(self.inputs) if node in changed)

    @cached_property
    def exposed(self) -> list[fx.Node]:
        """The calls whose results are read after it."""
        return [
            node for node in self.places if any(user not in self.places and not is_number(user) for user in node.users)
        ]

    @cached_property
    def views(self) -> dict[fx.Node, fx.Node]:
        """Calls that must be made again outside the kernels, and what each views: callers may rely on the sharing."""
        owners = [storage for node in (*self.inputs, *self.exposed) for storage in _storages(node)]
        views = {}
        for node in self.exposed:
            shared = {storage for storage in _storages(node) if owners.count(storage) > 1}
            while node in self.places and (
                parent := next((each for each in node.all_input_nodes if _storages(each) & shared), None)
            ):
                views[node], node = parent, parent
        return dict(sorted(views.items(), key=lambda pair: self.places[pair[0]]))

    @cached_property
    def outputs(self) -> list[fx.Node]:
        """What kernels must return: tensors that share no memory with an input or with each other."""
        operands = [each for node in self.views for each in node.all_input_nodes if self._is_read_again(node, each)]
        wanted = {*self.exposed, *operands} - self.views.keys()
        return [node for node in self.places if node in wanted]

    def _is_read_again(self, view: fx.Node, operand: fx.Node) -> bool:
        return not updated_by(view) or operand is self.views[view]

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        """In the order in which they first occur."""
        sizes = [size for node in self.inputs for size in shape_of(node)]
        sizes += [*self.numbers, *(size for node in self.outputs for size in shape_of(node))]
        return list(dict.fromkeys(symbol for size in sizes for symbol in sorted(symbols_of(size), key=str)))

    @cached_property
    def needs_gradients(self) -> bool:
        return any(step.needs_gradients for step in self.steps)


def shape_of(node: fx.Node) -> list[Any]:
    return [expression_of(size) for size in value_of(node).shape]


def _storages(node: fx.Node) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_in(value_of(node)) if _is_plain(tensor)}


def _viewed_by(node: fx.Node, members: Container[fx.Node]) -> fx.Node:
    """By the calls that lead to it, since two inputs may happen to share memory as the graph is traced."""
    memory = _storages(node)
    while node in members and (parent := next((n for n in node.all_input_nodes if _storages(n) & memory), None)):
        node = parent
    return node


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def subgraphs_of(graph: fx.Graph, among: Container[fx.Node] | None = None) -> list[Subgraph]:
    """Call it in a backend, where torch's global state is that of the graph's start."""
    devices = {tensor.device for node in graph.nodes for tensor in tensors_in(value_of(node))}
    device = min(devices, key=lambda each: (each.type != "cuda", str(each)), default=torch.device("cpu"))
    subgraphs = [Subgraph(device)]
    members: set[fx.Node] = set()
    passes = stops = False  # whether the latest subgraph has a call that passes gradients on, and one that stops them
    for node, autocast, has_gradients in calls_in(graph, device):
        operands = [each for each in node.all_input_nodes if not is_number(each)]
        read = [tensor for each in operands for tensor in tensors_in(value_of(each))]
        made = tensors_in(value_of(node))
        if (read or made) and all(tensor.device != device for tensor in read or made):
            continue  # work on the host, or a copy from there: it may as well come before the subgraph
        try:
            is_fit = all(_is_plain(each) and each.device == device for each in (*read, *made))
            is_fit &= all(each in members or torch.is_tensor(value_of(each)) for each in operands)
            if not is_fit or not (made or updated_by(node)) or (among is not None and node not in among):
                raise Unsupported
            if free_unbacked_symbols([each.shape for each in (*read, *made)]):
                raise Unsupported
            meets_gradients = any(tensor.requires_grad for tensor in (*read, *made))
            if members and (stops if has_gradients else passes and meets_gradients):  # each runs in one mode
                subgraphs.append(Subgraph(device))
                members.clear()
            needs_gradients = has_gradients and meets_gradients
            passes = needs_gradients or (passes and bool(members))
            stops = (meets_gradients and not has_gradients) or (stops and bool(members))
            updates = [_viewed_by(each, members) for each in updated_by(node)]
            parts = parts_of(node, device)
            subgraphs[-1].steps.append(Step(node, parts, updates, autocast, needs_gradients, has_gradients))
            members.add(node)
        except Unsupported:
            subgraphs.append(Subgraph(device))
            members.clear()
    return [
        subgraph
        for subgraph in subgraphs
        if subgraph.inputs and (subgraph.outputs or subgraph.written)
        if all(torch.is_tensor(value_of(node)) for node in (*subgraph.outputs, *subgraph.exposed))
    ]


def opens_its_graph(subgraph: Subgraph) -> bool:
    """Whether no other call on tensors comes before its end."""
    calls = calls_in(subgraph.steps[0].node.graph, subgraph.device)
    return all(step.node is node for step, (node, _, _) in zip(subgraph.steps, calls, strict=False))


def calls_in(graph: fx.Graph, device: torch.device) -> Iterator[tuple[fx.Node, torch.dtype | None, bool]]:
    """Each call that works on tensors, with the type of autocast and the mode of autograd that it runs under."""
    kind = device.type
    dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    has_gradients = torch.is_grad_enabled()
    earlier: dict[Any, tuple[torch.dtype, bool]] = {}
    for node in graph.nodes:
        name = name_of(node)
        if node.op not in ("call_function", "call_method", "call_module") or is_number(node) or name in _IDLE:
            continue
        if name == "_enter_autocast":
            earlier[node] = dtype, is_on
            if node.args[0] == kind:
                dtype, is_on = node.args[1] or dtype, node.args[2]
        elif name == "_exit_autocast":
            dtype, is_on = earlier[node.args[0]]
        elif name == "_set_grad_enabled":
            has_gradients = node.args[0]
        elif node.target is not operator.getitem or value_of(node) is not None:
            yield node, dtype if is_on else None, has_gradients
