"""Writes a graph's nodes as plain Python: torch calls, launcher calls, and the reading of weights."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.program import Program
from kopt.synth.codegen.sizes import emit_size, emit_tuple
from kopt.synth.graph.ir import Graph, is_call, is_view, nodes_in, storages, value, written_by
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.sizes import SYMBOLIC, Formula

# These take the arguments of their ATen schemas, and are quicker to call than `torch.ops.aten`.
_TORCH = """abs addmm amax amin argmax argmin batch_norm bmm cat conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d convolution cumsum exp flatten group_norm gru instance_norm layer_norm log log_softmax logsumexp lstm
matmul max_pool1d max_pool2d max_pool3d maximum minimum mm narrow neg permute relu reshape rsqrt sigmoid softmax sqrt
stack t tanh transpose unsqueeze""".split()  # noqa: SIM905
_FUNCTIONAL = "avg_pool2d avg_pool3d gelu hardswish hardtanh leaky_relu linear mish silu".split()  # noqa: SIM905
_METHODS = ("contiguous", "copy_", "expand", "clone", "item", "view")
_OPERATORS = {"add.Tensor": "+", "sub.Tensor": "-", "mul.Tensor": "*", "div.Tensor": "/"}


def is_hoisted(node: fx.Node) -> bool:
    return bool(node.meta.get("once")) or (is_call(node, operator.getitem) and is_hoisted(node.args[0]))


def is_given(node: fx.Node) -> bool:
    """Whether the node's value exists before the call's own work starts."""
    return node.op == "placeholder" or is_hoisted(node)


def needed(results: Sequence[fx.Node]) -> set[fx.Node]:
    """These nodes and all that they are computed from, as far back as the given ones."""
    found, pending = set(results), list(results)
    while pending:
        node = pending.pop()
        if not is_given(node):
            pending.extend(argument for argument in node.all_input_nodes if argument not in found)
            found.update(node.all_input_nodes)
    return found


def calls_of(graph: Graph) -> list[fx.Node]:
    """The nodes that run in every call, in order. Those that only serve to prepare weights do not."""
    wanted = needed([node for node in graph.nodes if not node.users and node.op != "placeholder"])
    return [node for node in graph.nodes if node in wanted and not is_given(node)]


def path_of(item: fx.Node | str) -> str:
    """The runtime's name for a placeholder, or for the expression that reads a module's tensor: "layers.0.weight"."""
    if isinstance(item, fx.Node) and item.meta["kind"] == "input":
        return item.meta["source"]

    def steps(node: ast.expr) -> list[str]:
        match node:
            case ast.Subscript(ast.Attribute(owner, "_modules" | "_parameters" | "_buffers"), key):
                return [*steps(owner), str(ast.literal_eval(key))]
            case ast.Subscript(owner, key):
                return [*steps(owner), str(ast.literal_eval(key))]
            case ast.Attribute(owner, name):
                return [*steps(owner), name]
            case ast.Call(ast.Name("vars"), [owner]):
                return steps(owner)
        return ["globals()"] if isinstance(node, ast.Call) else []

    return ".".join(steps(ast.parse(item if isinstance(item, str) else item.meta["source"], mode="eval").body))


class Emitter:
    def __init__(self, graph: Graph, program: Program, *, may_pause: bool = True) -> None:
        self.graph = graph
        self.program = program
        self.weights: dict[str, fx.Node] = {}  # those that are read, by path
        self.preparations: list[str] = []  # the statements of `prepare`
        self.has_launched = False
        self.pauses = False  # whether the statements call `before_writing`
        self._may_pause = may_pause and graph.device.type == "cuda"
        self._written = graph.written_storages()
        self._given = {key for node in graph.nodes if node.op == "placeholder" for key in storages(node)}
        self._loaded: set[fx.Node] = set()
        self._slots: dict[str, str] = {}
        self._prepare_functions: dict[str, str] = {}
        state = [node for node in graph.nodes if node.meta.get("kind") == "state"]
        # A tensor that each call replaces is passed like an input.
        self.carried = {path_of(node): node for node in state if node.meta["source"] in graph.rebinds}
        # The caller may change a result, so none comes from a cache. A view of a weight needs none.
        uncached = {key for node in (*graph.output.all_input_nodes, *state) for key in storages(node)}
        for node in graph.nodes:
            if storages(node) & uncached:
                node.meta.pop("once", None)
        for name in ("weights", "prepared", "before_writing"):
            program.name(name, local=True)
        self.launchers = {node: self._instance(node) for node in graph.launches()}
        self.names = {node: program.name(self._stem(node), local=True) for node in graph.nodes}

    def _stem(self, node: fx.Node) -> str:
        if node in self.launchers:
            return f"{self.launchers[node]}_result"
        return node.name.replace("_modules_", "").replace("_default", "").replace("_tensor", "")

    def _instance(self, node: fx.Node) -> str:
        constants = repr(fx.node.map_arg(node.args, lambda _: None))
        return self.program.instance(node.target.launcher, repr((node.target.expects, constants)))

    def plain_body(self) -> tuple[list[str], list[str]]:
        """Statements that run the graph call by call, and an expression for each tensor that it returns."""
        calls = calls_of(self.graph)
        last_reader = {argument: node for node in calls for argument in node.all_input_nodes}
        lines: list[str] = []
        for node in calls:
            for argument in node.all_input_nodes:
                self.load(argument)
            if node.op == "output":
                break
            lines += [line for each in written_by(node) for line in self.before_writing(each)]
            lines.append(self.statement(node, self.names))
            self.has_launched |= not is_view(node)
            spent = [each for each in node.all_input_nodes if last_reader[each] is node and not is_given(each)]
            if spent and node.next.op != "output":
                lines.append(f"del {', '.join(self.names[each] for each in spent)}")
        return lines, [self.names[node] for node in nodes_in(self.graph.output.args)]

    def load(self, node: fx.Node) -> None:
        """Before a node is first read. A weight or a prepared value gets its name."""
        if node in self._loaded or not is_given(node):
            return
        self._loaded.add(node)
        if node.op != "placeholder":
            self._prepare(node)
        elif node.meta["kind"] == "state" and (path := path_of(node)) not in self.carried:
            self.weights[path] = node
            self.names[node] = f"weights[{path!r}]"

    def before_writing(self, node: fx.Node) -> list[str]:
        """The statements that must run before one that may change this tensor."""
        if not (self._may_pause and storages(node) & self._written & self._given):
            return []
        # The guard checks the module while the device is busy with what changes nothing.
        self._may_pause, self.pauses = False, self.has_launched
        return ["before_writing()"] * self.pauses

    def _prepare(self, node: fx.Node) -> None:
        if is_call(node, operator.getitem) and is_hoisted(node.args[0]):
            self.load(node.args[0])
            self.names[node] = self.expression(node, self.names)
            return
        for each in sorted(sources := needed(node.all_input_nodes)):
            self.load(each)
        if all(map(is_given, sources)):
            expression = self.expression(node, self.names)
        else:
            function, weights = self._prepare_function(node)
            expression = f"{function}({', '.join(['device', *(self.names[weight] for weight in weights)])})"
        self.names[node] = self.prepared(self.names[node], expression)

    def prepared(self, name: str, expression: str) -> str:
        """What reads the value of `expression`, which `prepare` computes. Equal expressions share their value."""
        if expression not in self._slots:
            self._slots[expression] = f"prepared[{name!r}]"
            self.preparations.append(f"{self._slots[expression]} = {expression}")
        return self._slots[expression]

    def _prepare_function(self, result: fx.Node) -> tuple[str, list[fx.Node]]:
        wanted = sorted(needed(result.all_input_nodes))
        weights = [node for node in wanted if is_given(node)]
        steps = [node for node in wanted if not is_given(node)]
        names = {node: f"weight{index}" for index, node in enumerate(weights)}
        names |= {node: f"step{index}" for index, node in enumerate(steps)}
        lines = [self.statement(step, names) for step in steps] + [f"return {self.expression(result, names)}"]
        parameters = ", ".join(["device", *(names[weight] for weight in weights)])
        text = f"({parameters}):\n" + "\n".join(f"    {line}" for line in lines)
        if text not in self._prepare_functions:
            self._prepare_functions[text] = self.program.name("_prepare")
            self.program.define(f"def {self._prepare_functions[text]}{text}")
        return self._prepare_functions[text], weights

    def statement(self, node: fx.Node, names: dict[fx.Node, str]) -> str:
        expression = self.expression(node, names)
        return f"{names[node]} = {expression}" if node.users else expression

    def expression(self, node: fx.Node, names: dict[fx.Node, str]) -> str:
        if isinstance(node.target, Launch):
            # Inferred strides are nearly always the real ones, but a launcher's are baked in.
            tensors = zip(nodes_in(node.args), node.target.expects, strict=True)
            return self.launch(node, [self._laid_out(each, names[each], layout.stride) for each, layout in tensors])
        args = [self.literal(each, names) for each in node.args]
        keywords = [f"{key}={self.literal(each, names)}" for key, each in node.kwargs.items()]
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if isinstance(node.target, Formula):
            return emit_size(node.target.expression, dict(zip(node.target.symbols, args, strict=True)))
        if node.target is torch.Tensor.tolist:
            return f"{args[0]}.tolist()"
        if node.target is torch.ops.aten.sym_size.int:
            return f"{args[0]}.shape[{args[1]}]"
        if node.target is torch.tensor:
            return f"torch.tensor({', '.join(args + keywords)})"
        full_name = node.target.__name__
        name = full_name.partition(".")[0]
        if full_name in _OPERATORS and len(args) == 2 and not keywords and isinstance(node.args[0], fx.Node):
            return f"{args[0]} {_OPERATORS[full_name]} {args[1]}"
        if node.target.namespace == "aten" and name in _METHODS:
            return f"{args[0]}.{name}({', '.join(args[1:] + keywords)})"
        function = f"torch.ops.{node.target}"
        if node.target.namespace == "aten" and name in _TORCH + _FUNCTIONAL:
            function = f"torch.{name}" if name in _TORCH else f"torch.nn.functional.{name}"
        return f"{function}({', '.join(args + keywords)})"

    def launch(self, node: fx.Node, tensors: list[str]) -> str:
        """A launcher's call, given an expression for each of its tensor arguments."""
        remaining = iter(tensors)
        args = fx.node.map_arg(node.args, lambda _: ast.parse(next(remaining), mode="eval").body)
        sizes = [f"{name}={name}" for name in node.target.launcher.sizes]
        return f"{self.launchers[node]}({', '.join([*(self.literal(each, {}) for each in args), *sizes])})"

    def _laid_out(self, node: fx.Node, name: str, stride: tuple[int, ...]) -> str:
        producer = node.args[0] if is_call(node, operator.getitem) else node
        declared = producer.op == "placeholder" or isinstance(producer.target, Launch)
        if (declared and value(node).stride() == stride) or storages(node) & self._written or not stride:
            return name
        return self._strided(name, stride)

    def _strided(self, expression: str, stride: tuple[int, ...]) -> str:
        return f"{self.program.support('_strided')}({expression}, {emit_size(stride)})"

    def literal(self, item: Any, names: dict[fx.Node, str]) -> str:
        if isinstance(item, fx.Node):
            return names[item]
        if isinstance(item, SYMBOLIC):
            return emit_size(item)
        if isinstance(item, ast.expr):
            return ast.unparse(item)
        if isinstance(item, list):
            return f"[{', '.join(self.literal(each, names) for each in item)}]"
        if isinstance(item, tuple):
            return emit_tuple(self.literal(each, names) for each in item)
        if isinstance(item, torch.device):
            return "device" if item.type == self.graph.device.type else f'"{item.type}"'
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        return repr(item)
