"""Gives stages to the small calls that are left among a model's layers: tables of angles, masks, copies, pooling.

Without them a seed would have to wait for the compiler, whose kernels cannot start while the one before them ends.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.elements import indices
from kopt.synth.elements.reader import Unreadable
from kopt.synth.elements.values import loads_in
from kopt.synth.graph.ir import is_view, storages, value
from kopt.synth.graph.sizes import depends_on_data, is_fixed, typical
from kopt.synth.kernels.layers.fusion import Fusion, Held, digits_of
from kopt.synth.kernels.layers.planning import Plan, readers_of
from kopt.synth.kernels.layers.stages import Part, Stage, is_read_across, tensors_in
from kopt.synth.kernels.layers.sums import SummingReader, terms_in

_MOST_PARTS = 4
_SMALL = 2**16  # elements, which may be read in any order


def add_leftovers(plan: Plan, launches: Collection[fx.Node]) -> None:
    """For what these launches read and what the module returns, where no other recipe has a kernel to put it in."""
    last: Stage | None = None
    for node in plan.graph.nodes:
        if node._erased or not _is_left(plan, node, launches) or (fusion := _fusion_of(plan, node, launches)) is None:
            continue
        operations = [operation_of(each) for each in fusion.reader.inlined]
        reads = tensors_in([fusion.held[node].value])
        if last and len(last.parts) < _MOST_PARTS and plan.are_ready(reads, last.node):
            last.parts.append(fusion.part)
            last.operations += operations
            plan.commit(last, [fusion], last.node)
        elif plan.are_ready(reads, node):
            last = Stage(operations, [fusion.part])
            plan.commit(last, [fusion], node)


def _is_left(plan: Plan, node: fx.Node, launches: Collection[fx.Node]) -> bool:
    tensor = node.meta.get("val")
    if not isinstance(node.target, torch._ops.OpOverload) or not torch.is_tensor(tensor) or is_view(node):
        return False
    is_matrix = tensor.dtype in FLOATS and tensor.dim() > 1 and not any(map(depends_on_data, tensor.shape))
    if not is_matrix or tensor.numel() == 0 or tensor.device != plan.graph.device or storages(node) & plan.written:
        return False
    readers = readers_of(node)
    return all(each in launches or each.op == "output" for each in readers) and not plan.graph.is_weight(node)


def _fusion_of(plan: Plan, node: fx.Node, launches: Collection[fx.Node]) -> Fusion | None:
    """Its rows are counted as they lie in memory, so that the result keeps its layout."""
    graph, tensor = plan.graph, value(node)
    order = indices.memory_order(tensor.shape, tensor.stride())
    sizes = [tensor.shape[dim] for dim in order or () if indices.count_of(tensor.shape[dim]) != 1]
    if order is None or not sizes or not is_fixed(sizes[-1]):
        return None
    part = Part(indices.product(sizes[:-1]), sizes[-1])
    position = indices.index_at(part.row * part.width + part.column, tensor.shape, order)
    reader = SummingReader(graph, lambda each: not graph.is_weight(each), indices.product(sizes))
    try:
        content = reader.element(node, position)
    except Unreadable:
        return None

    def is_settled(each: fx.Node) -> bool:
        is_own = each in launches or any(source in launches for source in each.args[:1] if is_view(each))
        return is_own or each.op == "placeholder" or graph.is_weight(each) or not value(each).is_floating_point()

    reads = tensors_in([content])
    terms = max((each.block for each in terms_in([content])), default=1)
    is_slow = typical(tensor.numel()) * terms > _SMALL and any(map(is_read_across, loads_in([content])))
    if node not in reader.inlined or is_slow or not all(map(is_settled, reads)) or digits_of(position, part) is None:
        return None
    return Fusion(part, {node: Held(position, content, node)}, reader, {}, lambda _: False)
