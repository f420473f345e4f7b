"""What a function's code mentions, and marks by which to know the code again."""

import ast
import dis
import functools
import hashlib
import linecache
import re
from types import CodeType
from typing import Any, NamedTuple


class _Code(NamedTuple):
    names: frozenset[str]  # of attributes and globals, and the strings that could be such
    globals: tuple[str, ...]
    mark: str  # holds for one version of Python and one layout of the text


def _digest(value: Any) -> str:
    return hashlib.blake2b(value if isinstance(value, bytes) else ascii(value).encode(), digest_size=4).hexdigest()


def _first_name(text: str) -> str:
    """This file may have had to rename something of the original's."""
    return re.sub(r"_(original|ORIGINAL)_*\b", "", text).replace("_TASK_FILE", "__file__")


@functools.cache
def _read_code(code: CodeType) -> _Code:
    names, marks = {*code.co_names}, []
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _read_code(constant)
            names, loaded = names | inner.names, loaded.union(inner.globals)
            marks.append(inner.mark)
        else:
            parts = constant if isinstance(constant, (tuple, frozenset)) else (constant,)
            names.update(part for part in parts if isinstance(part, str))
            marks.append(repr(sorted(map(repr, parts)) if isinstance(constant, frozenset) else constant))
    mark = _digest((code.co_code, code.co_names, code.co_varnames, marks))
    return _Code(frozenset(names), tuple(sorted(loaded, key=_first_name)), mark)


@functools.lru_cache(64)
def _functions_in(text: str) -> dict[int, ast.AST]:
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.FunctionDef, ast.Lambda))]
    return {min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))): node for node in nodes}


def _source_mark(code: CodeType) -> str:
    """Slower to find than `_Code.mark`, but it holds for any layout and any Python."""
    try:
        node = _functions_in("".join(linecache.getlines(code.co_filename)))[code.co_firstlineno]
    except (KeyError, SyntaxError):
        return _read_code(code).mark
    return _digest(re.sub(r"\w+=\[\]|[\s,]|\\[nt]", "", _first_name(ast.dump(node))))
