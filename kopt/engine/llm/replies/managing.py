"""Puts `kopt.runtime.managed` on an LLM's class, which gives it the weight cache and graph replay."""

from __future__ import annotations

import ast
import re

from kopt.records import Task, TaskInfo
from kopt.source.outline import Function, Statement, first_line, outline
from kopt.source.regions import is_any_frame

IMPORT = "from kopt.runtime import managed"
_REPLAY_IMPORT = "from kopt.runtime import Replay as kopt_Replay"
_SET_UP = ("__init__", "prepare_weights")


def with_weight_cache(source: str, task: Task, info: TaskInfo) -> str:
    """For a class that has `prepare_weights`, which nothing else would call."""
    kind = _plain_class(source, task)
    if kind is None or _decorator_of(kind) or not re.search(r"def prepare_weights\(self\)", source):
        return source
    return _decorated(source, kind, info, replay=False)


def can_replay(info: TaskInfo) -> bool:
    """Eager code may copy constants from the host, and so have no graph, where the compiler's has one."""
    return any(name.endswith("graph") for name in info.baselines_ms) and not info.conditions.varying


def with_replay(source: str, task: Task, info: TaskInfo) -> str | None:
    """None if it is replayed already, if the reference cannot be, or if replay could be wrong unseen by the judge."""
    if is_any_frame(source):
        return _replayed_frame(source)
    kind = _plain_class(source, task)
    if kind is None or not can_replay(info):
        return None
    if re.search(r"\breplay(ed\(|=|\(\))|make_graphed_callables", source):
        return None
    if info.workload.ranges and any(map(_keeps_state, outline(source))):
        return None  # a graph of one size may read a buffer that a call of another size has replaced
    return _decorated(source, kind, info, replay=True)


def _replayed_frame(source: str) -> str | None:
    """A frame's form was chosen for plain PyTorch. Its regions may since have shrunk, or ceased to wait."""
    replayed = re.sub(r"(?m)^    launch=\w*(launch_directly|Tapes),$", "    replay=kopt_Replay,", source)
    if replayed == source:
        return None
    return re.sub(r"(?m)^(?=from kopt\.runtime import )", f"{_REPLAY_IMPORT}\n", replayed, count=1)


def _plain_class(source: str, task: Task) -> ast.ClassDef | None:
    """A seed's class has all this from `guarded`, and training may cache nothing."""
    last = next((each.node for each in reversed(outline(source)) if "ModelNew" in each.binds), None)
    if task.kind != "module" or task.backward or not isinstance(last, ast.ClassDef):
        return None
    return None if any("guarded(" in ast.unparse(each) for each in last.decorator_list) else last


def _decorator_of(kind: ast.ClassDef) -> ast.expr | None:
    return next((each for each in kind.decorator_list if ast.unparse(each).startswith("managed(")), None)


def _decorated(source: str, kind: ast.ClassDef, info: TaskInfo, *, replay: bool) -> str:
    written = info.conditions.written
    options = [f'replay="{info.mode}"'] * replay + [f"written={tuple(written)!r}"] * bool(written)
    lines, decorator = source.split("\n"), f"@managed({', '.join(options)})"
    if old := _decorator_of(kind):
        lines[old.lineno - 1 : old.end_lineno] = [decorator]
    else:
        lines.insert(first_line(kind) - 1, f"{IMPORT}\n\n\n{decorator}")
    return "\n".join(lines)


def _keeps_state(statement: Statement) -> bool:
    """Whether a call may leave something behind for the next: in an attribute, a global or a memoised function."""
    functions = [node for node in ast.walk(statement.node) if isinstance(node, Function) and node.name not in _SET_UP]
    for node in (each for function in functions for each in ast.walk(function)):
        match node:
            case ast.Global() | ast.Nonlocal() | ast.Attribute(ctx=ast.Store()):
                return True
            case ast.Attribute(attr="setdefault" | "register_buffer" | "resize_" | "cache" | "lru_cache"):
                return True
            case ast.Name("setattr" | "cache" | "lru_cache"):
                return True
            case ast.Subscript(ast.Attribute(), ctx=ast.Store()):
                return True
            case ast.Subscript(ast.Name(name), ctx=ast.Store()) if name in statement.uses:
                return True
    return False
