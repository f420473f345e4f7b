"""Asks Inductor for the code of a graph, and stops it before it compiles or runs anything."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kopt.synth.codegen.emit import is_given, needed
from kopt.synth.graph.ir import Graph, is_call, nodes_in, value
from kopt.synth.graph.launcher import Launch, Layout

NAMESPACE = "kopt_seed"

# Off: whatever times real tensors while compiling, and the forms of output that have no plain equivalent.
_SETTINGS = {
    "cpu_backend": "triton",
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "graph_partition": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "shape_padding": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "combo_kernels": False,
    "fallback_random": True,
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    "triton.cooperative_reductions": False,
    "triton.mix_order_reduction": False,
    "triton.multi_kernel": 0,
    "triton.unique_kernel_names": True,
    "triton.autotune_at_compile_time": False,
}
_OPERATOR_NUMBERS = itertools.count()


class NotLiftable(Exception):
    """Inductor gave nothing that can be written as plain Triton and torch."""


@dataclass(frozen=True)
class Generated:
    code: str
    inputs: list[fx.Node]  # in the order of the arguments of its `call`
    constants: dict[str, torch.Tensor]
    extents: dict[str, tuple[int, torch.dtype]]  # the elements that each buffer spans, and their type
    launches: dict[str, fx.Node]  # by the name of the opaque operator that stood for each
    changed_layout: bool


class _Finished(BaseException):
    """Carries the code out through the compiler's own exception handlers."""


def generate(graph: Graph, settings: Mapping[str, Any]) -> Generated:
    def stop_at_code(lowered: GraphLowering) -> None:
        raise _Finished(
            lowered.codegen()[0].value, dict(lowered.constants), _extents(lowered), lowered.num_channels_last_conv > 0
        )

    known = config.get_config_copy()
    chosen = {key: each for key, each in {**_SETTINGS, **settings}.items() if key in known}
    with _opaque_operators(graph) as operators:
        module, inputs = _as_module(graph, operators)
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        with fake_mode:
            examples = [Layout.of(value(node)).empty(value(node).device) for node in inputs]
        try:
            with (
                torch.no_grad(),
                config.patch(chosen),
                torch._functorch.config.patch(enable_autograd_cache=False),
                mock.patch.object(GraphLowering, "compile_to_module", stop_at_code),
                mock.patch.object(lowering, "pointwise_cat", _concatenate),
            ):
                compile_fx.compile_fx(module, examples)
        except _Finished as finished:
            code, constants, extents, changed_layout = finished.args
            launches = {each._opname: node for node, each in operators.items()}
            return Generated(code, inputs, constants, extents, launches, changed_layout)
    raise NotLiftable("the forward pass has nothing to compute")


def _concatenate(parts: Any, dim: int = 0, fused: Any = lowering.pointwise_cat) -> Any:
    """One kernel for a whole concatenation has flat blocks, which is ruinous where its parts are being transposed."""
    given = lowering.V.graph.current_node.args[0]
    if isinstance(given, list | tuple) and any(is_call(part, torch.ops.aten.clone) for part in given):
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim))
    return fused(parts, dim)


def returns_one_in_a_tuple(node: fx.Node) -> bool:
    """An operator's schema cannot say that, so its operator returns the bare tensor."""
    return isinstance(node.target, Launch) and isinstance(node.target.returns, tuple) and len(node.target.returns) == 1


def _extents(lowered: GraphLowering) -> dict[str, tuple[int, torch.dtype]]:
    extents = {}
    for name, buffer in {**lowered.graph_inputs, **lowered.name_to_buffer}.items():
        layout = buffer.maybe_get_layout() if isinstance(buffer, ir.IRNode) else None
        if layout is not None and not getattr(layout.storage_size(), "free_symbols", None):
            extents[name] = (int(layout.storage_size()), layout.dtype)
    return extents


def _as_module(graph: Graph, operators: dict[fx.Node, Any]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The graph with weights and prepared values as arguments, and with operators in place of launchers."""
    wanted = needed([node for node in graph.nodes if not node.users and node.op != "placeholder"])
    inputs = [node for node in graph.nodes if node in wanted and is_given(node) and torch.is_tensor(value(node))]
    twin = fx.Graph()
    copies = {node: twin.placeholder(f"given{position}") for position, node in enumerate(inputs)}
    for node in graph.nodes:
        if node not in wanted or is_given(node):
            continue
        if node.op == "output":
            twin.output(tuple(copies[each] for each in nodes_in(node.args)))
        elif node in operators:
            copies[node] = twin.call_function(operators[node], tuple(copies[each] for each in nodes_in(node.args)))
        elif is_call(node, operator.getitem) and returns_one_in_a_tuple(node.args[0]):
            copies[node] = copies[node.args[0]]
        else:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = twin.call_function(node.target, args, kwargs)
    return fx.GraphModule(torch.nn.Module(), twin), inputs


@contextmanager
def _opaque_operators(graph: Graph) -> Iterator[dict[fx.Node, Any]]:
    with torch.library._scoped_library(NAMESPACE, "FRAGMENT") as library:
        yield {node: _define(library, node) for node in graph.launches() if not is_given(node)}


def _define(library: torch.library.Library, node: fx.Node) -> Any:
    launch: Launch = node.target
    name = f"launch_{next(_OPERATOR_NUMBERS)}"
    mutated = [position in launch.mutates for position, each in enumerate(node.args) for _ in nodes_in(each)]
    parameters = [f"Tensor{f'(a{index}!)' * writes} tensor{index}" for index, writes in enumerate(mutated)]
    count = len(launch.returns) if isinstance(launch.returns, tuple) else int(launch.returns is not None)
    library.define(f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})")

    def allocate(*tensors: torch.Tensor) -> Any:
        return launch()[0] if returns_one_in_a_tuple(node) else launch()

    def exact_strides(_: fx.Node, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def constrain(index: int, tensor: Any) -> Any:
            return ir.ExternKernel.require_exact_strides(tensor, list(launch.expects[index].stride))

        by_name = {key: constrain(int(key.removeprefix("tensor")), each) for key, each in kwargs.items()}
        return tuple(itertools.starmap(constrain, enumerate(args))), by_name

    torch.library.register_fake(f"{NAMESPACE}::{name}", allocate, lib=library)
    overload = getattr(getattr(torch.ops, NAMESPACE), name).default
    lowering.make_fallback(overload, layout_constraint=exact_strides, warn=False)
    return overload
