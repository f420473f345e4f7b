"""One call of a Dynamo graph as text, with holes for its tensors and numbers, and what the call does besides."""

from __future__ import annotations

import inspect
import math
import operator
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device)
_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "matmul": "@", "and_": "&"}
_INFIX |= {"or_": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PREFIX = {"neg": "-", "invert": "~"}
# The methods that operators become under a torch function mode, as in torch.export or `with torch.device(...)`.
_METHODS = {name: name for name in ("add", "sub", "mul", "matmul", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge")}
_METHODS |= {"div": "truediv", "remainder": "mod", "add_": "iadd", "sub_": "isub", "mul_": "imul", "div_": "itruediv"}
_METHODS |= {"rsub": "rsub", "floor_divide": "floordiv"}
_SWAPPED = {name: name for name in ("add", "mul", "and_", "or_", "xor", "eq", "ne")}
_SWAPPED |= {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_UPDATES = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul)|.*[^_]_")
# What these do depends on more than the shapes and values of their arguments, or cannot be seen in the graph.
_LEFT_OUT = re.compile(r"(un)?squeeze_|transpose_|t_|swap\w+_|resize\w*_|set_|as_strided\w*|requires_grad_|backward")
_SAMPLERS = ("gumbel_softmax", "rrelu", "fractional_max_pool")
_NAMESPACES = {"torch": torch, "operator": operator}


class Unsupported(Exception):
    """The call stays as it is, between the parts that kernels may replace."""


@dataclass(frozen=True)
class Number:
    value: Any  # an int, a float or a sympy expression
    is_float: bool


Part: TypeAlias = str | fx.Node | Number


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_number(node: fx.Node) -> bool:
    """Whether it gives only sizes or the like, which are known without running anything."""

    def is_known(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return all(map(is_known, value))
        return isinstance(value, _CONSTANTS) or (isinstance(value, SYMBOLIC) and not free_unbacked_symbols(value))

    return is_known(value_of(node))


def expression_of(size: Any) -> Any:
    """A plain number wherever guards have settled it."""
    if not isinstance(size, SYMBOLIC):
        return size
    expression = size.node.expr
    return expression if expression.free_symbols else size.node.pytype(expression)


def symbols_of(expression: Any) -> set[sympy.Symbol]:
    return getattr(expression, "free_symbols", set())


def name_of(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")
    return name.partition(".")[0]


def updated_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that it changes in place."""
    changed: list[fx.Node] = []
    is_update = _UPDATES.fullmatch(re.sub(r"^__(.*)__$", r"\1", name_of(node))) and node.target not in (
        operator.and_,
        operator.or_,
    )
    if is_update or _arguments(node).get("inplace"):
        fx.node.map_arg(node.args[:1], changed.append)
    return changed


def parts_of(node: fx.Node, device: torch.device) -> list[Part]:
    """The pieces of its statement's right side. Raises `Unsupported`."""
    name = name_of(node)
    if _LEFT_OUT.fullmatch(name) or "out" in node.kwargs or _is_random(node):
        raise Unsupported
    emit = _Emitter(device)
    target, args = _as_operator(node)
    if isinstance(target, str):
        return [*emit.value(args[0]), f".{name}", *emit.arguments(args[1:], node.kwargs)]
    if target is getattr and len(args) == 2:
        return [*emit.value(args[0]), f".{args[1]}"]
    name = getattr(target, "__name__", name)
    is_operator = getattr(operator, name, None) is target
    if is_operator and name in ("getitem", "setitem"):
        assigned = [" = ", *emit.value(args[2])] if name == "setitem" else []
        return [*emit.value(args[0]), "[", *emit.index(args[1]), "]", *assigned]
    if is_operator and name in _INFIX:
        if name in _SWAPPED and not (isinstance(args[0], fx.Node) and not is_number(args[0])):
            name, args = _SWAPPED[name], args[::-1]
        return [*emit.value(args[0]), f" {_INFIX[name]} ", *emit.value(args[1])]
    if is_operator and name in _PREFIX:
        return [_PREFIX[name], *emit.value(args[0])]
    return [_qualified(target, name), *emit.arguments(args, node.kwargs)]


def _as_operator(node: fx.Node) -> tuple[Any, tuple]:
    """One form for `a * b`, however Dynamo has recorded it."""
    if node.op == "call_module":
        raise Unsupported
    name = name_of(node)
    is_method = node.op == "call_method" or getattr(torch.Tensor, name, None) is node.target
    is_method |= node.target in (torch.rsub, torch.pow, torch.floor_divide)
    if not is_method or node.kwargs or len(node.args) > 2 + (name == "__setitem__"):
        return node.target, node.args
    name = f"__{_METHODS[name]}__" if name in _METHODS else name.replace("__rdiv", "__rtruediv")
    if name.startswith("__r") and hasattr(operator, f"__{name[3:]}"):
        return getattr(operator, f"__{name[3:]}"), node.args[::-1]
    return (getattr(operator, name, node.target) if name.startswith("__") else node.target), node.args


def _qualified(target: Any, name: str) -> str:
    """Only torch's own functions, which every worker has."""
    own = str(target) if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) else ""
    homes = ["torch", "torch.nn.functional", "operator", "torch.Tensor", getattr(target, "__module__", None) or ""]
    names = [f"torch.ops.{own}"] if own.startswith("aten.") else [] if own else [f"{home}.{name}" for home in homes]
    names += [f"torch.{name.replace('_', '.', 1)}"] if name.startswith(("linalg_", "special_", "fft_")) else []
    for text in names if not isinstance(target, torch._ops.HigherOrderOperator) else ():
        root, *steps = text.split(".")
        found = _NAMESPACES.get(root)
        for step in steps:
            found = getattr(found, step, None)
        if found is target:
            return text
    raise Unsupported


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults, where the function is written in Python."""
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    bound = inspect.signature(node.target).bind_partial(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _is_random(node: fx.Node) -> bool:
    name, given = name_of(node), _arguments(node)

    def argument(place: int, *names: str, default: Any) -> Any:
        positional = node.args[place] if place < len(node.args) else default
        found = next((given[each] for each in names if each in given), positional)
        return expression_of(value_of(found)) if isinstance(found, fx.Node) else found

    if "dropout" in name:
        return argument(1, "p", default=1) != 0 and bool(argument(2, "training", "train", default=True))
    if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        return argument(4, "dropout_p", default=0) != 0 and given.get("training", True)
    if name.startswith(_SAMPLERS):
        return True
    packet: Any = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@dataclass
class _Emitter:
    device: torch.device

    def arguments(self, args: Any, kwargs: Any) -> list[Part]:
        named = [[f"{name}=", *self.value(value)] for name, value in sorted(kwargs.items())]
        return ["(", *_joined([*map(self.value, args), *named]), ")"]

    def index(self, index: Any) -> list[Part]:
        def one(item: Any) -> list[Part]:
            if not isinstance(item, slice):
                return self.value(item)
            bounds = [item.start, item.stop, *([] if item.step is None else [item.step])]
            return _joined([[] if bound is None else self.value(bound) for bound in bounds], ":")

        return _joined(list(map(one, index))) if isinstance(index, tuple) and len(index) > 1 else one(index)

    def value(self, value: Any) -> list[Part]:
        if isinstance(value, fx.Node):
            return self.value(value_of(value)) if is_number(value) else [value]
        if isinstance(value, (tuple, list)):
            inner = _joined(list(map(self.value, value)))
            return ["[", *inner, "]"] if isinstance(value, list) else ["(", *inner, ",)" if len(value) == 1 else ")"]
        if isinstance(value, slice):
            return ["slice", *self.arguments((value.start, value.stop, value.step), {})]
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            return [Number(expression_of(value), isinstance(value, torch.SymFloat))]
        return self.constant(expression_of(value))

    def constant(self, value: Any) -> list[Part]:
        if type(value) is float and (not math.isfinite(value) or repr(value) == "-0.0"):
            return [f'float("{value}")']
        if type(value) in (int, float):
            return [Number(value, type(value) is float)]
        if isinstance(value, torch.device) or value in (self.device.type, str(self.device)):
            if str(value) not in (self.device.type, str(self.device)):
                raise Unsupported
            return ["device"]
        if value is Ellipsis:
            return ["..."]
        if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
            return [str(value)]
        if value is None or type(value) in (bool, str):
            return [repr(value)]
        if value in (bool, int, float):  # as a tensor's type
            return [value.__name__]
        raise Unsupported


def _joined(items: list[list[Part]], separator: str = ", ") -> list[Part]:
    return [part for place, item in enumerate(items) for part in ([separator] * (place > 0) + item)]
