"""Runs a module once on fake tensors and records its ATen calls.

In inference mode, composite operators (linear, conv2d, gru, layer_norm) reach a dispatch mode whole, which is the
level at which recipes match.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.synth.graph.ir import Graph
from kopt.synth.graph.launcher import Layout
from kopt.synth.graph.normalise import normalise, pure_form
from kopt.synth.graph.shapes import infer
from kopt.synth.graph.state import PLAIN, attributes, fake, faker, make_state_fake

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS_IN_PLACE = (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)
_LARGEST_CONSTANT = 4096  # elements; a constant is written out in the candidate's source


class NotCapturable(Exception):
    """The forward pass does something that a fixed graph cannot repeat."""


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def capture(module: nn.Module, args: Any, kwargs: Any, fake_mode: FakeTensorMode, device: torch.device) -> Graph:
    """The graph of `module(*args, **kwargs)`, with dropout off. The module is used up: its tensors become fake."""
    at_first = _layouts(module)
    graph = _record(module, args, kwargs, fake_mode, device)
    if unsettled := [source for source, layout in _layouts(module).items() if at_first.get(source) != layout]:
        # The first call builds a cache or a state. Later calls are the ones to speed up.
        graph = _record(module, args, kwargs, fake_mode, device)
        graph.unsettled = unsettled
    if graph.norm_modes or _mode_matters(graph, module, args, kwargs):
        graph.conditions.insert(0, "self.training" if module.training else "not self.training")
    return graph


def _layouts(module: nn.Module) -> dict[str, Layout]:
    return {source: Layout.of(item) for source, item in attributes(module) if isinstance(item, torch.Tensor)}


def _mode_matters(graph: Graph, module: nn.Module, args: Any, kwargs: Any) -> bool:
    modes = {part: part.training for part in module.modules()}
    try:
        other = _record(module.train(not module.training), args, kwargs, graph.fake_mode, graph.device)
    except Exception:  # the other mode need not work at all
        return True
    finally:
        for part, training in modes.items():
            part.training = training
    return (other.fingerprint(), other.result, other.rebinds) != (graph.fingerprint(), graph.result, graph.rebinds)


def _record(module: nn.Module, args: Any, kwargs: Any, fake_mode: FakeTensorMode, device: torch.device) -> Graph:
    graph = Graph(fx.Graph(), fake_mode, device)
    recorder = _Recorder(graph, getattr(module.forward, "__globals__", {}))
    args, kwargs = _declare_inputs(recorder, module, args, kwargs)
    make_state_fake(module, fake_mode)
    before = dict(attributes(module))
    for source, item in before.items():
        if isinstance(item, torch.Tensor):
            recorder.declare(item, source, "state")
    graph.norm_modes = [part.training for part in module.modules() if _has_statistics(part)]

    with _without_fused_attention(), fake_mode, torch.inference_mode(), recorder:
        result = module.forward(*args, **kwargs)  # its own hooks will run around the seed as well

    leaves, graph.result = pytree.tree_flatten(result)
    for source, item in attributes(module):
        if isinstance(item, torch.Tensor) and item is not before.get(source):
            graph.rebinds.append(source)
            leaves.append(item)
        elif not isinstance(item, torch.Tensor) and (source not in before or repr(item) != repr(before[source])):
            raise NotCapturable(f"forward changes {source}, which is not a tensor")
    if strange := [leaf for leaf in leaves if not isinstance(leaf, (torch.Tensor, *PLAIN))]:
        raise NotCapturable(f"forward returns a {type(strange[0]).__name__}")
    graph.fx.output(tuple(recorder.nodes_of(leaves)))
    normalise(graph)
    return graph


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, task_globals: dict[str, Any]) -> None:
        super().__init__()
        self.global_names = {id(item): name for name, item in task_globals.items() if isinstance(item, torch.Tensor)}
        self.graph = graph
        self.known: dict[int, tuple[torch.Tensor, fx.Node]] = {}  # holding the tensor keeps its id unique

    def declare(self, tensor: torch.Tensor, source: str, kind: str) -> None:
        if id(tensor) not in self.known:
            name = re.sub(r"\W+", "_", source.removeprefix("self.")).strip("_")
            node = self.graph.fx.placeholder(name)
            node.meta.update(source=source, kind=kind)
            self._bind(tensor, node)

    def nodes_of(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._node_of, tree)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (*_DROPOUTS, *_DROPOUTS_IN_PLACE, aten.detach_):
            return args[0]
        if torch.Tag.inplace_view in func.tags:
            return self._reshape_in_place(func, *args, **kwargs)
        result = infer(func, args, kwargs)
        if not func._schema.is_mutable and not any(map(torch.is_tensor, pytree.tree_leaves(result))):
            return result
        if func is aten.lift_fresh.default:
            self._bind(result, self._node_of(args[0]))
        elif func._schema.is_mutable or not args or result is not args[0]:
            node = self.graph.fx.call_function(func, self.nodes_of(tuple(args)), self.nodes_of(kwargs))
            self._bind(result, node)
        return result

    def _reshape_in_place(self, func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`unsqueeze_` and its like are recorded as the views that they amount to."""
        source, view = self._node_of(tensor), aten.transpose.int if func is aten.transpose_.default else pure_form(func)
        if view is None or source.op == "placeholder":
            raise NotCapturable(f"forward changes a tensor's shape in place, with {func}")
        source.meta["val"] = infer(aten.alias.default, (tensor,), {})
        infer(func, (tensor, *args), kwargs)
        self._bind(tensor, self.graph.fx.call_function(view, (source, *args), kwargs))
        return tensor

    def _bind(self, result: Any, node: fx.Node) -> None:
        node.meta["val"] = result
        if isinstance(result, torch.Tensor):
            self.known[id(result)] = (result, node)
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._bind(part, self.graph.fx.call_function(operator.getitem, (node, index)))

    def _node_of(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) in self.known:
            return self.known[id(tensor)][1]
        if name := self.global_names.get(id(tensor)):
            self.declare(tensor, f'globals()["{name}"]', "state")
            node = self.known[id(tensor)][1]
            node.meta["val"] = fake(tensor, self.graph.fake_mode)
            return node
        if isinstance(tensor, FakeTensor) or tensor.numel() > _LARGEST_CONSTANT:
            raise NotCapturable("forward reads a tensor that is neither an argument nor an attribute of the module")
        with torch.utils._python_dispatch._disable_current_modes():
            content = tensor.tolist()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        if tensor.dim() == 0:
            node = self.graph.call(aten.full.default, [], content, **options)
        else:
            node = self.graph.call(torch.tensor, content, **options)
        self.known[id(tensor)] = (tensor, node)
        return node


