"""Chooses the answer among a reply's blocks of code, and makes a whole file of it."""

from __future__ import annotations

import ast
import re

from kopt.engine.llm.replies.edits import EditMisfit, apply_edits, find_edits, without_edits
from kopt.engine.llm.replies.fences import Block, answer_of, code_blocks
from kopt.engine.llm.replies.regions import with_region
from kopt.engine.llm.replies.splice import borrow, is_placeholder, splice
from kopt.records import Failure, HotRegion, Reason, Reply, Task
from kopt.source.outline import (
    Function,
    bound_by,
    is_main_block,
    outline,
    parses,
    same_code,
    undefined_names,
)
from kopt.source.regions import is_frame
from kopt.source.tasks import MAX_SOURCE_BYTES

_DEFINES = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)
_CUT_OFF = Failure(Reason.TRUNCATED, "The reply was cut off before it ended. It must be shorter.")
_NO_CODE = Failure(Reason.NO_CODE, "The reply holds no Python code that defines anything.")
_TOO_LARGE = Failure(Reason.TOO_LARGE, f"The answer is longer than the limit of {MAX_SOURCE_BYTES:,} bytes.")


def read_candidate(
    reply: Reply, task: Task, parent_source: str | None = None, region: HotRegion | None = None
) -> str | Failure:
    """An answer that is only part of a file is spliced into the parent, or else into an operator's original.

    If a `region` was asked for, the parent is a frame.
    """
    if reply.finish == "error":
        return Failure(Reason.LLM_ERROR, reply.error or "The request failed.")
    if reply.finish == "refusal":
        return Failure(Reason.REFUSED, f"The LLM declined to answer. {reply.text[:200]}".strip())
    if len(reply.text) > MAX_SOURCE_BYTES:
        return _TOO_LARGE
    text = answer_of(reply.text)
    if reply.finish == "length" or text is None:
        return _CUT_OFF
    base = parent_source or (task.source if task.kind == "operator" else None)
    try:
        source = _whole_file(text, task, base, region)
        if isinstance(source, Failure):
            return source
        outline(source)  # raises for a file that does not compile
        return _screen(borrow(source, task.source), task, base)
    except EditMisfit as error:
        return Failure(Reason.NO_CODE, str(error))
    except SyntaxError as error:
        place = f", line {error.lineno}" if error.lineno else ""
        line = f": {error.text.strip()[:200]}" if error.text else ""
        return Failure(Reason.SYNTAX_ERROR, f"The code is not valid Python ({error.msg}{place}){line}")
    except RecursionError:
        return Failure(Reason.SYNTAX_ERROR, "The code is nested too deeply.")


def entry_names(task: Task) -> frozenset[str]:
    """The names of which a candidate must define one."""
    if task.kind == "module":
        return frozenset({"ModelNew"})
    if task.entry:
        return frozenset({task.entry})
    statements = outline(task.source)
    kernels = bound_by(each for each in statements if each.is_kernel)
    functions = [each for each in statements if isinstance(each.node, Function) and not each.is_kernel]
    return bound_by([each for each in functions if each.uses & kernels] or functions)


def _whole_file(text: str, task: Task, base: str | None, region: HotRegion | None) -> str | Failure:
    entries = entry_names(task)
    if text.count("<<<<<<< SEARCH") > text.count(">>>>>>> REPLACE"):
        return _CUT_OFF
    edits = find_edits(text) if base else []
    blocks = code_blocks(without_edits(text) if edits else text)
    if (
        blocks
        and not blocks[-1].closed
        and not _ends_properly(blocks[-1], entries | ({region.name} if region else set()))
    ):
        return _CUT_OFF
    # LLMs quote the file that they were given, before or after their own.
    fresh = [block.code for block in blocks if not parses(block.code) or not _was_given(block.code, task, base)]
    if whole := _last_whole_file(fresh, entries, base):
        return whole
    parts = [code for code in fresh if _is_part(code)]
    if base and region and is_frame(base, [region]) and (parts or edits):
        return with_region(base, region, _combine(parts) if parts else "", text, task.source)
    if base and edits:
        base = apply_edits(base, edits)
    if not parts:
        return (base or task.source) if edits or len(fresh) < len(blocks) else _NO_CODE
    answer = _combine(parts)
    if base is None or _stands_alone(answer, entries, base) or not (edits or _touches(answer, base)):
        return answer
    if task.kind == "module" and _misnames_module(answer, base):
        return answer
    return splice(base, answer, entries)


