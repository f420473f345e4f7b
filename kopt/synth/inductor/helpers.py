"""Copies the device functions that a kernel calls out of the installed torch, so that its file stands alone."""

from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any

import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers

from kopt.synth.codegen.program import Program
from kopt.synth.inductor.inductor import NotLiftable

_MODULES = {"tl": "tl", "triton": "triton", "tl_math": "tl.math", "math": "tl.math", "libdevice": "libdevice"}


def inline_helpers(function: ast.FunctionDef, local_helpers: list[ast.FunctionDef], program: Program) -> None:
    _Resolver(program, {helper.name: helper for helper in local_helpers}, {}).visit(function)


class _Resolver(ast.NodeTransformer):
    """Rewrites references to helpers, and adds each helper to the program when it is first met."""

    def __init__(self, program: Program, local: dict[str, ast.FunctionDef], scope: dict[str, Any]) -> None:
        self.program = program
        self.local = local
        self.scope = scope

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == "triton_helpers":
            return self._installed(node.attr, getattr(triton_helpers, node.attr))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "libdevice":
            self.program.share("from triton.language.extra import libdevice")
        if node.id in _MODULES:
            return ast.Name(_MODULES[node.id])
        if node.id in self.local:
            return self._define("_combine", ast.unparse(self.local[node.id]).replace(node.id, "_combine"), {})
        if node.id in self.scope:
            return self._installed(node.id, self.scope[node.id])
        return node

    def _installed(self, name: str, item: Any) -> ast.AST:
        if isinstance(item, tl.constexpr):
            return ast.Constant(item.value)
        function = getattr(item, "fn", item)
        if getattr(function, "__module__", "").startswith("triton."):
            self.program.share(f"from {function.__module__} import {function.__name__}")
            return ast.Name(function.__name__)
        if not isinstance(item, triton.JITFunction):
            raise NotLiftable(f"a kernel calls {name}, which is part of Inductor")
        used = {key: each for key, each in item.fn.__globals__.items() if key in item.fn.__code__.co_names}
        return self._define(f"_{name.lstrip('_')}", textwrap.dedent(inspect.getsource(item.fn)), used)

    def _define(self, wanted: str, source: str, scope: dict[str, Any]) -> ast.Name:
        if source not in self.program.inlined:
            function: Any = ast.parse(source).body[0]
            function.name = self.program.inlined[source] = self.program.name(wanted)
            if ast.get_docstring(function):
                del function.body[0]
            self.program.share(ast.unparse(_Resolver(self.program, {}, scope).visit(function)))
        return ast.Name(self.program.inlined[source])
