"""Finds the blocks of code in a reply's text."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import dataclass

from kopt.source.outline import parses

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_THINK = "think|thinking|reasoning|thought"
# A tag that a quote follows is part of some code.
_THINK_END = re.compile(rf"</(?:{_THINK})>(?![\"'])", re.IGNORECASE)
_THINK_START = re.compile(rf"\A\s*<(?:{_THINK})>", re.IGNORECASE)
_OPENING = re.compile(r"(?P<before>[^`~]*)(?P<fence>`{3,}|~{3,})[ \t]*\{?\.?(?P<language>[\w+#-]*)[^`]*")
_TAGGED = re.compile(r"<(code|python|answer|solution)>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_STARTS_CODE = re.compile(
    r"import \w[\w.]*\s*($|as |,|#|;)|from [\w.]+ import |@\w|(async )?def \w+\s*\(|class \w+\s*[(:]"
    r"|[A-Za-z_][\w.]*(: [\w.]+)? = |if __name__"
)
_CONTINUES_CODE = re.compile(r"$|\s|[)\]}]|(try|else|finally):|(except|if|elif|for|with)\b.*:$|[\w.]+[(\[]")
_NOT_PYTHON = frozenset({"bash", "sh", "shell", "console", "cuda", "cpp", "c++", "c", "toml", "yaml", "ptx", "mermaid"})


@dataclass(frozen=True)
class Block:
    code: str
    closed: bool = True


def plain_reply(text: str) -> str:
    """Without what an editor, a terminal or a chat's web page adds to text that is copied from it."""
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _COLOURS.sub("", lines).replace("\u00a0", " ")


def answer_of(text: str) -> str | None:
    """The plain text after any reasoning. None if the reasoning never ends."""
    text = plain_reply(text)
    ends = [end for end in _THINK_END.finditer(text) if not _in_comment(text, end.start())]
    if ends:
        return text[ends[-1].end() :]
    return None if _THINK_START.match(text) else text


def _in_comment(text: str, position: int) -> bool:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return "# " in line and text.count("```", 0, position) % 2 == 1


def code_blocks(text: str) -> list[Block]:
    if not text.lstrip().startswith("{") and parses(text):
        return [Block(text)]  # a bare file, whatever fences its docstrings hold
    if wrapped := _in_json(text):
        return code_blocks(wrapped)
    if fenced := _fenced(text):
        return [inner for block in fenced for inner in _unwrapped(block)]
    if tagged := _TAGGED.findall(text):
        return [Block(_dedent(code)) for _, code in tagged]
    bare = _without_prose(_dedent(text))
    return [Block(bare)] if bare.strip() else []


def _dedent(code: str) -> str:
    return textwrap.dedent(code).strip("\n") + "\n"


def _unwrapped(block: Block) -> list[Block]:
    wrapped = _in_json(block.code)
    return code_blocks(wrapped) if wrapped else [block]


def _in_json(text: str) -> str | None:
    """The longest string of a JSON object, which is where agents and JSON modes put the code."""
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    values = document.values() if isinstance(document, dict) else ()
    return max((each for each in values if isinstance(each, str) and "\n" in each), key=len, default=None)


def _fenced(text: str) -> list[Block]:
    blocks: list[Block] = []
    fence, language = "", ""
    lines: list[str] = []
    for line in text.split("\n"):
        if not fence:
            if opening := _OPENING.fullmatch(line):
                fence, language, lines = opening["fence"], opening["language"].lower(), []
            continue
        bare = line.rstrip()
        alone = bare.lstrip().startswith(fence) and not bare.strip().strip(fence[0])
        trailing = bare.endswith(fence) and fence not in bare[: -len(fence)] and "#" not in bare
        if not (alone or trailing) or _inside_string(lines, line):
            lines.append(line)
            continue
        if language not in _NOT_PYTHON:
            blocks.append(Block(_dedent("\n".join(lines if alone else [*lines, bare[: -len(fence)]]))))
        fence = ""
    if fence and language not in _NOT_PYTHON and any(_looks_like_code(line) for line in lines):
        blocks.append(Block(_dedent("\n".join(lines)), closed=False))
    return blocks


def _looks_like_code(line: str) -> bool:
    return bool(_STARTS_CODE.match(line.lstrip()))


def _inside_string(lines: list[str], line: str) -> bool:
    """Whether a fence is an indented one in a docstring that is still open."""
    return line[:1].isspace() and sum(each.count('"""') for each in lines) % 2 == 1


def _without_prose(text: str) -> str:
    """Keeps the runs of lines that start like Python. A broken line among them stays, to be reported."""
    kept: list[str] = []
    in_code = in_string = False
    for line in text.split("\n"):
        if not in_string:
            continues = line.startswith(("#", '"""')) or bool(_CONTINUES_CODE.match(line))
            in_code = bool(_STARTS_CODE.match(line)) or (in_code and continues)
        if in_code:
            kept.append(line)
            in_string ^= line.count('"""') % 2 == 1
    return "\n".join(kept).strip("\n") + "\n"