def _declare_inputs(recorder: _Recorder, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Names each input as `forward` does, and notes the value of every argument that is not a tensor."""
    graph = recorder.graph
    args, kwargs = pytree.tree_map_only(torch.Tensor, faker(graph.fake_mode), (args, kwargs))
    signature = inspect.signature(module.forward)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    parameters = signature.parameters.values()
    if not all(each.default is each.empty or _is_literal(each.default) for each in parameters):
        raise NotCapturable("a default argument of forward is not a literal")
    bare = signature.replace(
        parameters=[each.replace(annotation=each.empty) for each in parameters], return_annotation=signature.empty
    )
    graph.signature = ", ".join(filter(None, ["self", str(bare)[1:-1]]))
    spelling = {"VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}", "KEYWORD_ONLY": "{0}={0}"}
    graph.forwarded = ", ".join(spelling.get(each.kind.name, "{0}").format(each.name) for each in parameters)

    def visit(source: str, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            if id(item) in recorder.known:
                graph.conditions.append(f"{source} is {recorder.known[id(item)][1].meta['source']}")
            recorder.declare(item, source, "input")
        elif _is_literal(item):
            graph.conditions.append(f"{source} {'is' if isinstance(item, bool | None) else '=='} {item!r}")
        elif isinstance(item, list | tuple | dict):
            kinds = "dict" if isinstance(item, dict) else "(list, tuple)"
            graph.conditions.append(f"isinstance({source}, {kinds}) and len({source}) == {len(item)}")
            for key, part in item.items() if isinstance(item, dict) else enumerate(item):
                visit(f"{source}[{key!r}]", part)
        else:
            raise NotCapturable(f"the argument {source} is a {type(item).__name__}")

    for name, item in bound.arguments.items():
        visit(name, item)
    return args, kwargs


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _is_literal(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_literal, item))
    return type(item) in PLAIN and repr(item) not in ("inf", "-inf", "nan")


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """In eval mode, transformer layers would otherwise become one opaque call."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
