"""Matmuls and their kin, as `einsum` would write them."""

from __future__ import annotations

import string

import torch
from torch import fx

from kopt.synth.graph.ir import arguments, is_call, value

aten = torch.ops.aten

_OUTER = (aten.outer.default, aten.addr.default)
ADDED = (aten.baddbmm.default, aten.addmm.default, aten.addr.default)  # to their first argument
CONTRACTIONS = (
    *(aten.matmul.default, aten.bmm.default, aten.mm.default, aten.mv.default, aten.dot.default),
    *(aten.einsum.default, aten.linalg_vecdot.default, *_OUTER, *ADDED),
)


def equation_of(node: fx.Node) -> tuple[list[str], str, list[fx.Node]]:
    """The letters of each factor's dimensions, those of the result's, and the factors."""
    factors = list(node.args[1] if is_call(node, aten.einsum) else node.args[is_call(node, *ADDED) :][:2])
    ranks = [each.dim() for each in value(factors)]
    if is_call(node, aten.einsum):
        equation = node.args[0].replace(" ", "")
    elif is_call(node, *_OUTER):
        equation = "i,j->ij"
    elif is_call(node, aten.linalg_vecdot):
        labels = string.ascii_lowercase[: max(ranks)]
        equation = f"{labels[-ranks[0] :]},{labels[-ranks[1] :]}->{labels.replace(labels[arguments(node)['dim']], '')}"
    else:
        left, right = ("...ik" if ranks[0] > 1 else "k"), ("...kj" if ranks[1] > 1 else "k")
        equation = f"{left},{right}->...{'i' * (ranks[0] > 1)}{'j' * (ranks[1] > 1)}"
    given, arrow, output = equation.partition("->")
    spare = "".join(each for each in string.ascii_letters if each not in equation)
    counts = [rank - len(labels.replace("...", "")) for rank, labels in zip(ranks, given.split(","), strict=True)]
    batch = spare[: max(counts)]
    inputs = [
        labels.replace("...", batch[len(batch) - count :])
        for labels, count in zip(given.split(","), counts, strict=True)
    ]
    output = output if arrow else "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    return inputs, output.replace("...", batch), factors
