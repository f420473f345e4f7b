"""Concatenations that grow, as those of a dense block do: each is the start of the next, so they can share one tensor.

Until kernels have been chosen, each is a launch with the strides of the longest. Its readers are thus written for the
slice that `concatenation` later gives them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx

from kopt.synth.codegen.formulas import HALVES
from kopt.synth.graph.ir import Graph, arguments, storages, value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.sizes import largest
from kopt.synth.rewrites.layout import channels_last

aten = torch.ops.aten

LARGEST = 2**31 - 2**24  # kernels choose 32-bit addresses from the size of their own part
_VECTOR = 8
_SPACED_CAT = Launcher(
    "spaced_cat",
    """\
def spaced_cat(parts, shape, strides):
    return parts[0].new_empty_strided(shape, strides).copy_(torch.cat(parts, 1))
""",
)


def space_out(graph: Graph) -> None:
    """Takes those along the channels of 16-bit tensors, and makes them channels-last."""
    written = graph.written_storages()
    families: dict[fx.Node, dict[fx.Node, list[fx.Node]]] = defaultdict(dict)
    parts_of: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find(aten.cat.default):
        if _joins_channels(node) and not any(storages(each) & written for each in (node, *node.args[0])):
            first, *others = node.args[0]
            parts = parts_of[node] = [*parts_of.get(first, [first]), *others]
            families[parts[0]][node] = parts
    for family in families.values():
        last = max(family, key=lambda node: len(family[node]))
        whole, strides = family[last], channels_last(value(last)).stride
        members = [node for node, parts in family.items() if parts == whole[: len(parts)]]
        if len(members) < 2 or len(set(whole)) < len(whole) or any(each in parts_of for each in whole):
            continue
        for node in members:
            layout = replace(channels_last(value(node)), stride=strides)
            with graph.before(node):
                graph.replace(node, graph.launch(_SPACED_CAT, family[node], layout.shape, strides, returns=layout))
    graph.refresh()


def is_spaced_cat(node: fx.Node) -> bool:
    return getattr(node.target, "launcher", None) is _SPACED_CAT


def families(graph: Graph) -> list[list[fx.Node]]:
    """The launches that `space_out` added, in order, by the tensor that they can share."""
    found = defaultdict(list)
    for node in filter(is_spaced_cat, graph.launches()):
        found[node.args[0][0]].append(node)
    parts = {first: longest(nodes).args[0] for first, nodes in found.items()}
    return [[each for each in found[first] if each.args[0] == parts[first][: len(each.args[0])]] for first in found]


def longest(nodes: Iterable[fx.Node]) -> fx.Node:
    return max(nodes, key=lambda each: len(each.args[0]))


def longest_reader(part: fx.Node) -> fx.Node | None:
    """If the concatenations of one family are all that read `part`."""
    if part.users and all(map(is_spaced_cat, part.users)) and len({each.args[0][0] for each in part.users}) == 1:
        return longest(part.users)
    return None


def _joins_channels(node: fx.Node) -> bool:
    tensor, parts = value(node), value(node.args[0])
    if tensor.dtype not in HALVES or tensor.dim() not in (4, 5) or arguments(node)["dim"] % tensor.dim() != 1:
        return False
    is_alike = all((each.dtype, each.dim()) == (tensor.dtype, tensor.dim()) for each in parts)
    widths = [each.shape[1] for each in parts] if is_alike else [0]
    return (
        all(isinstance(each, int) and each and each % _VECTOR == 0 for each in widths)
        and 0 < largest(tensor.numel()) < LARGEST
    )