def _was_given(code: str, task: Task, base: str | None) -> bool:
    return any(same_code(code, given) for given in (base, task.source) if given)


def _last_whole_file(pieces: list[str], entries: frozenset[str], base: str | None) -> str | None:
    """Drafts come first and the final answer last. What follows it is commentary, unless it is as long."""
    with_entry = [code for code in pieces if entries & set(_DEFINES.findall(code))]
    others = "\n".join(pieces)
    for code in reversed(with_entry):
        if not parses(code):
            if 2 * len(code) >= max(map(len, with_entry)):
                return code
        elif _stands_alone(code, entries, base) and not any(
            re.search(rf"^(def |class |import .*|from .*)?\b{name}\b", others, re.MULTILINE)
            for name in undefined_names(code)
        ):
            return code
    return None


def _stands_alone(code: str, entries: frozenset[str], base: str | None) -> bool:
    statements = outline(code)
    if not entries & bound_by(statements) or any(is_placeholder(each.node) for each in statements):
        return False
    return base is None or not undefined_names(code) & bound_by(outline(base))


def _is_part(code: str) -> bool:
    """Whether a block adds to the file, as against showing a call, an output or a line under discussion."""
    if not parses(code):
        return bool(_DEFINES.search(code))
    statements = [each for each in outline(code) if not is_main_block(each.node)]
    if any(each.is_definition for each in statements):
        return True
    return bool(statements) and all(each.is_import or each.name.isupper() for each in statements)


def _combine(parts: list[str]) -> str:
    """Joins the blocks. Of two that define the same name, the later one counts."""
    longest = max(parts, key=len)
    outline(longest)  # a broken sketch is passed over, but a broken answer is reported
    defined = {name for code in parts if parses(code) for name in _DEFINES.findall(code)}
    parts = [code for code in parts if parses(code) or not set(_DEFINES.findall(code)) <= defined]
    kept: list[str] = []
    later: set[str] = set()
    for code in reversed(parts):
        statements = outline(code)
        current = [each for each in statements if not (each.is_definition and each.binds <= later)]
        later |= bound_by(each for each in statements if not is_placeholder(each.node))
        kept.append("".join(each.text for each in current if len(parts) == 1 or not is_placeholder(each.node)))
    return "\n\n".join(reversed(kept))


def _touches(answer: str, base: str) -> bool:
    known = bound_by(each for each in outline(base) if not each.is_import)
    known |= {
        node.name for each in outline(base) for node in ast.iter_child_nodes(each.node) if isinstance(node, Function)
    }
    changed = bound_by(outline(answer))
    return bool(known & changed) or any(name.endswith(("_CHOICES", "_PRESETS")) for name in changed)


def _misnames_module(answer: str, base: str) -> bool:
    """Spliced in, a module under another name would be ignored, and the old one judged in its place."""
    classes = bound_by(each for each in outline(answer) if isinstance(each.node, ast.ClassDef))
    return "ModelNew" not in classes and bool(classes - (bound_by(outline(base)) - {"Model"}))


def _ends_properly(block: Block, entries: frozenset[str]) -> bool:
    """Whether a block with no closing fence is still whole: its entry comes to a `return`."""
    if not parses(block.code):
        return False
    statements = outline(block.code)
    for statement in statements:
        if statement.binds & entries:
            members = statement.node.body if isinstance(statement.node, ast.ClassDef) else [statement.node]
            calls = [each for each in members if isinstance(each, Function) and each.name in entries | {"forward"}]
            return any(isinstance(each.body[-1], ast.Return) for each in calls)
    return False


def _screen(source: str, task: Task, base: str | None) -> str | Failure:
    if len(source.encode()) > MAX_SOURCE_BYTES:
        return _TOO_LARGE
    if _was_given(source, task, base):
        return Failure(Reason.UNCHANGED, "The reply repeats the file that it was given, with no change to its code.")
    entries = entry_names(task)
    statements = outline(source)
    if not entries & bound_by(statements):
        if not any(each.is_definition for each in statements):
            return _NO_CODE
        return Failure(Reason.INTERFACE, f"The code does not define `{'` or `'.join(sorted(entries))}`.")
    return source
