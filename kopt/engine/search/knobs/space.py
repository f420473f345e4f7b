"""A source file with holes where its knobs are."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

Value = int | float | str | None  # None leaves an autotuned kernel to its own list
Values = tuple[Value, ...]  # one for each of a space's knobs, in their order
Kind = Literal["block", "warps", "stages", "count"]
Span = tuple[int, int]

_LITERAL = r"""-?[\w.]+|"[^"\n]*"|'[^'\n]*'"""


@dataclass(frozen=True)
class Knob:
    site: str  # the launch, table or autotune list that it belongs to
    name: str  # as the kernel knows it
    kind: Kind
    initial: Value
    kernels: tuple[str, ...]  # those whose time it moves
    choices: Values = ()  # empty leaves the range to its kind
    feeds_dot: bool = False
    matters: bool = True  # false for pipeline stages with no loop to pipeline

    @property
    def id(self) -> str:
        return f"{self.site}.{self.name}"


class Hole(Protocol):
    """A stretch of text that depends on knobs."""

    @property
    def span(self) -> Span: ...

    @property
    def knobs(self) -> tuple[Knob, ...]: ...

    def write(self, values: Mapping[str, Value]) -> str: ...

    def read(self, source: str, at: int) -> tuple[dict[str, Value], int] | None:
        """The values written at this position, and where they end."""


def _emit(value: Value) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _parse(text: str) -> Value:
    if text.isdecimal():
        return int(text)
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return value if isinstance(value, int | float | str) else None


@dataclass(frozen=True)
class _OfOneKnob:
    span: Span
    knob: Knob

    @property
    def knobs(self) -> tuple[Knob, ...]:
        return (self.knob,)


@dataclass(frozen=True)
class LiteralHole(_OfOneKnob):
    original: str
    offset: int = 0  # the 255 of `(n + 255) // 256` is its knob, less one

    _pattern = re.compile(_LITERAL)

    def write(self, values: Mapping[str, Value]) -> str:
        value = values[self.knob.id]
        if value == self.knob.initial:
            return self.original
        return _emit(value + self.offset if self.offset and isinstance(value, int) else value)

    def read(self, source: str, at: int) -> tuple[dict[str, Value], int] | None:
        match = self._pattern.match(source, at)
        if match is None or (value := _parse(match[0])) is None:
            return None
        return {self.knob.id: value - self.offset if self.offset and isinstance(value, int) else value}, match.end()


@dataclass(frozen=True)
class OptionHole(_OfOneKnob):
    """A whole `, num_warps=4`, so that a launch has one structure with it and without."""

    _pattern = re.compile(r", (\w+)=(\d+)")

    def write(self, values: Mapping[str, Value]) -> str:
        value = values[self.knob.id]
        absent = self.span[0] == self.span[1]
        return "" if absent and value == self.knob.initial else f", {self.knob.name}={value}"

    def read(self, source: str, at: int) -> tuple[dict[str, Value], int] | None:
        match = self._pattern.match(source, at)
        if match and match[1] == self.knob.name:
            return {self.knob.id: int(match[2])}, match.end()
        return ({self.knob.id: self.knob.initial}, at) if self.span[0] == self.span[1] else None


@dataclass(frozen=True)
class BoundHole(_OfOneKnob):
    """A value that the host computes or is given. It gets a cap or a floor, and so goes on following the sizes."""

    expression: str

    def write(self, values: Mapping[str, Value]) -> str:
        value, usual = values[self.knob.id], self.knob.initial
        if not isinstance(value, int) or not isinstance(usual, int) or value == usual:
            return self.expression
        return f"{'min' if value < usual else 'max'}({self.expression}, {value})"

    def read(self, source: str, at: int) -> tuple[dict[str, Value], int] | None:
        if match := re.compile(rf"m(?:in|ax)\({re.escape(self.expression)}, (\d+)\)").match(source, at):
            return {self.knob.id: int(match[1])}, match.end()
        is_as_written = source.startswith(self.expression, at)
        return ({self.knob.id: self.knob.initial}, at + len(self.expression)) if is_as_written else None


@dataclass(frozen=True)
class ConfigsHole:
    """An autotune list, which is either left as written or pinned to one configuration."""

    span: Span
    knobs: tuple[Knob, ...]
    original: str
    as_written: Values  # all None, unless the list holds one configuration
    constructor: str  # "triton.Config"
    extras: str = ""  # ", pre_hook=clear"

    def _pinned(self, texts: Iterable[str]) -> str:
        entries, options = [], ""
        for knob, text in zip(self.knobs, texts, strict=True):
            if knob.name in ("num_warps", "num_stages"):
                options += f", {knob.name}={text}"
            else:
                entries.append(f'"{knob.name}": {text}')
        return f"[{self.constructor}({{{', '.join(entries)}}}{options}{self.extras})]"

    def write(self, values: Mapping[str, Value]) -> str:
        own = tuple(values[knob.id] for knob in self.knobs)
        return self.original if own == self.as_written or None in own else self._pinned(map(_emit, own))

    def read(self, source: str, at: int) -> tuple[dict[str, Value], int] | None:
        ids = [knob.id for knob in self.knobs]
        if source.startswith(self.original, at):
            return dict(zip(ids, self.as_written, strict=True)), at + len(self.original)
        pattern = re.escape(self._pinned("\0" * len(ids))).replace("\0", f"({_LITERAL})")
        match = re.compile(pattern).match(source, at)
        return (dict(zip(ids, map(_parse, match.groups()), strict=True)), match.end()) if match else None


class Space:
    """Every source that differs from one file only in knob values."""

    def __init__(
        self,
        source: str,
        structure: str,
        knobs: Iterable[Knob] = (),
        holes: Iterable[Hole] = (),
        presets: Mapping[str, list[dict[str, Value]]] | None = None,
        fingerprints: Mapping[str, str] | None = None,
    ) -> None:
        self.structure = structure
        self.knobs = tuple(sorted(knobs, key=lambda knob: knob.id))
        self.presets = dict(presets or {})  # by site: whole settings worth trying first
        self.fingerprints = dict(fingerprints or {})  # by kernel: the same for the same code under any name
        self._ids = [knob.id for knob in self.knobs]
        self._holes = sorted(holes, key=lambda hole: hole.span)
        starts = [0, *(hole.span[1] for hole in self._holes)]
        ends = [*(hole.span[0] for hole in self._holes), len(source)]
        self._between = [source[start:end] for start, end in zip(starts, ends, strict=True)]

    def render(self, values: Values) -> str:
        by_id = dict(zip(self._ids, values, strict=True))
        parts = [self._between[0]]
        for hole, text in zip(self._holes, self._between[1:], strict=True):
            parts += (hole.write(by_id), text)
        return "".join(parts)

    def read(self, source: str) -> Values | None:
        """The values in a source, with no parsing. None if it is not one of this space's."""
        found: dict[str, Value] = {}
        at = 0
        for text, hole in zip(self._between, self._holes, strict=False):
            if not source.startswith(text, at) or (result := hole.read(source, at + len(text))) is None:
                return None
            values, at = result
            if any(found.setdefault(key, value) != value for key, value in values.items()):
                return None
        return tuple(found[key] for key in self._ids) if source[at:] == self._between[-1] else None
