"""Says in a line what each kernel of a file fuses."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kopt.source.outline import Function, Statement, first_line

# Triton's functions that only address, move or shape data.
_PLUMBING = re.compile(
    r"program_id|num_programs|a?range|static_\w+|load|store|zeros\w*|full|constexpr|cdiv|multiple_of|max_con\w+"
    r"|make_\w+|advance|broadcast\w*|expand_dims|reshape|cast|device_assert|assume|debug_barrier|swizzle2d|where"
)
_TRITON_FUNCTION = re.compile(r"(?:tl|triton|libdevice|tl_math)(?:\.\w+)*\.(\w+)")
_MOST_OPERATIONS = 12


def triton_operations(statements: Sequence[Statement]) -> dict[str, int]:
    """How often the kernels' text calls each of Triton's functions that compute."""
    return dict(Counter(name for each in statements if each.is_kernel for name in _operations(each.node, {})))


def kernel_summaries(statements: Sequence[Statement]) -> dict[str, str]:
    """For each kernel that the host launches: its author's first line about it, or else what its code computes."""
    kernels = {each.name: each for each in statements if each.is_kernel}
    launched = set().union(*(each.uses for each in statements if not each.is_kernel))
    return {name: _remark(each) or _summary(each, kernels) for name, each in kernels.items() if name in launched}


def with_summaries(statements: Sequence[Statement]) -> list[Statement]:
    """With a comment above each launched kernel whose author said nothing of it."""
    summaries = kernel_summaries(statements)
    return [
        Statement(each.node, f"\n\n# {summaries[each.name]}\n{each.text.lstrip()}")
        if each.is_kernel and each.name in summaries and not _remark(each)
        else each
        for each in statements
    ]


def _remark(kernel: Statement) -> str:
    node = kernel.node
    assert isinstance(node, Function)
    above = kernel.text.splitlines()[: -((node.end_lineno or node.lineno) - first_line(node) + 1)]
    text = ast.get_docstring(node) or "\n".join(line.lstrip("# -=") for line in above)
    return " ".join(text.strip().partition("\n\n")[0].split())


def _summary(kernel: Statement, kernels: dict[str, Statement]) -> str:
    names = list(dict.fromkeys(_operations(kernel.node, {n: k for n, k in kernels.items() if k is not kernel})))
    if not names:
        return "Loads, plain arithmetic and stores, in one pass."
    more = f", {len(names) - _MOST_OPERATIONS} more" if len(names) > _MOST_OPERATIONS else ""
    return (
        f"Fuses {', '.join(names[:_MOST_OPERATIONS])}{more} and the arithmetic around {'them' if names[1:] else 'it'}."
    )


def _operations(kernel: ast.AST, helpers: dict[str, Statement]) -> Iterator[str]:
    """In the order in which they run. Each helper is read once, and taken out of `helpers`."""
    calls = [node for line in getattr(kernel, "body", ()) for node in ast.walk(line) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda node: (node.end_lineno or 0, node.end_col_offset or 0)):
        name = ast.unparse(call.func)
        if name in helpers:
            yield from _operations(helpers.pop(name).node, helpers)
        elif (match := _TRITON_FUNCTION.fullmatch(name)) and not _PLUMBING.fullmatch(match[1]):
            yield match[1]
