"""Keys Triton's cache by what a kernel says, so that one that is moved or reformatted is not compiled again."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import JITCallable

from kopt.records import digest

_PLAIN = (JITCallable, tl.dtype, int, float, str)
_SEEN_BY_KERNELS = (JITCallable, tl.dtype, tl.constexpr)


@functools.cache
def ignore_layout() -> None:
    """For the rest of the process. Only the line numbers in a binary's debug information may then be another file's."""
    usual_key = JITCallable.cache_key.fget

    def cache_key(function: Any) -> str:
        with function._hash_lock:
            if function.hash is not None:
                return str(function.hash)
            text, line = function._src, function.starting_line_number
            bare_text, names = outline(text)
            values = _globals_in(function, names)
            if all(map(_is_plain, values.values())):
                return _plain_key(function, bare_text, values)
            # Triton hashes both as text. It overlooks some globals, such as a dtype, so they take the line's place.
            # Of a function that is named outright, it follows the key itself, and copes with recursion.
            others = [(name, value) for name, value in values.items() if not isinstance(value, JITCallable)]
            function._src, function.starting_line_number = bare_text, _describe((*others, function.fn.__defaults__))
            try:
                return str(usual_key(function))
            finally:
                function._src, function.starting_line_number = text, line

    JITCallable.cache_key = property(cache_key)


def also_read(folder: str) -> None:
    """For the rest of the process: what Triton's cache lacks is looked for in this other one."""

    def or_else(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def look_up_in_both(own: Any, name: str) -> Any:
            other = copy.copy(own)
            other.cache_dir = os.path.join(folder, own.key)
            return look_up(own, name) or look_up(other, name)

        return look_up_in_both

    FileCacheManager.get_file = or_else(FileCacheManager.get_file)
    FileCacheManager.get_group = or_else(FileCacheManager.get_group)


@functools.lru_cache(1024)  # every knob variant defines the same functions again
def outline(text: str) -> tuple[str, frozenset[str]]:
    """A function in a standard layout, without its docstring, and the names in it."""
    function: Any = ast.parse(text).body[0]
    if ast.get_docstring(function) is not None:
        function.body = function.body[1:] or [ast.Pass()]
    return ast.unparse(function), frozenset(node.id for node in ast.walk(function) if isinstance(node, ast.Name))


def _globals_in(function: Any, used: frozenset[str]) -> dict[str, Any]:
    closure = inspect.getclosurevars(function.fn).nonlocals if function.fn.__closure__ else {}
    names = sorted(used - {*function.signature.parameters})
    found = {name: scope[name] for scope in (function.__globals__, closure) for name in names if name in scope}
    # Until a kernel has assigned a name, Triton looks it up among the globals.
    assigned = function.fn.__code__.co_varnames
    return {name: each for name, each in found.items() if name not in assigned or isinstance(each, _SEEN_BY_KERNELS)}


def _is_plain(value: Any) -> bool:
    """Whether its description says all that a kernel can learn from it. Triton's own code is part of every key."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("triton", "math")
    return _is_plain(value.value) if isinstance(value, tl.constexpr) else isinstance(value, _PLAIN)


def _plain_key(function: Any, bare_text: str, values: dict[str, Any]) -> str:
    """What Triton's walk through the syntax tree would settle, at a small part of its cost."""
    function.hash = f"recursion:{function.__name__}"
    try:
        key = digest(bare_text + _describe((*values.items(), function.fn.__defaults__)))
    finally:
        function.hash = None
    scope, watched = function.__globals__, dict[Any, Any]()
    for name, value in values.items():
        if isinstance(value, JITCallable):
            watched |= value.used_global_vals
        elif not isinstance(value, ModuleType) and scope.get(name) is value:
            watched[name, id(scope)] = copy.deepcopy(value), scope
    function.hash, function.used_global_vals = key, watched
    return key


def _describe(value: Any) -> str:
    if isinstance(value, tl.constexpr):
        return _describe(value.value)
    if isinstance(value, JITCallable):
        return f"{value.cache_key}{getattr(value, 'noinline', None) or ''}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, ModuleType):
        return value.__name__
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)
