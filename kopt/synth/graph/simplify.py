"""Removes calls that change nothing, and calls that repeat an earlier one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from kopt.synth.graph.ir import Graph, arguments, is_call, is_random, is_view, reads_data, storages, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.running import HOST, run, steps_to
from kopt.synth.graph.shapes import layout_key
from kopt.synth.graph.sizes import expression_of

aten = torch.ops.aten

CASTS = (aten.to, aten._to_copy, aten.type_as)
_COPIES = (*CASTS, aten.clone, aten.contiguous)
_RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten._unsafe_view)
_NEUTRAL = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.add: 0, aten.sub: 0}
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def simplify(graph: Graph) -> None:
    """Memory that is written in place is left alone, and no result comes to share memory that it did not."""
    written = graph.written_storages()
    returned = {key for node in graph.output.all_input_nodes for key in storages(node)}
    changing = {node for node in graph.nodes if storages(node) & written}
    left_alone = changing.union(*(node.users for node in changing))
    shareable = {node for node in graph.nodes if not storages(node) & returned}
    earlier: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node in left_alone or is_random(node) or reads_data(node):
            continue
        if isinstance(node.target, Launch):
            continue
        if is_shareable := node in shareable:
            _skip_steps(node)
        graph.refresh([node])
        same = _unchanged_source(node, is_shareable)
        if same is None and is_shareable and not is_call(node, *_UNSET):
            same = earlier.setdefault((node.target, _frozen(node.args), _frozen(sorted(node.kwargs.items()))), node)
        if same is not None and same is not node:
            node.replace_all_uses_with(same)
    graph.prune()
    graph.refresh()


def fold_scalars(graph: Graph) -> None:
    """Works out constants such as `torch.sqrt(torch.tensor(64.0))`, which would be host code that no graph replays."""
    written, folded = graph.written_storages(), set[fx.Node]()
    for node in graph.nodes[:-1]:
        tensor = value(node)
        is_scalar = torch.is_tensor(tensor) and tensor.dim() == 0 and tensor.is_cpu and node.op == "call_function"
        is_known = is_scalar and not is_call(node, *_UNSET) and not graph.varies_by_itself(node, written)
        if is_known and folded.issuperset(node.all_input_nodes):
            folded.add(node)
    for node in sorted(folded):
        users = [user for user in node.users if user not in folded]
        results: list[Any] = [value(user) if user.op != "output" else None for user in users]
        is_on_device = all(torch.is_tensor(each) and each.device.type == graph.device.type for each in results)
        if users and is_on_device and (node.all_input_nodes or graph.device.type != "cpu"):
            with _disable_current_modes():
                number = run(graph, steps_to(node), {}, {}, HOST).item()
            with graph.before(node):
                constant = graph.call(aten.full.default, [], number, dtype=value(node).dtype, device=graph.device)
            node.replace_all_uses_with(constant, delete_user_cb=users.__contains__)


def _skip_steps(node: fx.Node) -> None:
    """Reads past a call that this one undoes or makes needless."""
    if is_call(node, aten.cat):
        # An empty cache is often a tensor of shape (0,), which `cat` takes beside any other.
        parts = [each for each in node.args[0] if value(each).numel() != 0 or value(each).dtype != value(node).dtype]
        node.update_arg(0, parts or node.args[0])
    source: Any = node.args[0] if node.args else None
    while is_call(node, aten.reshape) and is_call(source, *_RESHAPES):
        source = source.args[0]
        node.update_arg(0, source)
    if is_call(node, aten.to.dtype) and is_call(source, *CASTS) and _is_lossless(source):
        node.update_arg(0, source.args[0])


def _is_lossless(cast: fx.Node) -> bool:
    before, after = value(cast.args[0]), value(cast)
    is_wider = before.is_floating_point() and after.is_floating_point() and before.itemsize < after.itemsize
    return is_wider and before.device == after.device and before.stride() == after.stride()


def _unchanged_source(node: fx.Node, may_share: bool) -> fx.Node | None:
    """An earlier tensor with the same values in the same layout, from which this call comes."""
    if not isinstance(value(node), torch.Tensor) or not node.args:
        return None
    source = node.args[0]
    if is_call(node, aten.cat) and len(source) == 1:
        source = source[0]
    elif not is_call(node, *_COPIES, *_RESHAPES) and not _has_neutral_operand(node):
        return _same_view(node) if is_view(node) else None
    if not isinstance(source, fx.Node) or not isinstance(value(source), torch.Tensor):
        return None
    return source if (may_share or is_view(node)) and _is_laid_out_alike(value(source), value(node)) else None


def _same_view(view: fx.Node) -> fx.Node | None:
    """Such as a transpose's transpose, or a slice that takes everything."""
    source, found = view, None
    while is_view(source) and len(source.all_input_nodes) == 1 and source.op == "call_function":
        [source] = source.all_input_nodes
        tensor = value(source)
        if isinstance(tensor, torch.Tensor) and layout_key(tensor) == layout_key(value(view)):
            is_plain = not any(each.is_conj() or each.is_neg() for each in (tensor, value(view)))
            found = source if is_plain else found
    return found


def _has_neutral_operand(node: fx.Node) -> bool:
    if is_call(node, aten.pad, aten.constant_pad_nd):
        return all(type(each) is int and each == 0 for each in node.args[1])
    neutral = _NEUTRAL.get(getattr(node.target, "overloadpacket", None))
    if neutral is None or len(node.args) != 2 or type(node.args[1]) not in (int, float):
        return False
    return node.args[1] == neutral and arguments(node).get("rounding_mode") is None


def _is_laid_out_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.device, first.dim()) != (second.dtype, second.device, second.dim()):
        return False
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.shape == second.shape and all(size == 1 or one == other for size, one, other in axes)


def _frozen(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_frozen, item))
    return type(item), repr(item) if isinstance(item, float) else expression_of(item)  # 0.0 is not -0.0
