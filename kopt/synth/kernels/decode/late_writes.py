"""The caches are written last, by one launch. Attention only sets the newest key and value aside.

The guard must have checked the module before anything is changed. So its check now runs while the device works.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.uses import Use
from kopt.synth.graph.ir import Graph, is_view, storages, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import Size
from kopt.synth.kernels.decode import attention_kernels as kernels
from kopt.synth.kernels.decode.caches import Append

_MOST = 96  # a kernel's arguments must fit in 4 KiB


@dataclass(frozen=True)
class LateWrite:
    caches: tuple[fx.Node, fx.Node]
    layouts: tuple[tuple[Size, ...], ...]  # of those, as the attention's kernel takes them
    rows: fx.Node  # for each sequence and head, the key and then the value
    places: fx.Node
    sizes: tuple[int, int, int]  # the heads, and the features of a key and of a value


def can_wait(graph: Graph, appends: Sequence[Append], attention: fx.Node) -> bool:
    """Whether they update caches that outlast the call, and that nothing else touches after the attention."""
    if not appends or not all(each.is_in_place and each.old.tensor.op == "placeholder" for each in appends):
        return False
    targets = [each.call.args[0] for each in appends]
    memory = set().union(*map(storages, targets))
    node = attention
    while (node := node.next).op != "output":
        shared = [each for each in node.all_input_nodes if storages(each) & memory]
        if shared and not is_view(node) and not all(_are_apart(each, own) for each in shared for own in targets):
            return False
    return True


def _are_apart(first: fx.Node, second: fx.Node) -> bool:
    """As two layers' parts of one tensor are."""
    tensors = value([first, second])
    if not storages(first) & storages(second):
        return True
    if not all(map(torch.is_tensor, tensors)) or tensors[0].dtype != tensors[1].dtype:
        return False
    starts = [each.storage_offset() for each in tensors]
    spans = [sum((size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True)) for each in tensors]
    if sizes_in([starts, spans]):
        return False
    return bool(starts[0] + spans[0] < starts[1] or starts[1] + spans[1] < starts[0])


def write_last(graph: Graph, writes: Sequence[LateWrite]) -> None:
    groups: dict[str, list[LateWrite]] = defaultdict(list)
    for each in writes:
        strides = [layout[1:] for layout in each.layouts]
        groups[repr((strides, each.sizes, value(each.rows).shape, value(each.rows).dtype))].append(each)
    for alike in groups.values():
        for start in range(0, len(alike), _MOST):
            with graph.before(graph.output):
                _launch(graph, alike[start : start + _MOST])


def _launch(graph: Graph, writes: Sequence[LateWrite]) -> None:
    first, use = writes[0], Use("update_caches", "Stores each layer's newest key and value.")
    layers: list[tuple[Any, ...]] = []
    for each in writes:
        tensors = (*each.caches, each.rows, each.places)
        for tensor, name in zip(tensors, ("keys", "values", "rows", "places"), strict=True):
            use.operand(tensor, name)
        layers.append((*tensors, *(layout[0] for layout in each.layouts)))
    heads, depth, width = first.sizes
    kernel = use.kernel(
        kernels.store_newest,
        layers=tuple(layers),
        layouts=tuple((0, *layout[1:]) for layout in first.layouts),
        heads=heads,
        depth=depth,
        width=width,
        BLOCK=power_of_two(max(depth, width)),
    )
    use.call(kernels.launch_store_newest, kernel=kernel, programs=value(first.rows).shape[0], layers=len(writes))
    use.launch(graph, mutates=[cache for each in writes for cache in each.caches])
