"""Asks Inductor for the code of a graph, and stops it before it compiles or runs anything."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._inductor import compile_fx, config, inductor_prims, ir, lowering
from torch._inductor.graph import GraphLowering

from kopt.records import Sizes
from kopt.synth.codegen.emit import is_given, needed
from kopt.synth.graph.capture import new_fake_mode
from kopt.synth.graph.domain import Guard, symbol_of
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, nodes_in, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.shapes import ATTENTIONS, is_onednn_call, leaves_of, sizes_in
from kopt.synth.graph.sizes import SYMBOLIC, Formula, SizeEnv, expression_of, general_answer

aten = torch.ops.aten

NAMESPACE = "kopt_seed"

# Off: whatever times real tensors while compiling, and the forms of output that have no plain equivalent.
_SETTINGS = {
    "cpu_backend": "triton",
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "graph_partition": False,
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
_STAND_INS = "kopt_onednn"
_OPERATOR_NUMBERS = itertools.count()


class NotLiftable(Exception):
    """Inductor gave nothing that can be written as plain Triton and torch."""


@dataclass(frozen=True)
class Generated:
    code: str
    inputs: list[Any]  # nodes and free sizes, in the order of the arguments of its `call`
    constants: dict[str, torch.Tensor]
    launches: dict[str, fx.Node]  # by the name of the opaque operator that stood for each
    changed_layout: bool
    sizes: SizeEnv
    guards: tuple[Guard, ...]  # where the code is valid
    nodes: dict[str, fx.Node]  # the graph's calls, by their names in Inductor's comments


class _Finished(BaseException):
    """Carries the code out through the compiler's own exception handlers."""


def generate(graph: Graph, settings: Mapping[str, Any], example: Sizes | None = None) -> Generated:
    """Where Inductor writes different code for different sizes, this is the code for those like `example`."""
    env = graph.sizes.again(example)

    def stop_at_code(lowered: GraphLowering) -> None:
        code = lowered.codegen()[0].value.replace(f"{_STAND_INS}.linear.", "mkldnn._linear_pointwise.")
        raise _Finished(code, dict(lowered.constants), lowered.num_channels_last_conv > 0)

    def select_convolution(*args: Any, select: Any = torch._C._select_conv_backend, **kwargs: Any) -> Any:
        with env.noting():  # the library chooses again in each call, and the layout of its result is checked
            return select(*args, **kwargs)

    def moved(size: Any) -> Any:
        return graph.sizes.value_at(size, env.sizes)

    has_free_sizes = any(sizes_in(node.meta.get("val")) for node in graph.fx.nodes)
    chosen = {**_SETTINGS, "size_asserts": has_free_sizes, **settings}
    with _opaque_operators(graph, moved) as operators:
        module, inputs, nodes = _as_module(graph, operators, env)
        with new_fake_mode(env), env.suppress_guards():
            examples = [_example(value(each), moved) for each in inputs]
        try:
            with (
                torch.no_grad(),
                config.patch({key: each for key, each in chosen.items() if key in config._config}),
                torch._functorch.config.patch(enable_autograd_cache=False),
                mock.patch.object(GraphLowering, "compile_to_module", stop_at_code),
                mock.patch.object(lowering, "pointwise_cat", _concatenate),
                mock.patch.object(torch._C, "_select_conv_backend", select_convolution),
                env.noting() as guards,
            ):
                compile_fx.compile_fx(module, examples)
        except _Finished as finished:
            code, constants, changed_layout = finished.args
            # Code for sizes that are not 1, or not equal, or no multiple of something, does not rely on that.
            kept = tuple(guard for guard in dict.fromkeys(guards) if general_answer(guard) != sympy.true)
            env.narrow(list(kept))
            kept += tuple(
                sympy.Eq(symbol_of(name), env.sizes[name]) for name in graph.sizes.free if name not in env.free
            )
            launches = {each._opname: node for node, each in operators.items()}
            return Generated(code, inputs, constants, launches, changed_layout, env, kept, nodes)
    raise NotLiftable("the forward pass has nothing to compute")


def _example(item: Any, moved: Callable[[Any], Any]) -> Any:
    if not isinstance(item, torch.Tensor):
        return moved(item)
    shape, stride = (list(map(moved, sizes)) for sizes in (item.shape, item.stride()))
    return torch.empty_strided(shape, stride, dtype=item.dtype, device=item.device)


def _concatenate(parts: Any, dim: int = 0, fused: Any = lowering.pointwise_cat) -> Any:
    """One kernel for a whole concatenation has flat blocks, which is ruinous where its parts are being transposed."""
    given = lowering.V.graph.current_node.args[0]
    if isinstance(given, list | tuple) and any(is_call(part, torch.ops.aten.clone) for part in given):
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim))
    return fused(parts, dim)


def returns_one_in_a_tuple(node: fx.Node) -> bool:
    """An operator's schema cannot say that, so its operator returns the bare tensor."""
    return isinstance(node.target, Launch) and isinstance(node.target.returns, tuple) and len(node.target.returns) == 1


