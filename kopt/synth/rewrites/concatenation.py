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

aten = torch.ops.aten


_LARGEST = 2**31 - 2**24  # kernels choose 32-bit addresses from the size of their own part
_COPY = """\
def copy_part(part, whole, dim, start):
    whole.narrow(dim, start, part.shape[dim]).copy_(part)
"""


def layout_for(result: fx.Node) -> TensorSpec:
    """The result's own layout, or the one that it has as part of the concatenation that alone reads it."""
    own, whole = spec_of(value(result)), only_user(result)
    if whole is None or not is_call(whole, aten.cat) or whole.args[0].count(result) != 1:
        return own
    is_alike = all((each.dtype, each.dim()) == (dtype_of(own), len(own.shape)) for each in value(whole.args[0]))
    is_large = 4 * value(result).numel() * len(whole.args[0]) >= value(whole).numel()
    return (
        replace(own, stride=value(whole).stride()) if is_alike and is_large and value(whole).numel() < _LARGEST else own
    )


def is_assembled_in_place(node: fx.Node) -> bool:
    """Whether it is a concatenation that will need no copy."""
    return is_call(node, aten.cat) and all(_can_write_in_place(part, node) for part in node.args[0])


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(aten.cat):
        direct = [part for part in node.args[0] if _can_write_in_place(part, node)]
        if direct:
            _assemble(graph, node, direct)


def _can_write_in_place(part: fx.Node, whole: fx.Node) -> bool:
    launch = part.target
    if not isinstance(launch, Launch) or part.meta.get("once") or only_user(part) is not whole:
        return False
    is_laid_out = launch.returns == layout_for(part) and value(part).stride() == value(whole).stride()
    host = launch.launcher.host if isinstance(launch.launcher, Generated) else None
    is_single = arguments(whole)["tensors"].count(part) == 1 and host is not None and len(host.outputs) == 1
    return is_laid_out and is_single and value(part).dtype == value(whole).dtype


def _assemble(graph: Graph, node: fx.Node, direct: list[fx.Node]) -> None:
    layout = spec_of(value(node))
    dim = arguments(node)["dim"] % len(layout.shape)
    with graph.before(min(direct)):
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
                writer = part.target.launcher.host.writing_into(dim, start)
                graph.launch(writer, *part.args, whole, returns=None, mutates=mutates)
        else:
            with graph.before(node):
                graph.launch(Launcher("copy_part", _COPY), part, whole, dim, start, returns=None, mutates=[1])
        start += value(part).shape[dim]
    graph.replace(node, whole, absorbed=direct)
    graph.remove(*direct)
