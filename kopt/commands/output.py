"""Results go to stdout, and everything else to stderr. No text that passes through here can steer a terminal."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

from kopt.wording import printable


class Document:
    """The one JSON document of a command that was given --json."""

    printed = False

    @classmethod
    def print(cls, document: Any) -> None:
        from kopt.report.results import to_json

        cls.printed = True
        sys.stdout.write(to_json(document))


def say(text: str = "") -> None:
    print(printable(text, keep="\n"))


def warn(text: str) -> None:
    print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligned columns that are never cut or wrapped. Those in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return gap + cell if index in right else cell + gap

    return "\n".join("  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in cells)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def first_cause(error: BaseException) -> BaseException:
    """The error itself, out of the groups that concurrent tasks wrap it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
