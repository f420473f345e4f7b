"""Records the ATen calls that code makes on fake tensors.

In inference mode, composite operators (linear, conv2d, gru, layer_norm) reach a dispatch mode whole, which is the
level at which recipes match.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from kopt.synth.graph.effects import NotCapturable
from kopt.synth.graph.host_values import ListedIndices
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.normalise import pure_form
from kopt.synth.graph.running import values_of_constant
from kopt.synth.graph.shapes import infer, inner_operators, leaves_of
from kopt.synth.graph.shortcuts import answer_without_data
from kopt.synth.graph.sizes import SYMBOLIC, Formula, depends_on_data, is_fixed
from kopt.synth.graph.skips import answer_for_busy_expert, count_of_bins, count_of_listed, follows_routing
from kopt.synth.graph.state import fake

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS_IN_PLACE = (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)
_TENSOR = torch.tensor  # which is patched while a module is traced
_LARGEST_CONSTANT = 4096  # elements; a constant is written out in the candidate's source


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, task_globals: dict[str, Any]) -> None:
        super().__init__()
        self.graph = graph
        self._global_names = {id(item): name for name, item in task_globals.items() if isinstance(item, torch.Tensor)}
        self._known: dict[int, tuple[torch.Tensor, fx.Node]] = {}  # holding the tensor keeps its id unique
        self._drawn: dict[Any, fx.Node] = {}  # for each symbol that depends on the data, the node that gives it

    def declare(self, tensor: torch.Tensor, source: str, kind: str, name: str = "") -> fx.Node:
        if id(tensor) not in self._known:
            node = self.graph.fx.placeholder(re.sub(r"\W+", "_", name or source.removeprefix("self.")).strip("_"))
            node.meta.update(source=source, kind=kind)
            self._bind(tensor, node)
        return self._known[id(tensor)][1]

    def adopt(self, node: fx.Node) -> None:
        """Lets the recorded calls read a tensor that the graph already has."""
        self._known[id(value(node))] = (value(node), node)

    def nodes_of(self, tree: Any) -> Any:
        """Tensors become nodes, and so do numbers that depend on the data. Other free sizes stay as they are."""
        return fx.node.map_aggregate(tree, self._argument)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (*_DROPOUTS, *_DROPOUTS_IN_PLACE, aten.detach_):
            return args[0]
        if func.namespace == "prim":  # it asks for a device or a layout
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return self._reshape_in_place(func, *args, **kwargs)
        if func is aten.is_nonzero.default:
            item = self.__torch_dispatch__(aten.item.default, types, args)
            item = item != 0 if isinstance(item, torch.SymInt) else item
            return self._decided(item) if isinstance(item, torch.SymBool) else bool(item)
        if func is aten.item.default and args[0].dtype == torch.bool and id(args[0]) in self._known:
            with _disable_current_modes():
                if (answer := answer_without_data(self.graph, self._node_of(args[0]))) is not None:
                    return answer
        if func is aten.item.default and args[0].dtype == torch.int64 and id(args[0]) in self._known:
            with _disable_current_modes():
                self.graph.forget_writers()
                numbers = values_of_constant(self.graph, self._node_of(args[0]), self.graph.written_storages())
                if len(numbers) == 1:  # such as the number of an expert, taken from a range
                    return int(numbers[0])
        if func is aten.bincount.default and (counts := self._count_choices(*args, **kwargs)) is not None:
            return counts
        if autocast := _autocast_within(func, args, kwargs):
            with autocast, self:
                return func.decompose(*args, **kwargs)
        result = infer(func, args, kwargs)
        drawn = self.graph.sizes.take_drawn()
        if not func._schema.is_mutable and not drawn and not any(map(torch.is_tensor, leaves_of(result))):
            return result
        if func is aten.lift_fresh.default:
            self._bind(result, self._node_of(args[0]))
        elif func._schema.is_mutable or not args or result is not args[0]:
            self._record(func, args, kwargs, result, drawn)
        return result

    def to_list(self, tensor: torch.Tensor) -> Any:
        """One wait for the device, where a fake tensor's own `tolist` would record one an element."""
        if (count := self._count_of_listed(tensor)) is not None:
            return list(range(count)) if tensor.dim() == 1 else [[each] for each in range(count)]
        if tensor.dim() == 1 and tensor.dtype == torch.int64 and depends_on_data(tensor.shape[0]):
            return ListedIndices(tensor)
        if tensor.dim() != 1:
            return tensor.item() if tensor.dim() == 0 else [self.to_list(row) for row in tensor]
        with _disable_current_modes(), self.graph.fake_mode:
            numbers = [row.item() for row in tensor]
        self._record(torch.Tensor.tolist, (tensor,), {}, numbers, self.graph.sizes.take_drawn())
        return numbers

    def to_numpy(self, tensor: torch.Tensor) -> np.ndarray:
        """Counts that the host reads, as Python's numbers."""
        if tensor.dtype != torch.int64 or tensor.dim() != 1:
            raise NotCapturable("forward computes with NumPy")
        return np.fromiter(self.to_list(tensor), object)

    def rows_of(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        if (count := self._count_of_listed(tensor)) is not None:
            tensor = torch.arange(count, dtype=tensor.dtype, device=tensor.device).view(count, *tensor.shape[1:])
        return torch.Tensor.__iter__(tensor)

    def answer(self, question: torch.SymBool) -> bool:
        """Only the model's own Python may be told that an expert is busy, and no operator that infers a shape."""
        return self._decided(question) if _get_current_dispatch_mode() is self else question.node.bool_()

    def counts_tokens(self, number: torch.SymInt) -> bool:
        """Whether it follows from a router's choices."""
        drawn = [self._drawn[each] for each in number.node.expr.free_symbols if each in self._drawn]
        return bool(drawn) and all(map(follows_routing, drawn))

    def _decided(self, question: torch.SymBool) -> bool:
        if depends_on_data(question):
            with _disable_current_modes():
                if (answer := answer_for_busy_expert(self.graph, question.node.expr, self._drawn)) is not None:
                    return answer
        return question.node.bool_()

    def _count_choices(self, ids: torch.Tensor, weights: Any = None, minlength: int = 0) -> torch.Tensor | None:
        """`bincount` waits for the device to learn its length, which is known for a router's choices."""
        if weights is not None or ids.dtype != torch.int64 or ids.dim() != 1 or id(ids) not in self._known:
            return None
        with _disable_current_modes():
            count = count_of_bins(self.graph, self._node_of(ids), minlength)
        with self:
            return None if count is None else ids.new_zeros(count).scatter_add(0, ids, torch.ones_like(ids))

    def _count_of_listed(self, tensor: torch.Tensor) -> int | None:
        is_list = tensor.dim() in (1, 2) and depends_on_data(tensor.shape[0]) and id(tensor) in self._known
        with _disable_current_modes():
            return count_of_listed(self.graph, self._node_of(tensor)) if is_list else None

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any, drawn: list[Any]) -> None:
        node = self.graph.fx.call_function(func, self.nodes_of(tuple(args)), self.nodes_of(kwargs))
        node.meta["given"] = [func, *leaves_of((args, kwargs))]
        if drawn:
            node.meta["reads_data"] = True
        self._bind(result, node, drawn)

    def _reshape_in_place(self, func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`unsqueeze_` and its like are recorded as the views that they amount to."""
        source, view = self._node_of(tensor), aten.transpose.int if func is aten.transpose_.default else pure_form(func)
        if view is None or source.op == "placeholder":
            raise NotCapturable(f"forward changes a tensor's shape in place, with {func}")
        source.meta["val"] = infer(aten.alias.default, (tensor,), {})
        infer(func, (tensor, *args), kwargs)
        self._bind(tensor, self.graph.fx.call_function(view, (source, *args), kwargs))
        return tensor

    def _bind(self, result: Any, node: fx.Node, drawn: Any = ()) -> None:
        node.meta["val"] = result
        if isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._bind(part, self.graph.fx.call_function(operator.getitem, (node, index)), drawn)
        elif isinstance(result, SYMBOLIC):
            self._drawn.update(dict.fromkeys(result.node.expr.free_symbols.intersection(drawn), node))
        elif isinstance(result, torch.Tensor):
            self._known[id(result)] = (result, node)
            for dim, size in enumerate(result.shape if drawn else ()):
                if not is_fixed(size) and size.node.expr in drawn and size.node.expr not in self._drawn:
                    self._drawn[size.node.expr] = self.graph.fx.call_function(aten.sym_size.int, (node, dim))
                    self._drawn[size.node.expr].meta["val"] = size

    def _argument(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._node_of(item)
        if not isinstance(item, SYMBOLIC):
            return item
        if is_fixed(item):
            return item.node.pytype(item.node.expr)
        return self._number(item) if depends_on_data(item) else item

    def _number(self, number: Any) -> fx.Node:
        expression = number.node.expr
        given = {**{size.node.expr: size for size in self.graph.sizes.free.values()}, **self._drawn}
        symbols = sorted(expression.free_symbols, key=str)
        if not all(symbol in given for symbol in symbols):
            raise NotCapturable("forward computes with a size that depends on the data, and that no tensor has")
        if expression in given and not isinstance(value(given[expression]), torch.SymBool):
            return given[expression]
        node = self.graph.fx.call_function(Formula(expression, tuple(symbols)), tuple(map(given.get, symbols)))
        node.meta["val"] = number
        return node

    def _node_of(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        if name := self._global_names.get(id(tensor)):
            node = self.declare(tensor, f'globals()["{name}"]', "state")
            node.meta["val"] = fake(tensor, self.graph.fake_mode, self.graph.device)
            return node
        if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.numel() > _LARGEST_CONSTANT:
            raise NotCapturable("forward reads a tensor that is neither an argument nor an attribute of the module")
        with _disable_current_modes():
            content = tensor.tolist()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        if tensor.dim() == 0:
            node = self.graph.call(aten.full.default, [], content, **options)
        else:
            node = self.graph.call(_TENSOR, content, **options)
        self._known[id(tensor)] = (tensor, node)
        return node


def _autocast_within(func: Any, args: Any, kwargs: Any) -> torch.autocast | None:
    """Autocast passes over some composite operators, and casts inside them. Those cannot be recorded whole."""
    device = next((each.device.type for each in leaves_of(args) if torch.is_tensor(each)), "")
    if device not in ("cpu", "cuda"):
        return None
    with torch._C._RestorePythonTLSSnapshot():
        if not torch.is_autocast_enabled(device):
            return None
    key = f"Autocast{device.upper()}"

    def is_cast(operator: Any) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    if func.is_view or any(is_cast(each) for each in overloads if torch._C._dispatch_has_kernel(each.name())):
        return None
    if not any(map(is_cast, inner_operators(func, args, kwargs))):
        return None
    return torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)
