"""Marks by which to know a function's code again."""

import ast
import dis
import functools
import hashlib
import linecache
import re
from types import CodeType
from typing import Any


def _digest(value: Any) -> str:
    return hashlib.blake2b(value if isinstance(value, bytes) else ascii(value).encode(), digest_size=4).hexdigest()


def _first_name(text: str) -> str:
    """This file may have had to rename something of the original's."""
    return re.sub(r"_(original|ORIGINAL)_*\b", "", text).replace("_TASK_FILE", "__file__")


@functools.cache
def _globals_of(code: CodeType) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return own.union(*(_globals_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _code_mark(code: Any) -> str:
    """It holds for one version of Python and one layout of the text."""
    if not isinstance(code, CodeType):
        return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
    return _digest((code.co_code, code.co_names, code.co_varnames, [*map(_code_mark, code.co_consts)]))


@functools.lru_cache(64)
def _functions_in(text: str) -> dict[int, ast.AST]:
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.FunctionDef, ast.Lambda))]
    return {min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))): node for node in nodes}


def _source_mark(code: CodeType) -> str:
    """Slower, but it holds for any Python and any layout."""
    linecache.checkcache(code.co_filename)
    try:
        node = _functions_in("".join(linecache.getlines(code.co_filename)))[code.co_firstlineno]
    except (KeyError, SyntaxError):
        return _code_mark(code)
    return _digest(re.sub(r"\w+=\[\]|[\s,]|\\[nt]", "", _first_name(ast.dump(node))))
