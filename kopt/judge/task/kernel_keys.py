"""Keys Triton's cache by what a kernel says, so that one that is moved or reformatted is not compiled again."""

from __future__ import annotations

import ast
import functools
import inspect
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable


@functools.cache
def ignore_layout() -> None:
    """For the rest of the process. Only the line numbers in a binary's debug information may then be another file's."""
    usual_key = JITCallable.cache_key.fget

    def cache_key(function: Any) -> str:
        with function._hash_lock:
            if function.hash is not None:
                return str(function.hash)
            text, line = function._src, function.starting_line_number
            tree = _without_docstring(function.parse())
            # Triton hashes both as text. It overlooks some globals, such as a dtype, so they take the line's place.
            function._src, function.starting_line_number = ast.unparse(tree), _globals_in(function, tree)
            try:
                return str(usual_key(function))
            finally:
                function._src, function.starting_line_number = text, line

    JITCallable.cache_key = property(cache_key)


def _without_docstring(tree: Any) -> Any:
    if ast.get_docstring(function := tree.body[0]) is not None:
        function.body = function.body[1:] or [ast.Pass()]
    return tree


def _globals_in(function: Any, tree: ast.Module) -> str:
    closure = inspect.getclosurevars(function.fn).nonlocals if function.fn.__closure__ else {}
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {*function.fn.__code__.co_varnames}
    values = {name: scope[name] for scope in (function.__globals__, closure) for name in sorted(names & scope.keys())}
    # Of a function that is named outright, Triton follows the key itself, and copes with recursion.
    plain = {name: value for name, value in values.items() if not isinstance(value, JITCallable)}
    return _describe((*plain.items(), function.fn.__defaults__))


def _describe(value: Any) -> str:
    if isinstance(value, tl.constexpr):
        return _describe(value.value)
    if isinstance(value, JITCallable):
        return str(value.cache_key)
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, ModuleType):
        return value.__name__
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)
