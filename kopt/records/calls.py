"""What watching an operator's file at work revealed."""

from __future__ import annotations

from dataclasses import dataclass, field

CHOICE_FILE = "choice.json"


@dataclass(frozen=True)
class ChosenCalls:
    """Of those that its tests made. Each is known by the number of its file."""

    entry: str  # a function, or `Class.method`
    examples: tuple[int, ...]  # they differ only in their sizes, and are timed
    others: tuple[int, ...] = ()  # of other types, ranks or flags, on which a candidate is only checked
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SeenLaunch:
    kernel: str
    line: int  # of the task's file; 0 where another file launches it
    constants: dict[str, int] = field(default_factory=dict)  # its whole-number constexprs and options