def _as_module(
    graph: Graph, operators: dict[fx.Node, Any], env: SizeEnv
) -> tuple[fx.GraphModule, list[Any], dict[str, fx.Node]]:
    """The graph with free sizes, weights and prepared values as arguments, and with operators in place of launchers."""
    wanted = needed([node for node in graph.nodes if not node.users and node.op != "placeholder"])
    inputs = [node for node in graph.nodes if node in wanted and is_given(node) and torch.is_tensor(value(node))]
    twin = fx.Graph()
    sizes = list(env.free.values())
    symbols = {
        symbol_of(name): twin.placeholder(name + "_") if name in env.free else size for name, size in env.sizes.items()
    }
    copies = {node: twin.placeholder(f"given{position}") for position, node in enumerate(inputs)}

    masks = _shared_masks(graph)

    def call(formula: Formula, args: Any) -> fx.Node:
        def size(*values: Any) -> Any:  # FX writes its graph as code, in which a target must be a function
            return formula(*values)

        return twin.call_function(size, tuple(args))

    def copied(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return call(Formula(expression_of(item), tuple(symbols)), symbols.values())
        return copies[item] if isinstance(item, fx.Node) else item

    for node in graph.nodes:
        if node not in wanted or is_given(node):
            continue
        if node.op == "output":
            twin.output(tuple(copies[each] for each in nodes_in(node.args)))
        elif node in operators:
            copies[node] = twin.call_function(operators[node], tuple(copies[each] for each in nodes_in(node.args)))
        elif is_call(node, operator.getitem) and returns_one_in_a_tuple(node.args[0]):
            copies[node] = copies[node.args[0]]
        elif isinstance(node.target, Formula):
            copies[node] = call(node.target, map(copied, node.args))
        elif node.target is torch.Tensor.tolist:
            copies[node] = twin.call_method("tolist", (copies[node.args[0]],))
        else:
            target = _stand_in_for(node.target) if is_onednn_call(node) else node.target
            copies[node] = twin.call_function(target, *fx.node.map_aggregate((node.args, node.kwargs), copied))
        if node in masks:
            strides = fx.node.map_aggregate(list(value(node).stride()), copied)
            copies[node] = twin.call_function(inductor_prims.force_stride_order, (copies[node], strides))
    calls = (node for node in copies if not is_given(node) and isinstance(node.target, torch._ops.OpOverload))
    names = {(copies[node].args[0] if node in masks else copies[node]).name: node for node in calls}
    return fx.GraphModule(torch.nn.Module(), twin), [*sizes, *inputs], names


@functools.cache
def _stand_in_for(linear: Any) -> Any:
    """Inductor takes oneDNN's own operator for one that it has made, and requires frozen weights of it."""
    name = f"{_STAND_INS}::linear"
    torch.library.define(name, "(" + str(linear._schema).partition("(")[2])
    torch.library.register_fake(name, lambda source, weight, *_: source.new_empty(*source.shape[:-1], len(weight)))
    stand_in = getattr(torch.ops, _STAND_INS).linear.default
    lowering.make_fallback(stand_in, layout_constraint=lowering.require_contiguous, warn=False)
    return stand_in


def _shared_masks(graph: Graph) -> set[fx.Node]:
    """Unless it is told to store them, Inductor makes a mask again for each layer."""
    readers: Counter[fx.Node] = Counter()
    for node in graph.find(*ATTENTIONS):
        named = arguments(node)
        mask = named.get("attn_bias") or named.get("attn_mask")
        while mask is not None and not is_given(mask) and is_view(mask):
            mask = mask.args[0]
        readers[mask] += 1
    return {mask for mask, count in readers.items() if count > 1 and is_call(mask, aten.where, aten.constant_pad_nd)}


@contextmanager
def _opaque_operators(graph: Graph, moved: Callable[[Any], Any]) -> Iterator[dict[fx.Node, Any]]:
    with torch.library._scoped_library(NAMESPACE, "FRAGMENT") as library:
        yield {node: _define(library, node, moved) for node in graph.launches() if not is_given(node)}


def _define(library: torch.library.Library, node: fx.Node, moved: Callable[[Any], Any]) -> Any:
    launch: Launch = node.target
    name = f"launch_{next(_OPERATOR_NUMBERS)}"
    mutated = [position in launch.mutates for position, each in enumerate(node.args) for _ in nodes_in(each)]
    parameters = [f"Tensor{f'(a{index}!)' * writes} tensor{index}" for index, writes in enumerate(mutated)]
    count = len(launch.returns) if isinstance(launch.returns, tuple) else int(launch.returns is not None)
    library.define(f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})")

    def allocate(*tensors: torch.Tensor) -> Any:
        results = tuple(_example(each, moved) for each in leaves_of(value(node)) if each is not None)
        return results[0] if count == 1 else results or None

    def exact_strides(_: fx.Node, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def constrain(index: int, tensor: Any) -> Any:
            return ir.ExternKernel.require_exact_strides(tensor, list(map(expression_of, launch.expects[index].stride)))

        by_name = {key: constrain(int(key.removeprefix("tensor")), each) for key, each in kwargs.items()}
        return tuple(itertools.starmap(constrain, enumerate(args))), by_name

    torch.library.register_fake(f"{NAMESPACE}::{name}", allocate, lib=library)
    overload = getattr(getattr(torch.ops, NAMESPACE), name).default
    lowering.make_fallback(overload, layout_constraint=exact_strides, warn=False)
    return overload
