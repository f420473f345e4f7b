"""Writes indented C, and moves what a loop does not change out of that loop."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kopt.hw.cpu.ir import Shape

Index = tuple[str, ...]  # a C expression for each axis


@dataclass
class _Scope:
    counter: str = ""  # set for a loop over a block's elements, which is the only scope that code may leave
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)


class Code:
    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._numbers = itertools.count()

    def text(self) -> str:
        return "\n".join(f"    {line}" for line in self._scopes[0].lines)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def let(self, c_type: str, expression: str, stem: str = "v") -> str:
        name = self.name(stem)
        self.line(f"{c_type} {name} = {expression};")
        return name

    def let_once(self, key: Hashable, index: Index, c_type: str, expression: Callable[[], str]) -> str:
        """Names an expression of `index` in the outermost loop that can hold it, unless it has a name already."""
        for scope in self._scopes:
            if (key, index) in scope.known:
                return scope.known[key, index]
        text = expression()
        counters = re.findall(r"\w+", " ".join(index))
        home = next(scope for scope in reversed(self._scopes) if not scope.counter or scope.counter in counters)
        name = home.known[key, index] = self.name("v")
        home.lines.append(f"{c_type} {name} = {text};")
        return name

    def label(self, name: str) -> None:
        # A jump may have skipped what was named before this point.
        self._scopes[-1].known.clear()
        self.line(f"{name}:;")

    @contextmanager
    def block(self, header: str, counter: str = "", pragma: str = "") -> Iterator[None]:
        scope = _Scope(counter)
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        if pragma:
            self.line(f"#pragma {pragma}")
        self._scopes[-1].lines += [f"{header} {{".strip(), *(f"    {line}" for line in scope.lines), "}"]

    @contextmanager
    def loop(self, start: int | str, stop: int | str, *, simd: bool | str = False) -> Iterator[str]:
        """`simd` promises that iterations are independent; as text, it is a clause for the pragma."""
        counter = self.name("at")
        pragma = "" if not simd else "omp simd" if simd is True else f"omp simd {simd}"
        with self.block(f"for (int {counter} = {start}; {counter} < {stop}; {counter}++)", counter, pragma):
            yield counter

    @contextmanager
    def loops(self, shape: Shape, *, simd: bool | str = True) -> Iterator[Index]:
        """Visits every index of a shape. Only the innermost loop is vectorised."""
        innermost = max((axis for axis, extent in enumerate(shape) if extent > 1), default=None)
        with ExitStack() as stack:
            yield tuple(
                stack.enter_context(self.loop(0, extent, simd=axis == innermost and simd)) if extent > 1 else "0"
                for axis, extent in enumerate(shape)
            )


def origin(shape: Shape) -> Index:
    return ("0",) * len(shape)


def with_entry(entries: tuple, axis: int, entry: int | str) -> tuple:
    """An index or a shape with one axis replaced."""
    return (*entries[:axis], entry, *entries[axis + 1 :])
