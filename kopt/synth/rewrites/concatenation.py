"""Kernels write their results straight into the concatenation that would have copied them.

A recipe takes part by giving its result the layout that `layout_for` names, and by making it the one output of
a generated launcher. That then takes a slice of the whole in place of allocating.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from kopt.synth.codegen.host import Generated
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.graph.launcher import Launch, Launcher
from kopt.synth.graph.specs import TensorSpec, dtype_of, spec_of
from kopt.synth.rewrites import growing

aten = torch.ops.aten


_COPY = """\
def copy_part(part, whole, dim, start):
    whole.narrow(dim, start, part.shape[dim]).copy_(part)
"""


def layout_for(result: fx.Node) -> TensorSpec:
    """The result's own layout, or the one that it has as part of the concatenation that alone reads it."""
    own, whole = spec_of(value(result)), only_user(result)
    if longest := growing.longest_reader(result):
        return replace(own, stride=value(longest).stride())
    if whole is None or not is_call(whole, aten.cat) or whole.args[0].count(result) != 1:
        return own
    is_alike = all((each.dtype, each.dim()) == (dtype_of(own), len(own.shape)) for each in value(whole.args[0]))
    is_large = 4 * value(result).numel() * len(whole.args[0]) >= value(whole).numel()
    return (
        replace(own, stride=value(whole).stride())
        if is_alike and is_large and value(whole).numel() < growing.LARGEST
        else own
    )


def is_assembled_in_place(node: fx.Node) -> bool:
    """Whether it is a concatenation that will need no copy."""
    return is_call(node, aten.cat) and all(_can_write_in_place(part, node) for part in node.args[0])


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(aten.cat):
        direct = [part for part in node.args[0] if _can_write_in_place(part, node)]
        if direct:
            _assemble(graph, [node], direct, arguments(node)["dim"] % value(node).dim())
    for family in growing.families(graph):
        longest = growing.longest(family)
        _assemble(graph, family, [part for part in longest.args[0] if _can_write_in_place(part, longest)], 1)


def _can_write_in_place(part: fx.Node, whole: fx.Node) -> bool:
    launch = part.target
    is_own = whole in (growing.longest_reader(part), only_user(part))
    if not isinstance(launch, Launch) or part.meta.get("once") or not is_own:
        return False
    is_laid_out = launch.returns == layout_for(part) and value(part).stride() == value(whole).stride()
    host = launch.launcher.host if isinstance(launch.launcher, Generated) else None
    is_single = whole.args[0].count(part) == 1 and host is not None and len(host.outputs) == 1
    return is_laid_out and is_single and value(part).dtype == value(whole).dtype


def _assemble(graph: Graph, nodes: list[fx.Node], direct: list[fx.Node], dim: int) -> None:
    """Each of the concatenations is the start of the longest."""
    node = growing.longest(nodes)
    layout = spec_of(value(node))
    with graph.before(min(direct + nodes)):
        whole = graph.call(
            aten.empty_strided.default, layout.shape, layout.stride, dtype=dtype_of(layout), device=graph.device
        )
    start = 0
    for part in node.args[0]:
        if not value(part).numel():
            continue
        if part in direct:
            mutates = (*part.target.mutates, len(part.args))
            with graph.before(part):
                writer = part.target.launcher.host.writing_into(dim)
                graph.launch(writer, *part.args, whole, start, returns=None, mutates=mutates)
        else:
            with graph.before(min(each for each in nodes if part in each.args[0])):
                graph.launch(Launcher("copy_part", _COPY), part, whole, dim, start, returns=None, mutates=[1])
        start += value(part).shape[dim]
    for each in nodes:
        with graph.before(each):
            own = whole if each is node else graph.call(aten.narrow.default, whole, dim, 0, value(each).shape[dim])
        graph.replace(each, own, absorbed=direct)
    graph.remove(*direct)
