"""The top level of a generated file: imports, helpers, kernels and launchers, under names that do not collide."""

from __future__ import annotations

import ast
import builtins
import keyword
import re
from collections.abc import Hashable, Sequence
from typing import Any

from kopt.export import runtime
from kopt.source.outline import defined_names, outline
from kopt.source.scopes import rename
from kopt.synth.graph.launcher import Launcher

_KNOB_TABLES = ("_KNOBS", "_CHOICES", "_PRESETS")
_ALWAYS_TAKEN = {"self", "device", "torch", "triton", "tl", "libdevice", "operator", "ModelNew"}


class Program:
    def __init__(self, task_source: str) -> None:
        self.task_source = task_source
        self.imports = ["import torch", "import triton", "import triton.language as tl"]
        self.helpers: list[str] = []
        self.definitions: list[object] = []  # each is rendered by `str`
        self.inlined: dict[str, str] = {}  # the names of copied device functions, by their source
        self.lifted: dict[str, Any] = {}  # Inductor's kernels, by their code
        self.examples: dict[str, str] = {}  # the first use of each launcher, with what it shares
        self._globals = _ALWAYS_TAKEN.union(*(each.mentioned for each in outline(task_source)))
        self._locals: set[str] = set()
        self._instances: dict[Hashable, str] = {}
        self._shared: dict[str, dict[str, str]] = {}

    def name(self, wanted: str, *, local: bool = False) -> str:
        """A name that nothing else in the file has. A local one may hide a global of the task, which it never needs."""
        wanted = re.sub(r"\W+", "_", wanted)
        name, count = wanted, 1
        while self._is_taken(name, local):
            count += 1
            name = f"{wanted}_{count}"
        self._locals.add(name)
        return name

    def is_free(self, name: str) -> bool:
        return not self._is_taken(name, local=False)

    def _is_taken(self, name: str, local: bool) -> bool:
        if keyword.iskeyword(name) or hasattr(builtins, name) or name in self._locals:
            return True
        return name in (_ALWAYS_TAKEN if local else self._globals)

    def share(self, text: str) -> None:
        """Add imports and helpers, unless the file has them already."""
        lines = text.splitlines()
        start = 0
        for statement in ast.parse(text).body:
            block = "\n".join(lines[start : statement.end_lineno]).strip("\n")
            start = statement.end_lineno or start
            section = self.imports if isinstance(statement, ast.Import | ast.ImportFrom) else self.helpers
            if block not in section:
                section.append(block)
        self._locals.update(defined_names(text))

    def support(self, name: str) -> str:
        self.share(runtime.inline("support", name))
        return name

    def define(self, definition: object) -> None:
        self.definitions.append(definition)

    def instance(self, launcher: Launcher, use: Hashable) -> str:
        """The name of the launcher's copy for this use. Equal uses share a copy, and so their knobs."""
        key = (launcher, use)
        if key not in self._instances:
            names = self._share_apart(launcher.shared) | self._fresh_names(defined_names(launcher.source))
            self.define(rename(launcher.source, names))
            self._instances[key] = names[launcher.name]
            if launcher.kernels:
                self.examples.setdefault(launcher.name, "\n\n".join([*launcher.shared, launcher.source]))
        return self._instances[key]

    def _share_apart(self, texts: Sequence[str]) -> dict[str, str]:
        """Shares each after those that it needs. Returns the names that they got, as the task may have the same."""
        names: dict[str, str] = {}
        for text in texts:
            if text not in self._shared:
                own = self._shared[text] = {name: name for name in defined_names(text)}
                for name in own:
                    while self._is_taken(own[name], local=False):
                        own[name] = f"_{own[name]}"
                self.share(rename(text, names | own))
            names |= self._shared[text]
        return names

    def _fresh_names(self, names: list[str]) -> dict[str, str]:
        """One suffix for all, placed so that `KERNEL_KNOBS` still spells its kernel's name."""

        def numbered(name: str, suffix: str) -> str:
            table = next((table for table in _KNOB_TABLES if name.endswith(table)), "")
            return name.removesuffix(table) + suffix + table

        count, suffix = 1, ""
        while any(self._is_taken(numbered(name, suffix), local=False) for name in names):
            count += 1
            suffix = f"_{count}"
        fresh = {name: numbered(name, suffix) for name in names}
        self._locals.update(fresh.values())
        return fresh

    def render(self, model_class: str) -> str:
        imports = "\n".join(sorted(self.imports, key=lambda line: (line.startswith("from"), line)))
        blocks = [self.task_source, imports, *self.helpers, *self.definitions, model_class]
        return "\n\n\n".join(str(block).strip("\n") for block in blocks) + "\n"
