"""Names a lifted kernel after the calls that it fuses, and says so in its docstring."""

from __future__ import annotations

import ast
import math
import re

import torch
from torch import fx

from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.uses import fused_name, fusion_summary
from kopt.synth.graph.ir import is_call, is_view, value
from kopt.synth.graph.shapes import ATTENTIONS, CONVOLUTIONS, MATMULS
from kopt.synth.graph.sizes import typical
from kopt.synth.inductor.inductor import Generated
from kopt.synth.inductor.kernel import Kernel

_ORIGINS = re.compile(r"Source Nodes: \[(.*?)\].*\n(?:#.*\n)*(\w+) = async_compile")
_TELLING = ("loss", "norm", "softmax", "pool2d", "mean", "var", "sum", "max", "embedding")  # the most first
_MOST_LISTED = 16


def origins_of_kernels(generated: Generated) -> dict[str, list[fx.Node]]:
    """The calls that Inductor lists above each kernel, in the graph's order."""
    found = _ORIGINS.findall(generated.code)
    nodes = generated.nodes
    return {kernel: sorted(nodes[name] for name in names.split(", ") if name in nodes) for names, kernel in found}


def name_kernel(kernel: Kernel, origins: list[fx.Node], program: Program) -> None:
    calls = _own_calls(kernel, origins)
    beside = [node for node in origins if is_call(node, *MATMULS, *CONVOLUTIONS)]
    is_alone = all(is_view(node) for node in calls)
    if is_alone and kernel.kind == "pointwise":
        operations = ["bias" if beside and _reads_two(kernel) else "copy"]
    else:
        operations = [operation_of(node) for node in (origins if is_alone else calls) if not is_view(node)] or ["sum"]
    main = next((each for ending in _TELLING for each in operations if each.endswith(ending)), "")
    name = fused_name([each for each in operations if each != "to"] or operations, main)
    kernel.name = kernel.function.name = program.name(name)
    listed = operations if len(operations) <= _MOST_LISTED else list(dict.fromkeys(operations))
    kernel.function.body.insert(0, ast.Expr(ast.Constant(fusion_summary(listed))))


def _reads_two(kernel: Kernel) -> bool:
    return sum(name.startswith("in_") for name in kernel.passed) > 1


def _own_calls(kernel: Kernel, origins: list[fx.Node]) -> list[fx.Node]:
    """Inductor also lists the library call beside a kernel, and whatever makes that call's other arguments."""
    calls = [node for node in origins if not is_call(node, *MATMULS, *CONVOLUTIONS, *ATTENTIONS)]
    whole = math.prod(axis.size for axis in kernel.axes.values())
    rows = math.prod(axis.size for prefix, axis in kernel.axes.items() if not prefix.startswith("r"))
    own: set[fx.Node] = set()
    for node in reversed(calls):
        is_last = not any(user in calls for user in node.users)
        fits = is_last and torch.is_tensor(value(node)) and typical(value(node).numel()) in (whole, rows)
        if fits or own.intersection(node.users):
            own.add(node)
    return sorted(own) if any(not is_view(node) for node in own) else calls
