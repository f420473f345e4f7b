"""How records and sources become column values."""

import json
import zlib
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Unreadable(Exception):
    """A stored value is not what was written."""


def plain(text: str) -> str:
    """Text that UTF-8 can hold: replies and file names may carry lone surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def dump(value: Any) -> str:
    # The standard encoder keeps infinities and lone surrogates, which msgspec's does not.
    return _encode(msgspec.to_builtins(value))


def load(text: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise Unreadable(f"a record cannot be read ({error})") from error


def compress(text: str) -> bytes:
    return zlib.compress(text.encode(errors="surrogatepass"))


def decompress(data: bytes) -> str:
    try:
        return zlib.decompress(data).decode(errors="surrogatepass")
    except zlib.error as error:
        raise Unreadable(f"a source cannot be read ({error})") from error


class FirstSource:
    """A structure's first source. Its knob variants are stored as edits of it, some dozens of bytes each.

    Edits are a list of new lines and of `[start, stop]` ranges of the first source's lines.
    """

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")
        self._positions = {line: position for position, line in enumerate(self._lines)}

    def edits_for(self, source: str) -> bytes:
        edits: list[str | list[int]] = []
        copying: list[int] | None = None
        expected = 0
        for line in source.split("\n"):
            if expected >= len(self._lines) or self._lines[expected] != line:
                copying = None
                if line not in self._positions:
                    edits.append(line)
                    expected += 1
                    continue
                expected = self._positions[line]
            if copying is None:
                copying = [expected, expected]
                edits.append(copying)
            expected += 1
            copying[1] = expected
        return compress(_encode(edits))

    def apply(self, edits: bytes) -> str:
        lines: list[str] = []
        for edit in json.loads(decompress(edits)):
            lines.extend([edit] if isinstance(edit, str) else self._lines[edit[0] : edit[1]])
        return "\n".join(lines)
