"""Restates arithmetic on complex tensors as that on their real and imaginary parts, which kernels can read."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, arguments, is_call, nodes_in, storages, value
from kopt.synth.kernels.scan.expressions import RESHAPES
from kopt.synth.kernels.scan.loops import fill_of
from kopt.synth.patterns.contractions import ADDED, CONTRACTIONS, equation_of

aten = torch.ops.aten

_ON_EACH_PART = (
    *(*RESHAPES, aten.select, aten.slice, aten.narrow, aten.transpose, aten.permute, aten.expand, aten.mT),
    *(aten.clone, aten.contiguous, aten.neg, aten.sum.dim_IntList, aten.stack, aten.cat, aten.flip),
)

Parts = tuple[Any, Any]  # tensors or numbers. A real one has None for its second part.


def split_complex_numbers(graph: Graph) -> None:
    parts: dict[fx.Node, Parts] = {}
    written = graph.written_storages()
    for node in graph.nodes:
        if is_call(node, aten.real, aten.imag) and node.args[0] in parts and not storages(node) & written:
            node.replace_all_uses_with(parts[node.args[0]][is_call(node, aten.imag)])
        elif _is_complex(node) and not any(storages(each) & written for each in (node, *node.all_input_nodes)):
            with graph.before(node.next):
                known = all(each in parts for each in node.all_input_nodes if _is_complex(each))
                if found := known and _Split(graph, parts).call(node):
                    whole = graph.call(aten.complex.default, *found)
                    node.replace_all_uses_with(whole)
                    parts[whole] = found
                elif not value(node).is_conj():
                    parts[node] = graph.call(aten.real.default, node), graph.call(aten.imag.default, node)
    if parts:
        graph.prune()
        graph.refresh()


def _is_complex(node: fx.Node) -> bool:
    return torch.is_tensor(tensor := node.meta.get("val")) and tensor.dtype == torch.complex64


class _Split:
    def __init__(self, graph: Graph, parts: dict[fx.Node, Parts]) -> None:
        self.graph, self.parts = graph, parts

    def call(self, node: fx.Node) -> Parts | None:
        """None if there is no rule, or if a part would have another shape or type than it should."""
        found = self._by_rule(node)
        wanted = value(node).shape, torch.float32
        return found if found and all((each.shape, each.dtype) == wanted for each in value(list(found))) else None

    def _by_rule(self, node: fx.Node) -> Parts | None:
        call, tensor = self.graph.call, value(node)
        if fill_of(node) == 0:
            zeros = (list(tensor.shape),), {"dtype": torch.float32, "device": tensor.device}
            return call(aten.zeros.default, *zeros[0], **zeros[1]), call(aten.zeros.default, *zeros[0], **zeros[1])
        if is_call(node, aten.complex.default):
            return node.args
        if is_call(node, aten.to.dtype) and value(node.args[0]).is_floating_point():
            real = call(aten.to.dtype, node.args[0], torch.float32)
            return real, call(aten.zeros_like.default, real)
        if is_call(node, *_ON_EACH_PART) and all(map(_is_complex, nodes_in(node.args))):
            if arguments(node).get("dtype") is not None:
                return None
            sides = (fx.node.map_arg(node.args, lambda x, at=at: self.parts[x][at]) for at in (0, 1))
            real, imaginary = (call(node.target, *each, **node.kwargs) for each in sides)
            return real, imaginary
        if is_call(node, aten.conj, aten._conj):
            real, imaginary = self._of(node.args[0])
            return real, call(aten.neg.default, imaginary)
        if is_call(node, aten.exp.default, aten.polar.default):
            size, angle = node.args if is_call(node, aten.polar) else self._of(node.args[0])
            size = size if is_call(node, aten.polar) else call(aten.exp.default, size)
            cos, sin = call(aten.cos.default, angle), call(aten.sin.default, angle)
            return call(aten.mul.Tensor, size, cos), call(aten.mul.Tensor, size, sin)
        if is_call(node, aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            (a, b), (c, d) = map(self._of, node.args)
            return call(node.target, a, c), self._combined(node.target, b, d)
        if is_call(node, aten.mul.Tensor):
            return self._product(lambda x, y: call(aten.mul.Tensor, x, y), *node.args)
        if is_call(node, *CONTRACTIONS) and not is_call(node, *ADDED, aten.linalg_vecdot):
            inputs, output, factors = equation_of(node)
            equation = f"{','.join(inputs)}->{output}"
            if len(factors) == 2:
                return self._product(lambda x, y: call(aten.einsum.default, equation, [x, y]), *factors)
        return None

    def _of(self, item: Any) -> Parts:
        if isinstance(item, complex):
            return item.real, item.imag
        return self.parts.get(item, (item, None)) if isinstance(item, fx.Node) else (item, None)

    def _product(self, times: Any, left: Any, right: Any) -> Parts:
        (a, b), (c, d) = self._of(left), self._of(right)
        ac, bd, ad, bc = (None if x is None or y is None else times(x, y) for x, y in ((a, c), (b, d), (a, d), (b, c)))
        return self._combined(aten.sub.Tensor, ac, bd), self._combined(aten.add.Tensor, ad, bc)

    def _combined(self, operator: Any, left: Any, right: Any) -> Any:
        if left is not None:
            return left if right is None else self.graph.call(operator, left, right)
        is_negated = operator is aten.sub.Tensor
        return self.graph.call(aten.neg.default, right) if is_negated and isinstance(right, fx.Node) else right
