"""Reads the answer to a request for one region, and puts it into the frame."""

from __future__ import annotations

import re

from kopt.engine.llm.replies.edits import apply_edits, find_edits, without_edits
from kopt.engine.llm.replies.fences import code_blocks
from kopt.engine.llm.replies.splice import borrow, splice
from kopt.records import Failure, HotRegion, Reason
from kopt.source.outline import bound_by, outline
from kopt.source.regions import code_of, graft, is_written


def shown_code(frame: str, region: HotRegion) -> str:
    """What an answer is written against: an LLM's code if the frame has that, and else the plain functions."""
    return code_of(frame, region.functions) if is_written(frame, region) else region.code


def with_region(frame: str, region: HotRegion, answer: str, text: str, reference: str) -> str | Failure:
    """`answer` is the reply's code, and `text` all of it. The answer's names may be those of other regions' kernels."""
    shown = shown_code(frame, region)
    edited = apply_edits(shown, edits) if (edits := find_edits(text)) else shown
    if not edits and not bound_by(outline(answer)) & bound_by(each for each in outline(shown) if not each.is_import):
        return Failure(Reason.INTERFACE, f"The code does not define `{region.name}`.")
    code = re.sub(r"(?m)^# Idea\b.*\n", "", splice(edited, answer, region.functions))
    idea = re.search(r"^# Idea: (.+)", "\n".join(each.code for each in code_blocks(without_edits(text))), re.MULTILINE)
    remark = f"# Idea for {region.name}: {idea[1]}\n" if idea else ""
    code = code.replace(f"def {region.name}(", f"{remark}def {region.name}(", 1)
    return graft(frame, borrow(code, reference), region)
